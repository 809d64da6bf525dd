"""Running any network on an image of any size."""

from typing import Any, cast

import torch
from monai.data import MetaTensor
from monai.inferers import Inferer
from monai.networks import eval_mode
from torch import nn
from torch.nn import functional

from monai_pa.errors import InputError

CANDIDATE_SIDES_PX = [2**power for power in range(9)]  # a network halves its input up to eight times
MIN_PROBE_SIDE_PX = 64  # large enough for a network that accepts odd sides


class PaddingInferer(Inferer):
    """Zero-pad (batch, channel, depth, x) images at the bottom and right to a valid input size, and crop the logits.

    The valid sizes are probed at the first call and cached, so an instance serves one network.
    """

    def __init__(self) -> None:
        self._constraints: tuple[int, int] | None = None

    def __call__(self, inputs: torch.Tensor, network: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
        inputs = inputs.as_tensor() if isinstance(inputs, MetaTensor) else inputs
        self._constraints = self._constraints or _probe_size_constraints(getattr(network, "module", network), inputs)
        divisor, min_side = self._constraints
        if divisor == min_side == 1:
            return _compute_logits(network, inputs)
        height, width = inputs.shape[2:]
        # sym_max avoids a branch, so that an ONNX file pads each image according to its size.
        sides = (cast(int, torch.sym_max(side, min_side)) for side in (height, width))
        padded_height, padded_width = ((side + divisor - 1) // divisor * divisor for side in sides)
        padded = functional.pad(inputs, (0, padded_width - width, 0, padded_height - height))
        return _compute_logits(network, padded)[..., :height, :width]


def _compute_logits(network: Any, images: torch.Tensor) -> torch.Tensor:
    output = network(images)
    heads = list(output) if isinstance(output, list | tuple) else output.unbind(1) if output.ndim == 5 else [output]
    if len(heads) > 1 and network.training:
        raise InputError("network_def: returns several outputs, and the loss accepts one. Disable deep supervision.")
    return heads[0]


def _probe_size_constraints(network: nn.Module, example: torch.Tensor) -> tuple[int, int]:
    """Return the number that must divide each side of the input, and the minimum side."""
    cause = "its output differs in size from its input"

    def is_valid_shape(*shape: int) -> bool:
        nonlocal cause
        try:
            return _compute_logits(network, example.new_ones(1, example.shape[1], *shape)).shape[2:] == shape
        except (RuntimeError, ValueError) as error:
            cause = str(error).partition("\n")[0]
            return False

    with eval_mode(network):
        for divisor in CANDIDATE_SIDES_PX:
            probe_side = max(MIN_PROBE_SIDE_PX, 2 * divisor) + divisor  # an odd multiple of the divisor
            if is_valid_shape(probe_side, probe_side + 2 * divisor):
                valid_sides = (side for side in CANDIDATE_SIDES_PX if side >= divisor and is_valid_shape(side, side))
                return divisor, next(valid_sides, probe_side)
    raise InputError(
        f"network_def: cannot label a 2-D image of {example.shape[1]} channel(s) ({cause}). Set spatial_dims to 2 and "
        'use "@input_channels". If it accepts one size only, set the config\'s inferer to a SlidingWindowInferer.'
    )
