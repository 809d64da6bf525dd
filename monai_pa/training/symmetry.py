"""Mirror symmetry of the default U-Net's filters, for training from random weights."""

import math
from functools import partial

import torch

from monai_pa.networks import SpectralUNet


def tie_mirrored_filters(network: SpectralUNet) -> None:
    """Make the last half of each hidden layer's filters the left-right mirror images of the first half, in training.

    Anatomy looks the same in a mirrored scan, so each gradient then trains two filters (Cohen and Welling, "Group
    equivariant convolutional networks", ICML 2016). The initial weights and all gradients are made symmetric, so the
    network's structure and stored weights are those of an ordinary one. The output layer stays free.
    """
    for name, parameter in network.named_parameters():
        if name.startswith(("head.", "basis.")) or not parameter.requires_grad:
            continue
        # Reversing a channel axis swaps each filter with its partner. The stem's input channels have no partners.
        axes = (0,) if parameter.ndim == 1 else (0, 3) if name.startswith("stem.") else (0, 1, 3)
        with torch.no_grad():
            # Averaging halves the variance of random kernels, and the normalisation's initial values are constant.
            parameter.copy_(_average_with_mirror(parameter, axes) * (1 if parameter.ndim == 1 else math.sqrt(2)))
        parameter.register_hook(partial(_average_with_mirror, axes=axes))


def _average_with_mirror(tensor: torch.Tensor, axes: tuple[int, ...]) -> torch.Tensor:
    return tensor.lerp(tensor.flip(axes), 0.5)
