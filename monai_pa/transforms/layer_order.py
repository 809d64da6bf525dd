"""Decoding of class probabilities, constrained by the protocol's layer order.

From the probe down, a column contains water, membrane, gel, skin, then tissue and blood; or water, membrane, artefact.
Any layer may be missing, and a custom class may occur anywhere.
"""

from collections.abc import Callable, Iterable, Sequence

import numpy as np
import torch
from torch.nn import functional

from monai_pa.labels import COUPLED_LAYERS, PROTOCOL, UNCOUPLED_LAYERS, LabelMap
from monai_pa.mask_geometry import find_order_violations

MAX_PIXEL_COST = 8.0  # caps the cost of overriding a pixel, so that a confidently wrong patch cannot decide a column
MAX_ORDER_VIOLATION_FRACTION = 0.03  # of each class's area, because hand-drawn outlines sometimes cross


def enforce_layer_order(indices: np.ndarray, probabilities: np.ndarray, classes: Sequence[str]) -> np.ndarray:
    """Return the most probable (depth, x) class indices in layer order. ``indices`` is the unconstrained argmax."""
    is_invalid = find_order_violations(indices, tuple(classes))
    if custom_indices := _find_custom_classes(classes):  # these can hide a violation between the adjacent layers
        is_invalid |= np.isin(indices, custom_indices).any(axis=0)
    if not is_invalid.any():
        return indices
    column_probabilities = torch.from_numpy(probabilities.transpose(0, 2, 1)[:, is_invalid].copy())
    decoded = indices.copy()
    decoded.T[is_invalid] = decode_ordered_layers(column_probabilities, classes).numpy()
    return decoded


def compute_running_minimum(values: torch.Tensor) -> torch.Tensor:
    """Return the cumulative minimum of ``values`` along axis 1."""
    return values.cummin(dim=1).values


def decode_ordered_layers(
    probabilities: torch.Tensor,
    classes: Sequence[str],
    running_minimum: Callable[[torch.Tensor], torch.Tensor] = compute_running_minimum,
) -> torch.Tensor:
    """Return the most probable (x, depth) class indices in layer order. It uses torch, so that it exports to ONNX.

    Args:
        probabilities: (class, x, depth), in the order of ``classes``.
        running_minimum: the exporter passes a custom operator, because ONNX has no cumulative minimum.
    """
    scores = (probabilities + torch.finfo(torch.float32).tiny).log()
    pixel_costs = (scores.amax(dim=0) - scores).clamp_max(MAX_PIXEL_COST)
    if custom_indices := _find_custom_classes(classes):
        is_custom = pixel_costs[custom_indices].amin(dim=0) == 0
        pixel_costs = pixel_costs.masked_fill(is_custom, 0)
    costs = list(pixel_costs.unbind())
    blood, tissue = classes.index("blood"), classes.index("tissue")
    costs[tissue] = torch.minimum(costs[tissue], costs[blood])
    coupled, coupled_cost = _run_viterbi(costs, list(map(classes.index, COUPLED_LAYERS)), running_minimum)
    uncoupled, uncoupled_cost = _run_viterbi(costs, list(map(classes.index, UNCOUPLED_LAYERS)), running_minimum)
    coupled = coupled.masked_fill((coupled == tissue) & (scores[blood] > scores[tissue]), blood)
    decoded = torch.where(coupled_cost <= uncoupled_cost, coupled, uncoupled)
    return torch.where(is_custom, scores.argmax(dim=0), decoded) if custom_indices else decoded


def _find_custom_classes(classes: Sequence[str]) -> list[int]:
    return [index for index, name in enumerate(classes) if name not in PROTOCOL.classes]


def _run_viterbi(
    costs: list[torch.Tensor], layers: list[int], running_minimum: Callable[[torch.Tensor], torch.Tensor]
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return each column's class indices and total cost. The recursion is over ``layers``, for all rows at once."""
    prefix_costs = [functional.pad(costs[layer].cumsum(dim=1), (1, 0)) for layer in layers]  # above each row boundary
    total_cost, transition_costs = prefix_costs[0], []
    for prefix_cost in prefix_costs[1:]:
        transition_costs.append(total_cost - prefix_cost)
        total_cost = prefix_cost + running_minimum(transition_costs[-1])
    boundaries = torch.arange(total_cost.shape[1])
    start_row, layer_rank = boundaries[-1:], torch.zeros_like(costs[0], dtype=torch.long)
    for transition_cost in reversed(transition_costs):
        start_row = transition_cost.masked_fill(boundaries > start_row, torch.inf).argmin(dim=1, keepdim=True)
        layer_rank = layer_rank + (boundaries[:-1] >= start_row).long()
    return torch.tensor(layers)[layer_rank], total_cost[:, -1:]


def has_layer_order(labels: Iterable[np.ndarray], label_map: LabelMap) -> bool:
    """Return whether ``labels`` contain skin, and follow the layer order up to ``MAX_ORDER_VIOLATION_FRACTION``.

    Args:
        labels: (depth, x) arrays of indices into ``label_map.classes``.
    """
    merged_map = label_map.without_subclasses
    classes, merged_indices = merged_map.classes, label_map.map_indices_to(merged_map)
    if not set(classes) >= set(PROTOCOL.classes):
        return False
    areas, violations = np.zeros((2, len(classes)))
    for label in map(merged_indices.take, labels):
        one_hot = (label == np.arange(len(classes))[:, None, None]).astype(np.float32)
        decoded = enforce_layer_order(one_hot.argmax(axis=0).astype(np.uint8), one_hot, classes)
        areas += one_hot.sum(axis=(1, 2))
        violations += (one_hot * (decoded != label)).sum(axis=(1, 2))
    return bool(areas[classes.index("skin")] and (violations <= MAX_ORDER_VIOLATION_FRACTION * areas).all())
