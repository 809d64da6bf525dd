"""Artifacts of scanners and export software that the forward models omit. Each has its own probability."""

from dataclasses import replace

import numpy as np
from numpy.random import Generator
from scipy.ndimage import convolve1d, gaussian_filter

from monai_pa import labels
from monai_pa.scan import Scan
from monai_pa.simulation.sampling import keep_or_zero, sample_key, sample_smooth_noise


def apply_artifacts(rng: Generator, scan: Scan) -> Scan:
    """Add PA and US artifacts to a labelled single-frame scan whose US is in decibels."""
    assert scan.pa is not None and scan.us is not None and scan.label is not None and scan.wavelengths_nm
    pa = apply_pa_artifacts(rng, _add_pa_clutter(rng, scan.pa[0], scan.label[0]), scan.wavelengths_nm)
    return replace(scan, pa=pa[None], us=apply_us_artifacts(rng, scan.us[0], scan.label[0])[None])


def apply_pa_artifacts(rng: Generator, pa: np.ndarray, wavelengths_nm: tuple[float, ...]) -> np.ndarray:
    """Apply random pulse-energy errors, speckle, a lateral shift, and rectification or thresholding.

    Args:
        pa: a (wavelength, depth, x) image at ``wavelengths_nm``.

    Returns:
        A new float32 image of the same shape.
    """
    is_signed, width = pa.min() < 0, pa.shape[2]
    pa = pa * _sample_pulse_energy_errors(rng, np.array(wavelengths_nm))[:, None, None]
    if rng.random() < 0.2:  # speckle
        pa = pa * np.exp(rng.uniform(0.05, 0.35) * sample_smooth_noise(rng, pa.shape[1:], rng.uniform(0.4, 1.5)))
    if rng.random() < 0.2:  # lateral misregistration of PA and US
        pa = pa[..., (np.arange(width) + rng.choice((-1, 1))).clip(0, width - 1)]
    if is_signed and rng.random() < 0.25:
        pa = np.abs(pa)
    elif not is_signed and rng.random() < 0.12:  # thresholding by the vendor's software
        pa = np.maximum(pa - np.quantile(pa[0], rng.uniform(0.05, 0.4)), 0)
    return pa.astype(np.float32)


def apply_us_artifacts(rng: Generator, us_db: np.ndarray, label: np.ndarray) -> np.ndarray:
    """Add random shadows, blur and clutter.

    Args:
        us_db, label: a (depth, x) image in decibels, and its protocol label values.

    Returns:
        A (depth, x) float32 image in a random unit, as from ``apply_us_display_mapping``.
    """
    us_db = _add_us_clutter(rng, _blur_us(rng, _add_shadows(rng, us_db, label)), label)
    return apply_us_display_mapping(rng, us_db).astype(np.float32)


def apply_us_display_mapping(rng: Generator, us_db: np.ndarray) -> np.ndarray:
    """Return ``us_db`` in a random unit: decibels, amplitudes, or 8-bit levels with a random window and gamma."""
    unit = sample_key(rng, {"decibels": 0.5, "8-bit": 0.43, "amplitude": 0.07})
    if unit == "decibels":
        return us_db
    if unit == "amplitude":
        return 10 ** (us_db / rng.uniform(20, 40))
    max_db = np.quantile(us_db, 0.995) + rng.uniform(-5, 10)
    normalised = np.interp(us_db, (max_db - rng.uniform(40, 80), max_db), (0, 1))
    return np.rint(255 * normalised ** np.exp(rng.uniform(-0.2, 0.6)))


def _add_pa_clutter(rng: Generator, pa: np.ndarray, label: np.ndarray) -> np.ndarray:
    """Add arc artifacts and reflections of the skin's signal, both with the skin's spectrum."""
    if not (is_skin := label == labels.SKIN).any():
        return pa
    height, width = label.shape
    rows, columns = np.ogrid[:height, :width]
    pattern = np.zeros(label.shape)
    arc_count = rng.integers(3, 25)
    for _ in range(arc_count if rng.random() < 0.35 else 0):
        radius, row, column = rng.uniform(60, 400), rng.uniform(0, 0.7 * height), rng.uniform(0, width)
        distance_px = np.hypot(rows - row + rng.choice((-1, 1)) * radius, columns - column) - radius
        envelope = np.exp(-(((columns - column - rng.normal(0, 40)) / rng.uniform(15, 90)) ** 2))
        pattern += rng.exponential(0.04) * envelope * np.exp(-((distance_px / 2) ** 2)) * np.cos(distance_px * 1.2)
    if rng.random() < 0.4:
        depth_px = np.cumsum(np.isin(label, (labels.TISSUE, labels.ARTERY, labels.VEIN)), axis=0).astype(int)
        decay = (depth_px > 0) * np.exp(-depth_px / rng.uniform(8, 50))
        pattern += rng.uniform(0.01, 0.08) * decay * sample_smooth_noise(rng, label.shape, (0.8, rng.uniform(1.5, 8)))
    return pa + np.abs(pa[:, is_skin]).mean(axis=1)[:, None, None] * (pattern if pa.min() < 0 else np.abs(pattern))


def _sample_pulse_energy_errors(rng: Generator, wavelengths_nm: np.ndarray) -> np.ndarray:
    """Return the gain at each wavelength that remains after an imperfect pulse-energy correction."""
    position = np.minimum((wavelengths_nm - 825) / 150, 1.5)
    slope, curvature = keep_or_zero(rng, rng.normal(0, 0.15, 2), 0.6)
    jitter = rng.normal(0, rng.uniform(0, 0.04), len(position))
    return np.exp(slope * position + curvature * position**2 + jitter).astype(np.float32)


def _add_shadows(rng: Generator, us_db: np.ndarray, label: np.ndarray) -> np.ndarray:
    (height, width), tissue, blood = label.shape, label == labels.TISSUE, np.isin(label, (labels.ARTERY, labels.VEIN))
    if rng.random() < 0.15:  # bone: a bright arc above an acoustic shadow
        x = (np.arange(width) - rng.uniform(0, width)) / rng.uniform(25, 70)
        depth_px = np.cumsum(tissue | blood, axis=0) - rng.uniform(0.25, 0.7) * height - rng.uniform(5, 30) * x**2
        bone_db = rng.uniform(8, 18) * np.exp(-((depth_px / 2) ** 2)) - rng.uniform(8, 25) * (depth_px / 10).clip(0, 1)
        us_db = us_db + bone_db * np.exp(-(x**6)) * tissue
    if rng.random() < 0.3:  # bright vessel walls, and posterior enhancement
        walls = np.abs(np.gradient(gaussian_filter(blood.astype(np.float32), 1.2), axis=0))
        enhancement = gaussian_filter(np.cumsum(blood, axis=0).clip(0, 20) / 20, 2)
        us_db = us_db + (rng.uniform(0, 30) * walls + rng.uniform(0, 5) * enhancement) * tissue
    return us_db


def _blur_us(rng: Generator, us_db: np.ndarray) -> np.ndarray:
    power = 10 ** (us_db / 10)
    if rng.random() < 0.4:  # ringing of a long pulse
        lags_px = np.arange(-24, 25)
        kernel = np.exp(-np.abs(lags_px) / rng.uniform(1.5, 5)) * np.cos(np.pi * lags_px / rng.uniform(2.2, 5)) ** 2
        power = power + rng.uniform(0.02, 0.35) * convolve1d(power, kernel / kernel.sum(), axis=0)
    if rng.random() < 0.5:  # defocus toward the sides
        edge_weight = np.abs(np.linspace(-1, 1, power.shape[1])) ** rng.uniform(2, 5)
        power = power + edge_weight * (gaussian_filter(power, (rng.uniform(0.7, 2.5), rng.uniform(1, 4))) - power)
    return 10 * np.log10(power)


def _add_us_clutter(rng: Generator, us_db: np.ndarray, label: np.ndarray) -> np.ndarray:
    height, width = us_db.shape
    z, x = np.linspace(0, 1, height)[:, None], np.linspace(-1, 1, width)
    fluid = gaussian_filter((label == labels.WATER).astype(np.float32), 3)
    if rng.random() < 0.3:  # a dark fan- or dome-shaped region in bright fluid
        depth = z / max(fluid.mean(), 0.05)
        edge_distance = np.abs(x) - rng.uniform(0.1, 0.7) - rng.uniform(-0.3, 0.6) * depth ** rng.uniform(0.4, 1.5)
        fan = np.tanh(edge_distance / rng.uniform(0.03, 0.25)) - rng.uniform(0, 1)
        us_db = us_db + rng.uniform(2, 8) * fan * fluid * np.clip(3 * (1 - depth), 0, 1)
    if rng.random() < 0.25:  # ghost echoes of the bright interfaces
        ghost_echoes = sample_smooth_noise(rng, us_db.shape, (rng.uniform(0.7, 2), rng.uniform(6, 30)))
        us_db = us_db + rng.uniform(2, 7) * np.maximum(ghost_echoes - 0.8, 0)
    if rng.random() < 0.3:  # the sides and corners lie outside the beam
        us_db = us_db - rng.uniform(0, 16) * np.abs(x) ** rng.uniform(2, 6) * (z + rng.uniform(0, 0.6))
    if rng.random() < 0.6:  # speckle is coarser in the fluid than in tissue
        speckle = sample_smooth_noise(rng, us_db.shape, (rng.uniform(0.7, 2), rng.uniform(1.5, 4)))
        us_db = us_db + rng.uniform(1, 6) * speckle * fluid
    if rng.random() < 0.5:  # non-uniform gain
        us_db = us_db + rng.uniform(0, 3) * sample_smooth_noise(rng, (height, 1), (20, 0))
        us_db = us_db + rng.uniform(0, 2) * sample_smooth_noise(rng, (1, width), (0, rng.uniform(3, 20)))
    if rng.random() < 0.25:  # a bright strip along one border
        strip = np.exp(-((np.arange(width) / rng.uniform(1, 8)) ** 4))[:: rng.choice((-1, 1))]
        strip_db = np.median(us_db[label == labels.TISSUE]) + rng.uniform(0, 22) + rng.normal(0, 3, us_db.shape)
        us_db = us_db + strip * np.maximum(strip_db - us_db, 0)
    if rng.random() < 0.5:  # upsampling from coarser pixels, or filtering
        us_db = gaussian_filter(us_db, rng.uniform(0.3, 0.9, 2))
    return us_db
