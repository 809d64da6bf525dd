"""Means over images, with confidence intervals from a bootstrap of subjects, whose images are not independent."""

import itertools

import numpy as np
import pandas as pd

METRICS = ("dice", "tpr", "nsd", "precision")
MIN_SUBJECT_COUNT = 5
BOOTSTRAP_SAMPLE_COUNT = 2000
ALL_CLASSES = "all classes"

INTERVAL_NOTE = (
    f"Intervals are 95 % percentile intervals from {BOOTSTRAP_SAMPLE_COUNT} bootstrap samples of whole subjects. "
    f"With fewer than {MIN_SUBJECT_COUNT} subjects a bootstrap misleads, so none is given."
)


def compute_mean_and_interval(table: pd.DataFrame, column: str) -> tuple[float, float, float]:
    """Return the mean of the per-class means of ``column``, and its confidence bounds. Undefined values are NaN.

    ``table`` needs the columns ``class`` and ``person``, which is the subject key, or "" if the subject is unknown.
    """
    scored = table.dropna(subset=column)
    if scored.empty:
        return np.nan, np.nan, np.nan
    grouped = scored.groupby(["person", "class"])[column]
    sums, counts = (values.unstack(fill_value=0).to_numpy() for values in (grouped.sum(), grouped.count()))
    mean, subject_count = float(np.mean(sums.sum(axis=0) / counts.sum(axis=0))), len(sums)
    if subject_count < MIN_SUBJECT_COUNT or (scored["person"] == "").any():
        return mean, np.nan, np.nan
    probabilities = np.full(subject_count, 1 / subject_count)
    subject_weights = np.random.default_rng(0).multinomial(subject_count, probabilities, BOOTSTRAP_SAMPLE_COUNT)
    sample_counts = subject_weights @ counts
    sample_means = np.nanmean((subject_weights @ sums) / np.where(sample_counts, sample_counts, np.nan), axis=1)
    low, high = np.percentile(sample_means, [2.5, 97.5])
    return mean, float(low), float(high)


def summarize_scores(scores: pd.DataFrame) -> pd.DataFrame:
    """Return a row for each class, with its means, confidence intervals and number of false alarms."""
    rows = []
    for name, table in scores.groupby("class", sort=False):
        estimates = {metric: compute_mean_and_interval(table, metric) for metric in METRICS}
        is_present = table["reference_px"] > 0
        row = {"class": name} | {metric: mean for metric, (mean, _, _) in estimates.items()}
        for metric, (_, low, high) in estimates.items():
            row |= {f"{metric}_low": low, f"{metric}_high": high}
        row |= {
            "images": is_present.sum(),
            "subjects": len(set(table["person"][is_present]) - {""}),
            "images_without": (~is_present).sum(),
            "false_alarms": (~is_present & (table["predicted_px"] > 0)).sum(),
        }
        rows.append(row)
    return pd.DataFrame(rows)


def compute_paired_differences(scores: pd.DataFrame) -> pd.DataFrame:
    """Compare the Dice of each pair of models on the same images.

    Args:
        scores: the ``Evaluation.scores`` of all models, with the model's name in the column ``combination``.

    Returns:
        A row for each pair and class, with the mean of the first Dice minus the second, and its confidence interval.
    """
    dice = scores.pivot(index=["id", "person", "class"], columns="combination", values="dice").reset_index()
    rows = []
    for first, second in itertools.combinations(scores["combination"].unique(), 2):
        paired = dice.assign(difference=dice[first] - dice[second])
        for name in (ALL_CLASSES, *scores["class"].unique()):
            table = paired if name == ALL_CLASSES else paired[paired["class"] == name]
            rows.append((first, second, name, *compute_mean_and_interval(table, "difference")))
    return pd.DataFrame(rows, columns=["first", "second", "class", "difference", "low", "high"])


def rank_cases(scores: pd.DataFrame) -> tuple[str, dict[str, pd.Series]]:
    """Rank the images by the Dice of blood, or of the class with the smallest area if blood has no score.

    Args:
        scores: an ``Evaluation.scores`` table.

    Returns:
        The name of that class, and its rows for the "best", "median" and "worst" image.
    """
    scored = scores.dropna(subset="dice")
    areas = scored.groupby("class")["reference_px"].sum()
    class_name = "blood" if "blood" in areas else areas.idxmin()
    rows = scored[scored["class"] == class_name].sort_values(["dice", "id"])
    return class_name, {"best": rows.iloc[-1], "median": rows.iloc[len(rows) // 2], "worst": rows.iloc[0]}
