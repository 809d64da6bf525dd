"""The manual's examples run, each in a directory with the files that it names. Training is cut to one step."""

import json
import re
import shlex
import shutil
from dataclasses import replace

import fire
import monai.bundle
import numpy as np
import pytest
import scipy.io
from conftest import ROOT
from typer.main import get_command
from typer.testing import CliRunner
from vevo_files import PA_GEOMETRY, render_vessel, write_vevo

import monai_pa
from monai_pa.cli import app
from monai_pa.datalists import builtin, mouse_study
from monai_pa.datalists import cohort as cohort_module
from monai_pa.io import write_slicer
from monai_pa.labels import ANATOMY
from monai_pa.simulation.study import AcquisitionSettings, simulate_study
from monai_pa.training import Recipe

pytestmark = pytest.mark.usefixtures("blank_figures")

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
TEXT = "\n".join(page.read_text(encoding="utf-8") for page in PAGES)


def find_examples(pattern):
    """Without those that need the Hugging Face Hub."""
    matches = dict.fromkeys(re.findall(pattern, TEXT, re.MULTILINE))
    return [example for example in matches if not re.search("huggingface_hub|hf_hub", example)]


COMMANDS = find_examples(r"^(?: {4}|(?=python))((?:monai-pa|python -m monai\.bundle) .*)$")
(ONNX_COMMAND,) = (line for line in COMMANDS if "-o my_model.onnx" in line)  # runs with the example that reads its file
PYTHON_EXAMPLES = find_examples(r"^```python\n((?:.*\n)*?)```")
assert any("my_model.onnx" in code for code in PYTHON_EXAMPLES)


@pytest.fixture(scope="module")
def study(cohort, model, tmp_path_factory):
    """Every name that an example reads."""
    directory = tmp_path_factory.mktemp("docs")
    (scans := directory / "scans").mkdir()
    for source, name in (("v01_calf_left_0", "v01_arm"), ("v01_neck_left_0", "v01_a"), ("v02_calf_left_0", "v02_a")):
        for end in ("pa.nii.gz", "pa.json", "us.nii.gz", "label.nii.gz"):
            shutil.copyfile(cohort.with_name(f"{source}_{end}"), scans / f"{name}_{end}")
    monai_pa.make_datalist(scans, directory / "study.json", subject_pattern="^([^_]+)")
    for name in ("new_scans", "results", "other_masks", "corrected", "Study_3", "Study_4"):
        shutil.copytree(scans, directory / name)
    (directory / "example").mkdir()
    for path in cohort.parent.glob("v01_calf_left_0_*"):
        shutil.copy(path, directory / "example")
    for name in ("my_model", "models/my_model", "results/model"):
        shutil.copytree(model, directory / name)
    for name in ("my_model.zip", "theirs.zip"):
        monai_pa.export(model, directory / name)
    scipy.io.savemat(directory / "sinogram.mat", {"rf": np.random.default_rng(0).normal(size=(2000, 32))})
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(mouse_study, "TIMES_S", (0, 120))
        monai_pa.simulate_mice(directory / "mice", mice=2)
    shutil.copytree(ROOT / "bundles", directory / "bundles")
    return directory


@pytest.fixture
def prepare_inputs(study, tmp_path, monkeypatch):
    check, plan = Recipe.__post_init__, cohort_module.plan_cohort

    def plan_one_scan(*arguments):
        data = plan(*arguments)
        return replace(data, training=data.training[:1], validation=(), test=())

    def limit_to_one_step(recipe):
        check(recipe)
        recipe.steps, recipe.minutes = 1, None

    monkeypatch.setattr(Recipe, "__post_init__", limit_to_one_step)
    monkeypatch.setattr(cohort_module, "plan_cohort", plan_one_scan)
    monkeypatch.setattr(builtin, "get_packaged_directory", lambda _: tmp_path)
    monkeypatch.setattr(mouse_study, "POSITIONS_MM", (10.0,))
    monkeypatch.chdir(tmp_path)

    def copy_inputs(text, excluded=()):
        for path in study.iterdir():
            if (path.name in text and path.name not in excluded) or path.name == "scans":
                (shutil.copytree if path.is_dir() else shutil.copyfile)(path, tmp_path / path.name)
        (tmp_path / "subjects.csv").write_text(
            "id,subject,group,visit\nv01_arm,v01,patient,1\nv01_a,v01,patient,2\nv02_a,v02,control,1\n"
        )
        datalist = json.loads((study / "study.json").read_text())
        if "my_model/configs/evaluate" in text or "evaluate" in text.split():  # on a subject that it has not seen
            datalist |= {
                "training": [],
                "test": [case for case in datalist["training"] + datalist["test"] if "v01" in case["id"]],
            }
        for name in {"feasibility.json", "study.json"} - set(excluded):
            (tmp_path / name).write_text(json.dumps(datalist))

    return copy_inputs


@pytest.mark.parametrize("line", [line for line in COMMANDS if line != ONNX_COMMAND])
@pytest.mark.slow
def test_each_command_runs(line, prepare_inputs, tmp_path):
    words = shlex.split(line, comments=True)
    outputs = [words[index + 1].rstrip("/") for index, word in enumerate(words) if word in ("-o", "--output_dir")]
    prepare_inputs(line, excluded=outputs)
    if words[1] in ("experiment", "label"):  # five trainings, and a window: each has its own tests
        get_command(app).commands[words[1]].make_context(words[1], words[2:])
        return
    if words[2].rstrip("/") in outputs:  # the command updates an existing results directory
        monai_pa.segment("scans", words[2])
    if words[1:3] == ["convert", "Study_3/"]:
        for directory in ("Study_3", "scans"):
            shutil.rmtree(directory)
        simulate_study(
            "Study_3",
            scans=1,
            session=AcquisitionSettings(
                sweeps=1, scanner=replace(AcquisitionSettings().scanner, wavelengths_nm=(800.0,))
            ),
        )
    if "Vevo_study/" in words:
        frames = np.array([50 + gain * render_vessel(PA_GEOMETRY) for gain in (20000, 30000)], int)
        write_vevo(tmp_path / "Vevo_study", frames, wavelengths_nm=(750, 850))
    if "--label-names" in words:
        scan = monai_pa.load_scan("scans/v01_a_pa.nii.gz")
        (tmp_path / "scans/v01_a_label.nii.gz").unlink()
        write_slicer(tmp_path / "scans/v01_a_label.seg.nrrd", scan.label.clip(0, 7), scan, ANATOMY)
    if words[0] == "python":
        commands = {"run": monai.bundle.run, "ckpt_export": monai.bundle.ckpt_export}
        fire.Fire(commands, [*words[3:], "--logging_file", "False"])
    else:
        assert CliRunner().invoke(app, words[1:], catch_exceptions=False).exit_code == 0
    assert all((tmp_path / name).exists() for name in outputs)


@pytest.mark.parametrize("code", PYTHON_EXAMPLES, ids=lambda code: code.splitlines()[-1][:40])
@pytest.mark.filterwarnings("ignore:No hash value provided")
@pytest.mark.slow
def test_each_python_example_runs(code, prepare_inputs):
    directories = re.findall(r'load_results\("(muscle|vessels|organs)"', code)
    lines = [re.findall(rf"monai-pa (.* -o {name}/)", TEXT)[0] for name in directories]  # they precede it on its page
    excluded = ["my_model", "my_model.zip", "study.json", "results"] if ".train(" in code else ["models"]
    prepare_inputs("\n".join([code, *lines]), excluded=excluded)
    for line in lines:
        assert CliRunner().invoke(app, line.split(), catch_exceptions=False).exit_code == 0
    if "my_model.onnx" in code:
        shutil.rmtree("my_model")
        monai_pa.train("mlp_paus", "study.json", "my_model", steps=1)  # exports faster than a U-Net
        assert CliRunner().invoke(app, shlex.split(ONNX_COMMAND, comments=True)[1:]).exit_code == 0
    exec(code, {})


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CONTRIBUTING.md"], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]
