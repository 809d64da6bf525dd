"""Measure the error of autofocus against the true speed of sound, and how often it reports an unclear focus.

    python benchmarks/focus.py [--seed N] [--scans N] [REAL_SCAN ...]

"spheres" and "vessels" share no code with the reconstruction. The first is the closed form of a sphere's wave. The
second is a cross-section (externally illuminated discs, under a skin line), in 2D, by the wave equation's Green's
function. Both get an element's band-pass and phase response, and noise. "forearm" is the built-in
simulator's anatomy. Seed 0 was used to design the method; report another.
"""

import argparse
import time
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np
from numpy.random import Generator
from scipy import signal, special

from monai_pa import load_scan
from monai_pa.io.scanners.acquisition import Acquisition
from monai_pa.reconstruction import Probe, estimate_speed_of_sound
from monai_pa.simulation import SITES, Subject, acoustics, sample_anatomy
from monai_pa.simulation.optics import compute_initial_pressure
from monai_pa.simulation.study import AcquisitionSettings


def make_arc_mm(count: int, radius_mm: float, degrees: float) -> np.ndarray:
    angles = np.radians(degrees) * (np.arange(count) + 0.5 - count / 2) / count
    return radius_mm * np.column_stack([-np.cos(angles), np.sin(angles)])


# name: (depth, x) detector positions, sampling rate in MHz, and the phantom's centre and radius in mm
GEOMETRIES = {
    "ring, 40 mm": (make_arc_mm(256, 40, 360), 40, (0, 0), 10),
    "ring, 110 mm": (make_arc_mm(1024, 110, 360), 20, (0, 0), 25),
    "arc, 270 degrees": (make_arc_mm(256, 40.5, 270), 62.5, (0, 0), 10),
    "arc, 125 degrees": (make_arc_mm(256, 40, 125), 40, (2, 0), 10),
    "linear": (np.column_stack([np.zeros(128), 0.3 * (np.arange(128) - 63.5)]), 31.25, (18, 0), 11),
}


def draw_source_positions(rng: Generator, centre_mm: tuple[int, int], radius_mm: float, count: int) -> np.ndarray:
    positions = 0.85 * radius_mm * np.sqrt(rng.random(count)) * np.exp(2j * np.pi * rng.random(count))
    return np.column_stack([positions.real, positions.imag]) + centre_mm + rng.uniform(-2, 2, 2)


def simulate_spheres(
    rng: Generator, detectors: np.ndarray, ranges_mm: np.ndarray, centre_mm: tuple[int, int], radius: float
) -> np.ndarray:
    waves = np.zeros((len(detectors), len(ranges_mm)))
    for position in draw_source_positions(rng, centre_mm, radius, rng.integers(3, 15)):
        distance, size = np.linalg.norm(detectors - position, axis=1)[:, None], rng.uniform(0.1, 0.6)
        inside = np.clip((size - abs(distance - ranges_mm)) / ranges_mm[1] + 0.5, 0, 1)
        waves += rng.uniform(0.3, 1) * inside * (distance - ranges_mm) / distance
    return waves


def simulate_vessels(
    rng: Generator, detectors: np.ndarray, ranges_mm: np.ndarray, centre_mm: tuple[int, int], radius: float
) -> np.ndarray:
    axis = np.arange(-radius - 3, radius + 3, 0.06)
    depth, x = np.meshgrid(axis + centre_mm[0], axis + centre_mm[1], indexing="ij")
    subsurface_mm = radius - np.hypot(
        depth - centre_mm[0] - rng.uniform(-2, 2), (x - rng.uniform(-2, 2)) / rng.uniform(1, 1.15)
    )
    pressure = rng.uniform(0.2, 1) * (abs(subsurface_mm) < 0.1)
    for position in draw_source_positions(rng, centre_mm, radius, 20):
        inside = 0.1 * 12 ** rng.random() - np.hypot(depth - position[0], x - position[1])
        pressure += (inside > 0) * np.exp(-abs(inside) / 2 - abs(subsurface_mm) / 8)
    is_source = pressure > 0
    histograms, step = np.zeros((len(detectors), 2 * len(ranges_mm))), ranges_mm[1]
    for histogram, (detector_depth, detector_x) in zip(histograms, detectors, strict=True):
        distance = np.hypot(depth[is_source] - detector_depth, x[is_source] - detector_x)
        histogram += np.bincount(
            np.rint(distance / step).astype(int), pressure[is_source] / np.sqrt(distance), len(histogram)
        )
    wavenumbers = 2 * np.pi * np.fft.rfftfreq(histograms.shape[1], step)[1:]
    green = np.r_[0, wavenumbers * special.hankel2e(0, 40 * wavenumbers)]  # the far-field shape is distance-invariant
    return np.fft.irfft(np.fft.rfft(histograms) * green)[:, : len(ranges_mm)]


def simulate_recording(
    rng: Generator, geometry: str, simulate: Callable[..., np.ndarray], speed: float
) -> tuple[np.ndarray, Probe]:
    detectors, megahertz, centre_mm, radius = GEOMETRIES[geometry]
    step_mm = speed / megahertz / 1e3
    max_range_mm = np.linalg.norm(detectors - centre_mm, axis=1).max() + 2 * radius + 5
    clean = simulate(rng, detectors, np.arange(0, max_range_mm, step_mm), centre_mm, radius)
    centre_mhz = rng.uniform(2, 5)
    filtered = signal.lfilter(*signal.butter(1, [0.6 * centre_mhz, 1.4 * centre_mhz], "band", fs=megahertz), clean)
    noise = rng.normal(0, rng.uniform(0.02, 0.2) * abs(filtered).max(), filtered.shape)
    return rng.choice([-1, 1]) * filtered + noise, Probe(detectors, 1e6 * megahertz)


def simulate_forearm(rng: Generator, speed: float) -> tuple[np.ndarray, Probe]:
    scanner = replace(AcquisitionSettings().scanner, wavelengths_nm=(700.0, 800.0, 850.0))
    anatomy = sample_anatomy(rng, Subject.from_rng(rng), SITES[rng.choice(list(SITES))], scanner)
    probe = Probe(
        acoustics.make_detector_arc_mm(20), 40e6 * acoustics.SPEED_OF_SOUND_M_S / speed
    )  # equivalent to changing the speed
    clean = acoustics.simulate_signals(
        compute_initial_pressure(rng, anatomy, scanner), anatomy.grid, probe, 2030, scanner
    )
    return acoustics.add_noise(rng, clean, scanner).mean(axis=0), replace(probe, sampling_hz=40e6)


def generate_cases(seed: int, scan_count: int) -> Iterator[tuple[str, list[tuple[float, np.ndarray, Probe]]]]:
    rng = np.random.default_rng(seed)
    for geometry in GEOMETRIES:
        for phantom, simulate in (("spheres", simulate_spheres), ("vessels", simulate_vessels)):
            speeds = rng.uniform(1420, 1580, scan_count)
            yield (
                f"{geometry}, {phantom}",
                [(speed, *simulate_recording(rng, geometry, simulate, speed)) for speed in speeds],
            )
    yield (
        "arc, 125 degrees, forearm",
        [(speed, *simulate_forearm(rng, speed)) for speed in rng.uniform(1420, 1580, scan_count)],
    )
    for geometry in ("ring, 40 mm", "arc, 125 degrees", "linear"):
        probe = Probe(GEOMETRIES[geometry][0], 40e6)
        yield (
            f"{geometry}, noise",
            [(np.inf, rng.normal(size=(len(probe.detectors_mm), 2030)), probe) for _ in range(scan_count)],
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("real", nargs="*")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--scans", type=int, default=6)
    arguments = parser.parse_args()
    for path in arguments.real:
        print(path, load_scan(path, speed_of_sound="auto").details["reconstruction"])
    for name, scans in generate_cases(arguments.seed, arguments.scans):
        errors, seconds = [], []
        for speed, signals, probe in scans:
            acquisition = Acquisition.from_probe(probe, signals.shape[1], None)
            start = time.process_time()
            estimate = estimate_speed_of_sound(signals, acquisition.probe, acquisition.field_mm, (5e4, 7e6))
            seconds.append(time.process_time() - start)
            errors.append("unclear" if estimate is None else f"{estimate - speed:+.0f}")
        print(f"{name:28} {np.median(seconds):.2f} s of CPU; errors in m/s: {' '.join(errors)}", flush=True)


if __name__ == "__main__":
    main()
