"""The labelling window's Learn button: fine-tune on all labels, and make the result the study's model."""

import json
import shutil
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from monai_pa.bundle import open_bundle
from monai_pa.console import suppress_logging
from monai_pa.errors import InputError
from monai_pa.frame_layout import RING
from monai_pa.io import save_scan, translate_write_errors
from monai_pa.labelling import (
    LabellingSession,
    build_training_labels,
    find_model_directory,
    install_model,
    swap_background,
    uninstall_model,
)
from monai_pa.labels import UNLABELLED
from monai_pa.results import ModelReference, Request, StudySnapshot, open_store
from monai_pa.training import read_fine_tuning_outcome, train
from monai_pa.workflows.update import update_results

STEP_COUNT = 300  # whatever the number of labels and classes, as the user is waiting
TEMPORARY_DIRECTORY_PREFIX = ".monai-pa-learning-"
TRAINING_PHASE, PREDICTION_PHASE = "Learning", "Refreshing the masks"
_SCAN_KINDS = {"paus": "with PA and US", "pa": "with PA alone", "us": "with US alone", RING: "from a ring array"}


def learn_from_labels(
    session: LabellingSession, on_progress: Callable[[str, float], None] = lambda *_: None
) -> list[str]:
    """Fine-tune a model for each kind of scan that has a label, and predict those scans again.

    Args:
        on_progress: called with the phase and the fraction of it that is done. An exception that it raises during
            ``TRAINING_PHASE`` cancels the training, and leaves the study unchanged.

    Returns:
        Sentences for the user.

    Raises:
        InputError: there is no label, or a model directory holds files of the user's.
    """
    session.reload()  # another command may have changed the model or the cases table
    key_by_id = {scan_id: session.get_model_key(scan_id) for scan_id in session.records}
    labelled_ids = [scan_id for scan_id in session.list_labelled() if not session.is_excluded(scan_id)]
    counts = Counter(key_by_id.values())
    trainable = [key for key, _ in counts.most_common() if key in map(key_by_id.get, labelled_ids)]
    if not trainable:
        raise InputError("There is nothing to learn from yet. Paint where a mask is wrong, or accept a good one.")
    for key in trainable:
        find_model_directory(session, key)  # raises before the training if it is occupied

    def report_training(model_index: int, fraction: float) -> None:
        on_progress(TRAINING_PHASE, (model_index + fraction) / len(trainable))

    with translate_write_errors(session.directory):
        work_directory = tempfile.TemporaryDirectory(dir=session.directory, prefix=TEMPORARY_DIRECTORY_PREFIX)
    # Training would tell the user to segment with the temporary directory, or to resume in it.
    with work_directory, suppress_logging("monai_pa.training"):
        bundles = {}
        for index, key in enumerate(trainable):
            source_keys = (key,) if key == RING else (key, "paus")  # a scan with PA and US also teaches each alone
            scan_ids = [scan_id for scan_id in labelled_ids if key_by_id[scan_id] in source_keys]
            directory = Path(work_directory.name, key)
            bundles[key] = _fine_tune(session, key, scan_ids, directory, partial(report_training, index))
        snapshot = _take_snapshot(session)
        model_paths = {key: install_model(session, key, path, snapshot.directory) for key, path in bundles.items()}

    learned_models = {key: ModelReference.from_bundle(path) for key, path in model_paths.items()}
    changes = {"learned_models": {**snapshot.settings.learned_models, **learned_models}}
    with open_store(session.directory, [], Request(changes, measure=True)) as store:
        update_results(store, None, device=session.device, on_progress=partial(on_progress, PREDICTION_PHASE))
    session.reload()
    return [*_describe_outcomes(model_paths, list(counts)), *store.errors.values()]


def undo_learning(session: LabellingSession, on_progress: Callable[[str, float], None] = lambda *_: None) -> list[str]:
    """Restore the model and the masks that the study had before the last ``learn_from_labels``. Labels are kept.

    Args:
        on_progress: as for ``learn_from_labels``.

    Returns:
        Sentences for the user.

    Raises:
        InputError: there is no learning to undo, or the study's model was replaced or edited since.
    """
    session.reload()
    snapshot, settings = session.snapshot, session.settings
    if not snapshot:
        raise InputError("There is no learning to undo.")
    if settings.model != snapshot.settings.model or not settings.learned_models:
        raise InputError(f"{session.directory}: another command has changed its model, so Learn cannot be undone.")
    previous_models = snapshot.settings.learned_models
    model_directories = [
        find_model_directory(session, key)
        for key in set(map(session.get_model_key, session.records))
        if settings.learned_models.get(key) != previous_models.get(key)
    ]
    with open_store(session.directory, [], Request({"learned_models": previous_models}, measure=True)) as store:
        snapshot.restore_predictions(store.index)
        for directory in model_directories:
            uninstall_model(directory, snapshot.directory)
        _discard_snapshot(session)
        update_results(store, None, device=session.device, on_progress=partial(on_progress, PREDICTION_PHASE))
    session.reload()
    return ["The model and the masks are as they were before Learn. Your strokes are kept.", *store.errors.values()]


def delete_temporary_directories(directory: Path) -> None:
    """Delete the training data and the snapshot that learning left in a results directory."""
    for path in directory.glob(f"{TEMPORARY_DIRECTORY_PREFIX}*"):
        shutil.rmtree(path, ignore_errors=True)


def _take_snapshot(session: LabellingSession) -> StudySnapshot:
    # A label counts as accepted if it agrees with the mask that it was drawn on, so it is measured under that first.
    with open_store(session.directory, [], Request(measure=True)) as store:
        update_results(store, None, device=session.device)
        _discard_snapshot(session)
        with translate_write_errors(session.directory):
            directory = Path(tempfile.mkdtemp(dir=session.directory, prefix=TEMPORARY_DIRECTORY_PREFIX))
            session.snapshot = snapshot = StudySnapshot.create(store.index, store.settings, directory)
    return snapshot


def _discard_snapshot(session: LabellingSession) -> None:
    snapshot, session.snapshot = session.snapshot, None
    if snapshot:
        shutil.rmtree(snapshot.directory, ignore_errors=True)


def _fine_tune(
    session: LabellingSession,
    model_key: str,
    scan_ids: list[str],
    directory: Path,
    on_progress: Callable[[float], None],
) -> Path:
    """Train on a copy of the labelled frames in ``directory``, so that the user can go on painting."""
    start = open_bundle(session.find_starting_model(model_key))
    modalities = start.model.modalities
    cases, painted_values, is_simulated = [], {UNLABELLED}, False  # if 0 is a class, the files need it
    for scan_id in scan_ids:
        on_progress(0)
        annotation = session.open_annotation(scan_id)
        scan, strokes_by_frame = annotation.scan, build_training_labels(annotation, session.label_map)
        if frames := list(strokes_by_frame):
            images: dict[str, Any] = {"pa": None, "us": None} | {
                role: getattr(scan, role)[frames] for role in modalities
            }
            label = swap_background(np.stack([*strokes_by_frame.values()]), session.file_label_map)
            save_scan(replace(scan, **images, label=label, affine=None, details={}), directory)
            cases.append({"id": scan_id} | {role: f"{scan_id}_{role}.nii.gz" for role in (*modalities, "label")})
            painted_values.update(np.unique(label).tolist())
            is_simulated |= scan.details.get("simulated") is True
    if not cases:
        raise InputError(
            f"{session.directory}: the labels of {', '.join(scan_ids)} are empty. Paint where a mask is wrong."
        )
    # A class that was added and never painted cannot be learned.
    known_classes = start.model.label_map.with_subclasses.classes
    labels = {
        value: name
        for value, name in session.file_label_map.names.items()
        if name in known_classes or value in painted_values
    }
    with translate_write_errors(datalist := directory / "labels.json"):
        datalist.write_text(json.dumps({"labels": labels, "simulated": is_simulated, "training": cases}))
    return train(
        start.name,
        datalist,
        directory / "model",
        start_from=start.root,
        steps=STEP_COUNT,
        device=session.device,
        progress=on_progress,
    )


def _describe_outcomes(model_paths: dict[str, Path], all_keys: list[str]) -> Iterator[str]:
    outcomes = {key: read_fine_tuning_outcome(path) for key, path in model_paths.items()}
    texts = {key: outcome.message for key, outcome in outcomes.items() if outcome}
    texts |= {key: "None has a label, so their masks stay." for key in all_keys if key not in outcomes}
    for key, text in texts.items():
        yield f"Scans {_SCAN_KINDS[key]}: {text}" if len(texts) > 1 else text
    yield "Compare a few scans that you did not label. If their masks are worse, click Undo Learn."
