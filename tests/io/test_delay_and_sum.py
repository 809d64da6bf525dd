"""Delay-and-sum, against analytic signals and a NumPy reference."""

import numpy as np
import pytest
from scanner_files import SAMPLING_HZ, simulate_n_waves
from scipy.signal import hilbert

from monai_pa.io.scanners.acquisition import build_acquisition
from monai_pa.reconstruction import Grid, Probe, delay_and_sum

ANGLES = np.linspace(-1, 1, 61)
ZEROS = np.zeros(61)
DETECTORS_MM = {  # (x, y, z), with z pointing down
    "line": np.column_stack([9 * ANGLES, ZEROS, ZEROS]),
    "arc": np.column_stack([14 * np.sin(ANGLES), ZEROS, 8 - 14 * np.cos(ANGLES)]),
    "convex": np.column_stack([20 * np.sin(ANGLES / 2), ZEROS, 20 * np.cos(ANGLES / 2) - 20]),
    "ring": np.column_stack([12 * np.sin(2.3 * ANGLES), ZEROS, 8 - 12 * np.cos(2.3 * ANGLES)]),
    "zigzag out of the plane": np.column_stack([9 * ANGLES, np.resize([-3, 0, 3], 61), ZEROS]),
}


@pytest.mark.parametrize("geometry", DETECTORS_MM)
@pytest.mark.parametrize("output", ["signed", "envelope", "nonnegative"])
def test_point_source_is_localised_within_one_pixel(geometry, output):
    x_mm, depth_mm = -2.33, 6.71
    signals = simulate_n_waves(np.linalg.norm(DETECTORS_MM[geometry] - [x_mm, 0, depth_mm], axis=1), 1480)[None]
    box_m = np.array([[-0.01, 0.01], [0, 0], [0, 0.015]]) if geometry in ("convex", "zigzag out of the plane") else None
    acquisition = build_acquisition(DETECTORS_MM[geometry] / 1e3, SAMPLING_HZ, 800, 1480, geometry, box_m)
    grid = Grid.from_pixel_size(acquisition.field_mm, 0.1)
    image = delay_and_sum(signals, acquisition.probe, grid, speed_m_s=1480, band_hz=(5e4, 7e6), output=output)[0]
    row, column = np.unravel_index(image.argmax(), image.shape)
    assert (grid.depth_mm[row], grid.x_mm[column]) == pytest.approx((depth_mm, x_mm), abs=0.1)
    assert (image.min() < 0) == (output == "signed")


@pytest.mark.parametrize("wavelength_count", [1, 5, 17, 35])
@pytest.mark.parametrize("thread_count", [1, 3])
def test_image_equals_a_numpy_reference_implementation(wavelength_count, thread_count):
    rng = np.random.default_rng(0)
    samples = np.arange(256)
    signals = rng.normal(size=(wavelength_count, 11, 256)) * np.exp(-(((samples - 128) / 30) ** 2))
    probe = Probe(rng.uniform(-3, 3, (11, 2)), 20e6, start_s=1e-6)
    grid = Grid((37, 45), (0.6, 0.3), (0.0, -6.0))
    delays = (
        np.hypot(grid.depth_mm[:, None, None] - probe.detectors_mm[:, 0], grid.x_mm[:, None] - probe.detectors_mm[:, 1])
        / 1.5
        * 20
        - 20
    )
    spectra = np.fft.rfft(signals)
    spectra[..., [0, -1]] = 0
    signals = np.fft.irfft(spectra)
    analytic = -1j * hilbert(signals)
    padded, times = np.pad(analytic, ((0, 0), (0, 0), (1, 1))), np.arange(-1, 257)
    expected = np.array(
        [
            np.mean([np.interp(delays[..., detector], times, traces[detector]) for detector in range(11)], 0)
            for traces in padded
        ]
    )
    assert delays.min() < 0 and delays.max() > 257
    for output, expected_image in (("signed", expected.real), ("envelope", np.abs(expected))):
        image = delay_and_sum(
            signals, probe, grid, speed_m_s=1500, band_hz=None, output=output, thread_count=thread_count
        )
        np.testing.assert_allclose(image, expected_image, atol=1e-4)


@pytest.mark.parametrize(("megahertz", "gain"), [(0.2, 0.0), (2.5, 1.0), (5, 0.707), (15, 0.01)])
def test_band_pass_has_butterworth_gain(megahertz, gain):
    tone = np.sin(2 * np.pi * megahertz / 40 * np.arange(2000))[None, None]
    single_pixel = Grid((1, 1), (1, 1), (37.5, 0))
    image = delay_and_sum(tone, Probe(np.zeros((1, 2)), 40e6), single_pixel, speed_m_s=1500, band_hz=(1e6, 5e6))
    assert image.item() == pytest.approx(gain, abs=0.01)


def test_invalid_detector_positions_are_rejected():
    grid = Grid((2, 2), (1, 1), (0, 0))
    for detectors_mm in (np.full((4, 2), np.nan), np.zeros((1, 2))):
        with pytest.raises(ValueError, match="4 signals need 4 detectors"):
            delay_and_sum(np.ones((1, 4, 64)), Probe(detectors_mm, 4e7), grid, speed_m_s=1500, band_hz=None)
