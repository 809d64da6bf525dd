"""A simulated study in the raw format of iThera scanners: PA signals and a US image for each wavelength sweep."""

import itertools
from dataclasses import dataclass, replace
from pathlib import Path
from xml.etree.ElementTree import Element, ElementTree, SubElement

import numpy as np
from numpy.random import Generator

from monai_pa.io import compute_water_speed_m_s, create_directory_atomically, make_grid_affine, save_scan
from monai_pa.reconstruction import SECTION_COUNT, Grid, Probe, delay_and_sum, resample_images, split_into_sections
from monai_pa.scan import Scan
from monai_pa.simulation.acoustics import SPEED_OF_SOUND_M_S, add_noise, make_detector_arc_mm, simulate_signals
from monai_pa.simulation.anatomy import SITES, Subject, sample_anatomy
from monai_pa.simulation.optics import compute_initial_pressure
from monai_pa.simulation.settings import Scanner
from monai_pa.simulation.synthesis import simulate_labels
from monai_pa.simulation.ultrasound import simulate_ultrasound

SAMPLING_HZ, SAMPLE_COUNT = 40e6, 2030
WATER_CELSIUS = 35.0  # gives a speed of sound of 1520 m/s
FIELD_MM, US_SIZE_PX = 40.0, 210
_FULL_FIELD_SCANNER = Scanner(shape=(256, 256), membrane_depth_mm=(11.0, 12.5))
_TICKS_PER_PULSE = 400_000  # 100 ns ticks, at a pulse rate of 25 Hz


@dataclass(frozen=True)
class AcquisitionSettings:
    sweeps: int = 8  # per scan
    us_offset_mm: float = 0.0  # depth in the US image minus depth in the PA image
    tremor_mm: float = 0.4  # standard deviation of the probe's axial motion, which is zero in one section of the sweeps
    scanner: Scanner = _FULL_FIELD_SCANNER


def simulate_study(
    directory: Path | str, *, scans: int = 3, seed: int = 0, session: AcquisitionSettings | None = None
) -> Path:
    """Write ``Scan_1``, ``Scan_2``, ... to the new ``directory``, with their labels in ``labels/``, and return it."""
    with create_directory_atomically(Path(directory)) as staging_directory:
        for number, site_name in zip(range(1, scans + 1), itertools.cycle(SITES)):
            rng, scan_directory = np.random.default_rng([seed, number]), staging_directory / f"Scan_{number}"
            label_scan = _write_raw_scan(rng, scan_directory, site_name, session or AcquisitionSettings())
            save_scan(label_scan, staging_directory / "labels")
    return Path(directory)


def _write_raw_scan(rng: Generator, directory: Path, site_name: str, settings: AcquisitionSettings) -> Scan:
    """Write the raw files of one scan, and return a scan that contains only its label."""
    scanner, grid = settings.scanner, settings.scanner.make_grid()
    anatomy = sample_anatomy(rng, Subject.from_rng(rng), SITES[site_name], scanner)
    # The forward model has a fixed speed of sound. A higher sampling rate is equivalent to a slower medium.
    sampling_hz = SAMPLING_HZ * SPEED_OF_SOUND_M_S / compute_water_speed_m_s(WATER_CELSIUS)
    probe = Probe(make_detector_arc_mm(FIELD_MM / 2), sampling_hz)
    pressure = compute_initial_pressure(rng, anatomy, scanner)
    clean_signals = simulate_signals(pressure, anatomy.grid, probe, SAMPLE_COUNT, scanner)
    us = simulate_ultrasound(rng, anatomy, scanner)
    us_grid = Grid.from_shape(((0, FIELD_MM), (-FIELD_MM / 2, FIELD_MM / 2)), (US_SIZE_PX, US_SIZE_PX))
    section_length = max(settings.sweeps // SECTION_COUNT, 1)
    shifts_mm = rng.normal(0, settings.tremor_mm, settings.sweeps)
    for section in split_into_sections(settings.sweeps):  # centre each section on the labelled position
        shifts_mm[section] -= shifts_mm[section].mean()
    shifts_mm[rng.integers(SECTION_COUNT) * section_length :][:section_length] = 0
    # The mean of a section then has the noise level of simulate_scan, which samples at half this rate.
    single_pulse_scanner = replace(scanner, noise=scanner.noise * np.sqrt(2 * section_length))
    directory.mkdir()
    base_path, gains = directory / directory.name, []
    with base_path.with_suffix(".bin").open("wb") as signal_file, base_path.with_suffix(".us").open("wb") as us_file:
        for shift_mm in shifts_mm:
            shifted_signals = np.roll(
                clean_signals, round(shift_mm * probe.compute_samples_per_mm(SPEED_OF_SOUND_M_S)), -1
            )
            signals = np.ascontiguousarray(add_noise(rng, shifted_signals, single_pulse_scanner))
            signals -= signals.min(axis=(1, 2), keepdims=True)
            gains.append(65535 / signals.max(axis=(1, 2)))  # the scanner scales each frame to the 16-bit range
            np.rint(signals * gains[-1][:, None, None]).astype("<u2").tofile(signal_file)
            shifted_us = resample_images(us, grid.shift_depth(shift_mm + settings.us_offset_mm), us_grid)
            shifted_us[::-1].astype("<f4").tofile(us_file)
    np.eye(1, SAMPLE_COUNT, SAMPLE_COUNT // 2, dtype="<f8").tofile(base_path.with_suffix(".irf"))
    header = _build_header(probe.detectors_mm, scanner.wavelengths_nm, np.array(gains))
    ElementTree(header).write(base_path.with_suffix(".msot"), "utf-8", xml_declaration=True)
    signals = add_noise(rng, clean_signals, scanner)
    pa = delay_and_sum(signals, probe, grid, speed_m_s=SPEED_OF_SOUND_M_S, band_hz=scanner.band_hz)
    label = simulate_labels(rng, anatomy, pa, scanner)[None]
    return Scan(directory.name, label=label, affine=make_grid_affine(grid.shift_depth(-FIELD_MM / 2)))


def _build_header(detectors_mm: np.ndarray, wavelengths_nm: tuple[float, ...], gains: np.ndarray) -> Element:
    root = Element("DataModelMsotProject")
    _add_fields(root, {"CreationTime": "2000-01-01T00:00:00.0000000+00:00", "DataModelVersion": 2.2})
    hardware = SubElement(root, "HARDWARE-DESC", xmlns="Header_Schema")
    geometry = SubElement(_add_fields(hardware, {"SAMPLING-FREQUENCY": SAMPLING_HZ / 1e6}), "FRAME-DESC")
    for depth_mm, x_mm in detectors_mm:  # the header's z axis points up from the centre of the field
        projection = SubElement(geometry, "PROJECTION")
        for axis, position_mm in enumerate((x_mm, 0.0, FIELD_MM / 2 - depth_mm), start=1):
            SubElement(projection, "VALUE", {"axis-ref": str(axis)}).text = str(position_mm / 1e3)
    recording = SubElement(root, "MEASUREMENT-DESC", xmlns="Header_Schema")
    _add_fields(recording, {"ULTRA-SOUND-PRESENT": "true", "RECORDED-LENGTH": SAMPLE_COUNT, "PATH-LENGTH-IN-WATER": 0})
    us_field = SubElement(recording, "ULTRA-SOUND-FIELD-OF-VIEW")
    for tag, in_plane, elevation in (("Extents", FIELD_MM / 1e3, 0), ("PixelCount", US_SIZE_PX, 1), ("Center", 0, 0)):
        _add_fields(SubElement(us_field, tag), {"X": in_plane, "Y": elevation, "Z": in_plane})
    wavelengths, absorptions = (SubElement(recording, tag) for tag in ("WAVELENGTHS", "WATER-ABSORPTION-COEFFICIENTS"))
    for nm in wavelengths_nm:
        _add_fields(wavelengths, {"WAVELENGTH": f"{nm:g}"})
        _add_fields(absorptions, {"WATER-ABSORPTION-COEFFICIENT": 0})
    frames = SubElement(_add_fields(SubElement(root, "ScanNode"), {"Name": "Simulated"}), "ScanFrames")
    for index, ((sweep, channel), gain) in enumerate(np.ndenumerate(gains)):
        frame = SubElement(frames, "DataModelScanFrame")
        attributes = {"timestamp": str(index * _TICKS_PER_PULSE), "ultraSound-frame-offset": str(sweep)}
        readings = {"WAVELENGTH": f"{wavelengths_nm[channel]:g}", "POWER": gain, "RUN": 1, "REPETITION": sweep + 1}
        _add_fields(SubElement(frame, "Frame", attributes), readings | {"TEMPERATURE": WATER_CELSIUS})
        _add_fields(frame, {"IDOffset": index})
    SubElement(root, "ReconNodes")
    return root


def _add_fields(parent: Element, values_by_tag: dict[str, object]) -> Element:
    for tag, value in values_by_tag.items():
        SubElement(parent, tag).text = str(value)
    return parent
