"""The files of a training run: a checkpoint while it is unfinished, and then the bundle."""

import io
import json
import logging
import math
import os
import shutil
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout
from ignite.engine import Engine, Events

from monai_pa import bundle, devices
from monai_pa.errors import InputError, translate_read_errors
from monai_pa.io import write_file_atomically
from monai_pa.paths import quote_path
from monai_pa.training.data import TrainingData
from monai_pa.training.history import DIVERGENCE_REMEDY, History

log = logging.getLogger(__name__)

LOCK_FILENAME = ".training.lock"
MAX_SAVE_TIME_FRACTION = 0.05  # The paper's U-Net has short epochs and a checkpoint of 0.5 GB.


class Checkpointer:
    """Saves the training state in ``directory`` after each epoch. With ``resume``, it restores the saved state.

    Attributes:
        resumed_run: the ``run_info`` that the interrupted run passed to ``track_run``, or None for a new run.
    """

    def __init__(self, directory: Path, *, resume: bool) -> None:
        self.directory = directory
        self.path = directory / bundle.CHECKPOINT_FILENAME
        self._saved_state: dict[str, Any] = {}
        self._next_save_time = -math.inf
        if resume and self.path.exists():
            with translate_read_errors(self.path, "a checkpoint"):
                self._saved_state = torch.load(self.path, map_location="cpu", weights_only=True)
            if "about" not in self._saved_state:
                raise InputError(f"{self.path}: is from an earlier release. Resume it with that release, or delete it.")
        elif resume:
            log.info(f"{directory} has no checkpoint, so training starts from the beginning.")
        self.resumed_run: dict[str, Any] | None = self._saved_state.get("about")

    @contextmanager
    def track_run(self, trainer: Engine, history: History, run_info: dict[str, Any]) -> Iterator[None]:
        """Lock the directory and save checkpoints while the block trains and saves the bundle."""
        if self._saved_state:
            self._restore_state(trainer, history)
        if devices.get_rank() > 0:
            yield
            return
        trainer.add_event_handler(Events.EPOCH_COMPLETED, self._save_state, history, run_info)
        self.directory.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self.directory / LOCK_FILENAME).acquire(timeout=0)
        except Timeout:
            raise InputError(f"{self.directory}: another run is training into it. Choose another directory.") from None
        try:
            with lock:
                self._remove_partial_files()
                yield
        finally:
            if (self.directory / bundle.BUNDLE_ENTRIES[-1]).exists():
                self.path.unlink(missing_ok=True)
                (self.directory / LOCK_FILENAME).unlink(missing_ok=True)
            elif self.path.exists():
                log.warning(f"Training stopped. To continue from {self.path}, use that output directory and --resume.")

    def _remove_partial_files(self) -> None:
        """Remove the files of a run that was killed while it wrote a checkpoint or the bundle."""
        for partial_path in self.directory.glob(f".*-{bundle.CHECKPOINT_FILENAME}"):
            partial_path.unlink()
        for staging in self.directory.glob(".partial-*"):
            # Entries leave the staging directory in order. If the first has left and the last has not, the entries
            # that are missing there were moved here by the killed run, and are not the user's.
            if (staging / bundle.BUNDLE_ENTRIES[-1]).exists() and not (staging / bundle.BUNDLE_ENTRIES[0]).exists():
                for entry in bundle.BUNDLE_ENTRIES:
                    if (self.directory / entry).exists() and not (staging / entry).exists():
                        (self.directory / entry).rename(staging / entry)
            shutil.rmtree(staging)

    def _save_state(self, trainer: Engine, history: History, run_info: dict[str, Any]) -> None:
        start_time = time.monotonic()
        if start_time < self._next_save_time or history.has_diverged or history.schedule.progress >= 1:
            return
        state = {
            "about": run_info,
            "epoch": trainer.state.epoch,
            "network": history.network.state_dict(),
            "optimizer": history.schedule.optimizer.state_dict(),
            "schedule": history.schedule.state_dict(),
            "history": history.state_dict(),
        }
        torch.save(state, buffer := io.BytesIO())  # The error of torch's file writer does not report a full disk.
        with write_file_atomically(self.path) as partial_path, partial_path.open("wb") as file:
            file.write(buffer.getbuffer())
            file.flush()
            os.fsync(file.fileno())
        self._next_save_time = start_time + (time.monotonic() - start_time) / MAX_SAVE_TIME_FRACTION

    def _restore_state(self, trainer: Engine, history: History) -> None:
        history.network.load_state_dict(self._saved_state["network"])
        history.schedule.optimizer.load_state_dict(self._saved_state["optimizer"])
        history.schedule.load_state_dict(self._saved_state["schedule"])
        history.load_state_dict(self._saved_state["history"])
        trainer.state.epoch = self._saved_state["epoch"]
        log.info(f"Resuming after step {history.schedule.step_count}.")


def save_trained_bundle(
    directory: Path,
    template: bundle.Bundle,
    model: bundle.ModelSpec,
    history: History,
    data: TrainingData,
    run_info: Mapping[str, Any],
    unrecorded_edits: Sequence[str],
) -> Path:
    """Write the best weights and the training curves as a new bundle, log a summary, and return the directory."""
    if any((directory / entry).exists() for entry in bundle.BUNDLE_ENTRIES):
        occupied_directory, directory = directory, bundle.resolve_output_directory(None, template.name)
        log.warning(f"{occupied_directory}: now contains bundle files. Saving to {directory} instead.")
    schedule = history.schedule
    metric_name = next(iter(run_info["parts"]["validate::key_metric"])).replace("val_", "validation_", 1)
    metadata: dict[str, Any] = {
        "training": {
            **schedule.recipe.to_dict(),
            "learning_rate": schedule.base_rates[0],
            "started_from": run_info["started_from"],
            "other_edits": [name.replace("::", "#") for name in unrecorded_edits],
            "steps_done": schedule.step_count,
            "seconds": round(schedule.elapsed_s, 1),
        },
        "data": data.describe_data(),
        "scores": {metric_name: history.best_score},
        "seen_images": sorted(data.seen_images | data.inherited_images),
    }
    if history.selector:
        metadata["fine_tuning"] = history.selector.outcome.to_dict()
    configs = bundle.derive_configs(template.name, model, run_info["parts"] | {"steps": None, "minutes": None})
    configs["inference"] |= run_info["postprocessing"]
    with bundle.create_bundle(directory, template.name, model, history.best_weights, metadata, configs) as staging:
        bundle.save_training_curves(history.curves, staging / "docs/training")
        if "scripts." in json.dumps(configs):  # MONAI's runner imports a bundle's code from its scripts directory.
            shutil.copytree(template.root / "scripts", staging / "scripts")
    if history.has_diverged:
        raise InputError(f"The loss diverged. {directory} has the last good weights. {DIVERGENCE_REMEDY}")
    _log_summary(history, metric_name, is_simulated=metadata["data"]["simulated"])
    log.info(_format_usage(directory))
    return directory


def _log_summary(history: History, metric_name: str, *, is_simulated: bool) -> None:
    summary = f"Trained for {history.schedule.step_count} steps in {history.schedule.elapsed_s:.0f} s"
    if history.best_score is not None and not history.selector:
        display_name = "mean Dice" if metric_name == "validation_mean_dice" else metric_name
        summary += f"; {display_name} on validation {history.best_score:.3f}"
    log.info(f"{summary} (simulated data)." if is_simulated else f"{summary}.")
    if history.selector:
        outcome = history.selector.outcome
        log.log(logging.INFO if outcome.is_accepted else logging.WARNING, outcome.message)


def _format_usage(root: Path) -> str:
    path = quote_path(root / "configs/inference.json")
    via_monai = f"python -m monai.bundle run inference --config_file {path} --dataset_dir SCANS --output_dir results"
    try:
        bundle.open_bundle(root).load_safe_entries("inference")
    except InputError:
        return f"The bundle is {root}. Its config contains code, so segment with MONAI's runner:\n  {via_monai}"
    via_cli = f"monai-pa segment SCANS --model {quote_path(root)} -o results"
    return f"The bundle is {root}. Segment a directory of scans with either of:\n  {via_cli}\n  {via_monai}"
