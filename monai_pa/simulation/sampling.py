"""Random sampling of parameters and textures, and downsampling to the image grid."""

from collections.abc import Mapping

import numpy as np
from numpy.random import Generator
from scipy.ndimage import gaussian_filter


def sample_log_uniform(rng: Generator, low: float, high: float) -> float:
    """Return a value between ``low`` and ``high`` whose logarithm is uniformly distributed."""
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))


def sample_key[T](rng: Generator, probabilities: Mapping[T, float]) -> T:
    """Return a random key of ``probabilities``, whose values must sum to 1."""
    return list(probabilities)[rng.choice(len(probabilities), p=list(probabilities.values()))]


def keep_or_zero[T: (float, np.ndarray)](rng: Generator, value: T, keep_probability: float) -> T:
    """Return ``value`` with ``keep_probability``, and zero otherwise."""
    return value * (rng.random() < keep_probability)


def sample_smooth_noise(rng: Generator, shape: tuple[int, ...], sigma_px: float | tuple[float, ...]) -> np.ndarray:
    """Return float32 Gaussian noise of unit variance, smoothed by a Gaussian kernel of SD ``sigma_px``."""
    noise = gaussian_filter(rng.standard_normal(shape, np.float32), sigma_px, mode="wrap", truncate=3)
    return noise / np.sqrt(np.mean(noise**2))


def downsample_by_mean(image: np.ndarray, factor: int) -> np.ndarray:
    """Return the means of ``factor`` x ``factor`` blocks over the first two axes of ``image``."""
    height, width, *other_sizes = image.shape
    return image.reshape(height // factor, factor, width // factor, factor, *other_sizes).mean(axis=(1, 3))
