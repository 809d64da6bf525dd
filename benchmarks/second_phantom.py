"""Anatomy and optics for second_simulator.py. Lengths are in mm; arrays are (depth, x) or (depth, x, wavelength)."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.random import Generator
from scipy import linalg, ndimage

from monai_pa.spectra import get_absorption_per_cm

# Per site, the (min, max) in mm of the artery's radius, the tissue thickness above the artery, and the fat thickness.
SITES = {
    "forearm": ((0.9, 1.5), (2.0, 5.0), (1.0, 3.0)),
    "calf": ((0.7, 1.4), (4.0, 8.0), (2.0, 5.0)),
    "neck": ((2.4, 3.4), (6.0, 10.0), (1.0, 3.0)),
}
ABSORBERS = ("oxyhaemoglobin", "deoxyhaemoglobin", "water", "fat")
CELL_SIZE_MM, DEPTH_CELL_COUNT = 0.4, 56  # the grid of the diffusion solver
OUT_OF_PLANE_LOSS_PER_MM = 0.004


@dataclass(frozen=True)
class Subject:
    melanin: float  # melanosome volume fraction of the epidermis
    relative_fat_thickness: float  # 0 to 1, within the site's range
    venous_so2: float
    scattering_per_mm: float  # reduced scattering coefficient at 800 nm


@dataclass(frozen=True)
class Vessel:
    coverage: np.ndarray  # the blood fraction of each pixel
    so2: float
    is_artery: bool


class VesselEllipse(NamedTuple):
    x: float
    depth: float  # below the skin
    half_width: float
    half_height: float
    tilt: float  # in radians
    is_artery: bool


@dataclass(frozen=True)
class Phantom:
    pixel_mm: float
    x: np.ndarray  # (x,), 0 on the centre line
    z: np.ndarray  # (depth, 1)
    membrane_z: np.ndarray  # (x,), the depth of the membrane's centre
    skin_z: np.ndarray  # (x,), the depth of the epidermis
    coupling: np.ndarray  # (x,), 1 in acoustic contact and 0 over air
    fat: np.ndarray
    muscle: np.ndarray
    fascia_depth: np.ndarray  # (x,), below the skin
    vessels: list[Vessel]
    hairs: np.ndarray

    @property
    def depth_below_skin(self) -> np.ndarray:
        return self.z - self.skin_z

    @property
    def blood(self) -> np.ndarray:
        return sum(vessel.coverage for vessel in self.vessels)


def sample_random_field(rng: Generator, shape: tuple[int, ...], sigma_px: float | tuple[float, float]) -> np.ndarray:
    """Return Gaussian-filtered white noise with zero mean and unit variance."""
    field = ndimage.gaussian_filter(rng.standard_normal(shape), sigma_px)
    return (field - field.mean()) / field.std()


def evaluate_gaussian(distance: np.ndarray, fwhm: float | np.ndarray) -> np.ndarray:
    """Return a Gaussian of height 1 whose full width at half maximum is ``fwhm``."""
    return np.exp(-np.minimum(2.773 * (distance / fwhm) ** 2, 40))


def evaluate_ramp(distance: np.ndarray, width: float) -> np.ndarray:
    """Return a linear transition from 0 to 1 over ``width``, centred on ``distance == 0``."""
    return np.clip(0.5 + distance / width, 0, 1)


def sample_vessel_ellipses(rng: Generator, site: str, fat_mm: float, half_field_mm: float) -> list[VesselEllipse]:
    uniform, ellipses = rng.uniform, []
    radius, artery_x = uniform(*SITES[site][0]), uniform(-0.45, 0.45) * half_field_mm
    artery_depth = radius + max(uniform(*SITES[site][1]), fat_mm + 0.6)
    ellipses.append(VesselEllipse(artery_x, artery_depth, radius, radius * uniform(0.85, 1), 0, True))
    if site == "neck":  # the jugular vein, flattened by the probe
        half_width, side = uniform(3, 5), rng.choice([-1, 1])
        x, depth = artery_x + side * (0.8 * radius + half_width), artery_depth - uniform(1, 2.5)
        ellipses.append(VesselEllipse(x, depth, half_width, uniform(1, 2.2), side * uniform(0, 0.3), False))
    else:  # companion veins
        for side in (-1, 1):
            half_width = radius * uniform(0.55, 1.1)
            x, depth = artery_x + side * (radius + half_width), artery_depth + uniform(-0.4, 0.4)
            ellipses.append(VesselEllipse(x, depth, half_width, half_width * uniform(0.55, 0.9), 0, False))
    for _ in range(rng.integers(0, 3)):  # subcutaneous veins
        half_height = uniform(0.35, 1)
        x, depth = uniform(-0.8, 0.8) * half_field_mm, 1 + half_height + uniform(0, fat_mm)
        ellipses.append(VesselEllipse(x, depth, half_height * uniform(1.1, 2), half_height, uniform(-0.2, 0.2), False))
    for _ in range(rng.integers(3, 9)):  # small vessels
        half_height, is_artery = uniform(0.12, 0.45), rng.random() < 0.3
        x, depth = uniform(-0.9, 0.9) * half_field_mm, 1.3 + rng.gamma(1.6, 2)
        half_width = half_height * uniform(1, 1.6)
        ellipses.append(VesselEllipse(x, depth, half_width, half_height, uniform(-0.5, 0.5), is_artery))
    for _ in range(rng.poisson(0.6)):  # vessels in longitudinal section
        x, depth = uniform(-0.6, 0.6) * half_field_mm, uniform(2.5, 7)
        half_width, half_height = uniform(2.5, 7), uniform(0.28, 0.6)
        ellipses.append(VesselEllipse(x, depth, half_width, half_height, uniform(-0.17, 0.17), rng.random() < 0.25))
    return ellipses


def make_phantom(
    rng: Generator,
    subject: Subject,
    site: str,
    shape: tuple[int, int],
    pixel_mm: float,
    *,
    membrane_mm: float,
    gap_mm: float,
    sag_mm: float,
) -> Phantom:
    """``gap_mm`` spans from the membrane's centre to the epidermis. ``sag_mm`` is the skin's extra depth at an edge."""
    uniform = rng.uniform
    x, z = (np.arange(shape[1]) - (shape[1] - 1) / 2) * pixel_mm, (np.arange(shape[0])[:, None] + 0.5) * pixel_mm
    half_field_mm = x[-1]
    sag = sag_mm * (x / half_field_mm - uniform(-0.2, 0.2)) ** 2
    membrane_z = membrane_mm + uniform(0.55, 0.9) * sag + (uniform(-0.02, 0.02) * (1 + sag_mm / 2)) * x
    roughness = 0.04 * gap_mm * sample_random_field(rng, x.shape, 2 / pixel_mm)
    skin_z = np.maximum(membrane_z, membrane_mm + sag) + gap_mm + roughness
    coupling = np.ones_like(x)
    for side in (-1, 1):
        if rng.random() < 0.2:
            coupling *= evaluate_ramp(half_field_mm * uniform(0.6, 0.9) - side * x, 1.0)
    depth = z - skin_z
    dermis_mm = uniform(1, 1.4)
    fat_mm = np.interp(subject.relative_fat_thickness, (0, 1), SITES[site][2]) * uniform(0.8, 1.2)
    fascia_depth = dermis_mm + fat_mm * np.exp(0.2 * sample_random_field(rng, x.shape, 4 / pixel_mm))
    muscle = evaluate_ramp(depth - fascia_depth, pixel_mm)
    fat = evaluate_ramp(depth - dermis_mm, pixel_mm) * (1 - muscle)

    vessels, blood = [], np.zeros(shape)
    for index, ellipse in enumerate(sample_vessel_ellipses(rng, site, fat_mm, half_field_mm)):
        dx, dz = x - ellipse.x, z - np.interp(ellipse.x, x, skin_z) - ellipse.depth
        tilt = ellipse.tilt + np.interp(ellipse.x, x, np.gradient(skin_z, x))
        major, minor = dx * np.cos(tilt) + dz * np.sin(tilt), dz * np.cos(tilt) - dx * np.sin(tilt)
        if not ellipse.is_artery:
            minor += 0.15 * ellipse.half_height * np.sin(major / ellipse.half_width * uniform(1, 3) + uniform(0, 6.3))
        relative_radius = np.hypot(major / ellipse.half_width, minor / ellipse.half_height)
        coverage = evaluate_ramp((1 - relative_radius) * ellipse.half_height, pixel_mm) * (depth > 0.6)
        if (coverage > 0.5).any() and (index < 2 or (coverage * blood).sum() < 0.05 * coverage.sum()):
            if ellipse.is_artery:
                so2 = uniform(0.95, 0.995)
            else:
                so2 = np.clip(subject.venous_so2 + rng.normal(0, 0.06), 0.35, 0.9)
            vessels.append(Vessel(coverage * (1 - blood), float(so2), bool(ellipse.is_artery)))
            blood += vessels[-1].coverage

    hairs = np.zeros(shape)
    for hair_x in uniform(-half_field_mm, half_field_mm, rng.poisson(0.5 if site == "neck" else 1.3)):
        lateral_profile = uniform(0.3, 1) * evaluate_gaussian(x - hair_x, uniform(0.2, 0.35))
        hairs += lateral_profile * evaluate_gaussian(depth + uniform(0, 0.3), 0.22)
    return Phantom(pixel_mm, x, z, membrane_z, skin_z, coupling, fat, muscle, fascia_depth, vessels, hairs)


def sample_absorber_fractions(rng: Generator, phantom: Phantom, subject: Subject) -> np.ndarray:
    """Return the volume fractions of ``ABSORBERS`` on the last axis. Myoglobin is counted as blood."""
    uniform, fat, muscle = rng.uniform, phantom.fat, phantom.muscle
    dermis = evaluate_ramp(phantom.depth_below_skin, phantom.pixel_mm) * (1 - fat - muscle)
    texture = np.exp(sample_random_field(rng, fat.shape, 0.35 / phantom.pixel_mm))
    blood = uniform(0.008, 0.025) * dermis + 0.006 * fat * texture**0.7 + uniform(0.05, 0.09) * muscle * texture**0.15
    so2 = 0.85 * fat + (1 - fat) * (subject.venous_so2 + uniform(-0.08, 0.08))
    fractions = np.stack([blood * so2, blood * (1 - so2), 0.65 * dermis + 0.2 * fat + 0.75 * muscle, 0.7 * fat], -1)
    fractions *= 1 - phantom.blood[..., None]
    haemoglobin = uniform(0.8, 1.1)  # relative to 150 g/L
    for vessel in phantom.vessels:
        inside, composition = vessel.coverage > 0, [haemoglobin * vessel.so2, haemoglobin * (1 - vessel.so2), 0.8, 0]
        fractions[inside] += vessel.coverage[inside, None] * composition
    return fractions


def solve_diffusion(absorption: np.ndarray, scattering: np.ndarray, source: np.ndarray) -> np.ndarray:
    """Solve the diffusion equation by finite volumes on (x, depth) cells. Light escapes only through the skin."""
    conductance = 1 / (3 * (absorption + scattering) * CELL_SIZE_MM**2)
    axial, lateral = np.zeros((2, *absorption.shape))  # the conductance to the next cell in depth and in x
    axial[:, :-1] = 2 / (1 / conductance[:, 1:] + 1 / conductance[:, :-1])
    lateral[:-1] = 2 / (1 / conductance[1:] + 1 / conductance[:-1])
    diagonal = absorption + axial + lateral + np.roll(axial, 1, 1) + np.roll(lateral, 1, 0)
    diagonal[:, 0] += 0.3 / CELL_SIZE_MM  # a Robin boundary, nearly index-matched
    bands = np.zeros((DEPTH_CELL_COUNT + 1, absorption.size), order="F")
    bands[0], bands[1], bands[-1] = diagonal.ravel(), -axial.ravel(), -lateral.ravel()
    fluence = linalg.solveh_banded(bands, source.ravel(), overwrite_ab=True, lower=True, check_finite=False)
    return fluence.reshape(absorption.shape)


def simulate_initial_pressure(
    rng: Generator, phantom: Phantom, subject: Subject, wavelengths_nm: np.ndarray, beam_mm: float
) -> np.ndarray:
    """Return absorption times fluence. Diffusion is solved in the image plane, on a grid that flattens the skin."""
    x, depth, pixel_mm = phantom.x, phantom.depth_below_skin, phantom.pixel_mm
    spectra = np.stack([get_absorption_per_cm(name, wavelengths_nm) for name in ABSORBERS]) / 10
    melanosome_per_mm = get_absorption_per_cm("melanin", wavelengths_nm) / 10
    fractions = sample_absorber_fractions(rng, phantom, subject)
    melanin_mm = subject.melanin * rng.uniform(0.05, 0.07)
    melanin_mm *= np.exp(0.12 * sample_random_field(rng, x.shape, 0.7 / pixel_mm))

    columns = np.arange(0, len(x) + CELL_SIZE_MM / pixel_mm, CELL_SIZE_MM / pixel_mm)
    cell_x, cell_depth = x[0] + columns * pixel_mm, (np.arange(DEPTH_CELL_COUNT) + 0.5) * CELL_SIZE_MM
    rows = (np.interp(cell_x, x, phantom.skin_z)[:, None] + cell_depth) / pixel_mm - 0.5
    coordinates = np.broadcast_arrays(rows, columns[:, None])
    relative_scattering = 1.5 - 0.4 * phantom.fat - 0.85 * phantom.muscle
    relative_scattering += (1.1 - relative_scattering) * phantom.blood
    maps = np.moveaxis(ndimage.gaussian_filter(np.dstack([fractions, relative_scattering]), (0.6, 0.6, 0)), -1, 0)
    cells = np.stack([ndimage.map_coordinates(image, coordinates, order=1, mode="nearest") for image in maps], -1)
    absorption = cells[..., :4] @ spectra + OUT_OF_PLANE_LOSS_PER_MM
    scattering = cells[..., 4:] * subject.scattering_per_mm * (wavelengths_nm / 800) ** -rng.uniform(0.8, 1.4)
    # Light crosses the epidermis obliquely and more than once, so the path length is twice its thickness.
    optical_depth = np.interp(cell_x, x, melanin_mm)[:, None] * melanosome_per_mm
    beam = evaluate_gaussian(cell_x - rng.uniform(-2, 2), beam_mm)
    source = (beam[:, None] * np.exp(-2 * optical_depth))[:, None] * np.exp(-cell_depth / 0.7)[:, None]
    fluence = np.stack(
        [solve_diffusion(absorption[..., i], scattering[..., i], source[..., i]) for i in range(len(wavelengths_nm))],
        -1,
    )

    # Interpolate the log fluence to the pixels. Below the grid, it is extrapolated linearly.
    log_fluence = np.log(fluence).astype(np.float32)
    column, weight = np.divmod((x - x[0]) / CELL_SIZE_MM, 1)
    column, weight = column.astype(int), weight[:, None, None].astype(np.float32)
    log_fluence = log_fluence[column] * (1 - weight) + log_fluence[column + 1] * weight
    row = np.maximum(depth / CELL_SIZE_MM - 0.5, 0)
    upper_row, x_indices = np.minimum(row.astype(int), DEPTH_CELL_COUNT - 8), np.arange(len(x))
    weight = (row - upper_row)[..., None].astype(np.float32)
    pressure = np.exp(log_fluence[x_indices, upper_row] * (1 - weight) + log_fluence[x_indices, upper_row + 1] * weight)
    pressure *= fractions.astype(np.float32) @ spectra.astype(np.float32)

    epidermis_fluence = np.exp(log_fluence[:, 0] + melanin_mm[:, None] * melanosome_per_mm)  # at its centre
    epidermis = evaluate_gaussian(depth, 1.3 * pixel_mm)
    melanin = epidermis / epidermis.sum(0) * melanin_mm / pixel_mm + 0.2 * phantom.hairs
    near_skin = np.abs(depth) < 1
    pressure[near_skin] += melanin[near_skin][:, None] * melanosome_per_mm * epidermis_fluence[np.nonzero(near_skin)[1]]
    pressure *= phantom.coupling[:, None].astype(np.float32)
    # The membrane absorbs only at the C-H overtone near 930 nm.
    near_membrane = np.abs(phantom.z - phantom.membrane_z) < 1
    membrane = evaluate_gaussian(phantom.z - phantom.membrane_z, 0.4) * np.interp(x, cell_x, beam)
    membrane_spectrum = 0.02 * evaluate_gaussian(wavelengths_nm - 925, 45) + 0.001
    pressure[near_membrane] += membrane[near_membrane][:, None] * membrane_spectrum
    return pressure
