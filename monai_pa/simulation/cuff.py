"""A time series of a forearm during cuff occlusion, with ground truth for vessel tracking and sO2."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.random import Generator

from monai_pa.scan import Scan
from monai_pa.simulation.anatomy import SITES, Anatomy, Ellipse, Subject, Vessel, sample_anatomy
from monai_pa.simulation.settings import Scanner
from monai_pa.simulation.synthesis import add_fat_and_muscle, simulate_scan

DURATION_S = 300.0
OCCLUSION_INTERVAL = (0.2, 0.7)  # as fractions of DURATION_S
MAX_DESATURATION = 0.4  # relative drop in sO2 at the end of the occlusion


@dataclass(frozen=True, eq=False)
class CuffSeries:
    scan: Scan  # has frame times, and labels that distinguish fat from muscle
    vessel_map: np.ndarray  # (frame, depth, x): the true region of each vessel, numbered from 1
    so2: np.ndarray  # (frame, vessel)


def simulate_cuff(
    frames: int = 30, *, seed: int = 0, drift_mm: float = 0.3, scanner: Scanner | None = None
) -> CuffSeries:
    """Simulate an occlusion under constant illumination: all blood desaturates, and half of the veins collapse.

    Args:
        frames: number of frames, evenly spaced over 300 s.
        seed: determines the subject, the anatomy and the noise.
        drift_mm: standard deviation of the probe's lateral displacement between consecutive frames.
        scanner: defaults to the paper's scanner.

    Returns:
        The scan, with the true region and sO2 of each vessel in each frame.
    """
    scanner, rng = scanner or Scanner(), np.random.default_rng(seed)
    baseline = sample_anatomy(rng, Subject.from_rng(rng), SITES["forearm"], scanner)
    is_collapsible = [not vessel.is_artery and rng.random() < 0.5 for vessel in baseline.vessels]
    progress = np.linspace(0, 1, frames)
    (start, end), offsets_mm = OCCLUSION_INTERVAL, rng.normal(0, drift_mm, frames).cumsum()
    so2_scales = 1 - MAX_DESATURATION * np.interp(progress, (start, end, end + 0.1), (0, 1, 0))
    vein_height_scales = np.interp(progress, (start, start + 0.2, end, end + 0.1), (1, 0, 0, 1))
    scans, vessel_map = [], np.zeros((frames, *scanner.shape), np.uint8)
    for frame in range(frames):
        height_scales = np.where(is_collapsible, vein_height_scales[frame], 1)
        anatomy = _deform_anatomy(rng, baseline, offsets_mm[frame], so2_scales[frame], height_scales)
        open_vessels = tuple(vessel for vessel in anatomy.vessels if vessel.outline.radii_mm[0])
        optics_rng = np.random.default_rng([seed, 1])
        scan = simulate_scan(rng, "cuff", replace(anatomy, vessels=open_vessels), scanner, optics_rng)
        assert scan.label is not None
        scans.append(replace(scan, label=add_fat_and_muscle(scan.label, anatomy, scanner)))
        for vessel_id, vessel in enumerate(anatomy.vessels, 1):
            if vessel in open_vessels:
                roi, radius = vessel.outline.compute_radius_map(scanner.make_grid())
                vessel_map[frame][roi][radius <= 1] = vessel_id
    pa, us, label = (np.concatenate([getattr(scan, role) for scan in scans]) for role in ("pa", "us", "label"))
    details = {**scans[0].details, "times_s": (DURATION_S * progress).round(3).tolist()}
    so2 = np.outer(so2_scales, [vessel.so2 for vessel in baseline.vessels])
    return CuffSeries(replace(scans[0], pa=pa, us=us, label=label, details=details), vessel_map, so2)


def _deform_anatomy(
    rng: Generator, baseline: Anatomy, offset_mm: float, so2_scale: float, height_scales: np.ndarray
) -> Anatomy:
    """Shift the structures along the skin's curve, with a jitter of SD 0.05 mm, and scale vessel heights and sO2."""

    def move_outline(outline: Ellipse, height_scale: float = 1) -> Ellipse:
        x_mm = outline.x_mm + offset_mm + rng.normal(0, 0.05)
        old_skin_mm, new_skin_mm = (baseline.interpolate_depth_mm(baseline.skin_mm, x) for x in (outline.x_mm, x_mm))
        depth_mm = outline.depth_mm + (new_skin_mm - old_skin_mm + rng.normal(0, 0.05))
        return Ellipse(depth_mm, x_mm, (outline.radii_mm[0] * height_scale, outline.radii_mm[1]), outline.angle)

    return replace(
        baseline,
        subject=replace(baseline.subject, venous_so2=baseline.subject.venous_so2 * so2_scale),
        vessels=tuple(
            Vessel(move_outline(vessel.outline, height_scale), vessel.so2 * so2_scale, vessel.is_artery)
            for vessel, height_scale in zip(baseline.vessels, height_scales.tolist(), strict=True)
        ),
        hypoechoic_patches=tuple(map(move_outline, baseline.hypoechoic_patches)),
    )
