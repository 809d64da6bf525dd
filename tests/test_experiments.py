import json
import shutil
from unittest.mock import Mock

import pandas as pd
import pytest

import monai_pa
from monai_pa import InputError

pytestmark = pytest.mark.usefixtures("blank_figures")


@pytest.mark.slow
def test_feasibility_writes_tables_and_figures_and_rejects_changed_settings(cohort, tmp_path):
    report = monai_pa.experiment("feasibility", tmp_path, cohort, steps=2)
    for name in ("table2", "figure3", "figure4", "figure5", "figure6"):
        assert (tmp_path / f"{name}.pdf").read_bytes().startswith(b"%PDF")
        assert (tmp_path / f"{name}.png").exists()
    table = pd.read_csv(tmp_path / "table2.csv").set_index(["metric", "class", "combination"])
    assert table.loc[("dice", "blood", "unet_paus"), "published_on_people"] == 0.70
    summary = pd.read_csv(tmp_path / "unet_us/eval/summary.csv", index_col="class")
    assert table.loc[("tpr", "tissue", "unet_us"), "value"] == summary.loc["tissue", "tpr"]
    assert len(pd.read_csv(tmp_path / "differences.csv")) == 10 * 8
    html = report.read_text(encoding="utf-8")
    assert "not comparable with a simulation" in html
    assert "://" not in html
    with pytest.raises(InputError, match=r"other settings \(steps\)"):
        monai_pa.experiment("feasibility", tmp_path, cohort, steps=3)


@pytest.mark.slow
def test_cross_validated_robustness_on_ultrasound_resumes_after_interrupt(edited_list, tmp_path):
    def remove_pa(content):
        for split in ("training", "validation", "test"):
            for case in content[split]:
                del case["pa"]

    data, output_directory = edited_list(remove_pa), tmp_path / "out"
    monai_pa.experiment("robustness", output_directory, data, hold_out_site="Calf", folds=2, steps=2)
    scores = pd.read_csv(output_directory / "scores.csv")
    assert set(scores["site"]) == {"calf"}
    assert set(scores["subject"]) == {"v01", "v02"}
    assert set(scores["combination"]) == {"unet_us"}
    fold = json.loads((output_directory / "fold_1/datalist.json").read_text())
    assert {case["site"] for case in fold["training"]} == {"forearm", "neck"}

    original_mtime_ns = (output_directory / "fold_1/unet_us/models/model.pt").stat().st_mtime_ns
    shutil.rmtree(output_directory / "fold_2/unet_us")
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("monai_pa.training.job.save_trained_bundle", Mock(side_effect=KeyboardInterrupt))
        monai_pa.experiment("robustness", output_directory, data, hold_out_site="Calf", folds=2, steps=2)
    assert (output_directory / "fold_2/unet_us/checkpoint.pt").exists()
    monai_pa.experiment("robustness", output_directory, data, hold_out_site="Calf", folds=2, steps=2)
    assert (output_directory / "fold_1/unet_us/models/model.pt").stat().st_mtime_ns == original_mtime_ns
    pd.testing.assert_frame_equal(pd.read_csv(output_directory / "scores.csv"), scores)
    assert (output_directory / "figure7.pdf").exists()


def test_unknown_site_is_rejected_before_training(cohort, tmp_path):
    with pytest.raises(InputError, match="calf, forearm, neck"):
        monai_pa.experiment("robustness", tmp_path, cohort, hold_out_site="thigh")
    assert not list(tmp_path.iterdir())
