"""The settings of a training run, and the handler that applies its length and learning rate schedule."""

import math
import time
from dataclasses import dataclass
from typing import Any

import torch
from ignite.engine import Engine, Events

from monai_pa import devices
from monai_pa.bundle import flag
from monai_pa.errors import InputError
from monai_pa.training.handlers import get_step_loss

WARMUP_STEP_COUNT = 15
MIN_COUNTED_IMAGES = 5  # Adapting to a scanner takes as many steps with fewer labels.
DECAY_FRACTION = 0.7  # The learning rate falls to zero over this final fraction of the run.
MIN_LOSS_SCALE, MAX_LOSS_SCALE = 0.15, 1.5  # Bounds on the initial loss as a factor of the learning rate.
# A new class raises the loss of weights that otherwise fit, and a higher learning rate would degrade the other classes.
MAX_LOSS_SCALE_FOR_NEW_CLASS = 0.25


@dataclass
class Recipe:
    """Training settings. A run lasts ``minutes`` or ``steps`` if either is set, else ``epochs * steps_per_epoch``.

    Args:
        preset: "default", or "paper" for the paper's seven classes and its decoding without layer order.
        epochs: number of epochs. Each adds a point to the training curves, and a checkpoint.
        steps_per_image: if above 0, ``steps_per_epoch`` is lowered to give this many steps for each labelled image,
            unless the user sets the length or the labels add a class.
        decay: warm the learning rate up, hold it, then decay it linearly to zero. If False, the rate is not modified.
        rehearsal: number of simulated scans to add if the labels lack classes or bands of the pretrained weights.
        replay_necks: make half of those scans necks, whose large vessels are forgotten first. If False, their
            sites are random.
        rate_by_loss: multiply the learning rate by the mean loss of the first steps, unless the user sets the rate.
            The rate that poorly fitting weights need would degrade weights that nearly fit.
        upright: flip scans whose protocol labels are upside down, as inference does.
        keep_known: use the pretrained weights' predictions as labels for unlabelled pixels, and keep those weights
            unless the fine-tuned ones score better on validation labels.

    Raises:
        InputError: if a value has the wrong type or range, or both ``steps`` and ``minutes`` are set.
    """

    preset: str
    batch_size: int
    epochs: int
    steps_per_epoch: int
    decay: bool
    seed: int = 0
    steps: int | None = None
    minutes: float | None = None
    rehearsal: int = 0
    rate_by_loss: bool = False
    upright: bool = False
    keep_known: bool = False
    steps_per_image: int = 0
    replay_necks: bool = False

    def __post_init__(self) -> None:
        self.seed = 0 if self.seed is None else self.seed
        for name in ("decay", "rate_by_loss", "upright", "keep_known", "replay_necks"):
            setattr(self, name, flag(getattr(self, name), name))
        for name in ("batch_size", "epochs", "steps_per_epoch", "steps"):
            value = getattr(self, name)
            if not ((type(value) is int and value > 0) or (name == "steps" and value is None)):
                raise InputError(f"--{name}: {value!r} is not a whole number above 0.")
        if type(self.steps_per_image) is not int or self.steps_per_image < 0:
            raise InputError(f"recipe#steps_per_image: {self.steps_per_image!r} is not a whole number from 0.")
        if self.minutes is not None and not (type(self.minutes) in (int, float) and 0 < self.minutes < math.inf):
            raise InputError(f"--minutes: {self.minutes!r} is not a number above 0.")
        if self.preset not in ("default", "paper"):
            raise InputError(f'recipe: unsupported preset {self.preset!r}; expected "default" or "paper".')
        if type(self.seed) is not int or not 0 <= self.seed < 2**32:
            raise InputError(f"--seed: {self.seed!r} is not a whole number from 0 to {2**32 - 1}.")
        if self.steps and self.minutes:
            raise InputError("--steps and --minutes both set the training length. Pass only one of them.")

    @property
    def max_epochs(self) -> int:
        return min(self.epochs, self.steps or self.epochs)

    @property
    def epoch_length(self) -> int:
        """Upper bound on the steps of an epoch. With ``steps`` or ``minutes``, ``Schedule`` ends each epoch earlier."""
        return 2**31 if self.minutes else self.steps or self.steps_per_epoch

    def limit_steps_per_epoch(self, image_count: int) -> int:
        """Return ``steps_per_epoch``, lowered as ``steps_per_image`` requires for ``image_count`` labelled images."""
        step_count = self.steps_per_image * max(image_count, MIN_COUNTED_IMAGES)
        return min(self.steps_per_epoch, math.ceil(step_count / self.epochs) or self.steps_per_epoch)

    def to_dict(self) -> dict[str, Any]:
        """Return the settings under the keys of a bundle's ``metadata.json``."""
        return {
            "preset": self.preset,
            "batch_size": self.batch_size,
            "epochs": self.epochs,
            "steps_per_epoch": self.steps_per_epoch,
            "decay": self.decay,
            "seed": self.seed,
            "steps": self.steps,
            "minutes": self.minutes,
            "rehearsal": self.rehearsal,
            "rate_by_loss": self.rate_by_loss,
            "upright": self.upright,
            "keep_known": self.keep_known,
        }


class Schedule:
    """Trainer handler that sets the learning rate and ends each epoch, by the completed fraction of the run.

    Args:
        recipe: the settings of the run.
        optimizer: the optimiser, whose initial learning rates are scaled by the schedule.

    Raises:
        InputError: if a learning rate is not a positive number.
    """

    def __init__(self, recipe: Recipe, optimizer: torch.optim.Optimizer) -> None:
        self.recipe, self.optimizer = recipe, optimizer
        self.step_count = 0
        self.elapsed_s = 0.0
        self.progress = 0.0
        self.max_loss_scale = MAX_LOSS_SCALE
        self._initial_loss = 1.0
        self.base_rates = [group["lr"] for group in optimizer.param_groups]
        if not all(isinstance(rate, int | float) and 0 < rate < math.inf for rate in self.base_rates):
            raise InputError(f"--learning_rate: {self.base_rates[0]!r} is not a number above 0.")

    @property
    def should_validate(self) -> bool:
        """False while the learning rate is high, when a small validation set would select an epoch by chance."""
        return self.progress >= 0.5 or not self.recipe.decay

    def attach(self, engine: Engine) -> None:
        engine.add_event_handler(Events.STARTED, self._start_timer)
        engine.add_event_handler(Events.EPOCH_COMPLETED, self._stop_if_complete)
        engine.add_event_handler(Events.ITERATION_STARTED, self._set_learning_rate)
        engine.add_event_handler(Events.ITERATION_COMPLETED, self._update_progress)

    def state_dict(self) -> dict[str, Any]:
        counters = {"steps": self.step_count, "seconds": self.elapsed_s}
        return counters | {"spent": self.progress, "first_loss": self._initial_loss}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.step_count, self.elapsed_s = state["steps"], state["seconds"]
        self.progress, self._initial_loss = state["spent"], state["first_loss"]

    def _start_timer(self) -> None:
        self._start_time = time.perf_counter() - self.elapsed_s

    def _stop_if_complete(self, engine: Engine) -> None:
        if self.progress >= 1:  # Slow steps can exhaust recipe.minutes before the last epoch.
            engine.terminate()

    def _set_learning_rate(self) -> None:
        if not self.recipe.decay:
            return
        factor = min((self.step_count + 1) / WARMUP_STEP_COUNT, 1, max(1 - self.progress, 0) / DECAY_FRACTION)
        factor *= min(max(self._initial_loss, MIN_LOSS_SCALE), self.max_loss_scale)
        for group, rate in zip(self.optimizer.param_groups, self.base_rates, strict=True):
            group["lr"] = rate * factor

    def _update_progress(self, engine: Any) -> None:
        state = engine.state
        self.step_count += 1
        state.iteration = self.step_count  # Logging handlers take it as the step, and a resumed engine counts from 0.
        if self.recipe.rate_by_loss and self.step_count <= WARMUP_STEP_COUNT:
            loss = devices.broadcast_scalar(get_step_loss(engine).item(), state.device)
            self._initial_loss += (loss - self._initial_loss) / self.step_count
        self.elapsed_s = time.perf_counter() - self._start_time
        if self.recipe.minutes:
            self.progress = devices.broadcast_scalar(self.elapsed_s / (60 * self.recipe.minutes), state.device)
        else:
            self.progress = self.step_count / (self.recipe.steps or state.max_epochs * state.epoch_length)
        if self.progress >= state.epoch / state.max_epochs:
            engine.terminate_epoch()
