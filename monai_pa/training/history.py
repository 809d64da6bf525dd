"""Validation during training, on the model's pixel grid, and the record of its scores and best weights."""

import math
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy as np
import pandas as pd
import torch
from ignite.engine import Engine, Events
from monai.engines import SupervisedEvaluator
from monai.handlers import IgniteMetricHandler
from monai.transforms import Transform
from torch import nn

from monai_pa import devices
from monai_pa.bundle import deserialize_model
from monai_pa.console import create_progress_bar
from monai_pa.errors import InputError
from monai_pa.training.handlers import get_step_loss
from monai_pa.training.schedule import Schedule
from monai_pa.training.selection import FineTuningOutcome, WeightSelector
from monai_pa.training.transfer import Weights, copy_weights
from monai_pa.transforms import DecodingRules, decode_logits

DIVERGENCE_REMEDY = "Try another --seed, or a lower --learning_rate with `python -m monai.bundle`."


class History:
    """Trainer handler that validates, records the best weights and the training curves, and shows a progress bar.

    If the loss diverges, training ends with the best weights so far.

    Args:
        network: the network that is trained.
        schedule: the schedule of the run.
        validator: evaluator of the validation split. If it is None or ``prefers_last_epoch`` is set, the last weights
            count as the best.
    """

    def __init__(self, network: nn.Module, schedule: Schedule, validator: SupervisedEvaluator | None) -> None:
        self.network, self.schedule, self.validator = network, schedule, validator
        self.best_weights: Weights = {}
        self.best_score: float | None = None
        self.has_diverged = False
        # After a decay the last weights are usually the best, and a few validation images would select by chance.
        self.prefers_last_epoch = schedule.recipe.decay
        self.selector: WeightSelector | None = None  # In fine-tuning, this replaces the validation of each epoch.
        self.progress_callback: Callable[[float], object] | None = None
        self._rows: list[dict[str, float | None]] = []
        self._losses: list[torch.Tensor] = []

    @property
    def curves(self) -> pd.DataFrame:
        return pd.DataFrame(self._rows, dtype=float).astype({"epoch": int, "step": int})

    def attach(self, engine: Engine) -> None:
        engine.add_event_handler(Events.STARTED, self._open_progress_bar)
        engine.add_event_handler(Events.ITERATION_COMPLETED, self._record_step)
        engine.add_event_handler(Events.EPOCH_COMPLETED, self._record_epoch)
        engine.add_event_handler(Events.COMPLETED, lambda: self._progress_bar.close())

    def state_dict(self) -> dict[str, Any]:
        outcome = self.selector.outcome.to_dict() if self.selector else None
        return {"weights": self.best_weights, "best_dice": self.best_score, "rows": self._rows, "trial": outcome}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.best_weights, self.best_score, self._rows = state["weights"], state["best_dice"], state["rows"]
        if self.selector:
            self.selector.outcome = FineTuningOutcome.from_dict(state["trial"])

    def _open_progress_bar(self) -> None:
        self._progress_bar = create_progress_bar(
            description="Training",
            total=1.0,
            initial=self.schedule.progress,
            bar_format="{desc}: {percentage:3.0f}%|{bar}| [{elapsed}<{remaining}{postfix}]",
            disable=devices.get_rank() > 0,
        )

    def _record_step(self, engine: Any) -> None:
        self._losses.append(get_step_loss(engine))
        progress = min(self.schedule.progress, 1)
        self._progress_bar.update(progress - self._progress_bar.n)
        if self.progress_callback:
            self.progress_callback(progress)

    def _record_epoch(self, engine: Any) -> None:
        loss = devices.broadcast_scalar(torch.stack(self._losses).mean().item(), engine.state.device)
        self._losses.clear()
        weights = copy_weights(self.network)
        if not (math.isfinite(loss) and all(tensor.isfinite().all() for tensor in weights.values())):
            if not self.best_weights:
                self._progress_bar.close()
                raise InputError(f"The loss diverged in the first epoch, so no weights are saved. {DIVERGENCE_REMEDY}")
            self.has_diverged = True
            engine.terminate()
            return
        score = self._run_selector(engine, weights) if self.selector else self._run_validator(engine, weights)
        timing = {"epoch": engine.state.epoch, "step": self.schedule.step_count, "seconds": self.schedule.elapsed_s}
        self._rows.append({**timing, "loss": loss, "validation_dice": score})
        score_text = "" if score is None else f", validation Dice {score:.3f}"
        self._progress_bar.set_postfix_str(f"loss {loss:.3f}{score_text}", refresh=False)

    def _run_validator(self, engine: Engine, weights: Weights) -> float | None:
        score, validator = None, self.validator
        if validator is not None and self.schedule.should_validate:
            validator.run(engine.state.epoch)
            score = validator.state.metrics[validator.state.key_metric_name]
        keeps_last = self.prefers_last_epoch or self.best_score is None
        if validator is None or keeps_last or not validator.metric_cmp_fn(self.best_score, score):
            self.best_weights, self.best_score = weights, score
        return score

    def _run_selector(self, engine: Engine, weights: Weights) -> float | None:
        assert self.selector
        outcome = self.selector.outcome
        has_reached_epoch = engine.state.epoch >= self.selector.epoch or self.schedule.progress >= 1
        is_due = has_reached_epoch and outcome.final_score is None
        if is_due:
            self.best_weights = self.selector.compare_with_baseline(weights)
            if not outcome.is_accepted:
                engine.terminate()
        else:
            is_last = self.schedule.progress >= 1
            self.best_weights = self.selector.select_weights(weights, outcome.blend_fraction, may_refit=is_last)
        self.best_score = outcome.final_score if outcome.is_accepted else outcome.baseline_score
        return outcome.final_score if is_due else None


class OneHotWhereLabelled(Transform):
    """Decode ``pred``, and convert it and ``label`` to one-hot (class, depth, x). Unlabelled pixels are in no class.

    Args:
        model: the config's ``model`` entry.
    """

    def __init__(self, model: Mapping[str, Any]) -> None:
        spec = deserialize_model(model, "model")
        self._rules = DecodingRules(spec.label_map, spec.layered, spec.min_vessel_confidence, spec.ring)
        self._accepted_classes = spec.label_map.get_accepted_classes()

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        label = data["label"][0].cpu().numpy()
        predicted = decode_logits(data["pred"], label.shape, self._rules).indices
        predicted = np.where(self._accepted_classes[label, predicted], label, predicted)
        classes = np.arange(self._accepted_classes.shape[1], dtype=np.uint8)[:, None, None]
        return {**data, "pred": torch.from_numpy(predicted == classes), "label": torch.from_numpy(label == classes)}


def is_lower_better(metric: IgniteMetricHandler, class_count: int) -> bool:
    """Return whether a perfect mask scores lower than a shifted one, as it does for a distance."""
    stripes = torch.eye(class_count).repeat_interleave(4, dim=1)
    label = stripes[:, :, None].repeat(1, 1, 8)

    def compute_score(predicted: torch.Tensor) -> float:
        metric.reset()
        metric.update(([predicted], [label]))
        return torch.as_tensor(metric.compute()).mean().item()

    return compute_score(label) < compute_score(label.roll(1, dims=1))
