"""Autofocus, and acquisition metadata: speed of sound, couplant, trigger delay and water path."""

import h5py
import numpy as np
import pytest
from PIL import Image
from scanner_files import (
    ARC_M,
    SOURCES,
    SPECTRUM,
    assert_matches_phantom,
    render_phantom,
    simulate_n_waves,
    write_ithera,
    write_patato,
)
from scipy.optimize import minimize_scalar

from monai_pa import InputError, load_scan
from monai_pa.io import compute_water_speed_m_s
from monai_pa.io.scanners.acquisition import Acquisition
from monai_pa.reconstruction import Couplant, Grid, Probe, delay_and_sum, estimate_speed_of_sound
from monai_pa.report import save_preview
from monai_pa.scan import Scan

BAND_HZ = (5e4, 7e6)


def make_arc_mm(degrees, radius_mm=20, count=64):
    angles = np.radians(degrees) * np.linspace(-0.5, 0.5, count)
    return radius_mm * np.column_stack([-np.cos(angles), np.sin(angles)])


def compute_travel_time_us(detector, source, fluid_m_s, tissue_m_s, membrane_mm):
    """Return the minimum travel time in microseconds (Fermat's principle), by numerical search."""
    if (detector[0] < membrane_mm) == (source[0] < membrane_mm):
        return 1e3 * np.hypot(*(detector - source)) / (fluid_m_s if source[0] < membrane_mm else tissue_m_s)

    def compute_time_via(x):
        above, below = (np.hypot(end[0] - membrane_mm, end[1] - x) for end in (detector, source))
        return 1e3 * (above / fluid_m_s + below / tissue_m_s)

    return minimize_scalar(compute_time_via, bounds=(-50, 50)).fun


def add_header_elements(directory, hardware="", scan="", absorption_per_m=None):
    text = (directory / "Scan_1.msot").read_text().replace("<FRAME-DESC>", f"{hardware}<FRAME-DESC>")
    text = text.replace("<ScanFrames>", f"{scan}<ScanFrames>")
    for coefficient in absorption_per_m or ():
        text = text.replace('coefficient="0"', f'coefficient="{coefficient}"', 1)
    (directory / "Scan_1.msot").write_text(text)
    return directory


def overwrite_signals(directory, get_time_us, delay_us=0):
    """Replace a one-sweep scan's signals, using the travel time ``get_time_us(detector, source)``."""
    detectors = 1e3 * ARC_M[:, [2, 0]] * [-1, 1]
    signals = sum(
        amplitude
        * simulate_n_waves([1.5 * (get_time_us(detector, np.array(source)) - delay_us) for detector in detectors], 1500)
        for *source, amplitude in SOURCES
    )
    np.rint(33000 + 5e4 * SPECTRUM[:, None, None] * signals).astype("<u2").tofile(directory / "Scan_1.bin")
    return directory


@pytest.mark.parametrize(
    ("detectors", "speed_m_s"),
    [
        (make_arc_mm(354), 1402),
        (make_arc_mm(270), 1485),
        (make_arc_mm(125), 1585),
        (np.linspace([-14, -12], [-14, 12], 64), 1450),
    ],
)
def test_autofocus_estimates_the_speed_and_returns_none_for_noise(detectors, speed_m_s):
    sources = [(-4, -5), (3, 2), (0, 6)]
    signals = sum(simulate_n_waves(np.linalg.norm(detectors - source, axis=1), speed_m_s, 1000) for source in sources)
    noise = np.random.default_rng(0).normal(0, 0.01, signals.shape)
    acquisition = Acquisition.from_probe(Probe(detectors, 40e6), 1000, None)
    assert estimate_speed_of_sound(signals + noise, acquisition.probe, acquisition.field_mm, BAND_HZ) == pytest.approx(
        speed_m_s, abs=10
    )
    assert estimate_speed_of_sound(noise, acquisition.probe, acquisition.field_mm, BAND_HZ) is None


@pytest.mark.parametrize("fluid_m_s", [1397, 1650])
@pytest.mark.parametrize("source", [(-12, 3), (-7.9, -6), (6, 11)])
def test_couplant_delays_follow_fermat_principle(fluid_m_s, source):
    detectors = make_arc_mm(150, 40, 16)
    times_us = np.array(
        [compute_travel_time_us(detector, np.array(source), fluid_m_s, 1540, -8) for detector in detectors]
    )
    signals = np.cos(2 * np.pi * 4 * (np.arange(2000) / 40 - times_us[:, None]))[None]
    probe, pixel = Probe(detectors, 40e6, couplant=Couplant(fluid_m_s, -8)), Grid((1, 1), (1, 1), source)
    # A coherent sum is 1, minus 3 % of interpolation loss. A single speed for both media gives at most 0.6.
    assert delay_and_sum(signals, probe, pixel, speed_m_s=1540, band_hz=(1e6, 2e7)).item() > 0.95


def test_header_speed_is_water_speed_plus_base_and_trim(tmp_path):
    del_grosso_m_s = [1482.3, 1523.6]
    assert [compute_water_speed_m_s(celsius) for celsius in (20, 37)] == pytest.approx(del_grosso_m_s, abs=0.1)
    directory = overwrite_signals(
        write_ithera(tmp_path / "a", 1, us=False), lambda detector, source: np.hypot(*(detector - source)) / 1.45
    )
    add_header_elements(
        directory, "<SPEED-OF-SOUND-BASE>-90</SPEED-OF-SOUND-BASE>", "<TrimSpeedOfSound>20</TrimSpeedOfSound>"
    )
    scan = load_scan(directory)
    assert scan.details["reconstruction"]["speed_m_s"] == pytest.approx(1450, abs=0.5)
    assert_matches_phantom(scan.pa[0, 0], scan.spacing_mm)


def test_missing_speed_is_autofocused_or_flagged(tmp_path):
    directory = write_ithera(tmp_path / "a", 1, us=False, readings={index: {"TEMPERATURE": 0} for index in range(3)})
    scan = load_scan(directory)
    assert scan.details["reconstruction"]["speed_m_s"] == pytest.approx(1520, abs=10) and not scan.flags
    np.random.default_rng(0).integers(0, 2**16, 3 * 60 * 800).astype("<u2").tofile(directory / "Scan_1.bin")
    assert "focus unclear" in load_scan(directory).flags


@pytest.mark.parametrize("delay", [2000, 10])
def test_header_couplant_and_trigger_delay_match_the_equivalent_options(tmp_path, delay):
    directory = overwrite_signals(
        write_ithera(tmp_path / "a", 1, us=False),
        lambda *endpoints: compute_travel_time_us(*endpoints, 1397, 1550, -7),
        2,
    )
    from_options = load_scan(directory, couplant="1397:8", time_zero=-80, speed_of_sound=1550)
    hardware = {"COUPLANT-SPEED-OF-SOUND": 1397, "COUPLANT-CENTER-OF-ROTATION": 0.007, "DAQTriggerDelay": delay}
    hardware["DAQTriggerDelayStepSize"] = 200
    trim = "<TrimSpeedOfSound>30</TrimSpeedOfSound><CouplantCorrection>true</CouplantCorrection>"
    from_header = load_scan(
        add_header_elements(directory, "".join(f"<{tag}>{text}</{tag}>" for tag, text in hardware.items()), trim)
    )
    assert_matches_phantom(from_header.pa[0, 0], from_header.spacing_mm, 0.12)
    np.testing.assert_allclose(from_header.pa, from_options.pa, atol=0.02 * from_options.pa.max())
    assert load_scan(directory, couplant="none", speed_of_sound=1550).pa.max() < 0.8 * from_header.pa.max()


def test_autofocus_estimates_the_tissue_speed_below_a_couplant():
    detectors, sources = make_arc_mm(125, 30, 48), np.array([(3, -3), (8, 2)])
    signals = sum(
        simulate_n_waves(
            [1.5 * compute_travel_time_us(detector, source, 1397, 1570, -8) for detector in detectors], 1500, 1300
        )
        for source in sources
    )
    probe = Probe(detectors, 40e6, couplant=Couplant(1397, -8))
    assert estimate_speed_of_sound(signals, probe, ((-12, 14), (-8, 8)), BAND_HZ) == pytest.approx(1570, abs=10)


def test_raw_signal_option_is_rejected_for_a_stored_image(tmp_path):
    with pytest.raises(InputError, match="--speed-of-sound is for raw signals, but a stored image is selected"):
        load_scan(write_ithera(tmp_path / "a", 1, recon="new"), reconstruction="stored", speed_of_sound=1500)


@pytest.mark.parametrize(
    ("absorption_per_m", "expected_mm"), [((0.65, 2.25, 4.3), 30), ((0.6, 0.66, 0.6), 0), ((0, 0, 0), None)]
)
def test_water_path_counts_only_ordinary_water(tmp_path, absorption_per_m, expected_mm):
    directory, path = (
        add_header_elements(write_ithera(tmp_path / "a", 1, recon="new"), absorption_per_m=absorption_per_m),
        tmp_path / "b.hdf5",
    )
    with h5py.File(write_patato(path, recon=True), "a") as file:
        file["water-absorption-coefficients"] = absorption_per_m
        file["water-absorption-coefficients"].attrs["pathlength"] = 0.03
    assert [load_scan(source).details.get("water_path_mm") for source in (directory, path)] == [
        expected_mm,
        expected_mm,
    ]
    assert load_scan(directory, water_path=12).details["water_path_mm"] == 12


def test_patato_placeholder_us_image_is_not_averaged(tmp_path):
    path = write_patato(tmp_path / "a.hdf5", recon=True)
    with h5py.File(path, "a") as file:
        # Images 0, 1 and 2 have the gains 1, 3 and 5. The last sweep has no US at all.
        gains = np.array([[1, 1, 1], [1, 3, 1], [1, 1, 5], [1, 1, 1]], "f4")
        file["ultrasound/ultrasound/0"][...] *= gains[..., None, None, None]
    peaks = load_scan(path, all_frames=True, us_offset=0).us.max(axis=(1, 2))
    np.testing.assert_allclose(peaks / peaks[0], [1, 3, 5, 5], rtol=1e-5)


def test_preview_of_a_signed_image_preserves_the_sign(tmp_path):
    pa = render_phantom(128, 128) - 0.5 * render_phantom(128, 128)[:, ::-1]
    save_preview(Scan("a", pa[None, None], spacing_mm=(1, 1)), tmp_path / "a.png")
    preview = np.asarray(Image.open(tmp_path / "a.png"))[22:534:4, 6:518:4, 0]
    assert np.corrcoef(preview.ravel(), pa.ravel())[0, 1] > 0.98
