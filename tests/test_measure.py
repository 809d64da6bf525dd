"""``measure``, and the tables and the figure that it shares with ``segment``."""

import csv
import html
import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from PIL import Image, ImageColor
from small_scans import make_phantom, write_scan

import monai_pa
from monai_pa import InputError
from monai_pa.labels import CLASS_COLOURS
from monai_pa.quality import get_flag_advice

PIXEL_MM = 0.15625


@pytest.fixture
def scans(tmp_path):
    pa, us, label = make_phantom()
    return write_scan(tmp_path / "in", "a", pa, us, label=label).parent


def read_tables(report):
    return [pd.read_csv(report.with_name(name)) for name in ("classes.csv", "vessels.csv")]


def test_the_tables_hold_the_phantoms_sizes_and_oxygenation(scans, tmp_path):
    classes, vessels = read_tables(monai_pa.measure(scans, tmp_path / "out", region="1:2.25"))
    classes = classes.set_index("class")
    assert classes.loc["skin", "thickness_mm"] == pytest.approx(3 * PIXEL_MM, rel=0.01)
    assert classes.loc["skin", "pa_700nm"] == pytest.approx(4, rel=0.01)
    assert 0.8 * 1.25 * 15 < classes.loc["tissue region", "area_mm2"] < 1.25 * 15
    np.testing.assert_allclose(vessels["x_mm"], np.multiply([24, 68], PIXEL_MM), atol=0.01)
    np.testing.assert_allclose(vessels["so2_linear"], [0.98, 0.6], atol=0.01)
    assert set(classes["mask"]) == set(vessels["mask"]) == {"supplied"}


def test_figure_shows_vessel_colours_at_vessel_positions(scans, tmp_path):
    pa, us, label = make_phantom(so2=(1, 0.3))
    write_scan(scans, "a", pa, us, label=label)
    monai_pa.measure(scans, tmp_path)
    with Image.open(tmp_path / "a_overlay.png") as figure:
        figure.verify()
    figure, zoom = Image.open(tmp_path / "a_overlay.png").convert("RGB"), 512 / 96
    artery, vein = (figure.getpixel((10 + x * zoom, 28 + 30 * zoom)) for x in (24, 68))
    assert artery[0] > artery[2] + 50
    assert vein[2] > vein[0] + 50
    assert figure.getpixel((300, 28 + round(13 * zoom))) == ImageColor.getrgb(CLASS_COLOURS["skin"])


def test_masks_are_found_in_the_input_or_masks_directory(scans, tmp_path):
    pa, us, label = make_phantom()
    write_scan(scans, "b", pa, us)
    with pytest.raises(InputError, match=r"(?s)1 of 2.*no mask b_label or b_seg"):
        monai_pa.measure(scans, tmp_path / "out")
    write_scan(tmp_path / "masks", "a", None, None, label=np.where(label == 1, 3, label).astype(np.uint8))
    for name in "ab":
        shutil.copy(tmp_path / "masks/a_label.nii", scans / f"{name}_seg.nii")
    shutil.copy(scans / "a_label.nii", tmp_path / "masks/b_seg.nii")
    assert set(read_tables(monai_pa.measure(scans, scans))[1]["id"]) == {"a"}  # the label goes before the mask
    assert set(read_tables(monai_pa.measure(scans, tmp_path / "out", masks=tmp_path / "masks"))[1]["id"]) == {"b"}
    with pytest.raises(InputError, match=r"a_label.nii: is an input, and --masks would replace it"):
        monai_pa.measure(scans, scans, masks=tmp_path / "masks")


def test_a_data_lists_names_stay_text_and_empty_tables_have_headers(tmp_path):
    _, us, label = make_phantom()
    write_scan(tmp_path, "a", None, us, label=(label == 2).astype(np.uint8))
    cases = [{"id": "=1+1", "us": "a_us.nii", "label": "a_label.nii"}]
    (tmp_path / "list.json").write_text(json.dumps({"labels": {"0": "background", "1": "@SUM(A1)"}, "test": cases}))
    classes, vessels = read_tables(monai_pa.measure(tmp_path / "list.json", tmp_path / "out"))
    assert classes[["id", "class"]].to_numpy().tolist()[:2] == [["'=1+1", "background"], ["'=1+1", "'@SUM(A1)"]]
    assert vessels.empty
    assert {"id", "vessel", "x_mm", "z_mm", "so2", "so2_linear", "kind"} <= set(vessels)


def test_scans_with_other_wavelengths_share_one_table(scans, tmp_path):
    pa, us, label = make_phantom()
    write_scan(scans, "b", pa[..., :3], us, wavelengths=[680, 710, 1000], label=label)
    with monai_pa.measure(scans, tmp_path / "out").with_name("classes.csv").open() as file:
        rows = list(csv.DictReader(file))
    spectrum = [name for name in rows[0] if name.startswith("pa_")]
    assert spectrum[:4] + spectrum[-1:] == ["pa_680nm", "pa_700nm", "pa_710nm", "pa_725nm", "pa_1000nm"]
    assert {(row["id"], row["pa_680nm"] == "") for row in rows if row["class"] == "skin"} == {("a", True), ("b", False)}


@pytest.mark.skipif(sys.platform != "linux", reason="other systems allow no such name")
def test_non_utf8_filename_does_not_abort_the_run(tmp_path):
    pa, us, label = make_phantom()
    write_scan(tmp_path, os.fsdecode("Gefäß".encode("latin-1")), pa, us, label=label)
    assert set(read_tables(monai_pa.measure(tmp_path, tmp_path / "out"))[1]["id"]) == {"Gef??"}


def test_scribbles_are_flagged(scans, tmp_path, caplog):
    pa, us, label = make_phantom()
    write_scan(scans, "a", pa, us, label=label * (np.arange(96) % 10 == 0).astype(np.uint8)[:, None, None])
    assert set(read_tables(monai_pa.measure(scans, tmp_path / "out"))[0]["flags"]) == {"mostly unlabelled"}
    assert "a: mostly unlabelled" in caplog.text


def test_a_flag_is_in_both_tables_for_its_frame_and_the_report_gives_its_advice(tmp_path, monkeypatch):
    frames = [np.concatenate([array, array], axis=2) for array in make_phantom()]
    write_scan(tmp_path / "in", "a", *frames[:2], label=frames[2])
    monkeypatch.setattr("monai_pa.workflows.update.find_mask_flags", lambda *_: {"upside down": (1,)})
    report = monai_pa.measure(tmp_path / "in", tmp_path / "out")
    for table in read_tables(report):
        assert set(zip(table["frame"], table["flags"].fillna(""), strict=True)) == {(0, ""), (1, "upside down")}
    assert get_flag_advice("upside down") in html.unescape(report.read_text(encoding="utf-8"))


@pytest.mark.parametrize("region", ["8:3", "deep", "5", (1, 2, 3), "nan:3"])
def test_a_region_must_be_two_depths(region, scans, tmp_path):
    with pytest.raises(InputError, match="--region"):
        monai_pa.measure(scans, tmp_path / "out", region=region)
    assert not (tmp_path / "out").exists()


def test_the_command_needs_no_torch_and_prints_no_warning(scans, tmp_path):
    code = "import sys; sys.modules['torch'] = None; from monai_pa.cli import main; main()"
    command = [sys.executable, "-c", code, "measure", "in", "-o", "out", "--region", "2:4"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0
    assert result.stdout.splitlines()[-1].startswith("The report is out")
    assert all(line.startswith("Measuring") for line in result.stderr.splitlines() if line.strip())
    assert "2 to 4 mm below the skin" in (tmp_path / "out/report.html").read_text(encoding="utf-8")
