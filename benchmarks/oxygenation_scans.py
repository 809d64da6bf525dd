"""Simulated scans for oxygenation.py, with uniformly distributed vessel sO2 and either haemoglobin table."""

import itertools
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from unittest.mock import patch

import numpy as np
import second_phantom
import second_simulator
from numpy.random import Generator

from monai_pa.scan import Scan
from monai_pa.simulation import SITES, Scanner, Subject, optics, render_true_so2, sample_anatomy, simulate_scan
from monai_pa.simulation.acoustics import apply_aperture_filter
from monai_pa.simulation.anatomy import Anatomy
from monai_pa.simulation.sampling import downsample_by_mean
from monai_pa.simulation.settings import OVERSAMPLING, Aperture
from monai_pa.simulation.synthesis import simulate_labels

SO2_RANGE = 0.3, 1.0
TABLE_SUFFIXES = {"Prahl": "", "Cope": "_cope"}
# The wavelengths of the real radial artery spectra, and a negative lobe below the skin.
ACUITY_SCANNER = Scanner(
    wavelengths_nm=(700, 730, 760, 800, 850, 910, 930, 950, 980, 1030, 1080, 1100, 1210),
    reconstruction="signed",
    aperture=Aperture(ringing_per_mm=0.15, lag=0.7, noise=0.04),
)
CUFF_FRAME_COUNT = 12


@dataclass(frozen=True)
class ReferenceScan:
    """A labelled scan, the true (frame, depth, x) sO2 of its vessels, and its epidermal melanosome fraction."""

    scan: Scan
    so2: np.ndarray
    melanin: float


def simulate_with_second_simulator(scanner_name: str, rng: Generator, index: int) -> ReferenceScan:
    melanin = float(np.exp(rng.uniform(*np.log(second_simulator.MELANIN_RANGE))))
    subject = second_phantom.Subject(melanin, rng.random(), rng.uniform(0.55, 0.8), rng.uniform(0.8, 1.2))
    vessel, site = second_phantom.Vessel, list(second_phantom.SITES)[index % 3]
    scanner = second_simulator.SCANNERS[scanner_name]
    with patch.object(second_phantom, "Vessel", lambda cover, _, kind: vessel(cover, rng.uniform(*SO2_RANGE), kind)):
        return ReferenceScan(*second_simulator.simulate_scan(rng, site, subject, site, scanner), melanin)


def simulate_with_built_in_simulator(scanner: Scanner, rng: Generator, index: int) -> ReferenceScan:
    anatomy = _sample_anatomy(rng, index, scanner)
    vessels = tuple(replace(vessel, so2=rng.uniform(*SO2_RANGE)) for vessel in anatomy.vessels)
    anatomy = replace(anatomy, vessels=vessels)
    scan = simulate_scan(rng, str(index), anatomy, scanner)
    return ReferenceScan(scan, render_true_so2(anatomy, scanner.make_grid())[None], anatomy.subject.melanosome_fraction)


def simulate_cuff_series(tissue_so2_drop: float, rng: Generator, index: int) -> ReferenceScan:
    """Each vessel's sO2 falls linearly to between 0.3 and 0.5. Noise and pulse energy are independent per frame."""
    scanner = replace(ACUITY_SCANNER, wavelengths_nm=tuple(range(700, 951, 25)))
    baseline, texture_seed = _sample_anatomy(rng, index, scanner), rng.integers(2**32)
    targets = [(vessel, rng.uniform(0.3, 0.5)) for vessel in baseline.vessels]
    images, so2 = [], []
    for progress in np.linspace(0, 1, CUFF_FRAME_COUNT):
        anatomy = replace(
            baseline,
            subject=replace(baseline.subject, venous_so2=baseline.subject.venous_so2 - tissue_so2_drop * progress),
            vessels=tuple(replace(vessel, so2=vessel.so2 + progress * (end - vessel.so2)) for vessel, end in targets),
        )
        pressure = optics.compute_initial_pressure(np.random.default_rng(texture_seed), anatomy, scanner)
        pressure = downsample_by_mean(pressure, OVERSAMPLING)
        pressure *= rng.normal(1, 0.015, pressure.shape[-1])
        images.append(apply_aperture_filter(rng, pressure, anatomy, scanner))
        so2.append(render_true_so2(anatomy, scanner.make_grid()))
    label = simulate_labels(rng, baseline, images[0], scanner)[None].repeat(CUFF_FRAME_COUNT, axis=0)
    scan = Scan("cuff", np.array(images), None, label, scanner.wavelengths_nm, scanner.make_grid().spacing_mm)
    return ReferenceScan(scan, np.array(so2), baseline.subject.melanosome_fraction)


def make_disc_scan(spectrum: np.ndarray, wavelengths_nm: np.ndarray) -> Scan:
    """Return a disc of 2.4 mm diameter with a uniform ``spectrum``, on a zero background without skin."""
    disc = np.hypot(*np.mgrid[-16:16, -16:16])[None] <= 12
    pa = (disc * spectrum[:, None, None]).astype(np.float32)[None]
    return Scan("disc", pa, None, disc.astype(np.uint8), tuple(wavelengths_nm.tolist()), (0.1, 0.1))


def _sample_anatomy(rng: Generator, index: int, scanner: Scanner) -> Anatomy:
    return sample_anatomy(rng, Subject.from_rng(rng), list(SITES.values())[index % len(SITES)], scanner)


SCAN_SETS = {
    **{f"second, {name}": partial(simulate_with_second_simulator, name) for name in second_simulator.SCANNERS},
    "built-in, envelope": partial(simulate_with_built_in_simulator, Scanner()),
    "built-in, signed": partial(simulate_with_built_in_simulator, ACUITY_SCANNER),
    "cuff, tissue falls": partial(simulate_cuff_series, 0.25),
    "cuff, tissue steady": partial(simulate_cuff_series, 0.0),
}


def simulate_scan_set(set_name: str, scan_count: int, seed: int) -> Iterator[tuple[str, ReferenceScan]]:
    """Yield (haemoglobin table name, scan) pairs for one of SCAN_SETS. The tables alternate."""
    for index, (table, suffix) in zip(range(scan_count), itertools.cycle(TABLE_SUFFIXES.items())):
        with ExitStack() as patches:
            for module in (optics, second_phantom):
                absorbers = tuple(name + suffix if name.endswith("haemoglobin") else name for name in module.ABSORBERS)
                patches.enter_context(patch.object(module, "ABSORBERS", absorbers))
            rng = np.random.default_rng([seed, list(SCAN_SETS).index(set_name), index])
            reference = SCAN_SETS[set_name](rng, index)
        yield table, reference
