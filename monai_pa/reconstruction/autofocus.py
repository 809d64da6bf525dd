"""Autofocus: the speed of sound at which the images from the left and the right sub-aperture coincide.

Radar calls this map drift. A sharpness metric would fail: a wrong speed focuses a round vessel's edge into a point,
and the skin line is sharp at any speed.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from monai_pa.reconstruction.beamforming import BackProjector, create_thread_pool
from monai_pa.reconstruction.filtering import BAND_HZ, Band, filter_signals
from monai_pa.reconstruction.geometry import Field, Grid, Probe, is_enclosing

SPEEDS_M_S = (1350.0, 1650.0)
"""The search range: from below heavy water to above muscle."""

# These three apply to the default band, and are scaled for a band with a higher cutoff.
_FOCUS_BAND_HZ = (1e6, 4e6)
_PIXEL_MM = 0.18  # half the shortest acoustic wavelength
_SHIFT_PER_STEP_MM = 0.2  # the image shift between consecutive candidate speeds

_MAX_SIDE_PX, _MAX_DETECTOR_COUNT = 224, 512  # limit the run time; 224 pixels are the central 40 mm
_MIN_SPEED_COUNT = 10
_MIN_LATERAL_CYCLES_PER_PX = 0.11  # both sub-apertures see lower lateral frequencies
_CONTRAST_WINDOW_PX = 15  # about two acoustic wavelengths at the lower cutoff
_MIN_PEAK_PROMINENCE = 0.04  # twice the value that pure noise gave in simulation
_MAX_PEAK_WIDTH_M_S = 100  # a peak is located to about a tenth of its width
_MIN_SKEWNESS = 0.3  # a lower skewness may be random, so the polarity is kept


def estimate_speed_of_sound(signals: np.ndarray, probe: Probe, field_mm: Field, band_hz: Band) -> float | None:
    """Estimate the speed of sound from (detector, sample) ``signals``, using the centre of ``field_mm``.

    Returns:
        The speed in m/s (the tissue's, if ``probe`` has a couplant), or None if the score has no distinct peak.
    """
    is_ring, scale = is_enclosing(probe.detectors_mm), _compute_frequency_scale(band_hz, probe)
    probe = replace(probe, f_number=0)  # the full aperture is the most sensitive to the speed
    traces, probe = _prepare_traces(signals, probe, (_FOCUS_BAND_HZ[0] * scale, _FOCUS_BAND_HZ[1] * scale))
    grid = _make_central_grid(field_mm, probe, _PIXEL_MM / scale)
    centre_mm = np.mean(grid.field_mm, axis=1)
    path_mm = np.linalg.norm(probe.detectors_mm - centre_mm, axis=1).mean()
    if probe.couplant:
        path_mm = min(path_mm, centre_mm[0] - probe.couplant.depth_mm)
    speed_count = math.ceil(path_mm * np.log(SPEEDS_M_S[1] / SPEEDS_M_S[0]) * scale / _SHIFT_PER_STEP_MM)
    speeds = np.linspace(*SPEEDS_M_S, max(speed_count, _MIN_SPEED_COUNT))
    batches = _reconstruct_at_speeds(traces, probe, grid, speeds)
    return _locate_peak(speeds, np.concatenate([_score_focus(images, is_ring=is_ring) for images in batches]))


def estimate_phase(signals: np.ndarray, probe: Probe, field_mm: Field, speed_m_s: float, band_hz: Band) -> float:
    """Estimate the phase that detectors and amplifiers add to (detector, sample) ``signals``.

    A ring's image is real except for this phase. A limited view reveals only the polarity.

    Returns:
        The ``phase_degrees`` for ``delay_and_sum`` that makes absorbers positive.
    """
    is_ring = is_enclosing(probe.detectors_mm)
    traces, probe = _prepare_traces(signals, probe, band_hz)
    grid = _make_central_grid(field_mm, probe, _PIXEL_MM / _compute_frequency_scale(band_hz, probe))
    (image,) = next(_reconstruct_at_speeds(traces, probe, grid, np.array([speed_m_s]))).astype(complex)
    phase = np.angle(np.mean(image**2)) / 2 if is_ring else 0.0
    signed = (image * np.exp(-1j * phase)).real
    signed -= signed.mean()
    is_inverted = np.mean(signed**3) < -_MIN_SKEWNESS * np.cos(phase) * np.mean(signed**2) ** 1.5
    return float(round(np.degrees(phase) + (180 if is_inverted else 0)))


def _compute_frequency_scale(band_hz: Band, probe: Probe) -> float:
    """Return the upper cutoff relative to the default's, at least 1. An infinite cutoff carries no information."""
    return 1.0 if math.isinf(band_hz[1]) else max(min(band_hz[1], probe.sampling_hz / 2) / BAND_HZ[1], 1)


def _prepare_traces(signals: np.ndarray, probe: Probe, band_hz: Band) -> tuple[np.ndarray, Probe]:
    """Return the analytic signals of a subset of the active detectors, and the probe reduced to that subset."""
    amplitudes = np.ptp(signals, axis=1)
    active = np.flatnonzero(amplitudes >= amplitudes.max() * 1e-6)
    subset = active[np.linspace(0, len(active) - 1, min(len(active), _MAX_DETECTOR_COUNT)).round().astype(int)]
    traces = filter_signals(signals[subset], probe.sampling_hz, band_hz, analytic=True)
    traces /= np.abs(traces).max() or 1  # prevents overflow on squaring, whatever the unit
    off_plane_mm = np.broadcast_to(probe.off_plane_mm, len(signals))[subset]
    return traces, replace(probe, detectors_mm=probe.detectors_mm[subset], off_plane_mm=off_plane_mm)


def _make_central_grid(field_mm: Field, probe: Probe, pixel_mm: float) -> Grid:
    """Cover the field's centre, excluding the couplant, where the tissue's speed has no effect."""
    (top, bottom), x_range = field_mm
    if probe.couplant and top < probe.couplant.depth_mm < bottom:
        top = probe.couplant.depth_mm
    edges = np.array([(top, bottom), x_range])
    centre, half_side = edges.mean(axis=1, keepdims=True), _MAX_SIDE_PX * pixel_mm / 2
    (top, bottom), (left, right) = edges.clip(centre - half_side, centre + half_side).tolist()
    return Grid.from_pixel_size(((top, bottom), (left, right)), pixel_mm)


def _reconstruct_at_speeds(traces: np.ndarray, probe: Probe, grid: Grid, speeds: np.ndarray) -> Iterator[np.ndarray]:
    """Yield batches of analytic (speed, depth, x) images.

    In a homogeneous medium a change of speed only rescales time, so each speed of a batch uses one SIMD lane.
    """
    from monai_pa.reconstruction.kernel import LANE_COUNT

    batch_size = 1 if probe.couplant else LANE_COUNT // 2
    traces = np.pad(traces, ((0, 0), (1, 1)))  # out-of-range indices are clipped to these zeros
    start = probe.start_s * probe.sampling_hz
    with create_thread_pool() as pool:
        for batch in np.split(speeds, range(batch_size, len(speeds), batch_size)):
            # The time axis starts at the laser pulse and uses the batch's highest speed, which has the longest range.
            sample_count = max(math.ceil(start) + traces.shape[1], 1)
            projector = BackProjector(
                replace(probe, start_s=0), grid, batch[-1], len(traces), sample_count, 2 * len(batch)
            )
            times = np.arange(sample_count)[projector.sample_window, None] * batch[-1] / batch - start + 1
            indices = np.rint(times).astype(int)
            projector.traces.view(np.complex64)[..., : len(batch)] = traces.take(indices, axis=1, mode="clip")
            sums = np.concatenate(list(pool.map(projector.project_rows, projector.row_blocks))).view(np.complex64)
            yield np.ascontiguousarray(sums[..., : len(batch)].transpose(2, 0, 1))


def _score_focus(images: np.ndarray, *, is_ring: bool) -> np.ndarray:
    """Return, for each image, the correlation between its left and right sub-aperture images."""
    import scipy.fft
    from scipy.ndimage import uniform_filter

    spectra = scipy.fft.fft(images, scipy.fft.next_fast_len(images.shape[-1]))
    lateral_frequency = (scipy.fft.fftfreq(spectra.shape[-1]) / _MIN_LATERAL_CYCLES_PER_PX).astype(np.float32)
    half_spectra = (spectra * ramp.clip(0, 1) ** 2 for ramp in (lateral_frequency, -lateral_frequency))
    views = [np.abs(scipy.fft.ifft(half, overwrite_x=True)[..., : images.shape[-1]]) for half in half_spectra]
    global_score = _correlate_images(*views)
    if is_ring:  # opposed detectors must agree too; only their products remain in the mean of images**2
        coherence = _divide_safely(np.abs(_average_pixels(images**2)), _average_pixels(np.abs(images) ** 2))
        return (global_score + coherence).ravel()
    # Local contrast weights faint small vessels over one bright large vessel. The global score counts only if high.
    means = (uniform_filter(view, (1, _CONTRAST_WINDOW_PX, _CONTRAST_WINDOW_PX)) for view in views)
    contrasts = (
        _divide_safely(view - mean, mean + _average_pixels(mean)) for view, mean in zip(views, means, strict=True)
    )
    return (_correlate_images(*contrasts) + global_score.clip(0) ** 3).ravel()


def _correlate_images(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    left, right = left - _average_pixels(left), right - _average_pixels(right)
    norm = np.sqrt(_average_pixels(left**2)) * np.sqrt(_average_pixels(right**2))
    return _divide_safely(_average_pixels(left * right), norm)


def _average_pixels(images: np.ndarray) -> np.ndarray:
    return images.mean(axis=(1, 2), keepdims=True)


def _divide_safely(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    return numerator / np.maximum(denominator, np.float32(1e-20))


def _locate_peak(speeds: np.ndarray, scores: np.ndarray) -> float | None:
    """Return the centroid of the highest peak; None if it is at the range's edge, ambiguous or too wide."""
    threshold = scores.max() - max((scores.max() - scores.min()) / 4, _MIN_PEAK_PROMINENCE)
    first, last = np.flatnonzero(scores > threshold)[[0, -1]]
    is_ambiguous = scores[first : last + 1].min() < threshold - _MIN_PEAK_PROMINENCE
    if first == 0 or last == len(scores) - 1 or is_ambiguous or speeds[last] - speeds[first] > _MAX_PEAK_WIDTH_M_S:
        return None
    upsampled = np.linspace(speeds[0], speeds[-1], 20 * len(speeds))
    return float(round(np.average(upsampled, weights=np.maximum(np.interp(upsampled, speeds, scores) - threshold, 0))))
