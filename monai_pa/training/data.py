"""Load and preprocess a data list for training, and derive the model specification from it."""

import hashlib
import json
import logging
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from monai.transforms import ConcatItemsd

from monai_pa import datalists
from monai_pa.bundle import DOWNSAMPLING_FACTORS, ModelSpec, deserialize_model, runner
from monai_pa.datalists import Case, DataList
from monai_pa.errors import InputError
from monai_pa.labels import COUPLING_CLASSES, IGNORE_INDEX, PROTOCOL
from monai_pa.mask_geometry import is_upside_down
from monai_pa.scan import Scan
from monai_pa.training import fine_tuning
from monai_pa.training.schedule import Recipe
from monai_pa.training.store import ImageStore, count_class_pixels
from monai_pa.training.transfer import derive_fine_tuned_model
from monai_pa.transforms import LoadScand, Preprocessing, check_deterministic, has_layer_order

log = logging.getLogger(__name__)

MODEL_SAMPLE_SIZE = 9  # Number of cases from which the wavelengths, spacing and downsampling are derived.
LAYER_ORDER_SAMPLE_SIZE = 40  # Number of labels in which the order of layers is checked.
# Area per outline pixel after downsampling. This is the ratio of a disc 10 pixels wide; thinner shapes are distorted.
MIN_AREA_TO_OUTLINE_RATIO = 2.0
MIN_DOWNSAMPLED_SIDE_PX = 64  # A training step on a smaller image is no faster.


class TrainingData:
    """The training and validation images. They load lazily, so MONAI's tools can build a network without any data.

    Args:
        model: the config's ``model`` entry. ``derive_model`` replaces it by the specification that the data requires.
        transforms: the deterministic transforms. ``derive_model`` rebuilds them for that specification.
        recipe: the settings of the run.
        data_list: path of the data list, or None for the built-in simulated cohort.
        dataset_dir: directory that the data list's paths are relative to, or None.
    """

    def __init__(
        self, model: Mapping[str, Any], transforms: Sequence[Any], recipe: Recipe, data_list: Any, dataset_dir: Any
    ) -> None:
        self._model, self._transforms, self._recipe = deserialize_model(model, "model"), transforms, recipe
        self._source = runner.parse_path(data_list, "data_list"), runner.parse_path(dataset_dir, "dataset_dir")
        self._base_model: ModelSpec | None = None
        self.user_image_count = 0  # In the training store, simulated replay images follow the user's images.
        self.seen_images: set[str] = set()
        self.inherited_images: set[str] = set()  # Fingerprints of the pretrained weights' training images.

    def derive_model(
        self, base: ModelSpec | None, build_transforms: Callable[[ModelSpec], Sequence[Any]], *, may_downsample: bool
    ) -> ModelSpec:
        """Load the images and return the model for them. ``base`` is the model that is fine-tuned or resumed."""
        self._base_model = base
        if base:
            self._model = derive_fine_tuned_model(base, self._data_model)
        else:
            self._model = self._data_model if may_downsample else replace(self._data_model, downsampling=1)
        self._transforms = build_transforms(self._model)
        (store, model), count = self._store_and_model, self.user_image_count
        if model.ring:
            return model
        is_sparse = store.class_areas[:count].sum() < store.shapes[:count].prod(axis=1).sum() / 2
        if base and base.layered and is_sparse and set(base.classes) <= set(model.classes):
            return replace(model, layered=True)  # Sparse labels are too little evidence of the layer order.
        labels = map(store.get_label, _sample_indices(count, LAYER_ORDER_SAMPLE_SIZE))
        return replace(model, layered=has_layer_order(labels, model.label_map))

    @cached_property
    def datalist(self) -> DataList:
        data = datalists.open_datalist(*self._source)
        if not data.training:
            raise InputError(f'{data.path}: has no cases under "training". Add at least one.')
        datalists.check_splits(data)
        datalists.check_case_files(data, data.training + data.validation, (*self._model.modalities, "label"))
        return data

    @cached_property
    def digest(self) -> str:
        """SHA-256 of each label's class areas and each image's fingerprint. Checkpoints store it."""
        areas = [store.class_areas.tolist() for store in (self.training, self.validation or self.training)]
        text = json.dumps([areas, sorted(self.seen_images)]).replace('"', "'")  # Stored digests use single quotes.
        return hashlib.sha256(text.encode()).hexdigest()

    @cached_property
    def training(self) -> ImageStore:
        return self._store_and_model[0]

    @cached_property
    def validation(self) -> ImageStore | tuple[()]:
        if self.datalist.validation:
            return ImageStore(self._load_frames(self.datalist.validation, self._store_and_model[1]))
        return ImageStore(self.holdout.iter_images(for_validation=True)) if self.holdout else ()

    @cached_property
    def holdout(self) -> fine_tuning.HoldoutSplit | None:
        is_needed = self._recipe.keep_known and not self.datalist.validation
        return fine_tuning.HoldoutSplit(self.training, self.user_image_count) if is_needed else None

    def add_pseudo_labels(self, model: ModelSpec, predict_logits: Callable) -> tuple[ImageStore, ImageStore]:
        """Fill unlabelled pixels in place. Return the training images without the held-out labels, and with them."""
        training, validation, count = self.training, self.validation, self.user_image_count
        assert validation
        labeller = fine_tuning.PseudoLabeller(model, predict_logits)
        has_scribbles = labeller.has_scribbles(training, count)
        # Corrections alone would be a biased validation sample. Scribbles are not, and they define the boundaries.
        if not (has_scribbles if self.holdout else labeller.has_scribbles(validation, len(validation))):
            labeller.fill_labels(validation, len(validation), fine_tuning.MIN_VALIDATION_PROBABILITY)
        labeller.fill_labels(training, count, fine_tuning.MIN_TRAINING_PROBABILITY, skip_boundaries=has_scribbles)
        labeller.fill_subclasses(training, count)
        complete = fine_tuning.oversample_user_images(training, count)
        if not self.holdout:
            return complete, complete
        self.holdout.clear_training_columns(validation)
        reduced = ImageStore(self.holdout.iter_images(for_validation=False))
        return fine_tuning.oversample_user_images(reduced, count), complete

    def describe_data(self) -> dict[str, Any]:
        """Return the description of the data for a bundle's metadata. It contains counts, but no names."""
        subjects = {case.subject_key for case in self.datalist.training + self.datalist.validation} - {""}
        return {
            "simulated": self.datalist.simulated,
            "training_images": self.user_image_count,
            "validation_images": 0 if self.holdout else len(self.validation),
            "subjects": len(subjects) or None,
            "wavelengths_nm": self._data_model.wavelengths_nm,
        }

    @cached_property
    def _data_model(self) -> ModelSpec:
        """The model with the most frequent wavelengths and the median spacing of a sample of the training cases."""
        data, modalities = self.datalist, self._model.modalities
        sample = [data.training[index] for index in _sample_indices(len(data.training), MODEL_SAMPLE_SIZE)]
        pairs = datalists.map_cases(data, sample, modalities, lambda _, scan, label: (scan, label))
        scans, labels = zip(*pairs, strict=True)
        counts = Counter((scan.wavelengths_nm, 0 if scan.pa is None else scan.pa.shape[1]) for scan in scans)
        wavelengths_nm, channel_count = max(counts, key=lambda spectrum: (spectrum[0] is not None, counts[spectrum]))
        spacings_mm = sorted((scan.spacing_mm for scan in scans if scan.spacing_mm), key=np.prod)
        spacing_mm = spacings_mm[len(spacings_mm) // 2] if spacings_mm else None
        factor = choose_downsampling(list(map(_find_fullest_frame, labels)), len(data.label_map.classes))
        model = ModelSpec(modalities, data.label_map, channel_count, wavelengths_nm, spacing_mm, downsampling=factor)
        if not self._model.ring:
            return model
        # Labels that extend the protocol name its coupling layers, which a ring does not have.
        labelled = {data.label_map.classes[index] for label in labels for index in {*np.unique(label)} - {IGNORE_INDEX}}
        unused = {*COUPLING_CLASSES} - labelled if "water" in data.label_map.classes else ()
        names = {value: name for value, name in data.label_map.names.items() if name not in unused}
        return replace(model, label_map=replace(data.label_map, names=names), ring=True)

    @cached_property
    def _preprocessing(self) -> Preprocessing:
        check_deterministic(self._transforms, "train#deterministic_transforms")
        modalities = self._model.modalities
        return Preprocessing([LoadScand(modalities), ConcatItemsd(modalities, "image"), *self._transforms])

    @cached_property
    def _store_and_model(self) -> tuple[ImageStore, ModelSpec]:
        """The training images and their model, whose classes depend on whether any case has fat and muscle labels."""
        model, label_map = self._model, self._model.label_map
        pretrained_subclasses = self._base_model.label_map.tissue_subclasses if self._base_model else ()
        store = ImageStore(self._load_training_frames(model, pretrained_subclasses))
        areas = store.class_areas.sum(axis=0)
        labelled = [name for name in label_map.tissue_subclasses if areas[label_map.classes.index(name)]]
        # A tissue label accepts both subclasses, so a single labelled subclass has no negative examples in tissue.
        has_both_subclasses = len({*labelled, *pretrained_subclasses}) == 2
        if not label_map.tissue_subclasses or (has_both_subclasses and self._recipe.preset != "paper"):
            return store, model
        if labelled:
            cause = "The paper's preset has seven classes" if labelled[1:] else "Only one of fat and muscle is labelled"
            log.warning(f"{cause}, so the model learns {' and '.join(labelled)} as tissue.")
        store.remap_labels(label_map.map_indices_to(label_map.without_subclasses))
        return store, replace(model, label_map=label_map.without_subclasses)

    def _load_training_frames(self, model: ModelSpec, pretrained_subclasses: Sequence[str]) -> Iterator[dict[Any, Any]]:
        """Yield the user's training frames, followed by any simulated replay frames."""
        recipe, areas = self._recipe, np.zeros(IGNORE_INDEX, int)
        for frame in self._load_frames(self.datalist.training, model):
            self.user_image_count += 1
            areas += count_class_pixels(frame["label"])
            yield frame
        if not (recipe.keep_known and self._base_model and set(self._base_model.classes) & set(model.classes)):
            datalists.check_classes(replace(self.datalist, label_map=model.label_map), areas[: len(model.classes)])
        missing_classes = {name for name, area in zip(model.classes, areas, strict=False) if not area}
        # PA does not show the fascia, so simulated fat and muscle would teach a guess.
        subclasses = missing_classes.intersection(pretrained_subclasses if "us" in model.modalities else ())
        if model.banded or subclasses or "artefact" in missing_classes:
            for scan, label in fine_tuning.iter_replay_scans(model, subclasses, recipe):
                yield from self._preprocessing.iterate_frames(scan, label=label)

    def _load_frames(self, cases: Sequence[Case], model: ModelSpec) -> Iterator[dict[Any, Any]]:
        """Yield each preprocessed frame that has a labelled pixel, with the class indices of ``model``."""
        preprocessing, data_to_model = self._preprocessing, self.datalist.label_map.map_indices_to(model.label_map)
        may_flip = self._recipe.upright and set(model.classes) >= set(PROTOCOL.classes)

        def preprocess_case(case: Case, scan: Scan, label: np.ndarray) -> list[dict[Any, Any]]:
            assert scan.label is not None
            if (label == IGNORE_INDEX).all():
                raise InputError(f"{case.files.label}: has no labelled pixel. Label it, or remove the case.")
            self.seen_images.update(datalists.compute_fingerprints(scan))
            if may_flip and is_upside_down(next(filter(np.any, scan.label), scan.label[0]), self.datalist.label_map):
                flipped_images = {name: getattr(scan, name)[..., ::-1, :] for name in model.modalities}
                scan, label = replace(scan, **flipped_images), label[:, ::-1]
            frames = preprocessing.iterate_frames(scan, case.files.path, data_to_model.take(label))
            return [frame for frame, indices in zip(frames, label, strict=True) if (indices != IGNORE_INDEX).any()]

        for frames in datalists.map_cases(self.datalist, cases, model.modalities, preprocess_case):
            yield from frames


def choose_downsampling(labels: Sequence[np.ndarray], class_count: int) -> int:
    """Return the largest downsampling factor that preserves the thinnest class of (depth, x) class indices.

    A factor of 2 quarters the time and doubles the receptive field. A class absent from ``labels`` counts as thin.
    """
    ratios_by_class: list[list[float]] = [[] for _ in range(class_count)]
    for label in labels:
        for class_index in filter(lambda index: index < class_count, np.unique(label)):
            mask = label == class_index
            outline_px = np.count_nonzero(mask[1:] != mask[:-1]) + np.count_nonzero(mask[:, 1:] != mask[:, :-1])
            ratios_by_class[class_index].append(mask.sum() / max(outline_px, 1))
    min_ratio = min(np.median(ratios or 0) for ratios in ratios_by_class)
    side_px = np.median([min(label.shape) for label in labels])
    max_factor = max(min(min_ratio / MIN_AREA_TO_OUTLINE_RATIO, side_px / MIN_DOWNSAMPLED_SIDE_PX), 1)
    return max(factor for factor in DOWNSAMPLING_FACTORS if factor <= max_factor)


def _find_fullest_frame(label: np.ndarray) -> np.ndarray:
    """Return the frame of (frame, depth, x) class indices that has the most labelled pixels."""
    return max(label, key=lambda frame: np.count_nonzero(frame != IGNORE_INDEX))


def _sample_indices(length: int, max_count: int) -> np.ndarray:
    return np.unique(np.linspace(0, length - 1, max_count).astype(int))
