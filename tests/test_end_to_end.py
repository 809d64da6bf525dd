"""With no model and no labels: the shipped weights, and the way from them to a model of one's own."""

import json
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import SimpleITK as sitk
from small_scans import WAVELENGTHS, read_directory, read_nifti_array, read_scan_arrays, write_scan
from typer.testing import CliRunner

import monai_pa
from monai_pa.cli import app
from monai_pa.simulation.study import AcquisitionSettings, simulate_study


def run_command(command):
    assert CliRunner().invoke(app, command, catch_exceptions=False).exit_code == 0


def read_models_by_id(directory):
    return pd.read_csv(directory / "classes.csv").groupby("id")["model"].first().to_dict()


def test_shipped_model_is_selected_per_scan(test_files, tmp_path, caplog):
    pa, us = read_scan_arrays(test_files[0])
    scans, out = tmp_path / "in", tmp_path / "out"
    write_scan(scans, "both", pa, us)
    write_scan(scans, "echo", None, us)
    write_scan(scans, "few", pa[..., ::5], us, wavelengths=WAVELENGTHS[::5])
    write_scan(scans, "green", pa[..., :1], us, wavelengths=[532])
    write_scan(scans, "lost", pa, None)
    write_scan(scans / "no_us", "light", pa, None)
    write_scan(scans / "unnamed", "image", None, us).with_name("image_us.nii").rename(scans / "unnamed/image.nii")
    caplog.set_level("INFO", "monai_pa")
    with pytest.raises(monai_pa.InputError, match=r"(?s)1 of 7.*image.nii.*PA or US"):
        monai_pa.segment(scans, out)
    expected = {"unet_paus": ["both", "few"], "unet_pa": ["light", "lost"], "unet_us": ["echo", "green"]}
    assert read_models_by_id(out) == {name: model for model, names in expected.items() for name in names}
    np.testing.assert_array_equal(read_nifti_array(out / "green_seg.nii.gz"), read_nifti_array(out / "echo_seg.nii.gz"))
    assert pd.read_csv(out / "classes.csv").query("id == 'green'")["pa_532nm"].notna().any()
    assert "2 scan(s) were segmented by unet_us" in caplog.text
    page = (out / "report.html").read_text(encoding="utf-8")
    assert all("from its US alone" in text or "from the US alone" in text for text in (caplog.text, page))
    assert all("has no US, though other scans" in text for text in (caplog.text, page))
    assert all("public images of people, and is not clinically validated" in text for text in (caplog.text, page))
    assert list(monai_pa.segment(scans / "lost_pa.nii", out)) == ["lost"]
    with pytest.raises(monai_pa.InputError, match=r"(?s)2 of 3.*echo_us.*green_pa"):  # a model applies to every scan
        monai_pa.segment(scans / "lost_pa.nii", out, model="unet_pa")
    unnamed = monai_pa.segment(scans / "unnamed", tmp_path / "second", model="unet_us")["image"]
    np.testing.assert_array_equal(read_nifti_array(unnamed), read_nifti_array(out / "echo_seg.nii.gz"))


def test_a_flagged_scan_is_no_failure_and_no_library_prints_a_warning(test_files, tmp_path):
    pa, us = read_scan_arrays(test_files[0])
    rng = np.random.default_rng(0)
    write_scan(tmp_path / "in", "arm", pa, us)
    write_scan(tmp_path / "in", "noise", rng.random(pa.shape, np.float32), rng.random(us.shape, np.float32))
    command = [sys.executable, "-c", "from monai_pa.cli import main; main()", "segment", "in", "-o", "out"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0
    assert result.stdout.splitlines()[-1].startswith("The report is out")
    assert "\n  noise: " in result.stderr
    assert all(line.startswith(("Segmenting", "warning: ", " ")) for line in result.stderr.splitlines() if line)
    classes = pd.read_csv(tmp_path / "out/classes.csv").groupby("id").first()
    assert "is noise" in classes.loc["noise", "flags"]
    assert classes.loc["noise", "confidence"] < classes.loc["arm", "confidence"]


def test_segment_correct_train_and_export_end_to_end(test_files, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    study, results = tmp_path / "Study_3", tmp_path / "results"
    scanner = replace(AcquisitionSettings().scanner, wavelengths_nm=tuple(WAVELENGTHS))
    simulate_study(study, scans=1, session=AcquisitionSettings(sweeps=1, scanner=scanner))
    shutil.rmtree(study / "labels")
    for name, path in zip(["nifti", "nrrd", "numpy", "unlabelled"], test_files, strict=False):
        pa, us = read_scan_arrays(path)
        if name == "numpy":
            np.savez(study / "numpy_pa.npz", pa=pa[:, :, 0].T, wavelengths=WAVELENGTHS, spacing=0.15625, axes="wzx")
            write_scan(study, name, None, us)
            continue
        write_scan(study, name, pa, us)
    sitk.WriteImage(sitk.ReadImage(study / "nrrd_us.nii"), study / "nrrd_us.nrrd")
    (study / "nrrd_us.nii").unlink()
    before = read_directory(study)

    run_command("segment Study_3/ -o results/ --format slicer")
    ids = set(read_models_by_id(results))
    assert ids == {"Scan_1", "nifti", "nrrd", "numpy", "unlabelled"}
    for name in ids - {"unlabelled"}:  # a correction in 3D Slicer: the lowest rows are artefact
        (image,) = results.glob(f"{name}_us.nii*")
        mask = sitk.ReadImage(results / f"{name}_seg.seg.nrrd")
        sitk.LabelOverlay(sitk.Cast(sitk.ReadImage(image), sitk.sitkUInt8), mask)  # refuses another grid
        mask[:, -8:, :] = 7
        sitk.WriteImage(mask, results / f"{name}_label.seg.nrrd")
    run_command("datalist results/ -o study.json")
    datalist = json.loads((tmp_path / "study.json").read_text())
    assert {case["id"] for case in datalist["training"] + datalist["validation"]} == ids - {"unlabelled"}
    run_command("train unet_paus --data study.json --from unet_paus -o my_model/ --steps 5")
    run_command("segment Study_3/ --model my_model/ -o results2/")
    assert read_models_by_id(tmp_path / "results2") == dict.fromkeys(ids, "my_model")
    run_command("export my_model/ -o my_model.zip")
    shared = monai_pa.segment(study / "nifti_pa.nii", "shared", model="my_model.zip", masks_only=True)["nifti"]
    np.testing.assert_array_equal(read_nifti_array(shared), read_nifti_array(tmp_path / "results2/nifti_seg.nii.gz"))
    assert read_directory(study) == before


def test_measuring_the_results_again_keeps_the_models_flags_and_confidences(test_files, tmp_path):
    pa, us = read_scan_arrays(test_files[0])
    for name in ("fixed", "flipped"):
        write_scan(tmp_path / "in", name, pa[:, ::-1], us[:, ::-1])
    out = tmp_path / "out"
    monai_pa.segment(tmp_path / "in", out)
    before = pd.read_csv(out / "classes.csv").query("id == 'flipped'")
    shutil.copy(out / "fixed_seg.nii.gz", out / "fixed_label.nii.gz")
    vessels = pd.read_csv(out / "vessels.csv").query("id == 'flipped'")
    assert "not clinically validated" in monai_pa.measure(out, out).read_text(encoding="utf-8")
    after = pd.read_csv(out / "classes.csv")
    pd.testing.assert_frame_equal(after.query("id == 'flipped'").reset_index(drop=True), before.reset_index(drop=True))
    pd.testing.assert_frame_equal(
        pd.read_csv(out / "vessels.csv").query("id == 'flipped'").reset_index(drop=True),
        vessels.reset_index(drop=True),
        check_dtype=False,
    )
    assert "muscle" in set(before["class"]) and vessels["confidence"].notna().all()
    assert set(before["flags"]) == {"upside down"} and set(after.query("id == 'fixed'")["status"]) == {"accepted"}


def test_corrected_pixel_size_propagates_to_a_labelled_copy(test_files, tmp_path):
    path, out = write_scan(tmp_path / "in", "a", *read_scan_arrays(test_files[0])), tmp_path / "out"
    monai_pa.segment(path, out, spacing=0.2)
    shutil.copy(out / "a_seg.nii.gz", out / "a_label.nii.gz")
    monai_pa.segment(path, out, spacing=0.1)
    assert monai_pa.load_scan(out / "a_pa.nii").spacing_mm == (0.1, 0.1)


def test_masks_of_other_classes_are_measured_by_their_names(edited_list, test_files, tmp_path):
    data = edited_list(lambda content: content.update(labels=dict(enumerate("abcdefgh", 1))))
    monai_pa.segment(test_files[0], tmp_path / "out", model=monai_pa.train("mlp_pa", data, tmp_path / "new", steps=1))
    monai_pa.measure(tmp_path / "out", tmp_path / "own")
    run_command(
        ["measure", str(test_files[0]), "-o", str(tmp_path / "given"), "--labels", "1=a,2=b,3=c,4=d,5=e,6=f,7=g,8=h"]
    )
    for directory in ("own", "given"):
        assert set() < set(pd.read_csv(tmp_path / directory / "classes.csv")["class"]) <= set("abcdefgh")
