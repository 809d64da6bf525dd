"""Synthesis of one scan from an anatomy: its images, its labels and its true sO2."""

from dataclasses import replace

import numpy as np
from numpy.random import Generator

from monai_pa import labels
from monai_pa.reconstruction import Grid
from monai_pa.scan import Scan
from monai_pa.simulation.acoustics import apply_aperture_filter, simulate_arc_image
from monai_pa.simulation.anatomy import FASCIA_THICKNESS_MM, Anatomy, Ellipse
from monai_pa.simulation.optics import compute_initial_pressure
from monai_pa.simulation.sampling import downsample_by_mean, sample_smooth_noise
from monai_pa.simulation.settings import OVERSAMPLING, Scanner
from monai_pa.simulation.ultrasound import simulate_ultrasound

MIN_VESSEL_SIZE_PX = 3  # along both axes, as in the paper's appendix


def simulate_scan(
    rng: Generator, scan_id: str, anatomy: Anatomy, scanner: Scanner, optics_rng: Generator | None = None
) -> Scan:
    """Simulate the images and labels of one scan.

    Args:
        anatomy: the result of ``sample_anatomy`` for the same ``scanner``.
        optics_rng: replaces ``rng`` in the optical model, so that several scans can have equal optical properties.

    Returns:
        A scan with (1, wavelength, depth, x) PA, and (1, depth, x) US and protocol labels.
    """
    pressure = compute_initial_pressure(optics_rng or rng, anatomy, scanner)
    if scanner.aperture:
        pa = apply_aperture_filter(rng, downsample_by_mean(pressure, OVERSAMPLING), anatomy, scanner)
    else:
        pa = simulate_arc_image(rng, pressure, anatomy, scanner)
    return Scan(
        scan_id,
        pa=pa[None],
        us=simulate_ultrasound(rng, anatomy, scanner)[None],
        label=simulate_labels(rng, anatomy, pa, scanner)[None],
        wavelengths_nm=scanner.wavelengths_nm,
        spacing_mm=scanner.make_grid().spacing_mm,
        details={"simulated": True, "reconstruction": scanner.reconstruction},
    )


def simulate_labels(rng: Generator, anatomy: Anatomy, pa: np.ndarray, scanner: Scanner) -> np.ndarray:
    """Label ``anatomy`` by the paper's protocol, with the boundary errors of manual annotation.

    Args:
        pa: the (wavelength, depth, x) image on the scanner's grid. Vessels that are faint in it are not labelled.

    Returns:
        (depth, x) uint8 label values.
    """
    grid, pixel_mm = scanner.make_grid(), scanner.pixel_mm

    def sample_mask_below(surface_mm: np.ndarray) -> np.ndarray:
        error_mm = pixel_mm * (0.25 * sample_smooth_noise(rng, grid.x_mm.shape, 1.5 / pixel_mm) + rng.normal(0, 0.12))
        return grid.depth_mm[:, None] >= np.interp(grid.x_mm, anatomy.grid.x_mm, surface_mm) + error_mm

    label = np.full(grid.shape, labels.WATER, np.uint8)
    label[sample_mask_below(anatomy.membrane_mm)] = labels.MEMBRANE if any(scanner.membrane_mm) else labels.WATER
    is_below_membrane = sample_mask_below(anatomy.gel_mm)
    label[is_below_membrane] = labels.GEL if any(scanner.gel_mm) else labels.SKIN
    label[is_below_membrane & sample_mask_below(anatomy.skin_mm - 0.05)] = labels.SKIN
    label[sample_mask_below(anatomy.skin_mm + anatomy.subject.skin_line_mm)] = labels.TISSUE
    is_coupled = np.interp(grid.x_mm + rng.normal(0, 0.4), anatomy.grid.x_mm, anatomy.is_coupled) > 0.5
    label[is_below_membrane & ~is_coupled] = labels.ARTEFACT

    intensity = np.abs(pa).mean(axis=0)
    for vessel in anatomy.vessels:
        roi, radius = _perturb_outline(rng, vessel.outline).compute_radius_map(grid)
        radius = radius * (1 + 0.05 * sample_smooth_noise(rng, radius.shape, 3.0)) if radius.size else radius
        lumen = (radius <= 1) & (label[roi] == labels.TISSUE)
        if min(lumen.any(axis=0).sum(), lumen.any(axis=1).sum()) < MIN_VESSEL_SIZE_PX:
            continue
        background = np.median(intensity[roi[0]][lumen.any(axis=1)])
        if np.quantile(intensity[roi][lumen], 0.9) > scanner.visible_contrast * np.exp(rng.normal(0, 0.1)) * background:
            label[roi][lumen] = labels.ARTERY if vessel.is_artery else labels.VEIN
    return label


def _perturb_outline(rng: Generator, outline: Ellipse) -> Ellipse:
    radii_mm = tuple(np.array(outline.radii_mm) * np.exp(rng.normal(0, 0.06, 2)) + 0.04)  # blur enlarges a vessel
    dz_mm, dx_mm = rng.normal(0, 0.05, 2)
    return replace(outline, depth_mm=outline.depth_mm + dz_mm, x_mm=outline.x_mm + dx_mm, radii_mm=radii_mm)


def add_fat_and_muscle(label: np.ndarray, anatomy: Anatomy, scanner: Scanner) -> np.ndarray:
    """Split the tissue class into fat and muscle at the fascia's lower edge.

    Args:
        label: (..., depth, x) protocol label values on the scanner's grid.

    Returns:
        A new uint8 array of the same shape.
    """
    grid = scanner.make_grid()
    boundary_mm = np.interp(grid.x_mm, anatomy.grid.x_mm, anatomy.muscle_mm) + FASCIA_THICKNESS_MM
    subclasses = np.where(grid.depth_mm[:, None] >= boundary_mm, labels.MUSCLE, labels.FAT)
    return np.where(label == labels.TISSUE, subclasses, label).astype(np.uint8)


def render_true_so2(anatomy: Anatomy, grid: Grid) -> np.ndarray:
    """Render the ground truth for sO2 estimation.

    Returns:
        A (depth, x) map on ``grid``: sO2 from 0 to 1 inside every vessel, labelled or not, and 0 outside.
    """
    so2 = np.zeros(grid.shape, np.float32)
    for vessel in anatomy.vessels:
        roi, radius = vessel.outline.compute_radius_map(grid)
        so2[roi][radius <= 1] = vessel.so2
    return so2
