import json

import numpy as np
import pandas as pd
import pytest
from scipy.ndimage import binary_erosion, gaussian_filter
from scipy.spatial.distance import cdist

import monai_pa
from monai_pa import InputError, Scan
from monai_pa.evaluation import compute_paired_differences
from monai_pa.evaluation.metrics import count_vessels, detect_vessels, score_image
from monai_pa.evaluation.statistics import compute_mean_and_interval
from monai_pa.io import save_scan, write_nifti
from monai_pa.labels import IGNORE_INDEX, PROTOCOL


def evaluate_rows(tmp_path, pairs, subjects=None, **datalist_entries):
    """Save each (reference, prediction) pair of pixel rows as files, evaluate them, and return the summary."""
    cases = []
    for index, pair in enumerate(pairs):
        reference, predicted = (np.array([[row] * 2], np.uint8) for row in pair)
        scan = Scan(f"c{index}", us=np.random.default_rng(index).random(reference.shape, np.float32), label=reference)
        save_scan(scan, tmp_path)
        write_nifti(tmp_path / f"masks/{scan.id}_seg.nii.gz", predicted, scan)
        subject = subjects and subjects[index]
        cases.append({"us": f"c{index}_us.nii.gz", "label": f"c{index}_label.nii.gz", "subject": subject})
    (tmp_path / "list.json").write_text(json.dumps({"test": cases, **datalist_entries}))
    monai_pa.evaluate(tmp_path / "list.json", tmp_path / "out", predictions=tmp_path / "masks")
    return pd.read_csv(tmp_path / "out/summary.csv", index_col="class")


def test_scores_equal_manually_computed_values(tmp_path):
    summary = evaluate_rows(
        tmp_path,
        [
            ([1, 1, 8, 8, 3, 3, 0, 0], [1, 1, 1, 3, 3, 3, 1, 7]),  # 8 is blood; 0 is unlabelled.
            ([1, 3, 3, 3, 3, 3, 3, 3], [3, 3, 3, 3, 3, 3, 3, 7]),
            ([3, 3, 3, 3, 3, 3, 3, 3], [1, 3, 3, 3, 3, 3, 3, 3]),
        ],
    )
    blood, artefact = summary.loc["blood"], summary.loc["artefact"]
    assert blood["dice"] == pytest.approx((6 / 7 + 0) / 2, abs=1e-5)
    assert blood["tpr"] == pytest.approx((3 / 4 + 0) / 2)  # Pooling the pixels would give 3/5.
    assert blood["precision"] == 1
    assert (blood["images"], blood["images_without"], blood["false_alarms"]) == (2, 1, 1)
    assert summary.loc["tissue", "dice"] == pytest.approx((4 / 5 + 6 / 7 + 14 / 15) / 3, abs=1e-5)
    assert artefact[["dice", "tpr", "nsd", "precision"]].isna().all()
    assert artefact["false_alarms"] == 1
    assert summary["nsd"].isna().all()  # The scans have no spacing.
    scores = pd.read_csv(tmp_path / "out/scores.csv")
    assert list(scores.columns[:8]) == ["id", "subject", "site", "side", "class", "dice", "tpr", "nsd"]
    assert "N/A, never 0 or 1" in (tmp_path / "out/report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize("seed", range(3))
def test_scores_equal_an_independent_implementation(seed):
    rng = np.random.default_rng(seed)
    field = gaussian_filter(rng.normal(size=(3, 40, 56)), (0, 4, 4))
    reference = field.argmax(axis=0).astype(np.uint8)
    predicted = (field + gaussian_filter(rng.normal(size=field.shape), (0, 5, 5))).argmax(axis=0).astype(np.uint8)
    reference[:, :6] = IGNORE_INDEX
    scores = score_image(predicted, reference, ("a", "b", "c"), (0.1, 0.25), 0.32)
    for index, row in scores.iterrows():
        y_true, y_pred = reference == index, (predicted == index) & (reference != IGNORE_INDEX)
        overlap = (y_true & y_pred).sum()
        outlines_mm = (np.argwhere(mask & ~binary_erosion(mask)) * (0.1, 0.25) for mask in (y_true, y_pred))
        distances = cdist(*outlines_mm)
        nsd = np.mean(np.r_[distances.min(axis=0), distances.min(axis=1)] <= 0.32)
        expected = [2 * overlap / (y_true.sum() + y_pred.sum()), overlap / y_true.sum(), nsd, overlap / y_pred.sum()]
        assert row[["dice", "tpr", "nsd", "precision"]].tolist() == pytest.approx(expected, abs=1e-6)


def test_vessel_detections_are_classified_and_binned():
    label = np.full((60, 80), 3, np.uint8)
    label[:10], label[10:12] = 5, 2
    label[20:24, 10:14], label[20:24, 14:18], label[40:52, 50:62] = 1, 8, 8
    label[50:, :10] = 0
    predicted = np.full(label.shape, 2, np.uint8)
    predicted[20:24, 10:14] = predicted[40:45, 50:62] = predicted[14:16, 70:72] = predicted[52:55, 2:6] = 0
    vessels = detect_vessels(predicted, label, PROTOCOL, (0.2, 0.2))
    assert vessels["outcome"].tolist() == ["found", "missed", "found", "false"]
    assert vessels["depth_mm"].tolist() == pytest.approx([2.4, 2.4, 7.2, 1.0])
    assert vessels["diameter_mm"][0] == pytest.approx(2 * np.sqrt(0.64 / np.pi))
    counts = count_vessels(vessels).set_index(["by", "range"])
    assert counts.loc["depth", "under 3 mm"].tolist() == [1, 1, 1]
    assert counts.loc["diameter", "2 mm or more"].tolist() == [1, 0, 0]


def test_bootstrap_resamples_subjects_not_images():
    subject_means = np.random.default_rng(0).normal(0.7, 0.1, 30)
    table = pd.DataFrame(
        {"person": np.repeat(np.arange(30), 50).astype(str), "class": "a", "dice": np.repeat(subject_means, 50)}
    )
    mean, low, high = compute_mean_and_interval(table, "dice")
    assert mean == pytest.approx(subject_means.mean())
    assert high - low == pytest.approx(2 * 1.96 * subject_means.std() / np.sqrt(30), rel=0.1)


def test_paired_differences_cancel_between_subject_variation():
    first = pd.DataFrame(
        {"id": list("abcdef"), "person": list("abcdef"), "class": "blood", "dice": np.linspace(0.2, 0.9, 6)}
    )
    scores = pd.concat([first.assign(combination="x"), first.assign(combination="y", dice=first["dice"] - 0.05)])
    assert compute_paired_differences(scores).iloc[0, 3:].tolist() == pytest.approx([0.05] * 3)


@pytest.mark.parametrize(("subjects", "has_interval"), [("aabbcd", False), ("abcdee", True)])
@pytest.mark.usefixtures("blank_figures")
def test_interval_requires_five_subjects(subjects, has_interval, tmp_path):
    summary = evaluate_rows(tmp_path, [([1, 1, 1, 3], [1, 1 + 2 * (index % 2), 3, 3]) for index in range(6)], subjects)
    assert summary.loc["blood", ["dice_low", "dice_high"]].notna().all() == has_interval
    assert ("too few for a confidence" in (tmp_path / "out/report.html").read_text(encoding="utf-8")) != has_interval


def test_user_text_is_escaped_in_csv_and_html(tmp_path):
    evaluate_rows(tmp_path, [([1, 2], [1, 2])], ["=1+1"], labels={"1": "<script>x</script>", "2": "$\\frac$"})
    assert pd.read_csv(tmp_path / "out/scores.csv")["subject"][0] == "'=1+1"
    assert "<script>" not in (tmp_path / "out/report.html").read_text(encoding="utf-8")


def test_missing_mask_raises_and_the_reference_is_not_used_as_prediction(cohort, tmp_path):
    with pytest.raises(InputError, match="has no mask for v0"):
        monai_pa.evaluate(cohort, tmp_path, predictions=cohort.parent)


@pytest.mark.usefixtures("blank_figures")
def test_a_seen_image_is_recognised_under_another_name_and_format(model, edited_list, tmp_path):
    def add_renamed_training_scan(content):
        scan = monai_pa.load_scan(content["training"][0]["pa"])
        save_scan(
            Scan("x", scan.pa[:, ::-1], scan.us, scan.label, scan.wavelengths_nm[::-1], scan.spacing_mm), tmp_path
        )
        content["test"].append({role: f"x_{role}.nii.gz" for role in ("pa", "us", "label")} | {"subject": "renamed"})
        content["training"] = content["validation"] = []

    data = edited_list(add_renamed_training_scan)
    with pytest.raises(InputError, match="was trained on renamed of"):
        monai_pa.evaluate(data, tmp_path / "out", model=model)
    assert not (tmp_path / "out").exists()
    monai_pa.evaluate(data, tmp_path / "out", model=model, allow_seen=True)
    assert "was trained on some of these subjects" in (tmp_path / "out/report.html").read_text(encoding="utf-8")


def test_a_subject_with_one_seen_image_counts_as_seen(model, edited_list, tmp_path):
    data = edited_list(lambda content: content["test"][0].update(subject=content["training"][0]["subject"]))
    with pytest.raises(InputError, match="was trained on v0"):
        monai_pa.evaluate(data, tmp_path, model=model)
