"""Polygon ROIs drawn in a scanner's software, which are stored in ``Scan.details`` and in the sidecar."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from monai_pa.errors import InputError
from monai_pa.reconstruction import Grid
from monai_pa.scan import Scan

REGIONS_KEY = "drawn_regions"
SLICE_TOLERANCE_MM = 0.05  # stage positions this close are one slice; a stage's step is far larger


@dataclass(frozen=True, eq=False)
class Outline:
    """A polygon. Outlines with the same name are one ROI, drawn at different times.

    Attributes:
        vertices: (vertex, 2) as (depth, x), in mm for a recording and in pixels for a scan.
        time_indices: the zero-based indices of the recording's sweeps, or of the scan's frames, that it belongs to.
    """

    name: str
    vertices: np.ndarray
    time_indices: np.ndarray


def assign_outlines_to_frames(
    outlines: Sequence[Outline], grid: Grid, sweeps_by_frame: list[np.ndarray], stage_mm: np.ndarray | None
) -> dict[str, list[dict[str, Any]]]:
    """Return the entry for ``Scan.details``. For each ROI, a frame gets the outline nearest in time in its slice.

    Args:
        stage_mm: the position of the scanner's stage in each sweep.
    """
    frames_by_outline: dict[Outline, list[int]] = defaultdict(list)
    for frame, sweeps in enumerate(sweeps_by_frame if outlines else ()):
        candidates = [outline for outline in outlines if _is_in_slice(outline.time_indices, sweeps, stage_mm)]
        candidates.sort(key=lambda outline: -np.abs(outline.time_indices - sweeps.mean()).min())
        for outline in {outline.name: outline for outline in candidates}.values():  # the nearest is sorted last
            frames_by_outline[outline].append(frame)
    entries = []
    for outline in outlines:
        if frames := frames_by_outline.get(outline):
            z_px, x_px = ((outline.vertices - grid.origin_mm) / grid.spacing_mm).T.round(3).tolist()
            entries.append({"name": outline.name, "frames": frames, "x_px": x_px, "z_px": z_px})
    return {REGIONS_KEY: entries} if entries else {}


def _is_in_slice(outline_sweeps: np.ndarray, frame_sweeps: np.ndarray, stage_mm: np.ndarray | None) -> bool:
    if stage_mm is None or not len(outline_sweeps):
        return len(outline_sweeps) > 0
    return not np.abs(stage_mm[outline_sweeps, None] - stage_mm[frame_sweeps]).min() > SLICE_TOLERANCE_MM


def parse_outlines_mm(scan: Scan, grid: Grid) -> tuple[Outline, ...]:
    """Return the outlines in ``scan.details``, converted from pixels to mm on ``grid``."""
    outlines = _parse_outlines(scan)
    return tuple(replace(outline, vertices=outline.vertices * grid.spacing_mm + grid.origin_mm) for outline in outlines)


def _parse_outlines(scan: Scan) -> list[Outline]:
    try:
        return [_parse_outline(entry, scan.frame_count) for entry in scan.details.get(REGIONS_KEY) or ()]
    except (TypeError, ValueError, KeyError, AttributeError, IndexError) as error:
        raise InputError(
            f'{scan.id}: the "{REGIONS_KEY}" in its sidecar are invalid. Write them like [{{"name": "tumour", "x_px": '
            f'[10, 40, 25], "z_px": [30, 30, 50], "frames": [0]}}], with frames from 0 to {scan.frame_count - 1}.'
        ) from error


def _parse_outline(entry: Any, frame_count: int) -> Outline:
    corners = np.array([entry["z_px"], entry["x_px"]], float).T
    frames = np.array(entry.get("frames", range(frame_count)), int).ravel()
    is_polygon = corners.ndim == 2 and np.isfinite(corners).all()
    if not (entry["name"].strip() and is_polygon and ((frames >= 0) & (frames < frame_count)).all()):
        raise ValueError
    return Outline(entry["name"].strip(), corners, frames)


def rasterize_outlines(scan: Scan) -> dict[str, np.ndarray]:
    """Convert the ROIs in ``scan.details`` to masks.

    Returns:
        For each ROI name, a boolean (frame, depth, x) mask of the pixels whose centres are inside its polygons.

    Raises:
        InputError: if the entry is malformed.
    """
    masks: dict[str, np.ndarray] = {}
    for outline in _parse_outlines(scan):
        from matplotlib.path import Path

        mask = masks.setdefault(outline.name, np.zeros((scan.frame_count, *scan.shape), bool))
        if len(outline.vertices) > 2:
            bounds = [outline.vertices.min(axis=0), outline.vertices.max(axis=0) + 1]
            start, stop = np.clip(bounds, 0, scan.shape).astype(int)
            centres = np.indices(stop - start).reshape(2, -1).T + start
            rows, columns = centres[Path(outline.vertices).contains_points(centres)].T
            mask[outline.time_indices[:, None], rows, columns] = True
    return masks
