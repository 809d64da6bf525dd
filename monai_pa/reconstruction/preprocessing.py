"""The preprocessing in the paper's appendix. ``convert`` and the MONAI transforms both call these functions."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

import numpy as np

from monai_pa.reconstruction.geometry import Field, Grid

SECTION_COUNT = 4  # as in the paper's appendix


@dataclass(frozen=True, eq=False)
class Series:
    """A lazily read array with one image, or one sinogram, per sweep and channel. It need not fit into memory.

    Attributes:
        weights: (sweep, channel) factors; 0 for a missing or unusable pulse.
        sum_weighted: takes such factors, reads the non-zero pulses, and returns their (channel, ...) sum over sweeps.
    """

    weights: np.ndarray
    sum_weighted: Callable[[np.ndarray], np.ndarray]

    @classmethod
    def from_reader(cls, weights: np.ndarray, read_pulse: Callable[[int, int], np.ndarray]) -> Series:
        """Create a series from ``read_pulse(sweep, channel)``."""

        def compute_weighted_sum(factors: np.ndarray) -> np.ndarray:
            sums = None
            for sweep, channel in np.argwhere(factors):
                term = np.multiply(read_pulse(sweep, channel), factors[sweep, channel], dtype=np.float32)
                sums = np.zeros((factors.shape[1], *term.shape), np.float32) if sums is None else sums
                sums[channel] += term
            assert sums is not None
            return sums

        return cls(np.asarray(weights, float), compute_weighted_sum)

    def scale_weights(self, factors: np.ndarray) -> Series:
        return replace(self, weights=self.weights * factors)

    def has_all_channels(self, sweeps: np.ndarray) -> bool:
        return bool(self.weights[sweeps].any(axis=0).all())

    def compute_mean(self, sweeps: np.ndarray | slice) -> np.ndarray:
        factors = np.zeros_like(self.weights)
        factors[sweeps] = self.weights[sweeps] / np.count_nonzero(self.weights[sweeps], axis=0)
        return self.sum_weighted(factors)


def compute_energy_weights(energy: np.ndarray | float) -> np.ndarray:
    """Return ``1 / energy`` for each pulse; 0 where the energy is NaN, or so low that float32 could overflow."""
    energy = np.asarray(energy, float)
    return np.divide(1, energy, out=np.zeros_like(energy), where=energy > 1e-30)


def split_into_sections(sweep_count: int, section_count: int = SECTION_COUNT) -> list[slice]:
    """Return up to ``section_count`` equal slices of the sweeps. As in the appendix, the remainder is dropped."""
    length = max(sweep_count // section_count, 1)
    return [slice(index * length, (index + 1) * length) for index in range(min(section_count, sweep_count))]


def find_sharpest_section(sections: Iterable[np.ndarray]) -> int:
    """Return the index of the ([channel,] depth, x) image whose channel mean has the highest mean gradient."""
    planes = (section.reshape(-1, *section.shape[-2:]).mean(axis=0) for section in sections)
    return int(np.argmax([np.hypot(*np.gradient(plane)).mean() for plane in planes]))


def crop_images(images: np.ndarray, grid: Grid, field_mm: Field) -> tuple[np.ndarray, Grid]:
    """Return a view of the pixels of (..., depth, x) ``images`` whose centres lie in ``field_mm``, and its grid."""
    rows, columns = grid.find_slices(field_mm)
    return images[..., rows, columns], grid.crop_to_field(field_mm)


def resample_images(images: np.ndarray, grid: Grid, target: Grid) -> np.ndarray:
    """Crop and resize with anti-aliasing, like scikit-image's ``resize`` but with a sub-pixel offset.

    Args:
        images: (..., depth, x) values on ``grid``.
        target: the output grid, in the same coordinates as ``grid``.

    Returns:
        A float32 array of shape (..., *target.shape).
    """
    from scipy.ndimage import affine_transform, gaussian_filter

    images, grid = crop_images(images, grid, target.field_mm)
    scale = np.divide(target.spacing_mm, grid.spacing_mm)
    offset_px = np.subtract(target.origin_mm, grid.origin_mm) / grid.spacing_mm
    resized = np.empty((*images.shape[:-2], *target.shape), np.float32)
    for index in np.ndindex(images.shape[:-2]):
        smoothed = gaussian_filter(np.asarray(images[index], np.float32), np.maximum(scale - 1, 0) / 2, mode="mirror")
        affine_transform(smoothed, scale, offset_px, target.shape, resized[index], order=1, mode="mirror")
    return resized


def resample_labels(labels: np.ndarray, grid: Grid, target: Grid) -> np.ndarray:
    """Resample (..., depth, x) ``labels`` from ``grid`` to ``target`` by nearest neighbour."""
    rows, columns = (
        np.rint((centres - grid.origin_mm[axis]) / grid.spacing_mm[axis]).astype(int).clip(0, grid.shape[axis] - 1)
        for axis, centres in enumerate((target.depth_mm, target.x_mm))
    )
    return labels[..., rows[:, None], columns]
