"""The shipped weights on real scans. These tests are skipped if the scans are not available."""

import numpy as np
import pandas as pd
import pytest
from conftest import ROOT

import monai_pa
from monai_pa.bundle import open_bundle
from monai_pa.datalists import compute_fingerprints
from monai_pa.io import load_label
from monai_pa.labels import ARTERY, MUSCLE
from tools.pretraining.real_images import HELD_OUT_PEOPLE, find_image_paths, is_held_out

REAL_DIRECTORY = ROOT.parent / "shared/data"
PEOPLE_DIRECTORY = REAL_DIRECTORY / "people"
# Forearm scans have no US, and therefore no muscle landmarks.
HELD_OUT_WITH_US = [scan_id for scan_id in HELD_OUT_PEOPLE if not scan_id.startswith("forearm")]
pytestmark = pytest.mark.skipif(not PEOPLE_DIRECTORY.is_dir(), reason="the real scans are not available")


@pytest.fixture(scope="module")
def results_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("people")
    monai_pa.segment(PEOPLE_DIRECTORY, directory, classes="anatomy")
    return directory


def load_landmarks(landmark_type, scan_ids):
    landmarks = pd.read_csv(PEOPLE_DIRECTORY / "landmarks.csv")
    selection = landmarks[(landmarks["what"] == landmark_type) & landmarks["id"].isin(scan_ids)]
    assert not selection.empty, f"landmarks.csv has no {landmark_type!r} landmark for {scan_ids}"
    return selection


def load_mask_and_pixel_mm(results_directory, scan_id):
    scan = monai_pa.load_scan(PEOPLE_DIRECTORY / f"{scan_id}_pa.nii.gz")
    return load_label(results_directory / f"{scan_id}_seg.nii.gz")[0], scan.spacing_mm[0]


def test_every_scan_is_segmented_by_a_pa_model_without_flags(results_directory):
    scans = pd.read_csv(results_directory / "classes.csv").groupby("id").first()
    assert scans["model"].value_counts().to_dict() == {"unet_paus": 9, "unet_pa": 3}
    assert scans["flags"].isna().all()
    report = (results_directory / "report.html").read_text()
    assert "public images of people, and is not clinically validated" in report


def test_vessel_landmarks_of_held_out_scans_are_segmented_as_blood(results_directory):
    for landmark in load_landmarks("vessel", HELD_OUT_PEOPLE).itertuples():
        mask, pixel_mm = load_mask_and_pixel_mm(results_directory, landmark.id)
        assert mask[int(landmark.z_mm / pixel_mm), int(landmark.x_mm / pixel_mm)] == ARTERY, landmark


@pytest.mark.parametrize("scan_id", HELD_OUT_WITH_US)
def test_muscle_boundary_of_held_out_scan_matches_landmarks(scan_id, results_directory):
    landmarks = load_landmarks("muscle top", [scan_id])
    mask, pixel_mm = load_mask_and_pixel_mm(results_directory, scan_id)
    predicted_mm = (mask[:, (landmarks["x_mm"] / pixel_mm).astype(int)] == MUSCLE).argmax(axis=0) * pixel_mm
    assert np.median(np.abs(predicted_mm - landmarks["z_mm"])) < 0.5


def test_vessel_confidence_varies_and_determines_the_doubtful_column(results_directory):
    vessels = pd.read_csv(results_directory / "vessels.csv")
    assert vessels["confidence"].between(0.3, 1).all() and vessels["confidence"].nunique() > 5
    assert vessels["confidence"][vessels["doubtful"]].max() < vessels["confidence"][~vessels["doubtful"]].min()


@pytest.mark.parametrize("dataset", ["people", "vessel-us"])
def test_bundles_record_exactly_the_images_that_are_not_held_out(dataset):
    training_fingerprints = [open_bundle(name).seen_images for name in ("unet_paus", "unet_pa", "unet_us")]
    for image_id, path in find_image_paths(REAL_DIRECTORY, dataset).items():
        fingerprints = compute_fingerprints(monai_pa.load_scan(path))
        is_recorded = [bool(fingerprints & recorded) for recorded in training_fingerprints]
        assert is_recorded == [not is_held_out(dataset, image_id)] * 3
