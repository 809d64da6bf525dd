"""The two steps of a training run: adapt ``train.json`` to the data, then run the MONAI trainer that it defines."""

import json
import operator
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from ignite.engine import Events
from monai.engines import SupervisedTrainer
from monai.handlers import CheckpointLoader, IgniteMetricHandler, LrScheduleHandler
from monai.networks import eval_mode
from monai.utils import set_determinism
from torch import nn

from monai_pa import devices
from monai_pa.bundle import (
    PATH_SETTINGS,
    Bundle,
    Config,
    ConfigRun,
    ModelSpec,
    configs,
    deserialize_model,
    resolve_output_directory,
    runner,
    serialize_model,
)
from monai_pa.errors import InputError
from monai_pa.labels import RING_CLASSES
from monai_pa.networks import SpectralUNet
from monai_pa.training import inheritance
from monai_pa.training.batches import Batches, Pixels
from monai_pa.training.data import TrainingData
from monai_pa.training.handlers import connect_handlers, enable_engine_loggers
from monai_pa.training.history import History, is_lower_better
from monai_pa.training.precision import configure_mixed_precision
from monai_pa.training.saving import Checkpointer, save_trained_bundle
from monai_pa.training.schedule import MAX_LOSS_SCALE_FOR_NEW_CLASS
from monai_pa.training.selection import WeightSelector, refit_output_layer
from monai_pa.training.symmetry import tie_mirrored_filters
from monai_pa.training.transfer import copy_weights, find_new_classes, has_new_class, transfer_weights
from monai_pa.transforms import MatchSpacingd

HOLDOUT_EPOCH_FRACTION = 0.7  # After this fraction of the epochs, the held-out labels are scored and then trained on.
_RUN_SPECIFIC_IDS = (*PATH_SETTINGS, "from", "resume", "device", "bundle", "running")


class Job:
    """A training run. The ``run`` entry of ``train.json`` calls ``size_to_data`` and then ``fit``.

    Args:
        config: the running ``train.json``.
        bundle: the bundle that ``config`` belongs to.
        start: name or path of the bundle to fine-tune, or None for random weights.
        output_dir: directory of the checkpoint and the new bundle, or None for a new directory under ``runs/``.
        resume: whether to continue from the checkpoint in ``output_dir``.
    """

    def __init__(self, config: ConfigRun, bundle: Bundle, start: Any, output_dir: Any, resume: Any) -> None:
        self._config, self._template = config, bundle
        resume = runner.flag(resume, "resume")
        self._pretrained = inheritance.open_pretrained_bundle(runner.parse_path(start, "from"), bundle)
        directory = resolve_output_directory(runner.parse_path(output_dir, "output_dir"), bundle.name, resume=resume)
        self._checkpointer = Checkpointer(directory, resume=resume)

    def size_to_data(self) -> None:
        """Load the data, and set the config's ``model``, ``input_channels`` and ``output_classes`` to match it."""
        config, resumed_run = self._config, self._checkpointer.resumed_run
        self._inherit_entries()
        self._recorded_entries = {
            name: config.resolve_expressions(name, value) for name, value in self._select_entries().items()
        }
        # A stored config is compared with the packaged one, so a new packaged rate would make older runs look edited.
        if {"learning_rate", "optimizer"}.intersection(config.edited_ids):
            config.update({"recipe::rate_by_loss": False})
        self._recipe = config.build("recipe")
        self._data: TrainingData = config.build("data")
        base_model = None
        if resumed_run:
            base_model = deserialize_model(resumed_run["model"], self._checkpointer.path)
            self._data.inherited_images.update(resumed_run["inherited_images"])
        elif self._pretrained:
            base_model = self._pretrained.model
            self._data.inherited_images.update(self._pretrained.seen_images)

        def build_transforms(model: ModelSpec) -> Sequence[Any]:
            config.update(configs.get_size_entries(model))
            return config.build("train::deterministic_transforms")

        # An MLP has no spatial context, and the paper's method uses neither the layer order nor downsampling.
        uses_layout = self._template.architecture == "unet" and self._recipe.preset != "paper"
        model = self._data.derive_model(base_model, build_transforms, may_downsample=uses_layout)
        self._model = replace(model, layered=model.layered and uses_layout)
        self._data_digest = self._data.digest  # Computed here, before pseudo-labelling modifies the labels.
        if resumed_run and (resumed_run["data"] != self._data_digest or self._model != base_model):
            raise InputError(
                f"{self._checkpointer.path}: the interrupted run used another bundle, or other scans or labels. "
                "Resume it with the same bundle and data, or choose another output directory."
            )
        if not config.entries["output_dir"]:  # Handlers refer to it. The default directory's name is a plain string.
            config.update({"output_dir": str(self._checkpointer.directory)})
        self._limit_length()
        config.update(configs.get_size_entries(self._model) | {"data": self._data, "job": self})
        set_determinism(self._recipe.seed)
        # The user's initialize steps ran on components that the update above has discarded, so they are repeated.
        for index in range(1, len(config.entries["initialize"])):
            config.build(f"initialize::{index}")
        for name in ("network_def", "loss", "optimizer", "train::random_transforms"):
            config.build(name)  # Built separately, so that an error message names the entry.
        self._handlers = [handler for name in configs.HANDLER_IDS for handler in config.build(name) if handler]
        enable_engine_loggers(self._handlers)

    def fit(self, trainer: SupervisedTrainer, history: History) -> Path:
        """Train with a checkpoint after each epoch, save the bundle, and return its directory."""
        self._check_trainer(trainer, history.network)
        connect_handlers(trainer, self._handlers)
        configure_mixed_precision(trainer)
        if history.validator and "validate::key_metric" in self._config.edited_ids:
            history.prefers_last_epoch = False
            metric = next(iter(self._config.build("validate::key_metric").values()))
            if isinstance(metric, IgniteMetricHandler) and is_lower_better(metric, len(self._model.classes)):
                history.validator.metric_cmp_fn = operator.lt
        initial_state = self._initialize_weights(history.network)
        if initial_state and self._recipe.keep_known:
            self._prepare_fine_tuning(trainer, history, initial_state)
        has_tied_filters = self._tie_filters(history.network)
        if isinstance(batches := trainer.data_loader, Batches):
            trainer.add_event_handler(Events.EPOCH_STARTED, lambda: batches.reseed(trainer.state.epoch))
        run_info = {
            "parts": self._recorded_entries,
            "postprocessing": self._postprocessing,
            "model": serialize_model(self._model),
            "data": self._data_digest,
            "started_from": self._pretrained_sha256,
            "start": initial_state,
            "tied_filters": has_tied_filters,
            "inherited_images": sorted(self._data.inherited_images),
        }
        directory = self._checkpointer.directory
        with self._checkpointer.track_run(trainer, history, run_info):
            try:
                trainer.run()
            except (RuntimeError, ValueError, TypeError, KeyError, AssertionError) as error:
                if history.schedule.step_count or isinstance(error, InputError):
                    raise
                cause = " ".join(str(error).split())[:300]
                raise InputError(
                    f"{self._config.source}: the first step failed ({cause}). Check its transforms, loss and optimizer."
                ) from error
            if devices.get_rank() > 0:
                return directory
            model = self._model
            if initial_state and history.selector and not history.selector.outcome.is_accepted:
                model = replace(model, spacing_mm=initial_state["spacing_mm"])
            return save_trained_bundle(
                directory, self._template, model, history, self._data, run_info, self._unrecorded_edits
            )

    def _inherit_entries(self) -> None:
        """Update the config from the pretrained bundle, and then from the checkpoint of a resumed run."""
        config, pretrained, resumed_run = self._config, self._pretrained, self._checkpointer.resumed_run
        known_ids = (*self._select_entries(), *_RUN_SPECIFIC_IDS)
        self._unrecorded_edits = [name for name in config.edited_ids if name not in known_ids]
        self._pretrained_sha256 = pretrained.weights_sha256 if pretrained else None
        self._pretrained_weights = inheritance.inherit_network(config, pretrained) if pretrained else {}
        self._postprocessing = inheritance.find_edited_postprocessing(self._template, pretrained)
        if resumed_run:
            self._postprocessing = self._postprocessing or resumed_run.get("postprocessing", {})
            inheritance.restore_entries(config, resumed_run, self._pretrained_sha256, self._checkpointer.path)
            self._pretrained_sha256 = resumed_run["started_from"]

    def _limit_length(self) -> None:
        """Apply the recipe's ``steps_per_image``. A new class needs the full length."""
        if resumed_run := self._checkpointer.resumed_run:
            lacks_class = (resumed_run["start"] or {}).get("lacks_class")
        else:
            lacks_class = self._pretrained and find_new_classes(self._pretrained.model, self._model)
        if not (lacks_class or {"epochs", "steps_per_epoch"}.intersection(self._config.edited_ids)):
            self._config.update({"steps_per_epoch": self._recipe.limit_steps_per_epoch(self._data.user_image_count)})

    def _select_entries(self) -> Config:
        """Return the config entries that the new bundle's ``train.json`` records."""
        names = (*(name for name in configs.EDITABLE_IDS["train"] if name not in configs.HANDLER_IDS), "imports")
        entries = configs.select_with_dependencies(self._config.entries, names, self._config.original)
        try:
            json.dumps(entries)
        except TypeError as error:
            raise InputError(f"The config is not JSON ({error}). Specify each component as a _target_.") from None
        return entries

    def _initialize_weights(self, network: nn.Module) -> dict[str, Any] | None:
        """Transfer any pretrained weights. Return the initial state of fine-tuning, as the checkpoint stores it."""
        if resumed_run := self._checkpointer.resumed_run:
            return resumed_run["start"]
        if not self._pretrained:
            return None
        source = self._pretrained.model
        transfer_weights(self._pretrained_weights, source, network, self._model)
        return {
            "weights": copy_weights(network),
            "spacing_mm": source.spacing_mm,
            "adds_class": has_new_class(source, self._model),
            "lacks_class": bool(find_new_classes(source, self._model)),
        }

    def _tie_filters(self, network: nn.Module) -> bool:
        """Tie the mirrored filters of a default U-Net that starts from random weights, and return whether it did."""
        if not isinstance(network, SpectralUNet):
            return False
        # A config can also load weights itself, in its initialize steps or with a handler.
        is_trained = any(count for name, count in network.named_buffers() if name.endswith("num_batches_tracked"))
        is_loaded = self._pretrained or is_trained or any(isinstance(item, CheckpointLoader) for item in self._handlers)
        # A widened network is for many scanners, and trains for long enough to use independent filters.
        should_tie = not is_loaded and self._model.deep_factor == 1
        if resumed_run := self._checkpointer.resumed_run:
            should_tie = resumed_run.get("tied_filters", False)
        if should_tie:
            tie_mirrored_filters(network)
        return should_tie

    def _prepare_fine_tuning(self, trainer: SupervisedTrainer, history: History, initial: Mapping[str, Any]) -> None:
        """Add pseudo-labels from the ``initial`` weights, and score those weights as the baseline."""
        network, spacing_mm = history.network, initial["spacing_mm"]
        network.load_state_dict(initial["weights"])
        inferer = self._config.build("inferer")
        resample = MatchSpacingd("image", spacing_mm and {"depth": spacing_mm[0], "x": spacing_mm[1]})

        def infer_baseline(images: torch.Tensor, _network: object = None) -> torch.Tensor:
            image = resample({"image": images[0], "spacing_mm": self._model.spacing_mm})["image"]
            return inferer(image[None].to(trainer.state.device), network)

        with eval_mode(network):
            reduced, complete = self._data.add_pseudo_labels(self._model, lambda image: infer_baseline(image[None])[0])
        is_holdout = bool(self._data.holdout)
        epoch = max(1, round(self._recipe.max_epochs * (HOLDOUT_EPOCH_FRACTION if is_holdout else 1)))
        assert history.validator
        # The guards that protect the pretrained classes would suppress the organs, which are a ring model's purpose.
        learns_organs = self._model.ring and not set(self._model.classes) <= set(RING_CLASSES.classes)
        is_guarded = initial["adds_class"] and not learns_organs
        # Initial weights that cannot predict the labels' classes are no alternative, whatever their score is.
        is_baseline_usable = is_guarded or not initial.get("lacks_class")
        refit = partial(refit_output_layer, network, trainer)
        history.selector = WeightSelector(
            history.validator,
            network,
            infer_baseline,
            epoch,
            is_holdout,
            refit if is_guarded else None,
            should_blend=not learns_organs,
            is_baseline_usable=is_baseline_usable,
        )
        if is_guarded and self._recipe.rate_by_loss:
            history.schedule.max_loss_scale = MAX_LOSS_SCALE_FOR_NEW_CLASS
        batches = self._config.build("train::dataloader")
        trainer.add_event_handler(
            Events.EPOCH_STARTED, lambda: batches.set_dataset(reduced if trainer.state.epoch <= epoch else complete)
        )
        if learns_organs and not is_baseline_usable:
            # Fitting the output layer first preserves the features that transfer to other mice (Kumar et al., "Fine-
            # tuning can distort pretrained features and underperform out-of-distribution", ICLR 2022).
            is_first_epoch = Events.EPOCH_STARTED(event_filter=lambda engine, _: engine.state.epoch == 1)
            trainer.add_event_handler(is_first_epoch, lambda: refit())

    def _check_trainer(self, trainer: SupervisedTrainer, network: nn.Module) -> None:
        """Reject a config that would train without an error but produce an unusable bundle."""
        config, model = self._config, self._model
        if not set(map(id, trainer.network.parameters())) <= set(map(id, network.parameters())):
            raise InputError(f"{config.source}: the trainer's network is not network_def. Define it in network_def.")
        has_spatial_kernel = any(weight.ndim > 2 and weight[0, 0].numel() > 1 for weight in network.parameters())
        if has_spatial_kernel and isinstance(config.build("train::sampler"), Pixels):
            raise InputError(f"{config.source}: samples pixels, but its network needs images. Edit a U-Net's config.")
        if self._recipe.decay and any(isinstance(item, LrScheduleHandler) for item in config.build("train::handlers")):
            raise InputError(f"{config.source}: the recipe sets the learning rate too. Set recipe#decay to false.")
        image = torch.ones(1, model.channel_count, 64, 64).to(trainer.state.device)
        with torch.no_grad():
            logits = config.build("inferer")(image, network.eval())
        if logits.shape[1] != len(model.classes):
            raise InputError(
                f"{config.source}: its network_def scores {logits.shape[1]} classes, and the data has "
                f'{len(model.classes)}. Set its output channels to "@output_classes".'
            )
