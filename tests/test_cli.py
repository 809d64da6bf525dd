"""The command line: start-up imports, exit statuses and end-to-end runs."""

import configparser
import subprocess
import sys

import monai
import pandas as pd
import pytest
import torch
from conftest import ROOT
from typer.testing import CliRunner

import monai_pa
from monai_pa.cli import app
from monai_pa.workflows import demo


def run_cli(*arguments):
    return CliRunner().invoke(app, [str(argument) for argument in arguments], catch_exceptions=False)


def test_cli_imports_no_torch_numpy_or_pandas():
    code = "import sys, monai_pa.cli; sys.exit(bool({'torch', 'numpy', 'pandas'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize(("arguments", "status"), [(["--version"], 0), (["segment"], 2)])
def test_process_keeps_its_status_and_the_output_of_exit_handlers(arguments, status):
    code = (
        "import atexit, monai_pa.__main__ as entry; run_command = entry.main\n"
        "entry.main = lambda: (atexit.register(print, 'handler', end=''), run_command())\n"
        "entry.run_process()"
    )
    process = subprocess.run([sys.executable, "-c", code, *arguments], capture_output=True, text=True)
    assert (process.returncode, process.stdout.splitlines()[-1]) == (status, "handler")


def test_version_names_python_torch_and_monai():
    libraries = f"Python {sys.version.split()[0]}, torch {torch.__version__.partition('+')[0]}"
    output = run_cli("--version").output
    assert output.startswith(f"monai-pa {monai_pa.__version__} ({libraries}")
    assert output.endswith(f", MONAI {monai.__version__})\n")


@pytest.mark.usefixtures("blank_figures")
def test_datalist_train_segment_and_evaluate_run_in_sequence(cohort, tmp_path):
    datalist, model, masks = tmp_path / "study.json", tmp_path / "$my model", tmp_path / "masks"
    assert run_cli("datalist", cohort.parent, "-o", datalist, "--subject-pattern", r"^v\d+").exit_code == 0
    assert run_cli("train", "mlp_paus", "--data", datalist, "-o", model, "--minutes", 0.01).exit_code == 0
    assert run_cli("segment", cohort.parent, "--model", model, "-o", masks, "--masks-only").exit_code == 0
    assert run_cli("evaluate", "--data", datalist, "--predictions", masks, "-o", tmp_path / "scores").exit_code == 0
    assert len(list(masks.glob("*_seg.nii.gz"))) == 36
    assert pd.read_csv(tmp_path / "scores/scores.csv")["id"].nunique() == 18
    assert "simulated scans" in (tmp_path / "scores/report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    "arguments",
    [
        "train unet_pa --steps 5 --minutes 1",
        "evaluate -o out",
        "segment scans -o out --model m --wavelengths red",
        "measure scans -o out --region deep",
        "datalist scans -o a.json --subject-pattern (",
        "datalist scans -o a.json --labels carotid",
        "experiment feasibility -o out --hold-out-site neck",
    ],
)
def test_usage_error_exits_with_2(arguments):
    assert run_cli(*arguments.split()).exit_code == 2


def test_input_error_exits_with_1_and_one_message(tmp_path):
    command = [sys.executable, "-c", "from monai_pa.cli import main; main()", "datalist", "nowhere", "-o", "a.json"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (1, "error: nowhere: no such directory or file. Check the path.\n")


@pytest.mark.slow
def test_demo_writes_reports_and_returns_the_results_report(cohort, monkeypatch, tmp_path):
    (tmp_path / "feasibility.json").write_text(cohort.read_text().replace("{", '{"built_in_cohort": true, ', 1))
    monkeypatch.setattr("monai_pa.datalists.builtin.get_packaged_directory", lambda _: tmp_path)
    monkeypatch.setattr("monai_pa.datalists.builtin.ensure_cohort_directory", lambda: cohort.parent)
    assert demo.run_demo(tmp_path / "demo", steps=2) == tmp_path / "demo/results/report.html"
    assert "6 scans" in (tmp_path / "demo/results/report.html").read_text(encoding="utf-8")
    assert (tmp_path / "demo/scores/report.html").exists()


def test_every_package_is_listed_for_the_wheel():
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    packages = {".".join(path.parent.relative_to(ROOT).parts) for path in (ROOT / "monai_pa").rglob("__init__.py")}
    assert set(setup["options"]["packages"].split()) == packages | {"monai_pa.bundles", "monai_pa.data_lists"}
