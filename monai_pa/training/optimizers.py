"""The Muon optimiser, with which a few hundred training steps suffice."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import nn

# From K. Jordan et al., "Muon: An optimizer for hidden layers in neural networks", 2024 (the quintic iteration).
_NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
_ITERATION_COUNT = 5


class Muon(torch.optim.Optimizer):
    """Orthogonalised momentum for the hidden layers' weights, and Adam for the last layer, biases and scales.

    ``torch.optim.Muon`` does not support convolution kernels, and uses bfloat16 even on CPUs where that is slow.

    Args:
        params: the network's parameters, in layer order.
        lr: learning rate of all parameters.
        momentum: Nesterov momentum of the hidden weights.
        weight_decay: decoupled weight decay of the hidden weights.
    """

    def __init__(
        self, params: Iterable[nn.Parameter], lr: float, momentum: float = 0.9, weight_decay: float = 0.05
    ) -> None:
        parameters = list(params)
        hidden_weights = [parameter for parameter in parameters if parameter.ndim > 1][:-1]
        adam_parameters = [parameter for parameter in parameters if id(parameter) not in map(id, hidden_weights)]
        # With "fused", load_state_dict moves Adam's step counts to the device of the parameters.
        defaults = {"lr": lr, "momentum": momentum, "weight_decay": weight_decay, "fused": True}
        super().__init__([{"params": hidden_weights}, {"params": adam_parameters}], defaults)
        self._adam = torch.optim.Adam(adam_parameters, lr, betas=(0.9, 0.99), fused=True)

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        muon_group, adam_group = self.param_groups
        self._adam.state, self._adam.param_groups[0]["lr"] = self.state, adam_group["lr"]
        loss = self._adam.step(closure)
        weights = [weight for weight in muon_group["params"] if weight.grad is not None]
        learning_rate, momentum = muon_group["lr"], muon_group["momentum"]
        for weight in weights:
            if not self.state[weight]:
                self.state[weight]["velocity"] = torch.zeros_like(weight)
        velocities = [self.state[weight]["velocity"] for weight in weights]
        gradients = [weight.grad for weight in weights]
        torch.foreach.lerp_(velocities, gradients, 1 - momentum)
        torch.foreach.lerp_(gradients, velocities, momentum)  # Nesterov look-ahead.
        torch.foreach.mul_(weights, 1 - learning_rate * muon_group["weight_decay"])
        # For channels-last tensors, this flattening does not copy.
        updates = _orthogonalize_matrices([gradient.movedim(1, -1).flatten(1) for gradient in gradients])
        for weight, update in zip(weights, updates, strict=True):
            weight.movedim(1, -1).sub_(update.reshape(weight.movedim(1, -1).shape), alpha=learning_rate)
        return loss


def _orthogonalize_matrices(matrices: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Return each matrix with its singular values moved close to 1."""
    wide = [matrix if len(matrix) <= matrix.shape[1] else matrix.T for matrix in matrices]
    for row_count in set(map(len, wide)):
        indices = [index for index, matrix in enumerate(wide) if len(matrix) == row_count]
        grams = torch.stack([wide[index] @ wide[index].T for index in indices])
        for index, inverse_root in zip(indices, _compute_inverse_roots(grams), strict=True):
            wide[index] = inverse_root @ wide[index]
    return [result if result.shape == matrix.shape else result.T for result, matrix in zip(wide, matrices, strict=True)]


def _compute_inverse_roots(grams: torch.Tensor) -> torch.Tensor:
    """Run the Newton-Schulz iteration on Gram matrices, which are much smaller than a layer's weights."""
    a, b, c = _NEWTON_SCHULZ_COEFFICIENTS
    squared_norms = grams.diagonal(dim1=1, dim2=2).sum(dim=1)[:, None, None] + 1e-24
    grams, identity = grams / squared_norms, torch.eye(grams.shape[1]).to(grams)
    roots = identity * squared_norms.rsqrt()
    for remaining_count in reversed(range(_ITERATION_COUNT)):
        polynomial = torch.baddbmm(grams, grams, grams, beta=b, alpha=c).add_(identity, alpha=a)
        roots = polynomial @ roots
        if remaining_count:
            grams = polynomial @ grams @ polynomial
    return roots
