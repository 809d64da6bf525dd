"""Chromophore spectra and linear spectral unmixing."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cache, cached_property, lru_cache
from pathlib import Path

import numpy as np

from monai_pa.errors import InputError
from monai_pa.io import read_spectra
from monai_pa.measurement.tables import NO_WAVELENGTHS, TOO_FEW_WAVELENGTHS, is_result_column
from monai_pa.spectra import ABSORPTION_RANGE_NM, UNMIXING_RANGE_NM, get_absorption_per_cm, is_in_range

BUILT_IN_CHROMOPHORES = "hb", "hbo2", "fat", "water", "collagen", "melanin", "icg"
HAEMOGLOBIN_ABSORBERS = {"hb": "deoxyhaemoglobin", "hbo2": "oxyhaemoglobin"}
MIN_ICG_WAVELENGTH_NM = 660
# Above 1000 nm, water and fat dominate these, so a set with no other chromophore is limited to UNMIXING_RANGE_NM.
SHORT_WAVELENGTH_CHROMOPHORES = {"hb", "hbo2", "melanin", "icg"}
# Minimum distance of a unit spectrum from the span of the others. At this limit, a 1 % error can grow to 25 %.
MIN_SPECTRAL_INDEPENDENCE = 0.04


@dataclass(frozen=True)
class Chromophore:
    """A named spectrum: one ``absorption`` value, in any unit, for each of the ascending ``wavelengths_nm``."""

    name: str
    wavelengths_nm: tuple[float, ...] = field(repr=False, hash=False)
    absorption: tuple[float, ...] = field(repr=False, hash=False)


@dataclass(frozen=True, eq=False)
class Unmixer:
    """Unconstrained least-squares unmixing, so concentrations can be negative.

    Attributes:
        names: the outputs, as ``list_unmixed_names`` returns them.
        weights: float64, (output, channel). Unused channels have zero weight.
        used_wavelengths_nm: the wavelengths of the channels that are used.
    """

    names: tuple[str, ...]
    weights: np.ndarray
    used_wavelengths_nm: tuple[float, ...]

    @cached_property
    def matrix(self) -> np.ndarray:
        """``weights`` as float32, for whole images."""
        return self.weights.astype(np.float32)


@cache
def get_built_in_chromophore(name: str) -> Chromophore:
    """Return the chromophore ``name``, sampled every nanometre, in 1/cm (ICG has a peak of 1).

    Raises:
        InputError: if ``name`` is not in BUILT_IN_CHROMOPHORES.
    """
    if name not in BUILT_IN_CHROMOPHORES:
        choices = ", ".join(BUILT_IN_CHROMOPHORES)
        raise InputError(f"--chromophores: {name} is unknown. Choose from {choices}, or give a CSV file of spectra.")
    min_nm, max_nm = ABSORPTION_RANGE_NM
    wavelengths_nm = np.arange(MIN_ICG_WAVELENGTH_NM if name == "icg" else min_nm, max_nm + 1)
    absorption = get_absorption_per_cm(HAEMOGLOBIN_ABSORBERS.get(name, name), wavelengths_nm)
    return Chromophore(name, tuple(wavelengths_nm.tolist()), tuple(absorption.tolist()))


def get_haemoglobins() -> tuple[Chromophore, Chromophore]:
    return get_built_in_chromophore("hb"), get_built_in_chromophore("hbo2")


def parse_chromophores(option: str | Path | Iterable[str | Path]) -> tuple[Chromophore, ...]:
    """Parse built-in names and CSV paths, from an iterable or a comma-separated string."""
    if isinstance(option, str | Path):
        option = option.split(",") if isinstance(option, str) else [option]
    chromophores: list[Chromophore] = []
    for entry in filter(None, (str(entry).strip() for entry in option)):
        if Path(entry).suffix:
            chromophores += _read_chromophores(Path(entry).expanduser())
        else:
            chromophores.append(get_built_in_chromophore(entry.lower()))
    names = [chromophore.name for chromophore in chromophores]
    if duplicate := next((name for name in names if names.count(name) > 1), None):
        raise InputError(f"--chromophores: {duplicate} is listed twice. Remove one, or rename the CSV column.")
    if not chromophores:
        raise InputError("--chromophores: the list is empty. Give a list such as hb,hbo2,fat.")
    return tuple(chromophores)


def _read_chromophores(path: Path) -> list[Chromophore]:
    spectra = read_spectra(path)
    for name in spectra:
        if name not in BUILT_IN_CHROMOPHORES and (name == "thb" or is_result_column(name)):
            raise InputError(f"{path}: the results already use the name {name}. Rename that column.")
    return [Chromophore(name, *map(tuple, points.tolist())) for name, points in spectra.items()]


def list_unmixed_names(chromophores: Iterable[Chromophore]) -> tuple[str, ...]:
    """Return the chromophores' names, followed by ``thb_au`` if they include both haemoglobins."""
    names = tuple(chromophore.name for chromophore in chromophores)
    return (*names, "thb_au") if {"hb", "hbo2"} <= {*names} else names


@lru_cache(maxsize=8)
def build_unmixer(chromophores: tuple[Chromophore, ...], channels_nm: tuple[float, ...]) -> Unmixer | str:
    """Build an unmixer on the channels at which every spectrum is defined, or return the reason why none exists."""
    if not channels_nm:
        return NO_WAVELENGTHS
    names = [chromophore.name for chromophore in chromophores]
    min_nm = max(chromophore.wavelengths_nm[0] for chromophore in chromophores)
    max_nm = min(chromophore.wavelengths_nm[-1] for chromophore in chromophores)
    if {*names} <= SHORT_WAVELENGTH_CHROMOPHORES:
        max_nm = min(max_nm, UNMIXING_RANGE_NM[1])
    is_used = is_in_range(np.array(channels_nm, float), (min_nm, max_nm))
    used_nm = np.array(channels_nm, float)[is_used]
    if len(used_nm) < len(names):
        return TOO_FEW_WAVELENGTHS
    spectra = np.array([np.interp(used_nm, entry.wavelengths_nm, entry.absorption) for entry in chromophores])
    if not (norms := np.linalg.norm(spectra, axis=1)).all():
        return f"{names[norms.argmin()]} absorbs nothing at these wavelengths"
    unit_spectra = spectra / norms[:, None]  # makes the result independent of each spectrum's unit
    for index, name in reversed(list(enumerate(names))):  # reversed, because users list the haemoglobins first
        if _compute_independence(unit_spectra, index) < MIN_SPECTRAL_INDEPENDENCE:
            if {*names} == {"hb", "hbo2"}:
                return TOO_FEW_WAVELENGTHS  # one reason for the default pair, in the classes and in the vessels
            return f"wavelengths cannot separate {name} from {', '.join(names[:index] + names[index + 1 :])}"
    weights = np.zeros((len(names), len(channels_nm)))
    weights[:, is_used] = np.linalg.pinv(unit_spectra).T / norms[:, None]
    if "thb_au" in (output_names := list_unmixed_names(chromophores)):
        weights = np.vstack([weights, weights[names.index("hb")] + weights[names.index("hbo2")]])
    return Unmixer(output_names, weights, tuple(used_nm.tolist()))


def _compute_independence(unit_spectra: np.ndarray, index: int) -> float:
    """Return the residual norm of a least-squares fit of spectrum ``index`` by the other spectra."""
    spectrum, others = unit_spectra[index], np.delete(unit_spectra, index, axis=0).T
    return float(np.linalg.norm(spectrum - others @ np.linalg.lstsq(others, spectrum, rcond=None)[0]))
