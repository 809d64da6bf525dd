"""Loading of the public images, with partial labels derived from their annotations.

``CONTRIBUTING.md`` describes their directory. In this package, ``skin_depth_mm`` is a (depth, x) map of the depth below
the centre of the skin line, which is negative above the skin.
"""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import ndimage

from monai_pa.datalists import compute_fingerprints
from monai_pa.errors import InputError
from monai_pa.io import load_scan
from monai_pa.scan import Scan
from tools.pretraining import partial_labels as bits

DATASETS = ("people", "vessel-us", "muscle-us", "carotid")
# Excluded from training: one scan of each site, two of dark and two of light skin, and every fifth image of vessel-us.
HELD_OUT_PEOPLE = ("bicep1", "forearm1", "leg3", "neck2")
HELD_OUT_INTERVAL = 5

# These datasets state no pixel size. Their fields of view are about 38, 50 and 37 mm wide.
PIXEL_MM = {"vessel-us": 0.156, "muscle-us": 0.19, "carotid": 0.156}
NERVE_VALUE, VESSEL_VALUE = 1, 2  # in the labels of vessel-us
GREY_LEVELS_PER_DB = 255 / 55  # scanners display a range of about 55 dB
# Upper edges of the MSOT Acuity's layers in people/, relative to the PA skin line. In US the membrane is a bright line
# and the gel is the minimum below it.
MEMBRANE_TOP_MM, GEL_TOP_MM = -1.25, -0.65
SKIN_HALF_THICKNESS_MM = 0.22
MIN_FAT_DEPTH_MM = 1.0  # tissue down to this depth is labelled as fat even if the muscle boundary is unknown
TRACE_STEPS_PX = np.arange(-2, 3)  # permitted row offsets of a traced line between adjacent columns


@dataclass(frozen=True, eq=False)
class RealImage:
    """One public image with its partial label.

    Attributes:
        us_db, pa, label: arrays whose last axes are (depth, x). ``label`` holds ``partial_labels`` bitmasks.
        skin_row_px: the row of the centre of the skin line, in each column.
        muscle_top_mm: the depth of the muscle below that row, in each column.
        has_muscle_label: if False, ``muscle_top_mm`` is an estimate that only positions the muscle's simulated PA.
        fingerprints: the result of ``compute_fingerprints``.
    """

    id: str
    dataset: str
    pixel_mm: float
    us_db: np.ndarray | None
    pa: np.ndarray | None
    wavelengths_nm: tuple[float, ...] | None
    label: np.ndarray
    skin_row_px: np.ndarray
    muscle_top_mm: np.ndarray
    has_muscle_label: bool
    fingerprints: set[str]


def is_held_out(dataset: str, image_id: str) -> bool:
    if dataset == "vessel-us":
        return int(image_id[1:]) % HELD_OUT_INTERVAL == 0
    return image_id in HELD_OUT_PEOPLE


def find_image_paths(real_directory: Path, dataset: str) -> dict[str, Path]:
    """Return the path of every image of ``dataset`` by its id, including the held-out images."""
    suffix = "_pa.nii.gz" if dataset == "people" else "_us.png"
    paths = sorted((real_directory / dataset).glob(f"*{suffix}"))
    if not paths:
        raise InputError(f"{real_directory / dataset}: no file matches *{suffix}. Add the images; see CONTRIBUTING.md.")
    return {path.name.removesuffix(suffix): path for path in paths}


def load_training_images(real_directory: Path) -> list[RealImage]:
    """Load all images that are not held out."""
    paths_by_dataset = {dataset: find_image_paths(real_directory, dataset) for dataset in DATASETS}
    landmarks = pd.read_csv(real_directory / "people/landmarks.csv")
    images = []
    for dataset, paths in paths_by_dataset.items():
        for image_id, path in paths.items():
            if is_held_out(dataset, image_id):
                continue
            if dataset == "people":
                images.append(_label_msot_scan(load_scan(path), landmarks[landmarks["id"] == image_id]))
            else:
                images.append(_label_us_scan(load_scan(path, roles=("us", "label")), dataset))
    return images


def trace_skin_row_px(scan: Scan) -> np.ndarray:
    """Return the row of the PA skin line at the shortest wavelength, in each column."""
    assert scan.pa is not None
    pa = ndimage.gaussian_filter(scan.pa[0, 0], (0.5, 2))
    # The score rewards a lower edge, because light skin is barely brighter than the absorbing membrane above it.
    score = pa - 0.5 * np.roll(pa, -3, axis=0)
    return _trace_line(np.tanh(score / np.median(score.max(axis=0)) / 2), step_penalty=0.15)


def _label_msot_scan(scan: Scan, landmarks: pd.DataFrame) -> RealImage:
    assert scan.pa is not None and scan.spacing_mm
    pa, us = scan.pa[0], None if scan.us is None else scan.us[0]
    pixel_mm, skin_row_px = scan.spacing_mm[0], trace_skin_row_px(scan)
    z_mm, x_mm = (np.indices(scan.shape) + 0.5) * pixel_mm
    skin_mm = (skin_row_px + 0.5) * pixel_mm
    skin_depth_mm = z_mm - skin_mm

    muscle_points = landmarks[landmarks["what"] == "muscle top"]
    has_muscle_label = us is not None and len(muscle_points) > 0
    if us is not None and has_muscle_label:
        points_x_mm = muscle_points["x_mm"]
        point_distance_mm = np.abs(x_mm[0] - points_x_mm.to_numpy()[:, None]).min(axis=0)
        deviation = (z_mm - np.interp(x_mm[0], points_x_mm, muscle_points["z_mm"])) / (0.05 + 0.22 * point_distance_mm)
        muscle_row_px = _trace_line(_detect_lower_edges(us) - deviation**2, step_penalty=0.8)
        muscle_top_mm = (muscle_row_px + 0.5) * pixel_mm - skin_mm
        extrapolation_mm = np.maximum(points_x_mm.min() - x_mm[0], x_mm[0] - points_x_mm.max()).clip(0)
        thickness_mm = 3.0 if scan.id.startswith("neck") else 11.0
        label = _label_fat_and_muscle(skin_depth_mm, muscle_top_mm, 0.03 * extrapolation_mm**2, thickness_mm)
    else:
        muscle_top_mm = np.full(len(skin_row_px), 3.0) if us is None else _estimate_muscle_top_mm(us, skin_depth_mm)
        label = _label_unknown_tissue(skin_depth_mm)

    for landmark in landmarks[landmarks["what"] != "muscle top"].itertuples():
        dz_mm, dx_mm = z_mm - landmark.z_mm, x_mm - landmark.x_mm
        label[np.hypot(dz_mm, dx_mm) < landmark.radius_mm + 0.3] |= bits.BLOOD
        lumen = (np.hypot(dz_mm, dx_mm) < landmark.radius_mm - 0.1) & (landmark.what == "vessel")
        if us is not None:
            label[lumen] = bits.BLOOD | bits.INVISIBLE_IN_PA
        elif lumen.any():  # a radial artery, whose companion veins have no landmarks
            label[np.hypot(dz_mm / 1.5, dx_mm / 2.6) < landmark.radius_mm] |= bits.BLOOD
            label[lumen & (pa[-1] > 0.25 * pa[-1][lumen].max())] = bits.BLOOD
    layer_bottoms_mm = MEMBRANE_TOP_MM, GEL_TOP_MM, -SKIN_HALF_THICKNESS_MM, SKIN_HALF_THICKNESS_MM
    layer_masks = [skin_depth_mm < bottom_mm for bottom_mm in layer_bottoms_mm]
    label = np.select(layer_masks, [bits.WATER, bits.MEMBRANE, bits.GEL, bits.SKIN], label)
    if us is None:  # without US, the coupling is unknown wherever the PA skin line vanishes
        skin_signal = ndimage.gaussian_filter1d(pa[0][np.rint(skin_row_px).astype(int), np.arange(len(skin_row_px))], 4)
        label[:, skin_signal < 0.2 * np.median(skin_signal)] = bits.ANY_CLASS & ~bits.BLOOD
    annotation = label, skin_row_px, muscle_top_mm, has_muscle_label
    return RealImage(scan.id, "people", pixel_mm, us, pa, scan.wavelengths_nm, *annotation, compute_fingerprints(scan))


def _label_us_scan(scan: Scan, dataset: str) -> RealImage:
    """Label an 8-bit image from a contact probe, in which the first rows are skin."""
    assert scan.us is not None and scan.label is not None
    us, manual_label, pixel_mm = scan.us[0], scan.label[0], PIXEL_MM[dataset]
    is_annotated = manual_label > 0
    skin_row_px = np.full(us.shape[1], 0.5)
    skin_depth_mm = (np.arange(len(us))[:, None] - skin_row_px) * pixel_mm
    if dataset == "muscle-us":
        label, muscle_top_mm = _label_from_aponeuroses(is_annotated, skin_depth_mm)
        label[_detect_vessel_candidates(us)] |= bits.BLOOD
        has_muscle_label = True
    else:
        label, muscle_top_mm = _label_unknown_tissue(skin_depth_mm), _estimate_muscle_top_mm(us, skin_depth_mm)
        has_muscle_label = dataset == "carotid" and _is_neck_muscle(us, skin_depth_mm - muscle_top_mm)
    if dataset == "carotid":
        if has_muscle_label:
            label = _label_fat_and_muscle(skin_depth_mm, muscle_top_mm, uncertainty_mm=0.15, muscle_thickness_mm=3.0)
        # Only the carotid is annotated. Any dark spot may be a vessel, and a dark region near it may be the jugular.
        is_near_carotid = ndimage.distance_transform_edt(manual_label == 0, (2.5 * pixel_mm, pixel_mm)) < 14
        is_dark = ndimage.gaussian_filter(us, 1.5) < np.quantile(us[is_annotated], 0.9) + 10
        label[_detect_vessel_candidates(us) | (is_near_carotid & is_dark)] |= bits.BLOOD
        label[is_annotated] = bits.BLOOD
    if dataset == "vessel-us":
        label[manual_label == NERVE_VALUE] = bits.OTHER_TISSUE
        label[manual_label == VESSEL_VALUE] = bits.BLOOD
    label[skin_depth_mm < SKIN_HALF_THICKNESS_MM] = bits.SKIN
    us_db, annotation = us / np.float32(GREY_LEVELS_PER_DB), (label, skin_row_px, muscle_top_mm, has_muscle_label)
    return RealImage(scan.id, dataset, pixel_mm, us_db, None, None, *annotation, compute_fingerprints(scan))


def _label_unknown_tissue(skin_depth_mm: np.ndarray) -> np.ndarray:
    return np.where(skin_depth_mm < MIN_FAT_DEPTH_MM, bits.FAT, bits.TISSUE)


def _label_fat_and_muscle(
    skin_depth_mm: np.ndarray,
    muscle_top_mm: np.ndarray,
    uncertainty_mm: np.ndarray | float,
    muscle_thickness_mm: np.ndarray | float,
) -> np.ndarray:
    """Label four layers: fat, fat or muscle around the fascia, muscle, and any tissue except fat."""
    layer_masks = [
        skin_depth_mm < np.maximum(muscle_top_mm - uncertainty_mm, 0),
        skin_depth_mm < muscle_top_mm + uncertainty_mm,
        skin_depth_mm < muscle_top_mm + muscle_thickness_mm,
    ]
    return np.select(layer_masks, [bits.FAT, bits.FAT | bits.MUSCLE, bits.MUSCLE], bits.MUSCLE | bits.OTHER_TISSUE)


def _label_from_aponeuroses(mask: np.ndarray, skin_depth_mm: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the label and ``muscle_top_mm``. The muscle starts below the shallowest wide component of ``mask``."""
    components, count = ndimage.label(mask)
    wide_ids = [index for index in range(1, count + 1) if (components == index).any(axis=0).mean() > 0.4]
    superficial = components == min(wide_ids, key=lambda index: skin_depth_mm[components == index].mean())
    columns, is_covered = np.arange(mask.shape[1]), superficial.any(axis=0)
    bottom_mm = np.where(superficial, skin_depth_mm, 0).max(axis=0) + (skin_depth_mm[1] - skin_depth_mm[0]) / 2
    bottom_mm = np.interp(columns, columns[is_covered], bottom_mm[is_covered])
    muscle_top_mm = ndimage.gaussian_filter1d(bottom_mm, 1.5, mode="nearest")
    deep_top_mm = np.where(mask & (skin_depth_mm > muscle_top_mm + 2), skin_depth_mm, np.inf).min(axis=0)
    thickness_mm = np.where(np.isfinite(deep_top_mm), deep_top_mm - muscle_top_mm, 5)
    uncertainty_mm = 0.03 * ndimage.distance_transform_edt(~is_covered)
    return _label_fat_and_muscle(skin_depth_mm, muscle_top_mm, uncertainty_mm, thickness_mm), muscle_top_mm


def _estimate_muscle_top_mm(us: np.ndarray, skin_depth_mm: np.ndarray) -> np.ndarray:
    is_plausible = (skin_depth_mm > 1.5) & (skin_depth_mm < 7.5)  # the fat in people/ is 2.5 to 7 mm thick
    rows = _trace_line(np.where(is_plausible, _detect_lower_edges(us), -10), step_penalty=1.5)
    return skin_depth_mm[np.rint(rows).astype(int), np.arange(len(rows))]


def _is_neck_muscle(us: np.ndarray, fascia_depth_mm: np.ndarray) -> bool:
    """Return whether the tissue below the fascia is nearly black, as neck muscle is here. Fat has bright septa."""
    return bool(np.quantile(us[(fascia_depth_mm > 0.6) & (fascia_depth_mm < 4.5)], 0.93) < 55)


def _detect_vessel_candidates(us: np.ndarray) -> np.ndarray:
    """Return a mask of compact regions that are much darker than their surroundings, like vessels in cross-section."""
    components, _ = ndimage.label(ndimage.gaussian_filter(us, 1.5) < 0.45 * ndimage.gaussian_filter(us, 10))
    compact_ids = [
        index
        for index, (rows, columns) in enumerate(ndimage.find_objects(components), 1)
        if columns.stop - columns.start < min(3.5 * (rows.stop - rows.start), 70)
    ]
    return ndimage.binary_dilation(np.isin(components, compact_ids))


def _detect_lower_edges(us: np.ndarray) -> np.ndarray:
    """Return a score of unit variance that is high at the lower edge of a bright layer, such as the fascia."""
    negative_gradient = -ndimage.gaussian_filter(us, (1.5, 2), order=(1, 0))
    return negative_gradient / negative_gradient.std()


def _trace_line(score: np.ndarray, step_penalty: float) -> np.ndarray:
    """Return the row in each column of the smooth line that maximises the (depth, x) ``score``, by Viterbi search."""
    height, width = score.shape
    predecessors = (np.arange(height) + TRACE_STEPS_PX[:, None]).clip(0, height - 1)
    path_scores, backpointers = score[:, 0], []
    for column in range(1, width):
        candidates = path_scores[predecessors] - step_penalty * TRACE_STEPS_PX[:, None] ** 2
        backpointers.append(predecessors[candidates.argmax(axis=0), np.arange(height)])
        path_scores = candidates.max(axis=0) + score[:, column]
    rows = [path_scores.argmax()]
    for previous_rows in reversed(backpointers):
        rows.append(previous_rows[rows[-1]])
    return ndimage.gaussian_filter1d(np.array(rows[::-1], float), 2, mode="nearest")
