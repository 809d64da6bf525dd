"""The user's own columns, joined to the scans."""

import json
import logging

import pytest

from monai_pa.datalists import list_scan_sources
from monai_pa.errors import InputError
from monai_pa.results import ScanRecord
from monai_pa.results.cases import CaseTable, join_columns


@pytest.fixture
def join_cases(tmp_path, monkeypatch):
    monkeypatch.setattr(logging.getLogger("monai_pa"), "propagate", True)

    def join_table(text, ids=("a", "007"), encoding="utf-8", chromophores=("hb", "hbo2")):
        (tmp_path / "cases.csv").write_bytes(text.encode(encoding))
        table = CaseTable.from_file(tmp_path / "cases.csv")
        table.check_matches(ids, (), is_new=True)
        return join_columns([ScanRecord(scan_id, 1) for scan_id in ids], table, chromophores)

    return join_table


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ('id,Code,ita,note\na,007,-2.5,"left, sore"\n007,010,30,\n', "utf-8"),
        ("Study 3; all\r\n\r\nID;Code;ita;note;;\r\n7;010;30\r\n;;;\r\n A ;007;-2,5;left, sore;;\r\n", "utf-8-sig"),
        ("Code\tId\tita\tnote\n007\ta_pa.nii.gz\t-2.5\tleft, sore\n010\t007\t30\t\n010\t007\t30\t\n", "utf-16"),
    ],
)
def test_saved_table_variants_are_read_as_text(join_cases, text, encoding, caplog):
    columns = join_cases(text, encoding=encoding)
    assert columns["a"] == {"Code": "007", "ita": "-2.5", "note": "left, sore"}
    assert columns["007"] == {"Code": "010", "ita": "30", "note": None}
    assert not caplog.text


def test_exact_id_takes_precedence_over_normalized_id(join_cases):
    columns = join_cases("id,n\n7,first\n007,second\n", ids=("007", "7"))
    assert (columns["7"], columns["007"]) == ({"n": "first"}, {"n": "second"})


def test_rows_without_a_scan_and_scans_without_a_row_are_named(join_cases, caplog):
    assert join_cases("id,age\na,30\nb,40\n")["007"] == {"age": None}
    assert "match no scan, and are left out: b." in caplog.text and "cells stay empty: 007." in caplog.text


def test_column_colliding_with_a_result_column_is_renamed(join_cases, caplog):
    header = "id,Model,case_model,fat_thickness_mm,muscle_pa_700nm,fat,muscle_strength,"
    columns = join_cases(f"{header}\na,1,2,3,4,5,6,7\n", ids=("a",), chromophores=("fat",))
    renamed = ("case_case_Model", "case_model", "case_fat_thickness_mm", "case_muscle_pa_700nm", "case_fat")
    assert columns["a"] == dict(zip((*renamed, "muscle_strength", "column_8"), "1234567", strict=True))
    assert "yours is called case_fat_thickness_mm" in caplog.text


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("name,age\na,30\n", "no header row"),
        ("id,age\n", "no cases"),
        ("id,age,Age\na,1,2\n", "two columns named Age"),
        ("id,age\na,30\nA,31\n", "lines 2 and 3 both have the id A"),
        ("id,age\nx,30\n", r"none of its ids \(x\) is a scan's \(a, 007, 07\)"),
        ("id,age\n7,30\n", "may mean 007 or 07"),
        ("id,age\na,30,5\n", "more cells than the header"),
    ],
)
def test_a_table_that_cannot_be_joined_is_refused(join_cases, text, cause):
    with pytest.raises(InputError, match=f"cases.csv.*{cause}"):
        join_cases(text, ids=("a", "007", "07"))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("in.csv", "pa,site,age\na_pa.nii,calf,30\n"),
        ("in.csv", "id,site,age\na,calf,30\n"),
        ("in.json", json.dumps({"test": [{"pa": "a_pa.nii", "site": "calf", "age": 30}]})),
    ],
)
def test_an_input_brings_its_columns_and_a_table_of_cases_adds_to_them(tmp_path, name, text):
    for file, content in {"a_pa.nii": "x", "a_pa.json": "{}", "b_pa.nii": "x", name: text}.items():
        (tmp_path / file).write_text(content)
    (source,) = list_scan_sources(tmp_path / name, {})
    record = ScanRecord(source.files.id, 1, columns=source.columns)
    assert source.files.path.name == "a_pa.nii"
    assert join_columns([record], None, ()) == {"a": {"site": "calf", "age": "30"}}
    (tmp_path / "more.csv").write_text("id,Age,sex\na,31,f\n")
    table = CaseTable.from_file(tmp_path / "more.csv")
    assert join_columns([record], table, ()) == {"a": {"site": "calf", "age": "31", "sex": "f"}}
