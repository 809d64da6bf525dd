"""The U-Net and the per-pixel MLPs, with their spectral input layers. Submodule and buffer names are stored keys."""

import os
from collections.abc import Sequence
from contextlib import nullcontext
from itertools import pairwise
from typing import Any, cast

import numpy as np
import torch
from monai.networks.nets import FullyConnectedNet
from torch import nn
from torch.nn import functional

from monai_pa.spectra import find_nearest_indices

NEGATIVE_SLOPE = 0.1
HIGHER_ORDER_GAIN = 3.0  # the slope and the peaks of a spectrum are small relative to its mean
# Each contrast is gain * (mean at the first wavelengths - mean at the second). The gains equalise their magnitudes.
SPECTRAL_CONTRASTS = (
    ((800, 850, 890), (670, 700, 730), 1.5),  # oxygenated blood rises, and melanin falls
    ((930,), (850, 890), 5.0),  # fat, and the probe's membrane
    ((760,), (730, 800), 6.0),  # the peak of deoxygenated blood
    ((975, 1030, 1090), (850, 890), 2.0),  # water
    ((760, 800), (700, 890), 4.0),  # the curvature of the spectrum
    ((1150, 1210, 1280), (1030, 1090), 2.0),  # fat and water, where blood absorbs little
)


def _detect_bfloat16() -> bool:
    """Return whether oneDNN has native bfloat16 instructions on this CPU. Emulation is slower than float32."""
    # torch has no public query for oneDNN's instruction set limit, so it is read from oneDNN's environment variables.
    isa_limit = (os.environ.get("ONEDNN_MAX_CPU_ISA") or os.environ.get("DNNL_MAX_CPU_ISA", "")).upper()
    is_disabled = isa_limit.startswith(("SSE", "AVX2")) or isa_limit in ("AVX", "AVX512_CORE", "AVX512_CORE_VNNI")
    has_instructions = torch.cpu.get_capabilities().get("avx512_bf16", False)
    return bool(has_instructions and torch.backends.mkldnn.is_available() and not is_disabled)


HAS_BFLOAT16 = _detect_bfloat16()


class SpectralBasis(nn.Module):
    """Project the PA channels onto the first ``size`` cosines over the wavelength range. US passes through.

    The coefficients are integrals over wavelength, so they do not depend on the sampling density, and they exclude
    most of the noise. Channels without wavelengths are treated as evenly spaced.
    """

    matrix: torch.Tensor

    def __init__(self, in_channels: int, pa_channels: int, wavelengths_nm: Sequence[float] | None, size: int) -> None:
        super().__init__()
        size = min(size, pa_channels)
        self.feature_count = size + in_channels - pa_channels
        matrix = np.zeros((in_channels, self.feature_count))
        matrix[pa_channels:, size:] = 1
        if pa_channels:
            matrix[:pa_channels, :size] = _build_cosines(np.array(wavelengths_nm or range(pa_channels), float), size)
        self.register_buffer("matrix", torch.from_numpy(matrix).float())

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        return _project_channels(self.matrix.T.expand(image.shape[0], -1, -1), image)


class BandBasis(nn.Module):
    """Compute the mean of the measured bands and the first ``size - 1`` SPECTRAL_CONTRASTS. US passes through.

    Unmeasured bands are interpolated, so each feature keeps its meaning for any set of bands. ``forward`` also
    returns a learned (batch, code_size) embedding of that set, as an image differs in meaning at 700 and 1200 nm.
    """

    contrasts: torch.Tensor
    nearness: torch.Tensor
    us_rows: torch.Tensor

    def __init__(self, in_channels: int, bands_nm: Sequence[float], size: int, code_size: int) -> None:
        super().__init__()
        centres_nm, self.band_count = np.array(bands_nm), len(bands_nm)
        contrasts = [
            gain * (_build_mean_weights(positive_nm, centres_nm) - _build_mean_weights(negative_nm, centres_nm))
            for positive_nm, negative_nm, gain in SPECTRAL_CONTRASTS[: size - 1]
        ]
        self.feature_count = min(size, 1 + len(contrasts)) + in_channels - self.band_count
        self.code = nn.Linear(self.band_count, code_size)
        self.register_buffer("contrasts", torch.tensor(np.array(contrasts)).float().view(-1, self.band_count))
        # Shepard's inverse-distance weights. Unlike linear interpolation, they are one product for any set of bands.
        self.register_buffer("nearness", torch.tensor((np.abs(centres_nm[:, None] - centres_nm) + 1) ** -3.0).float())
        self.register_buffer("us_rows", torch.eye(in_channels)[self.band_count :])

    def forward(self, image: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        is_measured = (image[:, : self.band_count].amax(dim=(2, 3)) > 0).float()[:, None]
        weights = torch.cat([is_measured, is_measured * self.nearness], dim=1)
        weights = weights / weights.sum(dim=2, keepdim=True).clamp_min(1e-20)
        pa_rows = torch.cat([weights[:, :1], (self.contrasts[:, :, None] * weights[:, None, 1:]).sum(dim=2)], dim=1)
        rows = [functional.pad(pa_rows, (0, self.us_rows.shape[0])), self.us_rows.expand(image.shape[0], -1, -1)]
        return _project_channels(torch.cat(rows, dim=1), image), self.code(is_measured[:, 0])


def _build_mean_weights(wavelengths_nm: tuple[int, ...], centres_nm: np.ndarray) -> np.ndarray:
    counts = np.bincount(find_nearest_indices(centres_nm, wavelengths_nm), minlength=len(centres_nm))
    return counts / len(wavelengths_nm)


def _build_cosines(wavelengths_nm: np.ndarray, size: int) -> np.ndarray:
    widths = np.gradient(wavelengths_nm) if len(wavelengths_nm) > 1 else np.ones(1)
    positions = (np.cumsum(widths) - widths / 2) / widths.sum()
    gains = np.where(np.arange(size) == 0, 1, HIGHER_ORDER_GAIN)
    return np.cos(np.pi * positions[:, None] * np.arange(size)) * gains * (widths / widths.sum())[:, None]


def _project_channels(matrices: torch.Tensor, image: torch.Tensor) -> torch.Tensor:
    """Map (batch, channel, depth, x) to (batch, depth, x, feature), in one matrix product for either memory layout."""
    batch_size, _, row_count, column_count = image.shape
    features = torch.bmm(matrices, image.flatten(2))  # five times faster with pixels as the last axis
    return features.transpose(1, 2).contiguous().view(batch_size, row_count, column_count, matrices.shape[1])


class ConvBlock(nn.Sequential):
    """A convolution, batch normalisation and a leaky ReLU."""

    def __init__(self, in_channels: int, out_channels: int, kernel_size: int = 3, stride: int = 1) -> None:
        conv = nn.Conv2d(in_channels, out_channels, kernel_size, stride, padding=(kernel_size - 1) // 2, bias=False)
        super().__init__(conv, nn.BatchNorm2d(out_channels), nn.LeakyReLU(NEGATIVE_SLOPE, inplace=True))

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        if self.training or len(self) < 3:  # fuse_for_inference removes the normalisation layer
            return super().forward(image)
        conv, _, activation = cast(Any, self)  # fold here too, so that rounding matches a fused block
        return activation(functional.conv2d(image, *self.fold_batch_norm(), conv.stride, conv.padding))

    def fold_batch_norm(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the weight and bias of one convolution that includes the normalisation."""
        conv, norm, _ = cast(Any, self)
        gain = norm.weight * (norm.running_var + norm.eps).rsqrt()
        return conv.weight * gain[:, None, None, None], norm.bias - norm.running_mean * gain


class SpectralUNet(nn.Module):
    """The default U-Net. It is sized for two CPU cores, and skips full resolution, which would dominate the run time.

    The first convolution has stride 2, and the last predicts all four pixels of each 2 x 2 cell, so layers three
    pixels thick keep their edges. Skip connections are additive.

    Args:
        pa_channels: the number of leading input channels that are PA. A remaining channel is US.
        wavelengths_nm: the wavelengths of the PA channels, or None if unknown.
        widths: channel counts at 1/2, 1/4, ... of the input resolution.
        basis: the number of coefficients per spectrum.
        dropout: the probability of dropping a channel of the deepest level.
        banded: if True, ``wavelengths_nm`` are the centres of bands, any of which a scan may leave empty.
        deep_factor: multiplies the last two ``widths``, which costs little time, for weights that serve any scanner.
        mixed_precision: if True, convolve in bfloat16 on a CPU that supports it. The weights stay float32.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        pa_channels: int,
        wavelengths_nm: Sequence[float] | None,
        widths: Sequence[int],
        basis: int,
        dropout: float,
        banded: bool = False,
        deep_factor: float = 1,
        mixed_precision: bool = False,
    ) -> None:
        super().__init__()
        self.mixed_precision = mixed_precision and HAS_BFLOAT16
        widths = [*widths[:-2], *(round(deep_factor * width) for width in widths[-2:])]
        self.basis = (
            BandBasis(in_channels, wavelengths_nm or (), basis, widths[0])
            if banded
            else SpectralBasis(in_channels, pa_channels, wavelengths_nm, basis)
        )
        self.stem = ConvBlock(self.basis.feature_count, widths[0], kernel_size=4, stride=2)
        self.down = nn.ModuleList(
            nn.Sequential(ConvBlock(upper, lower, stride=2), ConvBlock(lower, lower))
            for upper, lower in pairwise(widths)
        )
        self.dropout = nn.Dropout2d(dropout)
        self.narrow = nn.ModuleList(nn.Conv2d(lower, upper, 1, bias=False) for upper, lower in pairwise(widths))
        self.up = nn.ModuleList(ConvBlock(width, width) for width in widths[:-1])
        self.head = nn.Conv2d(widths[0], 4 * out_channels, 1)
        self.to(memory_format=torch.channels_last)

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        row_count, column_count = image.shape[2:]
        # Tracing and torch.export make sizes symbolic. Their graph must run at any size, and on any CPU.
        is_symbolic = not isinstance(row_count, int)
        features, code = self.basis(image) if isinstance(self.basis, BandBasis) else (self.basis(image), None)
        features = features.permute(0, 3, 1, 2)
        with nullcontext() if is_symbolic else torch.autocast("cpu", torch.bfloat16, enabled=self.mixed_precision):
            if is_symbolic or row_count % 2 or column_count % 2:
                features = functional.pad(features, (0, column_count % 2, 0, row_count % 2))
            cell_logits = self._compute_cell_logits(features, code)
        return functional.pixel_shuffle(cell_logits, 2).contiguous().to(image.dtype)[..., :row_count, :column_count]

    def _compute_cell_logits(self, features: torch.Tensor, code: torch.Tensor | None) -> torch.Tensor:
        features = self.stem(features)
        levels = [features if code is None else features + code[:, :, None, None].to(features.dtype)]
        for encoder_block in self.down:
            levels.append(encoder_block(levels[-1]))
        features = self.dropout(levels.pop())
        for projection, decoder_block in zip(reversed(self.narrow), reversed(self.up), strict=True):
            skip = levels.pop()
            upsampled = functional.interpolate(projection(features), scale_factor=2.0)
            features = decoder_block(skip + upsampled[..., : skip.shape[2], : skip.shape[3]])
        return self.head(features)


class SpectralMLP(nn.Module):
    """The default per-pixel MLP: a ``SpectralBasis``, then fully connected layers.

    Args:
        pa_channels, wavelengths_nm, basis: as in ``SpectralUNet``.
        widths: the sizes of the hidden layers.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        pa_channels: int,
        wavelengths_nm: Sequence[float] | None,
        widths: Sequence[int],
        basis: int,
    ) -> None:
        super().__init__()
        self.basis = SpectralBasis(in_channels, pa_channels, wavelengths_nm, basis)
        self.layers = nn.Sequential()
        for in_features, out_features in pairwise([self.basis.feature_count, *widths]):
            self.layers.extend([nn.Linear(in_features, out_features), nn.LeakyReLU(NEGATIVE_SLOPE)])
        self.head = nn.Linear(widths[-1], out_channels)

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        return self.head(self.layers(self.basis(image))).permute(0, 3, 1, 2).contiguous()


class PaperMLP(nn.Module):
    """The per-pixel MLP of the paper's section 2A: four hidden layers of ``2 * in_channels``, with ``dropout``."""

    def __init__(self, in_channels: int, out_channels: int, dropout: float) -> None:
        super().__init__()
        self.network = FullyConnectedNet(in_channels, out_channels, [2 * in_channels] * 4, dropout, act="leakyrelu")

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        pixels = image.permute(0, 2, 3, 1)
        return self.network(pixels.flatten(0, 2)).unflatten(0, pixels.shape[:3]).permute(0, 3, 1, 2)


def fuse_for_inference(network: nn.Module) -> nn.Module:
    """Fold batch normalisation into the convolutions once, and cast mixed-precision weights to bfloat16.

    Returns:
        ``network``, modified in place. It is in evaluation mode, and can no longer be trained.
    """
    for block in network.eval().requires_grad_(False).modules():
        if isinstance(block, ConvBlock):
            block[0].weight, block[0].bias = (nn.Parameter(tensor, False) for tensor in block.fold_batch_norm())
            del block[1]
    if isinstance(network, SpectralUNet) and network.mixed_precision and network.head.weight.is_cpu:
        for module in network.children():
            if module is not network.basis:
                module.bfloat16()
    return network
