"""Scoring of a mask against the landmarks of a real scan. The landmarks were annotated by a model."""

import numpy as np
import pandas as pd
from scipy import ndimage

from monai_pa import Scan, labels
from monai_pa.evaluation.metrics import MIN_OVERLAP_FRACTION
from tools.pretraining.real_images import trace_skin_row_px


def score_landmarks(scan: Scan, mask: np.ndarray, landmarks: pd.DataFrame) -> dict:
    """Score a (depth, x) ``mask`` that has fat and muscle. A column without muscle or skin has an infinite error."""
    pixel_mm, is_blood = scan.spacing_mm[0], mask == labels.ARTERY
    z_mm, x_mm = (np.indices(mask.shape) + 0.5) * pixel_mm
    detections, is_annotated = [], np.zeros_like(is_blood)
    for landmark in landmarks[landmarks["what"] != "muscle top"].itertuples():
        disc = np.hypot(z_mm - landmark.z_mm, x_mm - landmark.x_mm) <= landmark.radius_mm
        is_annotated |= disc
        if landmark.what == "vessel":
            detections.append(is_blood[disc].mean() >= MIN_OVERLAP_FRACTION)
    components, _ = ndimage.label(is_blood, np.ones((3, 3)))
    is_false_positive = is_blood & ~np.isin(components, components[is_annotated])

    def find_muscle_top_mm(column: int) -> float:
        rows = np.flatnonzero(mask[:, column] == labels.MUSCLE)
        return rows[0] * pixel_mm if len(rows) else np.inf

    muscle_points = landmarks[landmarks["what"] == "muscle top"].itertuples()
    skin_mm = np.ma.array(z_mm, mask=mask != labels.SKIN).mean(axis=0).filled(np.inf)
    central_columns = slice(len(skin_mm) // 8, -len(skin_mm) // 8)  # the skin line fades toward the sides
    return {
        "detections": detections,
        "false_blood_mm2": is_false_positive.sum() * pixel_mm**2,
        "muscle_errors_mm": [
            abs(find_muscle_top_mm(int(point.x_mm / pixel_mm)) - point.z_mm) for point in muscle_points
        ],
        "skin_error_mm": np.median(np.abs(skin_mm - (trace_skin_row_px(scan) + 0.5) * pixel_mm)[central_columns]),
    }
