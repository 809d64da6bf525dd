"""Backward compatibility with the files of earlier releases. The files under ``stored/`` are never regenerated."""

import json
import shutil

import nibabel
import numpy as np
import pandas as pd
import pytest
from conftest import ROOT

import monai_pa
from monai_pa.io import load_label

pytestmark = pytest.mark.usefixtures("blank_figures")

FORMAT_1 = ROOT / "tests/stored/format_1"


@pytest.mark.parametrize("name", ["unet_paus", "mlp_pa", "unet_paus_layered"])
def test_a_format_1_bundle_opens_in_every_command_and_is_exported_as_format_2(name, run_bundle, tmp_path):
    bundle, data = FORMAT_1 / name, FORMAT_1 / "datalist.json"
    expected = load_label(FORMAT_1 / f"{name}_seg.nii.gz")
    assert (load_label(monai_pa.segment(data, tmp_path / "a", model=bundle)["arm"]) == expected).mean() > 0.995
    with pytest.raises(monai_pa.InputError, match="was trained on v01"):
        monai_pa.evaluate(data, tmp_path / "scores", model=bundle, split="training")
    monai_pa.Segmenter(monai_pa.train(bundle, data, tmp_path / "tuned", steps=1, start_from=bundle))
    shutil.unpack_archive(monai_pa.export(bundle, tmp_path / "new.zip"), tmp_path)
    run_bundle("inference", tmp_path / "new", "inference", data_list=data, output_dir=tmp_path / "b", masks_only=True)
    assert (load_label(tmp_path / "b/arm_seg.nii.gz") == load_label(tmp_path / "a/arm_seg.nii.gz")).all()


@pytest.mark.parametrize("config", ["train", "inference", "evaluate"])
@pytest.mark.parametrize("name", ["unet_paus", "unet_paus_layered"])
def test_format_1_configs_fail_in_monai_and_suggest_export(name, config, run_bundle, tmp_path):
    with pytest.raises(monai_pa.InputError, match=f"monai-pa export .*{name} -o"):
        run_bundle("run", FORMAT_1 / name, config, output_dir=tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_a_format_2_bundle_gives_its_stored_mask_directly_and_in_monai(run_bundle, tmp_path):
    bundle, data = FORMAT_1.with_name("format_2") / "unet_paus", FORMAT_1 / "datalist.json"
    run_bundle("inference", bundle, "inference", data_list=data, output_dir=tmp_path / "a", masks_only=True)
    for path in (tmp_path / "a/arm_seg.nii.gz", monai_pa.segment(data, tmp_path / "b", model=bundle)["arm"]):
        assert (load_label(path) == load_label(bundle.with_name("unet_paus_seg.nii.gz"))).mean() > 0.995
    run_bundle(
        "evaluating", bundle, "evaluate", data_list=data, output_dir=tmp_path / "c", split="training", allow_seen=True
    )
    run_bundle("training", bundle, "train", data_list=data, output_dir=tmp_path / "d", steps=1)
    monai_pa.train(bundle, data, tmp_path / "e", steps=1, start_from=bundle)
    assert "UNet" in (tmp_path / "e/docs/README.md").read_text()


def unpack_stored_zip(name, output_directory):
    """Extract a zip that commit 6df0223 wrote, and return the path of its data list."""
    shutil.unpack_archive(FORMAT_1.with_name(f"{name}_6df0223.zip"), output_directory)
    return output_directory / "data/datalist.json"


def compute_agreement(mask_path, expected_path):
    """Return the fraction of pixels that are equal in two NIfTI masks."""
    mask, expected = (np.asarray(nibabel.load(path).dataobj) for path in (mask_path, expected_path))
    assert mask.shape == expected.shape
    return (mask == expected).mean()


def test_a_fine_tuned_bundle_gives_its_stored_mask_directly_in_monai_and_after_export(run_bundle, tmp_path):
    data = unpack_stored_zip("fine_tuned", tmp_path)
    bundle, expected = tmp_path / "fine_tuned", tmp_path / "p03_arm_seg.nii.gz"
    for name, model in (("direct", bundle), ("exported", monai_pa.export(bundle, tmp_path / "exported.zip"))):
        masks = monai_pa.segment(data, tmp_path / name, model=model, masks_only=True)
        assert compute_agreement(masks["p03_arm"], expected) > 0.995
    run_bundle("inference", bundle, "inference", data_list=data, output_dir=tmp_path / "monai", masks_only=True)
    assert compute_agreement(tmp_path / "monai/p03_arm_seg.nii.gz", expected) > 0.995


def test_a_fine_tuned_bundle_recognises_its_training_data_and_scores_the_test_split(run_bundle, tmp_path):
    data, bundle = unpack_stored_zip("fine_tuned", tmp_path), tmp_path / "fine_tuned"
    with pytest.raises(monai_pa.InputError, match="p01"):
        monai_pa.evaluate(data, tmp_path / "refused", model=bundle, split="training")
    expected = monai_pa.evaluate(data, tmp_path / "stored_mask", predictions=tmp_path).mean_dice
    assert monai_pa.evaluate(data, tmp_path / "direct", model=bundle).mean_dice == pytest.approx(expected, abs=0.02)
    run_bundle("evaluating", bundle, "evaluate", data_list=data, output_dir=tmp_path / "monai")
    pd.testing.assert_frame_equal(*(pd.read_csv(tmp_path / name / "scores.csv") for name in ("monai", "direct")))


def test_a_fine_tuned_bundle_trains_again_directly_and_in_monai(run_bundle, tmp_path):
    data, bundle = unpack_stored_zip("fine_tuned", tmp_path), tmp_path / "fine_tuned"
    monai_pa.train(bundle, data, tmp_path / "direct", steps=1, seed=3, start_from=bundle)
    run_bundle("training", bundle, "train", data_list=data, output_dir=tmp_path / "monai", steps=1)
    for name in ("direct", "monai"):
        assert pd.read_csv(tmp_path / name / "docs/training.csv")["step"].tolist() == [1]
    masks = monai_pa.segment(data, tmp_path / "masks", model=tmp_path / "direct", masks_only=True)
    assert compute_agreement(masks["p03_arm"], tmp_path / "p03_arm_seg.nii.gz") > 0.9


@pytest.mark.parametrize("name", ["from_scratch", "fine_tuning"])
def test_an_interrupted_training_run_resumes_from_its_stored_checkpoint(name, tmp_path):
    """The checkpoints are from step 17 of 20. ``expected/`` has the results of resuming them with commit 6df0223."""
    data = unpack_stored_zip("interrupted_training", tmp_path)
    bundle = monai_pa.train("unet_paus", data, tmp_path / name, resume=True)
    assert bundle == tmp_path / name
    assert not (bundle / "checkpoint.pt").exists()
    history, expected = pd.read_csv(bundle / "docs/training.csv"), pd.read_csv(tmp_path / f"expected/{name}.csv")
    # Equal values in the column "seconds" show that these steps were restored, not repeated.
    pd.testing.assert_frame_equal(history.head(17), expected.head(17))
    assert history["loss"].tolist() == pytest.approx(expected["loss"].tolist(), rel=0.02)
    masks = monai_pa.segment(data, tmp_path / "masks", model=bundle, masks_only=True)
    assert compute_agreement(masks["p03_arm"], tmp_path / f"expected/{name}_seg.nii.gz") > 0.95


def test_an_interrupted_experiment_resumes_only_with_the_data_of_its_stored_fingerprint(tmp_path):
    data, output_directory = unpack_stored_zip("interrupted_experiment", tmp_path), tmp_path / "experiment"
    content = json.loads(data.read_text())
    content["training"].pop()
    modified_data = data.with_name("modified.json")
    modified_data.write_text(json.dumps(content))
    with pytest.raises(monai_pa.InputError, match=r"\(data\)"):
        monai_pa.experiment("feasibility", output_directory, modified_data, steps=2, seed=7)
    assert monai_pa.experiment("feasibility", output_directory, data, steps=2, seed=7).exists()
    scores = pd.read_csv(output_directory / "scores.csv")
    assert (set(scores["combination"]), set(scores["subject"])) == ({"unet_us"}, {"p03"})
