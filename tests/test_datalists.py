"""Creation, parsing, splitting and validation of data lists."""

import json
import shutil
import unicodedata
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import monai_pa
from monai_pa import InputError, Scan
from monai_pa.datalists import Case, DataList, find_cases_in_directory, read_cases_from_table, splits
from monai_pa.datalists.file import read_datalist
from monai_pa.io import Manifest, ScanFiles, save_scan, write_nifti, write_slicer
from monai_pa.labels import PROTOCOL
from monai_pa.spectra import get_absorption_per_cm

CASE_TABLE = "id,subject,us,label\na,007,sub/a é.png,sub/a_label.png\nb,8,b.png,b_label.png\n"


def make_small_scan(name, **changes):
    label = np.full((1, 8, 10), 3, np.uint8)
    label[:, :2] = 2
    return replace(Scan(name, us=np.random.default_rng(0).random((1, 8, 10), np.float32), label=label), **changes)


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CASE_TABLE.replace(",", ";").replace("\n", "\r\n"),
        CASE_TABLE.replace(",", "\t").replace("sub/", "sub\\"),
        "My study, 2026\n\n" + CASE_TABLE.replace("id,subject,us", "ID, Subject ,US").replace("\nb", "\n,,,\n\nb"),
        "\n".join(",".join(f'"{cell}"' for cell in line.split(",")) for line in CASE_TABLE.splitlines()),
    ],
)
def test_case_table_is_read_from_any_csv_dialect(text, tmp_path):
    (tmp_path / "clean.csv").write_text(CASE_TABLE, encoding="utf-8")
    (tmp_path / "saved.csv").write_bytes(text.encode())
    clean = read_cases_from_table(tmp_path / "clean.csv")
    assert (clean[0].subject, clean[0].files.us) == ("007", tmp_path / "sub/a é.png")
    assert read_cases_from_table(tmp_path / "saved.csv") == clean


def test_list_of_directory_has_labelled_scans_and_is_relocatable(tmp_path):
    for name in ("p1_arm", "p1_leg", "p2_arm", "p3_arm"):
        save_scan(make_small_scan(name), tmp_path / "study/scans")
    save_scan(make_small_scan("p4_arm", label=None), tmp_path / "study/scans")
    no_subjects = read_datalist(monai_pa.make_datalist(tmp_path / "study/scans", tmp_path / "study/list.json"))
    assert (len(no_subjects.training), len(no_subjects.test)) == (4, 0)
    monai_pa.make_datalist(
        tmp_path / "study/scans", tmp_path / "study/list.json", subject_pattern=r"(p\d)_(?P<site>.*)"
    )
    data = read_datalist(shutil.move(tmp_path / "study", tmp_path / "moved") / Path("list.json"))
    assert len({case.subject for case in data.test}) == 1
    assert {case.site for case in data.cases} == {"arm", "leg"}
    assert all(case.files.label.exists() for case in data.cases)


@pytest.mark.parametrize(
    "table_path",
    ["Mes scans/Zoë 1_us.nii.gz", "mes SCANS\\zoë 1_US.nii.gz", '"""D:\\Lab\\Study\\Mes scans\\Zoë 1_us.nii.gz"""'],
)
@pytest.mark.parametrize(("disk_form", "table_form"), [("NFD", "NFC"), ("NFC", "NFD")])
def test_path_from_another_operating_system_is_resolved(table_path, disk_form, table_form, tmp_path):
    name = unicodedata.normalize(disk_form, "Zoë 1")
    save_scan(make_small_scan(name), tmp_path / "Mes scans")
    cell = unicodedata.normalize(table_form, table_path)
    (tmp_path / "cases.csv").write_text(f"id,us\na,{cell}\n", encoding="utf-8")
    (case,) = read_cases_from_table(tmp_path / "cases.csv")
    assert case.files.us.samefile(tmp_path / "Mes scans" / f"{name}_us.nii.gz")


def test_equivalent_subject_spellings_are_grouped_and_preserved(tmp_path, caplog):
    for name in ("001", "002", "003", "004"):
        save_scan(make_small_scan(name), tmp_path)
    (tmp_path / "cases.csv").write_text("id;subject\n1;007\n2;7\n3;7.0\n004;8\n")
    for seed in range(4):
        data = read_datalist(monai_pa.make_datalist(tmp_path / "cases.csv", tmp_path / "list.json", seed=seed))
        assert {case.id: case.subject for case in data.cases} == {"001": "007", "002": "7", "003": "7.0", "004": "8"}
        assert {case.subject for case in data.test} in ({"007", "7", "7.0"}, {"8"})
    assert "'007' and '7' and '7.0' count as one" in caplog.text


@pytest.mark.parametrize("cell", ["", "n/a", "#N/A", "#REF!", "NaN", "?"])
def test_missing_subject_prevents_test_split(cell, tmp_path, caplog):
    for name in "abc":
        save_scan(make_small_scan(name), tmp_path)
    (tmp_path / "cases.csv").write_text(f"id,subject\na,1\nb,{cell}\nc,2\n")
    assert not read_datalist(monai_pa.make_datalist(tmp_path / "cases.csv", tmp_path / "list.json")).test
    assert "the case b has no subject" in caplog.text


def test_numbers_and_booleans_stored_as_strings_are_parsed(tmp_path):
    content = {"Format": "1", "simulated": "true", "wavelengths_nm": ["8e-7", "7e-7"], "training": [{"PA": "a.nii"}]}
    (tmp_path / "list.json").write_text(json.dumps(content), encoding="utf-8-sig")
    data = read_datalist(tmp_path / "list.json")
    assert (data.simulated, data.wavelengths_nm, data.training[0].files.pa) == (True, (800, 700), tmp_path / "a.nii")


@pytest.mark.parametrize("source", ["scans/results", "scans"])
def test_list_of_results_directory_has_only_corrected_scans(source, tmp_path, caplog):
    results = tmp_path / "scans/results"
    for index in range(8):
        scan = make_small_scan(f"s{index}")
        for directory in (results, results.parent, results / "earlier"):
            save_scan(replace(scan, label=None), directory)
        write_nifti(results / f"s{index}_seg.nii.gz", scan.label, scan)
        write_slicer(results / f"s{index}_seg.seg.nrrd", scan.label, scan, PROTOCOL)
        Manifest(results).add({f"s{index}_seg.nii.gz": results / f"s{index}_seg.nii.gz"})
        if index < 3:
            write_slicer(results / f"s{index}_label.seg.nrrd", scan.label, scan, PROTOCOL)
        elif index < 5:
            write_nifti(results / f"s{index}_label.nii", scan.label, scan)
    write_nifti(results / "s7_seg.nii.gz", scan.label + 1, scan)
    (results / "pictures").mkdir()
    for name in ("classes.csv", "report.html", "pictures/s1.png", "Segmentation.seg.nrrd"):
        (results / name).write_text("no scan")
    caplog.set_level("INFO", "monai_pa")
    data = read_datalist(monai_pa.make_datalist(tmp_path / source, tmp_path / "list.json"))
    assert [case.id for case in data.training] == [case.id for case in data.cases] == ["s0", "s1", "s2", "s3", "s4"]
    assert "3 of 8 scans have no label" in caplog.text
    assert "pair with no scan, and are left out: Segmentation.seg.nrrd" in caplog.text
    assert ("s7_seg.nii.gz. To train on one" in caplog.text) == (source == "scans/results")


def test_label_pairs_with_scan_across_unicode_normal_forms(tmp_path):
    scan = make_small_scan("Zoë")
    write_nifti(tmp_path / unicodedata.normalize("NFD", "Zoë_us.nii"), scan.us, scan)
    write_nifti(tmp_path / unicodedata.normalize("NFC", "Zoë_label.nii"), scan.label, scan)
    (case,) = find_cases_in_directory(tmp_path)
    assert case.files.us and case.files.label


SPELLINGS = st.sampled_from(["é{}", "É{}", "e\u0301{:03d}", "é-{}", "é\u00a0{:02d}"])


@settings(derandomize=True, database=None, deadline=None, max_examples=60)
@given(st.lists(st.tuples(st.integers(2, 14), SPELLINGS), max_size=80), st.integers(0, 2**32 - 1))
def test_test_subjects_are_disjoint_from_other_splits(entries, seed):
    entries = [(0, "é{}"), (1, "é{}"), *entries]
    cases = tuple(
        Case(ScanFiles(str(index)), spelling.format(subject)) for index, (subject, spelling) in enumerate(entries)
    )
    data, ids = DataList(Path(), cases), sorted(case.id for case in cases)
    folds = splits.make_folds(data, min(len({subject for subject, _ in entries}), 4), seed)
    for split in (splits.split_by_subject(data, seed), *folds):
        test_subjects = {entries[int(case.id)][0] for case in split.test}
        other_subjects = {entries[int(case.id)][0] for case in split.training + split.validation}
        assert test_subjects and other_subjects and not test_subjects & other_subjects
        assert sorted(case.id for case in split.cases) == ids
    assert sorted(case.id for fold in folds for case in fold.test) == ids


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"label": np.full((1, 8, 10), 11, np.uint8)}, r"bad_label.nii.gz: holds label values \[11\]"),
        ({"label": np.ones((1, 8, 11), np.uint8)}, "bad_label.nii.gz: has the shape"),
        ({"us": np.full((1, 8, 10), np.nan, np.float32)}, "bad_us.nii.gz: holds NaN"),
    ],
)
def test_invalid_case_fails_datalist_and_train(changes, message, tmp_path):
    for name in ("bad", "good"):
        save_scan(make_small_scan(name), tmp_path)
    data = monai_pa.make_datalist(tmp_path, tmp_path / "list.json")
    save_scan(make_small_scan("bad", **changes), tmp_path)
    with pytest.raises(InputError, match=message):
        monai_pa.make_datalist(tmp_path, tmp_path / "other.json")
    with pytest.raises(InputError, match=message):
        monai_pa.train("unet_us", data, tmp_path / "model", steps=1)
    assert not (tmp_path / "other.json").exists() and not (tmp_path / "model").exists()


def test_binary_mask_without_label_names_is_rejected(tmp_path):
    save_scan(make_small_scan("a", label=np.eye(8, 10, dtype=np.uint8)[None]), tmp_path)
    with pytest.raises(InputError, match="only the class blood"):
        monai_pa.make_datalist(tmp_path, tmp_path / "list.json")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda content: content["training"][0].update(subject=content["test"][0]["subject"].upper()),
            "is also trained on",
        ),
        (lambda content: content["validation"].append(content["test"][0] | {"subject": "other"}), "the test image"),
        (lambda content: content["training"][1].update(us="gone.nii"), "gone.nii: no such file"),
        (lambda content: content["training"][1].pop("us"), 'has no "us" file'),
        (lambda content: content["training"][1].update(id="../up"), "cannot be part of a file name"),
    ],
)
def test_invalid_list_fails_training(change, message, edited_list, tmp_path):
    with pytest.raises(InputError, match=message):
        monai_pa.train("unet_paus", edited_list(change), tmp_path / "model", steps=1)


def test_existing_json_file_is_not_overwritten(tmp_path):
    save_scan(make_small_scan("a"), tmp_path)
    (tmp_path / "notes.json").write_text("{}")
    with pytest.raises(InputError, match="Choose another"):
        monai_pa.make_datalist(tmp_path, tmp_path / "notes.json")
    assert json.loads((tmp_path / "notes.json").read_text()) == {}


def test_protocol_violations_are_logged_per_case(tmp_path, caplog):
    wavelengths_nm = tuple(range(700, 951, 25))
    label = np.repeat(np.array([6, 4, 5, 2, *[3] * 6], np.uint8), 3)[None, :, None].repeat(30, axis=2)
    label[:, 18:24, 5:11] = 1

    def save_case(name, label=label, absorber="oxyhaemoglobin", brightness=5):
        pa = np.random.default_rng(0).uniform(0.9, 1.1, (1, len(wavelengths_nm), 30, 30)).astype(np.float32)
        pa[:, :, :9] = 0
        spectrum = get_absorption_per_cm(absorber, wavelengths_nm)
        pa[0, :, 18:24, 5:11] *= brightness * (spectrum / spectrum.mean())[:, None, None]
        save_scan(Scan(name, pa=pa, label=label, wavelengths_nm=wavelengths_nm), tmp_path)

    small_vessel_label = label.copy()
    small_vessel_label[:, 25:27, 20:25] = 1
    save_case("valid")
    save_case("pigment", absorber="melanin")
    save_case("dim", brightness=1)
    save_case("tiny", small_vessel_label)
    save_case("swapped", np.array([0, 1, 4, 3, 2, 5, 6], np.uint8)[label])
    monai_pa.make_datalist(tmp_path, tmp_path / "list.json")
    records = (record for record in caplog.records if record.name == "monai_pa.workflows.datalist")
    warnings = dict(record.message.split(": ", 1) for record in records if record.levelname == "WARNING")
    assert set(warnings) == {"pigment", "dim", "tiny", "swapped"}
    assert "spectrum of melanin" in warnings["pigment"] and "no brighter" in warnings["dim"]
    assert "under 3 pixels" in warnings["tiny"] and "out of order in 30 columns" in warnings["swapped"]
    assert (tmp_path / "list_spectra.png").exists()
