"""Fine-tuning on few or sparse labels: pseudo-labels, a held-out split, and replay of simulated scans."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from functools import lru_cache
from itertools import islice

import numpy as np
import torch
from scipy import ndimage

from monai_pa.bundle import ModelSpec
from monai_pa.concurrency import prefetch_items
from monai_pa.labels import ANATOMY, IGNORE_INDEX, PROTOCOL
from monai_pa.scan import Scan
from monai_pa.spectra import ABSORPTION_RANGE_NM, is_in_range
from monai_pa.training.schedule import Recipe
from monai_pa.training.store import ImageStore, count_class_pixels
from monai_pa.transforms import DecodingRules, decode_logits

MIN_TRAINING_PROBABILITY = 0.5  # Below this, the predicted class is only the likeliest of several candidates.
MIN_VALIDATION_PROBABILITY = 0.9  # This excludes class boundaries, where any two good models differ slightly.
MIN_SCRIBBLE_AGREEMENT = 0.75  # A correction with a wide brush covers at most three correct pixels per wrong pixel.
MIN_SCRIBBLE_COVERAGE = 0.95  # Fraction of pixels whose class has a scribble. Below 1, as vessels may have none.
MAX_FASCIA_SD_PX = 3  # A less certain fascia is no pseudo-label, because training would make it look certain.
SCRIBBLE_SAMPLE_SIZE = 20  # Number of labels from which the annotation style is inferred.
BOUNDARY_WINDOW_PX = 7  # The window spans the difference between the class boundaries of two tools.
HOLDOUT_FRACTION = 0.2  # Taken from each label, as one scan out of five would have too few vessels to score.
REPLAY_FRACTION = 0.5  # With fewer simulated samples, five scans without a large vessel make a model forget those.
REPLAY_SITES = ("neck", "forearm", "neck", "calf")  # Repeated if the recipe has ``replay_necks``.
REPLAY_CLASSES = ("artefact", "tissue", "water", "blood")  # The user's labels alone define the thin layers.


class PseudoLabeller:
    """Fills unlabelled pixels of the first ``count`` images of a store with the pretrained network's predictions.

    Users often label only the errors, from which alone a network would learn that all of its predictions are wrong.
    """

    def __init__(self, model: ModelSpec, predict_logits: Callable) -> None:
        self._rules = DecodingRules(model.label_map, model.layered, model.min_vessel_confidence, model.ring)
        self._predict_logits = predict_logits
        self._merged_to_model = model.label_map.without_subclasses.map_indices_to(model.label_map)
        self._model_to_merged = model.label_map.map_indices_to(model.label_map.without_subclasses)

    def has_scribbles(self, store: ImageStore, count: int) -> bool:
        """Return whether the labels cover the classes and mostly agree with the network, unlike corrections."""
        sample = list(islice(self._predict_images(store, count), SCRIBBLE_SAMPLE_SIZE))
        if not sample:
            return False
        labels = self._model_to_merged.take(np.concatenate([store.get_label(index).ravel() for index, _, _ in sample]))
        predicted = np.concatenate([mask.ravel() for _, mask, _ in sample])
        is_labelled = labels != IGNORE_INDEX
        agreement = np.mean(labels[is_labelled] == predicted[is_labelled])
        coverage = np.isin(predicted, labels[is_labelled]).mean()
        return bool(agreement > MIN_SCRIBBLE_AGREEMENT and coverage > MIN_SCRIBBLE_COVERAGE)

    def fill_labels(self, store: ImageStore, count: int, threshold: float, *, skip_boundaries: bool = False) -> None:
        """Label, in place, each unlabelled pixel whose predicted class has a probability above ``threshold``."""
        for index, predicted, probability in self._predict_images(store, count):
            label = store.get_label(index)
            should_fill = (label == IGNORE_INDEX) & (probability > threshold)
            if skip_boundaries:
                should_fill &= ndimage.morphological_gradient(predicted, BOUNDARY_WINDOW_PX) == 0
            np.copyto(label, self._merged_to_model.take(predicted), where=should_fill)
            store.class_areas[index] = count_class_pixels(label)

    def fill_subclasses(self, store: ImageStore, count: int) -> None:
        """Divide tissue into the predicted fat and muscle, in place, unless the user has labelled either.

        A tissue label accepts both, so nothing else would keep the fascia from drifting on the user's scanner.
        """
        label_map = self._rules.label_map
        subclass_indices = list(map(label_map.classes.index, label_map.tissue_subclasses))
        if not subclass_indices or store.class_areas[:count, subclass_indices].any():
            return
        for index in range(count):
            label = store.get_label(index)
            decoded = decode_logits(self._predict_logits(store[index]["image"]), label.shape, self._rules)
            if decoded.fascia_sd_px is not None and decoded.fascia_sd_px < MAX_FASCIA_SD_PX:
                is_tissue = label == label_map.classes.index("tissue")
                np.copyto(label, decoded.indices, where=is_tissue & np.isin(decoded.indices, subclass_indices))
                store.class_areas[index] = count_class_pixels(label)

    def _predict_images(self, store: ImageStore, count: int) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """Yield the index, predicted classes and their probabilities for each image that has unlabelled pixels."""
        for index in range(count):
            label = store.get_label(index)
            if (label == IGNORE_INDEX).any():
                decoded = decode_logits(self._predict_logits(store[index]["image"]), label.shape, self._rules)
                yield index, decoded.merged, np.take_along_axis(decoded.probabilities, decoded.merged[None], axis=0)[0]


class HoldoutSplit:
    """Reserves the last columns of the first ``count`` labels of ``store``, for data without a validation split."""

    def __init__(self, store: ImageStore, count: int) -> None:
        self._store = store
        labelled_columns = (np.nonzero(store.get_label(index) != IGNORE_INDEX)[1] for index in range(count))
        self._first_columns = [int(np.quantile(columns, 1 - HOLDOUT_FRACTION)) for columns in labelled_columns]

    def iter_images(self, *, for_validation: bool) -> Iterator[dict[str, torch.Tensor]]:
        """Yield the split images with only their held-out labels, or else all images without those labels."""
        for index in range(len(self._first_columns) if for_validation else len(self._store)):
            item = self._store[index]
            if index < len(self._first_columns):
                is_held_out = torch.arange(item["label"].shape[2]) >= self._first_columns[index]
                item["label"] = item["label"].masked_fill(is_held_out != for_validation, IGNORE_INDEX)
            yield item

    def clear_training_columns(self, validation: ImageStore) -> None:
        """Remove the pseudo-labels of ``validation`` from the columns that are used for training."""
        for index, first_column in enumerate(self._first_columns):
            validation.get_label(index)[:, :first_column] = IGNORE_INDEX


def iter_replay_scans(
    model: ModelSpec, subclasses: Collection[str], recipe: Recipe
) -> Iterator[tuple[Scan, np.ndarray]]:
    """Yield the recipe's simulated scans with class indices, in which only ``subclasses`` differ from tissue.

    The user's scans often all have good coupling, one set of wavelengths, and no fat or muscle labels. A network that
    is fine-tuned on those alone forgets the other cases. Nothing is yielded if ``model`` lacks a class of the protocol,
    or if its wavelengths cannot be simulated.
    """
    wavelengths_nm = model.wavelengths_nm or (800.0,)
    can_simulate = model.wavelengths_nm and is_in_range(np.array(wavelengths_nm), ABSORPTION_RANGE_NM).all()
    if not set(PROTOCOL.classes) <= set(model.classes) or (model.pa_channels and not can_simulate):
        return
    value_to_index = np.full(max(ANATOMY.names) + 1, IGNORE_INDEX, np.uint8)
    for value, name in ANATOMY.names.items():
        name = "tissue" if name in ANATOMY.tissue_subclasses and name not in subclasses else name
        value_to_index[value] = model.classes.index(name) if name in (*REPLAY_CLASSES, *subclasses) else IGNORE_INDEX
    for scan in _simulate_scans(recipe.seed, recipe.rehearsal, wavelengths_nm, recipe.replay_necks):
        yield replace(scan, spacing_mm=None), value_to_index[scan.label]  # Without a spacing, it is not resampled.


@lru_cache(1)  # The labelling window fine-tunes repeatedly with the same arguments.
def _simulate_scans(seed: int, count: int, wavelengths_nm: tuple[float, ...], replay_necks: bool) -> list[Scan]:
    from monai_pa.simulation import simulate_random_scan

    def simulate_scan(index: int) -> Scan:
        site_name = REPLAY_SITES[index % len(REPLAY_SITES)] if replay_necks else None
        return simulate_random_scan(
            seed, index, wavelengths_nm=wavelengths_nm, coupling_loss_probability=1.0, site_name=site_name
        )

    return list(prefetch_items(simulate_scan, range(count)))


def oversample_user_images(store: ImageStore, count: int) -> ImageStore:
    """Repeat the first ``count`` images, so that the simulated images after them are about ``REPLAY_FRACTION``."""
    repeat_count = max(1, round((len(store) - count) * (1 / REPLAY_FRACTION - 1) / count))
    return store.select_images(np.r_[np.arange(count).repeat(repeat_count), count : len(store)])
