"""The PA image of a phantom, with the clutter of real scans, and the contrast of its vessels.

Pressures have shape (depth, x, wavelength) and images (wavelength, depth, x), both on the scanner's grid.
"""

from dataclasses import replace

import numpy as np
from numpy.random import Generator
from scipy import ndimage

from monai_pa.reconstruction import Grid
from monai_pa.simulation import (
    ARC_CENTRE_BELOW_MEMBRANE_MM,
    OVERSAMPLING,
    Anatomy,
    Scanner,
    apply_aperture_filter,
    compute_analytic_image,
    compute_initial_pressure,
    downsample_by_mean,
    make_detector_arc_mm,
    sample_log_uniform,
    sample_smooth_noise,
)
from tools.pretraining.phantoms import compute_skin_depth_mm
from tools.pretraining.scanners import ClutterSettings

BONE_REFLECTION_PROBABILITY = 0.3
# The layer around the skin line whose downgoing PA waves cause the reflection artifacts.
SURFACE_TOP_MM, SURFACE_BOTTOM_MM = -1.1, 0.35


def compute_pressure(rng: Generator, anatomy: Anatomy, scanner: Scanner) -> np.ndarray:
    return downsample_by_mean(compute_initial_pressure(rng, anatomy, scanner), OVERSAMPLING)


def simulate_cluttered_pa(
    rng: Generator, anatomy: Anatomy, masks: np.ndarray, scanner: Scanner, clutter: ClutterSettings, us_db: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the image, and the clutter-free pressure inside the (vessel, depth, x) ``masks``."""
    grid, skin_depth_mm = scanner.make_grid(), compute_skin_depth_mm(anatomy, scanner)
    pressure = compute_pressure(rng, anatomy, scanner)
    vessel_pressure = pressure * masks.any(axis=0)[..., None]
    surface_spectrum = np.median((pressure * (skin_depth_mm < SURFACE_BOTTOM_MM)[..., None]).max(axis=0), axis=0)

    reflections = simulate_skin_reflections(rng, pressure, us_db, skin_depth_mm)
    pressure += np.float32(clutter.reflection_gain) * reflections * anatomy.is_coupled[::OVERSAMPLING, None]
    if anatomy.vessels and rng.random() < BONE_REFLECTION_PROBABILITY:
        source_pressure = vessel_pressure * masks[0][..., None]
        if source_pressure.any():
            gain = np.float32(sample_log_uniform(rng, 0.04, 0.3))
            pressure += gain * _simulate_bone_reflection(rng, source_pressure, scanner.pixel_mm)
    sensitivity = np.exp(-((grid.x_mm / clutter.half_width_mm) ** 6)).astype(np.float32)
    pressure *= (1 - (1 - sensitivity) * np.exp(-skin_depth_mm.clip(0) / 12))[..., None]

    noise, streaks = _simulate_arc_artifacts(rng, pressure, skin_depth_mm, grid, clutter.detector_count)
    noise_spectra = clutter.noise_gain * np.median(surface_spectrum) * rng.normal(0, 0.7, (2, len(surface_spectrum)))
    pressure += noise @ noise_spectra.astype(np.float32)
    # Streaks are weaker below the skin, where they stem from detectors that see the surface at a grazing angle.
    streak_weights = np.where(skin_depth_mm < 0, 1, rng.uniform(0.1, 0.8))
    pressure += (clutter.streak_gain * streaks * streak_weights)[..., None] * surface_spectrum
    return apply_aperture_filter(rng, pressure, anatomy, scanner), vessel_pressure


def simulate_skin_reflections(
    rng: Generator, pressure: np.ndarray, us_db: np.ndarray, skin_depth_mm: np.ndarray
) -> np.ndarray:
    """Return the reflections of the skin's PA wave from the bright interfaces in ``us_db``, as a pressure.

    The wave travels down and up again, so each reflection appears at twice the depth of its interface. Reflections have
    the skin's spectrum, and the strongest also has its amplitude.
    """
    pixel_mm = float(skin_depth_mm[1, 0] - skin_depth_mm[0, 0])
    amplitude = 10 ** (ndimage.gaussian_filter(us_db, (0.4, rng.uniform(1.5, 4))) / rng.uniform(15, 30))
    ridges = np.maximum(amplitude - ndimage.gaussian_filter1d(amplitude, 2.5, axis=0), 0) * (skin_depth_mm > 0.6)
    ridges = np.minimum(ridges / (np.quantile(ridges[::2, ::4], 0.997) + 1e-9), 1.5)
    rows, columns = np.indices(us_db.shape)
    reflections = ndimage.map_coordinates(ridges, [rows - skin_depth_mm / pixel_mm / 2, columns], order=1)
    # An interface may invert the wave's polarity (even part), and a thin one gives a bipolar echo (odd part).
    even, odd = (sample_smooth_noise(rng, us_db.shape, (rng.uniform(1.5, 5), 30)) for _ in range(2))
    high_pass = reflections - rng.uniform(0.5, 1) * ndimage.gaussian_filter1d(reflections, 1.5, axis=0)
    reflections = 1.5 * (even + rng.uniform(0, 0.7)) * high_pass + 3 * odd * np.gradient(high_pass, axis=0)
    skin_spectra = (pressure * (np.abs(skin_depth_mm) < SURFACE_BOTTOM_MM)[..., None]).max(axis=0)
    decay = np.exp(-np.maximum(skin_depth_mm, 0) / rng.uniform(10, 40))
    return (reflections * decay).astype(np.float32)[..., None] * ndimage.gaussian_filter1d(skin_spectra, 10, axis=0)


def _simulate_bone_reflection(rng: Generator, vessel_pressure: np.ndarray, pixel_mm: float) -> np.ndarray:
    """Return a deeper, laterally shifted, rotated and blurred copy of one vessel's pressure, of equal amplitude."""
    source = vessel_pressure.sum(axis=2)
    centre_px = np.array(ndimage.center_of_mass(source))
    shift_px = np.array([rng.uniform(5, 12), rng.uniform(-9, 9)]) / pixel_mm
    angle = -0.8 * np.arctan2(shift_px[1], shift_px[0]) + rng.normal(0, 0.2)
    matrix = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]]) / [[1], [rng.uniform(1, 2.2)]]
    reflection = ndimage.affine_transform(source, matrix, centre_px - matrix @ (centre_px + shift_px), order=1)
    reflection = ndimage.gaussian_filter(reflection, rng.uniform(1, 2.5))
    reflection = reflection * np.exp(0.4 * sample_smooth_noise(rng, source.shape, (2, 6)))
    return reflection[..., None] * (vessel_pressure.sum(axis=(0, 1)) / vessel_pressure.sum())


def _simulate_arc_artifacts(
    rng: Generator, pressure: np.ndarray, skin_depth_mm: np.ndarray, grid: Grid, detector_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Backproject the traces of ``detector_count`` random detectors of an arc along circles of equal time of flight.

    Returns:
        Their noise with shape (depth, x, 2), and the surface's signal with shape (depth, x). Both have unit variance.
    """
    detectors_mm = make_detector_arc_mm(grid.depth_mm[0] - skin_depth_mm[0].mean() + ARC_CENTRE_BELOW_MEMBRANE_MM)
    is_surface = (skin_depth_mm > SURFACE_TOP_MM) & (skin_depth_mm < SURFACE_BOTTOM_MM)
    amplitudes = pressure[is_surface].sum(axis=1)
    noise, streaks = np.zeros((*grid.shape, 2), np.float32), np.zeros(grid.shape, np.float32)
    z_mm, x_mm = grid.depth_mm[:, None].astype(np.float32), grid.x_mm.astype(np.float32)
    for detector_z_mm, detector_x_mm in rng.choice(detectors_mm, detector_count).astype(np.float32):
        distance_mm = np.sqrt((z_mm - detector_z_mm) ** 2 + (x_mm - detector_x_mm) ** 2)
        sample_indices = (distance_mm * np.float32(2 / grid.spacing_mm[0])).astype(int)
        trace = np.bincount(sample_indices[is_surface], amplitudes, sample_indices.max() + 1)
        trace = ndimage.gaussian_filter1d(trace, 1.5) - ndimage.gaussian_filter1d(trace, 4)
        streaks += (rng.normal() * trace).astype(np.float32)[sample_indices]
        noise_traces = sample_smooth_noise(rng, (len(trace), 2), (rng.uniform(1, 5), 0))
        noise += (np.float32(rng.uniform(0.3, 1.5)) * noise_traces).take(sample_indices, axis=0)
    return noise / noise.std(), streaks / (streaks.std() + 1e-12)


def measure_contrasts(pa: np.ndarray, vessel_pressure: np.ndarray, masks: np.ndarray, scanner: Scanner) -> list[float]:
    """Return each vessel's 90th percentile over the RMS of its surroundings, at the best of three wavelengths."""
    assert scanner.aperture
    if not len(masks):
        return []
    channels, aperture = np.unique(np.linspace(0, len(pa) - 1, 3).astype(int)), replace(scanner.aperture, phase=0)
    vessel_image = np.abs(compute_analytic_image(vessel_pressure[..., channels], aperture, scanner.pixel_mm))
    background = pa[channels] - ndimage.uniform_filter(pa[channels], (1, 1, 31))
    is_near_vessel = ndimage.maximum_filter(masks.any(axis=0), 5)
    contrasts = []
    for mask in masks:
        surroundings = ndimage.maximum_filter(mask, (7, 61)) & ~is_near_vessel
        if not (mask.any() and surroundings.any()):
            contrasts.append(0.0)
            continue
        background_rms = np.sqrt(np.mean(background[:, surroundings] ** 2, axis=1)) + 1e-12
        contrasts.append(float((np.quantile(vessel_image[:, mask], 0.9, axis=1) / background_rms).max()))
    return contrasts
