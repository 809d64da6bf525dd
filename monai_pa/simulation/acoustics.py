"""Two acoustic forward models: wave propagation to a detector arc, and a spatial frequency filter.

The arc follows SIMPA's model of the MSOT Acuity Echo. The filter maps initial pressure directly to an image. It is ten
times faster, and also models scanners without an arc or without delay-and-sum.
"""

import numba
import numpy as np
import scipy.fft
from numpy.random import Generator

from monai_pa.reconstruction import Grid, Probe, delay_and_sum
from monai_pa.simulation.anatomy import Anatomy
from monai_pa.simulation.settings import OVERSAMPLING, Aperture, Scanner

DETECTOR_COUNT = 256
DETECTOR_PITCH_MM = 0.34
ARC_RADIUS_MM = 40.0
ARC_CENTRE_BELOW_MEMBRANE_MM = 8.0
SPEED_OF_SOUND_M_S = 1540.0  # the mean for soft tissue
DETECTOR_HIGH_CUT_HZ = 5e6  # the upper band edge of a 3.96 MHz element with 55 % bandwidth
SAMPLING_HZ = 20e6  # half the real scanner's rate, which covers the band that a pixel can resolve
SPECTRAL_RANK = 8  # exceeds the five absorbers because of spectral colouring
FFT_PADDING_PX = 24  # prevents streaks from the skin from wrapping around the image
ACCEPTANCE_ROLLOFF_RADIANS = 0.08


def make_detector_arc_mm(centre_depth_mm: float) -> np.ndarray:
    """Return the (detector, 2) positions, as (depth, x) in mm, of an arc that is centred at ``centre_depth_mm``."""
    angles = (np.arange(DETECTOR_COUNT) - (DETECTOR_COUNT - 1) / 2) * DETECTOR_PITCH_MM / ARC_RADIUS_MM
    return np.stack([centre_depth_mm - ARC_RADIUS_MM * np.cos(angles), ARC_RADIUS_MM * np.sin(angles)], axis=1)


def simulate_arc_image(rng: Generator, pressure: np.ndarray, anatomy: Anatomy, scanner: Scanner) -> np.ndarray:
    """Record (depth, x, wavelength) ``pressure`` with the arc, and reconstruct a (wavelength, depth, x) image."""
    grid = scanner.make_grid()
    detectors_mm = make_detector_arc_mm(anatomy.interpolate_depth_mm(anatomy.gel_mm, 0) + ARC_CENTRE_BELOW_MEMBRANE_MM)
    # Record only the time window in which sound from the grid arrives.
    corners_mm = np.array([(depth, x) for depth in grid.depth_mm[[0, -1]] for x in grid.x_mm[[0, -1]]])
    nearest_mm = np.linalg.norm(detectors_mm - detectors_mm.clip(corners_mm[0], corners_mm[-1]), axis=1).min() - 2
    farthest_mm = np.linalg.norm(detectors_mm[:, None] - corners_mm, axis=2).max() + 2
    s_per_mm = 1e-3 / SPEED_OF_SOUND_M_S
    sample_count = scipy.fft.next_fast_len(int((farthest_mm - nearest_mm) * s_per_mm * SAMPLING_HZ), real=True)
    probe = Probe(detectors_mm, SAMPLING_HZ, nearest_mm * s_per_mm)
    signals = add_noise(rng, simulate_signals(pressure, anatomy.grid, probe, sample_count, scanner), scanner)
    grid, signal_kind = grid.shift_depth(rng.normal(0, scanner.misregistration_mm)), scanner.reconstruction
    return delay_and_sum(
        signals, probe, grid, speed_m_s=SPEED_OF_SOUND_M_S, band_hz=scanner.band_hz, output=signal_kind, thread_count=1
    )


def simulate_signals(pressure: np.ndarray, grid: Grid, probe: Probe, sample_count: int, scanner: Scanner) -> np.ndarray:
    """Return noise-free (wavelength, detector, sample) signals for a (depth, x, wavelength) initial pressure."""
    pixels = pressure.reshape(-1, pressure.shape[-1])
    # Few absorbers form all spectra and propagation is linear, so only the leading spectral components are propagated.
    pixel_subset = pixels[::7].astype(np.float64)
    components = np.linalg.eigh(pixel_subset.T @ pixel_subset)[1][:, -SPECTRAL_RANK:].astype(np.float32)
    components = np.pad(components, ((0, 0), (0, SPECTRAL_RANK - components.shape[1])))
    sources = (pixels @ components).reshape(*grid.shape, SPECTRAL_RANK)
    pulses = np.zeros((len(probe.detectors_mm), sample_count, SPECTRAL_RANK), np.float32)
    _accumulate_pulses(sources, *probe.convert_to_samples(grid, SPEED_OF_SOUND_M_S), pulses)

    # Each pixel emits a spherical wave: the time derivative of a pulse whose amplitude falls as 1 / distance.
    frequencies_hz = scipy.fft.rfftfreq(sample_count, 1 / probe.sampling_hz)
    high_pass = frequencies_hz / np.hypot(frequencies_hz, scanner.detector_low_cut_hz)
    response = 1j * frequencies_hz / 1e6 * high_pass * 0.5 ** ((frequencies_hz / DETECTOR_HIGH_CUT_HZ) ** 2)
    # This factor makes the amplitude independent of the grid spacing and of the sampling rate.
    response *= np.prod(grid.spacing_mm) * probe.compute_samples_per_mm(SPEED_OF_SOUND_M_S) ** 2 * ARC_RADIUS_MM
    spectrum = scipy.fft.rfft(pulses, axis=1) * response.astype(np.complex64)[:, None]
    return (scipy.fft.irfft(spectrum, sample_count, axis=1) @ components.T).transpose(2, 0, 1)


def add_noise(rng: Generator, signals: np.ndarray, scanner: Scanner) -> np.ndarray:
    """Add noise as after pulse-energy correction, which amplifies it for weak pulses and has a gain error itself."""
    pulse_energy = np.exp(-0.5 * ((np.array(scanner.wavelengths_nm) - 760) / 190) ** 2)
    noise_sd = scanner.noise * rng.uniform(0.7, 1.4) / pulse_energy
    traces = signals.transpose(1, 2, 0)
    # Uniform noise is five times faster to sample than Gaussian noise, and the sum over detectors makes it Gaussian.
    noisy = rng.random(traces.shape, np.float32) - np.float32(0.5)
    noisy *= (noise_sd * np.sqrt(12)).astype(np.float32)
    noisy += traces * rng.normal(1, 0.015, len(noise_sd)).astype(np.float32)
    return noisy.transpose(2, 0, 1)


@numba.njit(nogil=True, fastmath=True, cache=True)
def _accumulate_pulses(
    sources: np.ndarray, detectors: np.ndarray, depth: np.ndarray, x: np.ndarray, start: np.float32, pulses: np.ndarray
) -> None:
    """Add each source to ``pulses`` at its time of flight. Positions and ``start`` are in samples."""
    distances = np.empty(len(x), np.float32)
    for row in range(len(depth)):
        for detector in range(len(detectors)):
            pulse = pulses[detector]
            dz = depth[row] - detectors[detector, 0]
            for column in range(len(x)):
                dx = x[column] - detectors[detector, 1]
                distances[column] = np.sqrt(dz * dz + dx * dx)
            for column in range(len(x)):
                delay = distances[column] - start
                if 0 <= delay < len(pulse) - 1:
                    sample = np.uint32(delay)
                    weight = np.float32(1) / distances[column]
                    next_weight = (delay - np.float32(sample)) * weight
                    for component in range(SPECTRAL_RANK):
                        source = sources[row, column, component]
                        pulse[sample, component] += (weight - next_weight) * source
                        pulse[sample + 1, component] += next_weight * source


def apply_aperture_filter(rng: Generator, pressure: np.ndarray, anatomy: Anatomy, scanner: Scanner) -> np.ndarray:
    """Form a PA image with ``scanner.aperture``, which must be set.

    Args:
        pressure: the (depth, x, wavelength) initial pressure on the scanner's grid.
        anatomy: locates the skin, because the noise level is relative to the signal below it.

    Returns:
        A noisy (wavelength, depth, x) image of the kind that ``scanner.reconstruction`` names.
    """
    aperture = scanner.aperture
    assert aperture is not None
    image = compute_analytic_image(pressure, aperture, scanner.pixel_mm, rng.normal(0, scanner.misregistration_mm))
    is_below_skin = scanner.make_grid().depth_mm[:, None] > anatomy.skin_mm[::OVERSAMPLING] + 1
    noise_sd = aperture.noise * np.quantile(np.abs(image[len(image) // 2]) * is_below_skin, 0.998)
    height, width = scanner.shape
    real_and_imaginary = rng.random((len(image), height + 1, width + 1, 2), np.float32) - np.float32(0.5)
    noise = real_and_imaginary.view(np.complex64)[..., 0]
    mixing = np.float32(rng.uniform(0, 1))  # any reconstruction correlates the noise of adjacent pixels
    noise = noise[:, 1:] + mixing * noise[:, :-1]
    image += (noise[..., 1:] + mixing * noise[..., :-1]) * np.float32(noise_sd * np.sqrt(12) / (1 + mixing**2))
    if scanner.reconstruction == "envelope":
        return np.abs(image)
    signed = (image * np.complex64(np.exp(1j * aperture.phase))).real
    return np.maximum(signed, 0) if scanner.reconstruction == "nonnegative" else np.ascontiguousarray(signed)


def compute_analytic_image(pressure: np.ndarray, aperture: Aperture, pixel_mm: float, dz_mm: float = 0.0) -> np.ndarray:
    """Apply the spatial frequency response of ``aperture``, without its ``phase`` and ``noise``.

    Args:
        pressure: the (depth, x, wavelength) initial pressure, with square pixels of size ``pixel_mm``.
        dz_mm: upward shift of the image.

    Returns:
        A complex, noise-free (wavelength, depth, x) image, whose real part is the signed image.
    """
    height, width = pressure.shape[:2]
    sources = np.pad(pressure, ((0, FFT_PADDING_PX), (0, 0), (0, 0)), "linear_ramp")
    fft_shape = [scipy.fft.next_fast_len(length + FFT_PADDING_PX) for length in (len(sources), width)]
    kz, kx = np.meshgrid(*(scipy.fft.fftfreq(length, pixel_mm) for length in fft_shape), indexing="ij")
    # The analytic image consists of the upgoing waves only.
    response = _compute_aperture_gain(aperture, kz, kx) * (1 + np.sign(kz)) * np.exp(2j * np.pi * kz * dz_mm)
    if aperture.ringing_per_mm:
        ratio = np.hypot(kz, kx) / aperture.ringing_per_mm
        butterworth_phase = np.arctan2(np.sqrt(np.float32(2)) * ratio, ratio**2 - 1)
        response *= ratio**2 / np.hypot(1, ratio**2) * np.exp(1j * aperture.lag * butterworth_phase)
    spectrum = scipy.fft.fft2(sources.transpose(2, 0, 1), fft_shape)
    spectrum *= response.astype(np.complex64)
    return scipy.fft.ifft2(spectrum, overwrite_x=True)[:, :height, :width]


def _compute_aperture_gain(aperture: Aperture, kz: np.ndarray, kx: np.ndarray) -> np.ndarray:
    frequency, angle = np.hypot(kz, kx), np.arctan2(np.abs(kx), np.abs(kz))
    blur = np.exp(-2 * np.pi**2 * ((kz * aperture.blur_mm[0]) ** 2 + (kx * aperture.blur_mm[1]) ** 2))
    blur *= np.exp(-frequency * aperture.damping_mm)
    acceptance = 0.5 - 0.5 * np.tanh((angle - aperture.half_angle) / ACCEPTANCE_ROLLOFF_RADIANS)
    # The probe has no directivity at acoustic wavelengths that exceed its width.
    acceptance += (1 - acceptance) * np.exp(-((frequency / 0.03) ** 2))
    return blur * acceptance * (frequency + 1e-6) / np.hypot(frequency + 1e-6, aperture.low_cut_per_mm)
