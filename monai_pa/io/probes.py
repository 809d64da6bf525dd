"""Detector positions from the ``--probe`` option."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from monai_pa.errors import InputError
from monai_pa.io.tables import read_table

_POSITION_COLUMNS = ("z_mm", "x_mm")
_TABLE_REMEDY = "Give it the columns x_mm and z_mm, and one row for each detector."
# The valid range of each parameter of a shape. The ranges are wide, and reject only values in a wrong unit.
_PARAMETER_RANGES: dict[str, list[tuple[float, float]]] = {
    "linear": [(0.005, 10)],
    "ring": [(1, 1000)],
    "arc": [(1, 1000), (10, 360)],
}


@dataclass(frozen=True)
class ProbeLayout:
    """Either a shape's name and parameters, or a table's path and its (depth, x) detector positions."""

    name: str
    parameters: tuple[float, ...] = ()
    table_positions_mm: tuple[tuple[float, ...], ...] = field(default=(), repr=False)

    @classmethod
    def parse(cls, value: str | Path) -> ProbeLayout:
        if is_probe_table(value):
            return cls(str(value), table_positions_mm=_read_positions(Path(value)))
        shape, *texts = (part.strip() for part in str(value).lower().split(":"))
        parameters = tuple(map(float, texts))
        ranges = zip(parameters, _PARAMETER_RANGES.get(shape, []), strict=True)
        if not (parameters and all(minimum <= parameter <= maximum for parameter, (minimum, maximum) in ranges)):
            raise ValueError
        return cls(shape, parameters)

    def __str__(self) -> str:
        return ":".join([Path(self.name).name, *(f"{parameter:g}" for parameter in self.parameters)])

    def compute_positions_mm(self, count: int) -> np.ndarray:
        """Return (detector, 2) positions as (depth, x) for ``count`` detectors. A table ignores ``count``."""
        if self.table_positions_mm:
            return np.array(self.table_positions_mm)
        if self.name == "linear":
            return np.column_stack([np.zeros(count), self.parameters[0] * (np.arange(count) - (count - 1) / 2)])
        if self.name == "ring":  # anticlockwise, starting on the right
            angles = np.linspace(0, 2 * np.pi, count, endpoint=False)
        else:  # clockwise over the top, starting on the left
            angles = np.pi / 2 + np.radians(self.parameters[1]) * np.linspace(0.5, -0.5, count)
        return self.parameters[0] * np.column_stack([-np.sin(angles), np.cos(angles)])


def is_probe_table(value: object) -> bool:
    """Return whether the ``--probe`` option's ``value`` is the path of a table, as opposed to a shape."""
    return Path(str(value)).suffix.lower() in (".csv", ".tsv", ".txt", ".xlsx")


def _read_positions(path: Path) -> tuple[tuple[float, ...], ...]:
    header, rows, _ = read_table(path, lambda names: names >= {*_POSITION_COLUMNS}, _TABLE_REMEDY)
    columns = [[*map(str.lower, header)].index(name) for name in _POSITION_COLUMNS]
    positions_mm = []
    for line_number, row in rows:
        try:
            positions_mm.append(tuple(float(row[column].replace(",", ".")) for column in columns))
        except (ValueError, IndexError) as error:
            raise InputError(f"{path}, line {line_number}: is not two numbers. {_TABLE_REMEDY}") from error
    if not (positions_mm and np.isfinite(positions_mm).all() and 1 <= np.ptp(positions_mm, axis=0).max() <= 2000):
        raise InputError(f"{path}: its positions do not span 1 to 2000 mm. Give them in millimetres.")
    return tuple(positions_mm)
