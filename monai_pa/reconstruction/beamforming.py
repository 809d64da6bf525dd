"""Delay-and-sum beamforming for any detector geometry."""

import math
import os
from concurrent.futures import ThreadPoolExecutor
from itertools import repeat
from typing import Literal

import numpy as np

from monai_pa.reconstruction.filtering import Band, filter_signals
from monai_pa.reconstruction.geometry import Grid, Probe

SignalKind = Literal["signed", "envelope", "nonnegative"]

_MAX_THREAD_COUNT = 16  # a 400-row image has only 13 row blocks to distribute


def delay_and_sum(
    signals: np.ndarray,
    probe: Probe,
    grid: Grid,
    *,
    speed_m_s: float,
    band_hz: Band | None,
    output: SignalKind = "envelope",
    phase_degrees: float = 0.0,
    thread_count: int | None = None,
) -> np.ndarray:
    """Reconstruct an image. A 90-degree phase shift turns a small absorber's N-shaped wave into a positive peak.

    Args:
        signals: (wavelength, detector, sample) pressure.
        band_hz: the lower and upper cutoff; None disables the band-pass.
        output: "signed"; "nonnegative", which is clipped at 0; or "envelope", the magnitude of the analytic image.
        phase_degrees: the detectors' phase, which is removed; 180 for an inverting amplifier.

    Returns:
        A float32 (wavelength, depth, x) image on ``grid``.

    Raises:
        ValueError: if ``probe`` has another detector count than ``signals``, or non-finite values.
    """
    from monai_pa.reconstruction.kernel import GROUP_SIZE, LANE_COUNT

    wavelength_count, detector_count, sample_count = signals.shape
    analytic = output == "envelope"
    lanes_per_wavelength = 2 if analytic else 1
    channel_count, batch_size = lanes_per_wavelength * wavelength_count, LANE_COUNT // lanes_per_wavelength
    projector = BackProjector(probe, grid, speed_m_s, detector_count, sample_count, channel_count)
    image = np.empty((wavelength_count, *grid.shape), np.float32)

    def load_traces(channels: slice, group: slice) -> None:
        block = filter_signals(signals[channels, group], probe.sampling_hz, band_hz, phase_degrees, analytic=analytic)
        block = block[..., projector.sample_window]
        projector.traces.view(block.dtype)[group, :, : len(block)] = block.transpose(1, 2, 0)

    def write_rows(channels: slice, rows: slice) -> None:
        block, sums = image[channels, rows], projector.project_rows(rows)
        values = np.abs(sums.view(np.complex64)) if analytic else sums
        np.divide(values[..., : len(block)].transpose(2, 0, 1), detector_count, out=block)

    groups = [slice(start, min(start + GROUP_SIZE, detector_count)) for start in range(0, detector_count, GROUP_SIZE)]
    with create_thread_pool(thread_count) as pool:
        for start in range(0, wavelength_count, batch_size):
            channels = slice(start, start + batch_size)
            list(pool.map(load_traces, repeat(channels), groups))
            list(pool.map(write_rows, repeat(channels), projector.row_blocks))
    if probe.f_number:
        image *= _compute_aperture_gain(probe, grid)[:, None]
    return np.maximum(image, 0, out=image) if output == "nonnegative" else image


def _compute_aperture_gain(probe: Probe, grid: Grid) -> np.ndarray:
    """Compensate shallow rows for their smaller aperture. The square root balances noise, layers and vessels."""
    width_mm = np.ptp(probe.detectors_mm[:, 1])
    aperture_fraction = np.abs(grid.depth_mm - probe.detectors_mm[:, 0].mean()) / probe.f_number / width_mm
    return (aperture_fraction.clip(2 / len(probe.detectors_mm), 1) ** -0.5).astype(np.float32)


def create_thread_pool(thread_count: int | None = None) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(thread_count or min(os.cpu_count() or 1, _MAX_THREAD_COUNT))


class BackProjector:
    """The kernel's buffers and parameters for one probe, grid and speed of sound, and ``channel_count`` real channels.

    Attributes:
        sample_window: the samples in which sound from the grid arrives.
        traces: the (detector, sample in the window, lane) input buffer, which the caller fills.
        row_blocks: slices of the grid's rows, one per thread task.
    """

    def __init__(
        self, probe: Probe, grid: Grid, speed_m_s: float, detector_count: int, sample_count: int, channel_count: int
    ) -> None:
        from monai_pa.reconstruction.kernel import GROUP_SIZE, LANE_COUNT, NARROW_LANE_COUNT, TILE_SIZE

        positions, self._depth, self._x, start = probe.convert_to_samples(grid, speed_m_s)
        scale, couplant = probe.compute_samples_per_mm(speed_m_s), probe.couplant
        membrane, speed_ratio = (couplant.depth_mm * scale, speed_m_s / couplant.speed_m_s) if couplant else (-1e9, 1.0)
        padded_count = math.ceil(detector_count / GROUP_SIZE) * GROUP_SIZE  # the added detectors have zero traces
        self._detectors = np.zeros((padded_count, 3), np.float32)
        self._detectors[:detector_count, :2] = positions
        self._detectors[:detector_count, 2] = probe.off_plane_mm * scale
        # The kernel has no bounds checks.
        inputs = (self._detectors, self._depth, self._x, start, membrane, speed_ratio)
        if len(positions) != detector_count or not all(np.isfinite(values).all() for values in inputs):
            raise ValueError(f"{detector_count} signals need {detector_count} detectors, and finite probe parameters")
        nearest, farthest = _compute_distance_range(self._detectors[:detector_count], self._depth, self._x)
        arrivals = nearest * min(speed_ratio, 1) - start - 1, farthest * max(speed_ratio, 1) - start + 3
        self.sample_window = window = slice(*np.clip(arrivals, 0, sample_count).astype(int))
        lane_count = NARROW_LANE_COUNT if channel_count <= NARROW_LANE_COUNT else LANE_COUNT
        self._padded_traces = _allocate_aligned((padded_count, window.stop - window.start + 3, lane_count))
        self._scalars = np.array([start + window.start - 1, membrane, speed_ratio, probe.f_number], np.float32)
        self.traces = self._padded_traces[:detector_count, 1:-2]
        self.row_blocks = [slice(row, row + TILE_SIZE) for row in range(0, len(self._depth), TILE_SIZE)]

    def project_rows(self, rows: slice) -> np.ndarray:
        """Return the (depth, x, lane) sum over the detectors."""
        from monai_pa.reconstruction.kernel import back_project

        sums = _allocate_aligned((len(self._depth[rows]), len(self._x), self.traces.shape[2]))
        back_project(sums, self._padded_traces, self._detectors, self._depth[rows], self._x, *self._scalars)
        return sums


def _compute_distance_range(detectors: np.ndarray, depth: np.ndarray, x: np.ndarray) -> tuple[float, float]:
    """Return the minimum and maximum distance from any detector to the grid."""
    corners = np.array([[depth.min(), x.min(), 0], [depth.max(), x.max(), 0]])
    nearest = np.linalg.norm(detectors - detectors.clip(*corners), axis=1).min()
    farthest = np.linalg.norm(np.abs(detectors - corners[:, None]).max(axis=0), axis=1).max()
    return nearest, farthest


def _allocate_aligned(shape: tuple[int, ...]) -> np.ndarray:
    """Return float32 zeros aligned to a 64-byte cache line, so that no vector load spans two lines."""
    size = math.prod(shape)
    buffer = np.zeros(size + 16, np.float32)
    return buffer[-buffer.ctypes.data % 64 // 4 :][:size].reshape(shape)
