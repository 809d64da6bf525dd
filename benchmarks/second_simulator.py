"""A simulator written independently of monai_pa.simulation, to measure how models transfer to unseen scanners.

    python benchmarks/second_simulator.py OUT --scanner clinical --subjects 10 --seed 2

Fluence comes from 2-D diffusion (second_phantom.py). The acoustic model is a limited-view, band-limited filter, with
streaks from mismatched elements, reflection clutter and noise. Ultrasound is a synthetic echogenicity map times
speckle. Scores on these scans are scores on a simulation, not on people. ``<id>_so2.nii.gz`` covers every vessel,
labelled or not.
"""

import argparse
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.random import Generator
from scipy import fft, ndimage, sparse, stats
from second_phantom import (
    SITES,
    Phantom,
    Subject,
    evaluate_gaussian,
    evaluate_ramp,
    make_phantom,
    sample_random_field,
    simulate_initial_pressure,
)

from monai_pa.io import save_scan, write_json, write_nifti
from monai_pa.scan import Scan

ARTERY, SKIN, TISSUE, MEMBRANE, GEL, WATER, ARTEFACT, VEIN = range(1, 9)
MELANIN_RANGE = (0.012, 0.24)
TRAINING_SUBJECT_COUNT = 4


@dataclass(frozen=True)
class Scanner:
    """``membrane_mm``, ``gap_mm`` and ``sag_mm`` are (min, max) ranges, sampled for each scan."""

    shape: tuple[int, int]
    pixel_mm: float
    wavelengths_nm: np.ndarray
    membrane_mm: tuple[float, float]
    gap_mm: tuple[float, float]
    sag_mm: tuple[float, float]
    beam_mm: float
    detection: str  # "envelope", "positive" or "signed"
    passband_per_mm: tuple[float, float]  # spatial frequencies; 1 per mm is 1.5 MHz
    half_view_degrees: float  # measured from the vertical
    noise_sd: float  # in units of absorption per mm at the incident fluence
    streak_gain: float
    depth_gain_per_mm: float  # the reconstruction's depth compensation
    pa_scale: float
    fluid_db: float
    has_ringing: bool = False
    has_uint8_us: bool = False


SCANNERS = {
    "tidy": Scanner(
        shape=(128, 256), pixel_mm=40 / 256, wavelengths_nm=np.arange(700, 951, 10.0),
        membrane_mm=(1.5, 3.5), gap_mm=(0.8, 1.6), sag_mm=(-0.3, 1.2), beam_mm=42,
        detection="envelope", passband_per_mm=(0.2, 2.4), half_view_degrees=60, noise_sd=0.0015, streak_gain=0.15,
        depth_gain_per_mm=0.04, pa_scale=4e3, fluid_db=-45,
    ),
    "clinical": Scanner(
        shape=(210, 210), pixel_mm=40 / 210, wavelengths_nm=np.arange(665, 990, 12.0),
        membrane_mm=(12.7, 13.8), gap_mm=(0.85, 1.15), sag_mm=(-0.4, 0.6), beam_mm=26,
        detection="positive", passband_per_mm=(0.008, 1.9), half_view_degrees=62, noise_sd=0.0025, streak_gain=0.2,
        depth_gain_per_mm=0.12, pa_scale=0.5, fluid_db=-30, has_ringing=True,
    ),
    "signed": Scanner(
        shape=(208, 250), pixel_mm=0.12, wavelengths_nm=np.arange(680, 921, 12.0),
        membrane_mm=(1.5, 5.5), gap_mm=(1.2, 3), sag_mm=(1.5, 5), beam_mm=36,
        detection="signed", passband_per_mm=(0.6, 2.8), half_view_degrees=70, noise_sd=0.006, streak_gain=0.4,
        depth_gain_per_mm=0.03, pa_scale=2e5, fluid_db=-33, has_uint8_us=True,
    ),
}  # fmt: skip


def sample_texture(rng: Generator, phantom: Phantom, sigma_mm: tuple[float, float]) -> np.ndarray:
    return sample_random_field(rng, phantom.fat.shape, (sigma_mm[0] / phantom.pixel_mm, sigma_mm[1] / phantom.pixel_mm))


def sample_speckle(rng: Generator, phantom: Phantom, sigma_mm: tuple[float, float]) -> np.ndarray:
    """Return a speckle intensity with mean 1: the mean square of an in-phase and a quadrature field."""
    return np.mean([sample_texture(rng, phantom, sigma_mm) ** 2 for _ in range(2)], axis=0)


def sample_echogenicity(rng: Generator, phantom: Phantom) -> np.ndarray:
    """Return the backscatter below the skin: texture, hypoechoic non-vessel patches, fascia, walls and lumens."""
    uniform, depth, blood, pixel_mm = rng.uniform, phantom.depth_below_skin, phantom.blood, phantom.pixel_mm
    level_db = -2 - uniform(1, 6) * phantom.fat - uniform(0, 4) * phantom.muscle
    level_db += 4 * sample_texture(rng, phantom, (0.25, 0.5))
    level_db -= 9 * evaluate_ramp(sample_texture(rng, phantom, (0.7, 1.3)) - 1.1, 0.8) * (phantom.fat + phantom.muscle)
    intensity = 10 ** (level_db / 10) + uniform(6, 20) * evaluate_gaussian(depth - phantom.fascia_depth, 0.35)
    for _ in range(rng.integers(4, 9)):
        offset = phantom.x - uniform(-12, 12)
        septum_depth = uniform(2, 24) + uniform(-0.3, 0.3) * offset + uniform(-0.015, 0.015) * offset**2
        septum = uniform(4, 16) * evaluate_gaussian(depth - septum_depth, uniform(0.25, 0.5))
        intensity += septum * evaluate_gaussian(offset, uniform(8, 30))
    walls = np.gradient(ndimage.gaussian_filter(blood, 0.25 / pixel_mm), pixel_mm, axis=0) ** 2
    tissue = (intensity + 5 * walls) * (1 - blood) ** 2 * evaluate_ramp(depth, pixel_mm)
    return tissue + 10 ** uniform(-2.3, -1.5) * blood


def simulate_ultrasound(rng: Generator, phantom: Phantom, echogenicity: np.ndarray, scanner: Scanner) -> np.ndarray:
    uniform, x, z, depth, coupling = rng.uniform, phantom.x, phantom.z, phantom.depth_below_skin, phantom.coupling
    relative_x, height = np.abs(x / x[-1]), phantom.membrane_z - z  # the height is above the membrane
    fluid_db = np.full(echogenicity.shape, scanner.fluid_db + uniform(-3, 3))
    lateral_gain, blur = 10 ** (-0.4 * relative_x**2), 1 + 0.2 * relative_x**2
    gel_intensity, dermis_intensity = 10 ** (scanner.fluid_db / 10 + 1), 0.0
    if scanner.has_ringing:
        outside_sector = evaluate_ramp(np.abs(x) - uniform(4, 8) - uniform(0.2, 0.6) * z, 8)
        fluid_db += 1 + 18 * outside_sector - 22 * evaluate_gaussian(np.hypot(x / 2, z - uniform(-1, 1)), 4)
        ringing_weight = np.clip(1 - (height - 0.5) / uniform(3, 4), 0, 1) ** 0.8
        ripple_db = 4 * np.cos(2 * np.pi * height / uniform(0.45, 0.65)) - 10 * relative_x**2
        fringes_db = 3 * np.sqrt(ringing_weight) * np.cos(2 * np.pi * height / 0.55)
        fluid_db += ringing_weight * (ripple_db - fluid_db) + fringes_db
        lateral_gain, blur = 10 ** (-1.5 * relative_x**2.5), 1 + 1.1 * relative_x**2
        gel_intensity, dermis_intensity = uniform(3, 6), uniform(15, 40)
    skin = 10 ** uniform(1.6, 1.95) * evaluate_gaussian(depth, 0.32 * blur)
    skin += dermis_intensity * evaluate_gaussian(depth - uniform(0.9, 1.1), 0.55 * blur)
    skin += 10 ** uniform(2, 3.6) * ndimage.gaussian_filter(phantom.hairs, (0.3, 1)) ** 2
    membrane = 10 ** uniform(1.95, 2.15) * evaluate_gaussian(height, 0.38 * blur) * (3 - 2 * coupling)
    # Over air the membrane reflects totally, so only its reverberations appear below it.
    period_mm = uniform(0.9, 1.4)
    reverberation = sum(20 * 0.2**order * evaluate_gaussian(height + order * period_mm, 0.5) for order in range(1, 4))
    specular = lateral_gain * (membrane + coupling * skin + (1 - coupling) * reverberation)
    specular *= 10 ** (0.13 * sample_texture(rng, phantom, (0.3, 0.8)))
    below_membrane = echogenicity * 10 ** (-uniform(0.015, 0.045) * np.maximum(depth, 0)) * np.sqrt(lateral_gain)
    below_membrane += gel_intensity * lateral_gain * (height < 0) * (depth < 0)
    diffuse = 10 ** (fluid_db / 10) * (height >= 0) + below_membrane * (coupling + 0.004)
    diffuse = ndimage.gaussian_filter(diffuse, (0.06 / phantom.pixel_mm, 0.15 / phantom.pixel_mm))
    speckle = sample_speckle(rng, phantom, (0.18, 0.36) if scanner.has_ringing else (0.08, 0.2))
    if scanner.has_ringing:  # ringing is coherent, so it has little speckle
        speckle **= 1 - 0.75 * ringing_weight * (height > -1.2)
    noise = 10 ** (scanner.fluid_db / 10 - 2.5) * rng.gamma(2, 1, echogenicity.shape)
    image = specular * speckle**0.2 + diffuse * speckle + noise
    if scanner.has_ringing and rng.random() < 0.5:
        image += uniform(3, 20) * evaluate_gaussian(x - rng.choice(x[[0, -1]]), uniform(0.5, 1.2)) * speckle**0.4
    image_db = 10 * np.log10(image) + uniform(-2, 2)
    if scanner.has_uint8_us:
        return np.round(255 * np.clip((image_db + 38) / 58, 0, 1) ** 1.4).astype(np.uint8)
    return image_db.astype(np.float32)


def simulate_streaks(rng: Generator, phantom: Phantom, pressure: np.ndarray, half_view_degrees: float) -> np.ndarray:
    """Backproject the gain errors of ten elements of a 40 mm arc along their circles of equal travel time."""
    angles = np.radians(rng.uniform(-half_view_degrees, half_view_degrees, 10))
    dx = phantom.x[:, None] - 40 * np.sin(angles)
    dz = phantom.z[..., None] - phantom.skin_z.mean() - 6 + 40 * np.cos(angles)
    delays = np.hypot(dx, dz) / (0.5 * phantom.pixel_mm)  # in samples
    sample_count, pixel_count = int(delays.max()) + 1, phantom.fat.size
    indices = (delays.astype(int) + sample_count * np.arange(len(angles))).ravel()
    backprojection = sparse.csr_array(
        (np.ones(indices.size, np.float32), indices, np.arange(0, indices.size + 1, len(angles))),
        shape=(pixel_count, sample_count * len(angles)),
    )
    traces = (backprojection.T @ pressure.reshape(pixel_count, -1)) / np.sqrt(20 * backprojection.sum(0) + 1)[:, None]
    traces = ndimage.gaussian_filter1d(traces, 2, axis=0) - ndimage.gaussian_filter1d(traces, 5, axis=0)
    traces *= np.repeat(rng.standard_normal(len(angles)), sample_count)[:, None]
    return (backprojection @ traces.astype(np.float32)).reshape(pressure.shape)


def simulate_reconstruction(
    rng: Generator, phantom: Phantom, pressure: np.ndarray, echogenicity: np.ndarray, scanner: Scanner
) -> np.ndarray:
    """Return the PA image as (wavelength, depth, x)."""
    (row_count, column_count), depth = scanner.shape, phantom.depth_below_skin
    # Clutter: the skin's PA wave returns from each reflector, and appears at twice the reflector's depth.
    skin_wave = ndimage.gaussian_filter1d((pressure * (np.abs(depth) < 0.4)[..., None]).sum(0), 12, axis=0)
    reflector_rows = np.clip((phantom.skin_z + depth / 2) / phantom.pixel_mm, 0, row_count - 1).astype(int)
    reflectivity = np.sqrt(echogenicity[reflector_rows, np.arange(column_count)])
    clutter = reflectivity * sample_random_field(rng, echogenicity.shape, (0.8, 3)) * phantom.coupling
    clutter *= 0.004 * np.exp(-np.abs(depth) / 8) * (depth > 0)
    image = pressure + scanner.streak_gain * simulate_streaks(rng, phantom, pressure, scanner.half_view_degrees)
    image += clutter[..., None].astype(np.float32) * skin_wave
    image *= np.exp(scanner.depth_gain_per_mm * np.clip(depth, 0, 8))[..., None].astype(np.float32)
    # The laser is weaker at long wavelengths, so energy normalization raises the noise there. Some jitter remains.
    noise_sd = scanner.noise_sd * rng.uniform(0.7, 1.4) * (1 + ((scanner.wavelengths_nm - 760) / 200) ** 2)
    image *= rng.normal(1, 0.015, noise_sd.shape).astype(np.float32)
    image += 2 * noise_sd.astype(np.float32) * rng.standard_normal(image.shape, np.float32)

    fft_shape = fft.next_fast_len(row_count + 30, real=True), fft.next_fast_len(column_count + 30, real=True)
    kz, kx = fft.rfftfreq(fft_shape[0], phantom.pixel_mm)[:, None], fft.fftfreq(fft_shape[1], phantom.pixel_mm)
    k, (low_cutoff, high_cutoff) = np.hypot(kz, kx), scanner.passband_per_mm
    visibility = evaluate_ramp(scanner.half_view_degrees - np.degrees(np.arctan2(np.abs(kx), kz)), 6)
    if scanner.detection == "positive":  # a model-based fit recovers the low frequencies of the missing directions
        visibility = np.maximum(visibility, 0.8 * evaluate_gaussian(k, 0.25))
    response = (visibility * k / np.hypot(k, low_cutoff) * np.exp(-((k / high_cutoff) ** 2))).astype(np.float32)
    spectrum = fft.rfftn(np.moveaxis(image, -1, 0), fft_shape[::-1], axes=(2, 1)) * response
    column_spectra = fft.ifft(spectrum, axis=2)[..., :column_count]
    if scanner.detection == "envelope":
        return np.abs(2 * fft.ifft(column_spectra, fft_shape[0], axis=1)[:, :row_count])
    image = fft.irfft(column_spectra, fft_shape[0], axis=1)[:, :row_count]
    if scanner.detection == "positive":
        baseline = np.quantile(image[:, ::3, ::3], rng.uniform(0.055, 0.125), axis=(1, 2), keepdims=True)
        return np.maximum(image - baseline, 0)
    return image


def make_label(phantom: Phantom, pa_image: np.ndarray) -> np.ndarray:
    """Label by the protocol. A vessel is labelled, in full, if it spans 3 pixels per axis and has PA contrast."""
    half_membrane_mm, half_skin_mm = max(0.28, 1.6 * phantom.pixel_mm), max(0.2, 1.3 * phantom.pixel_mm)
    depth, depth_below_membrane = phantom.depth_below_skin, phantom.z - phantom.membrane_z
    conditions = {
        WATER: depth_below_membrane < -half_membrane_mm,
        MEMBRANE: depth_below_membrane <= half_membrane_mm,
        ARTEFACT: np.broadcast_to(phantom.coupling < 0.5, phantom.fat.shape),
        GEL: depth < -half_skin_mm,
        SKIN: depth <= half_skin_mm,
    }
    label = np.select(list(conditions.values()), list(conditions), TISSUE).astype(np.uint8)
    tissue = label == TISSUE
    background = tissue & (depth > 0.8) & ~ndimage.binary_dilation(phantom.blood > 0.1, iterations=2)
    window_max = np.quantile(pa_image[tissue & (depth > 0.8)], 0.998)  # an annotator lets the skin saturate
    for vessel in phantom.vessels:
        inside = (vessel.coverage > 0.5) & tissue
        if min(inside.sum(0).max(), inside.sum(1).max()) < 3:
            continue
        surroundings = pa_image[ndimage.maximum_filter(inside, 2 * round(1.2 / phantom.pixel_mm) + 1) & background]
        contrast = np.quantile(pa_image[inside], 0.96) - np.median(surroundings)  # a bright upper wall suffices
        if contrast > max(3 * stats.median_abs_deviation(surroundings, scale="normal"), 0.1 * window_max):
            label[inside] = ARTERY if vessel.is_artery else VEIN
    return label


def simulate_scan(
    rng: Generator, scan_id: str, subject: Subject, site: str, scanner: Scanner
) -> tuple[Scan, np.ndarray]:
    """Return a scan, and its true sO2 as (1, depth, x)."""
    geometry = {key: rng.uniform(*getattr(scanner, key)) for key in ("membrane_mm", "gap_mm", "sag_mm")}
    phantom = make_phantom(rng, subject, site, scanner.shape, scanner.pixel_mm, **geometry)
    echogenicity = sample_echogenicity(rng, phantom)
    pressure = simulate_initial_pressure(rng, phantom, subject, scanner.wavelengths_nm, scanner.beam_mm)
    pa = simulate_reconstruction(rng, phantom, pressure, echogenicity, scanner)
    scan = Scan(
        scan_id,
        pa=(scanner.pa_scale * pa[None]).astype(np.float32),
        us=simulate_ultrasound(rng, phantom, echogenicity, scanner)[None],
        label=make_label(phantom, pa[np.abs(scanner.wavelengths_nm - 800).argmin()])[None],
        wavelengths_nm=tuple(scanner.wavelengths_nm.tolist()),
        spacing_mm=(scanner.pixel_mm, scanner.pixel_mm),
        details={"simulated": True, "melanin": subject.melanin},
    )
    return scan, sum(vessel.so2 * (vessel.coverage > 0.5) for vessel in phantom.vessels)[None].astype(np.float32)


def write_cohort(directory: Path, scanner_name: str, subject_count: int, seed: int) -> None:
    scanner, rng = SCANNERS[scanner_name], np.random.default_rng([seed, list(SCANNERS).index(scanner_name)])
    directory.mkdir(parents=True, exist_ok=True)
    splits: dict[str, list[dict[str, str]]] = {"training": [], "validation": [], "test": []}
    # Each split spans MELANIN_RANGE, whatever its size.
    split_sizes = min(subject_count, TRAINING_SUBJECT_COUNT), max(subject_count - TRAINING_SUBJECT_COUNT, 0)
    melanin_levels = np.concatenate([rng.permutation(np.geomspace(*MELANIN_RANGE, size)) for size in split_sizes])
    for subject_number, melanin in enumerate(melanin_levels * rng.uniform(0.85, 1.15, subject_count), 1):
        subject = Subject(round(float(melanin), 4), rng.random(), rng.uniform(0.55, 0.8), rng.uniform(0.8, 1.2))
        for site in SITES:
            for repetition in range(2):
                scan_id = f"s{subject_number:02}_{site}_{repetition}"
                scan, so2 = simulate_scan(rng, scan_id, subject, site, scanner)
                save_scan(scan, directory)
                write_nifti(directory / f"{scan_id}_so2.nii.gz", so2, scan)
                files = {role: f"{scan_id}_{role}.nii.gz" for role in ("pa", "us", "label")}
                case = {"id": scan_id, **files, "subject": f"s{subject_number:02}", "site": site}
                splits["training" if subject_number <= TRAINING_SUBJECT_COUNT else "test"].append(case)
    datalist = {"simulated": True, "wavelengths_nm": scanner.wavelengths_nm.tolist(), **splits}
    write_json(directory / "datalist.json", datalist)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("output_directory", metavar="out", type=Path)
    parser.add_argument("--scanner", choices=SCANNERS, required=True)
    parser.add_argument("--subjects", type=int, default=8)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    write_cohort(arguments.output_directory, arguments.scanner, arguments.subjects, arguments.seed)
