"""Filters for raw signals: the band-pass, and removal of offsets, the laser's electrical spike and faulty channels."""

import numpy as np

from monai_pa.reconstruction.geometry import Probe, compute_focal_length_mm

type Band = tuple[float, float]

BAND_HZ = (50e3, 7e6)
"""The default passband: OPTARI's lower cutoff and PAISKINTONE's upper cutoff for the Acuity Echo."""

_MAX_SPIKE_S = 4e-6  # 6 mm of depth under a linear array
_SPIKE_GAP_S = 0.25e-6  # one period at 4 MHz, so that a zero crossing is not mistaken for the spike's end
_OUTLIER_RATIO = 4  # relative to the baseline level of a sample, channel or frequency
_MEDIAN_CHANNEL_COUNT = 17  # a faulty block of 8 channels, as on one amplifier chip, is a minority of this window
_WATER_SPEED_MM_S = 1.5e6


def filter_signals(
    signals: np.ndarray, sampling_hz: float, band_hz: Band | None, phase_degrees: float = 0.0, *, analytic: bool
) -> np.ndarray:
    """Apply the band-pass, and shift the phase by -90 - ``phase_degrees``.

    The same FFT gives the analytic signal. SciPy's ``hilbert`` would add 15 % and 0.4 s of imports.
    """
    import scipy.fft

    length = scipy.fft.next_fast_len(signals.shape[-1], real=True)
    frequencies_hz = np.maximum(scipy.fft.rfftfreq(length, 1 / sampling_hz), 1e-3)  # avoids division by zero
    magnitude = np.ones_like(frequencies_hz)
    if band_hz:  # fourth-order Butterworth edges
        magnitude = 1 / np.sqrt((1 + (band_hz[0] / frequencies_hz) ** 8) * (1 + (frequencies_hz / band_hz[1]) ** 8))
    gain = -1j * magnitude
    gain *= np.exp(-1j * np.radians(phase_degrees))
    gain[0] = 0
    signals = np.asarray(signals, np.float32)
    spectrum = scipy.fft.rfft(signals - signals.mean(axis=-1, keepdims=True), length)
    spectrum *= (gain * (2 if analytic else 1)).astype(np.complex64)
    return (scipy.fft.ifft if analytic else scipy.fft.irfft)(spectrum, length, overwrite_x=True)


def clean_signals(signals: np.ndarray, probe: Probe) -> np.ndarray:
    """Return a detrended copy of (wavelength, detector, sample) signals, with the spike and faulty channels zeroed."""
    from scipy.ndimage import median_filter

    signals = np.where(np.isfinite(signals).all(axis=-1, keepdims=True), signals, 0).astype(np.float32)
    first_sample = min(_find_first_acoustic_sample(signals, probe), signals.shape[-1] - 2)
    signals[..., :first_sample] = 0
    acoustic = signals[..., first_sample:]
    # Detrend so that both ends are zero; a step would make the filters ring.
    margin = max(round(4 * _SPIKE_GAP_S * probe.sampling_hz), 1)
    start, end = (np.median(part, axis=-1, keepdims=True) for part in (acoustic[..., :margin], acoustic[..., -margin:]))
    acoustic -= start + (end - start) * np.linspace(0, 1, acoustic.shape[-1], dtype=np.float32)
    levels = acoustic.std(axis=-1).mean(axis=0)
    active = np.flatnonzero(levels > levels.max() * 1e-6)
    # The quantile keeps good channels from being outliers when every second channel holds only noise.
    baseline = np.maximum(median_filter(levels[active], _MEDIAN_CHANNEL_COUNT, mode="mirror"), np.quantile(levels, 0.8))
    signals[:, active[levels[active] > _OUTLIER_RATIO * baseline]] = 0
    return signals


def _find_first_acoustic_sample(signals: np.ndarray, probe: Probe) -> int:
    """Skip the laser pulse and its spike, and for an arc or ring the first fifth of the radius, which is empty."""
    sampling_hz = probe.sampling_hz
    first_sample = max(round(-probe.start_s * sampling_hz), 0)
    # Differences ignore an amplifier's slow recovery, which is not part of the spike.
    levels = np.abs(np.diff(signals.mean(axis=0)[:, first_sample:])).mean(axis=0)
    threshold = max(_OUTLIER_RATIO * np.median(levels), levels.max() / 100)
    outliers = np.flatnonzero(levels[: round(_MAX_SPIKE_S * sampling_hz)] > threshold)
    gap = _SPIKE_GAP_S * sampling_hz
    spike_count = np.flatnonzero(np.diff(outliers, prepend=-gap, append=np.inf) > 2 * gap)[0]
    if spike_count:  # add a margin: the spike rings on below the noise, and summing over detectors would reveal it
        first_sample += round(min(1.5 * outliers[spike_count - 1] + gap, _MAX_SPIKE_S * sampling_hz))
    if (radius_mm := compute_focal_length_mm(probe.detectors_mm)) is None:
        return first_sample
    return max(first_sample, round((radius_mm / 5 / _WATER_SPEED_MM_S - probe.start_s) * sampling_hz))


def estimate_band_hz(signals: np.ndarray, sampling_hz: float) -> Band:
    """Return ``BAND_HZ``, extended to 1.5 times the peak frequency of (..., sample) signals if that is higher."""
    from scipy.ndimage import median_filter
    from scipy.signal import welch

    hz, power = welch(signals, sampling_hz, nperseg=min(max(round(1e-5 * sampling_hz), 8), signals.shape[-1]))
    power = median_filter(power.reshape(-1, len(hz)).mean(axis=0), 15)  # 1.5 MHz wide, to reject radio interference
    peak_hz = hz[power.argmax()] if power.max() > _OUTLIER_RATIO * power[hz <= BAND_HZ[1] / 2].max() else 0
    return BAND_HZ[0], max(BAND_HZ[1], round(1.5 * float(peak_hz), -5))
