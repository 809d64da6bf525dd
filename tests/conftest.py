import gc
import json
import logging
import os
import pickle
from contextlib import contextmanager
from pathlib import Path

import pytest
from filelock import FileLock
from matplotlib.figure import Figure
from PIL import Image

import monai_pa
from monai_pa import figures
from monai_pa.errors import unwrap_input_error
from monai_pa.simulation import Scanner

ROOT = Path(__file__).parents[1]
# These run first, so that the xdist workers finish together. The second does not wait while the first trains ``model``.
SLOW_MODULES = (
    *("docs", "fine_tuning", "configs", "bundles", "export", "installation", "experiments", "resume"),
    *("study_history", "viewer", "report", "end_to_end", "stored", "training"),
)

gc.set_threshold(200_000)  # for the reason in startup/sitecustomize.py


def pytest_collection_modifyitems(items):
    ranks = {f"test_{name}": rank for rank, name in enumerate(SLOW_MODULES)}
    items.sort(key=lambda item: ranks.get(item.path.stem, len(ranks)))


@pytest.fixture(scope="session", autouse=True)
def reduced_overhead(shared_directory):
    """Simulate fine-tuning's replay scans once for all workers, and omit work that has no effect on results."""
    from monai_pa.training import fine_tuning

    simulate_scans = fine_tuning._simulate_scans

    def load_or_simulate_scans(*arguments):
        path = shared_directory / f"replay_{hash(arguments)}.pickle"  # hashes of numbers are equal in all processes
        with FileLock(f"{path}.lock"):
            if not path.exists():
                path.write_bytes(pickle.dumps(simulate_scans(*arguments)))
        return pickle.loads(path.read_bytes())

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fine_tuning, "_simulate_scans", load_or_simulate_scans)
        patch.setenv("PYTHONPATH", str(ROOT / "tests/startup"), prepend=os.pathsep)
        # pytest adds handlers to loggers that do not propagate. For this one, that enables torch.export's trace log.
        patch.setattr(logging.getLogger("torch.__trace"), "propagate", True)
        patch.setattr(logging.getLogger("torch.__trace"), "handlers", [])
        yield


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MONAI_PA_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def shared_directory(tmp_path_factory):
    """A temporary directory that is common to the xdist workers of this run."""
    base = tmp_path_factory.getbasetemp()
    return base.parent if "PYTEST_XDIST_WORKER" in os.environ else base


@pytest.fixture(scope="session")
def cohort(shared_directory):
    """The data list of two simulated subjects in a small field: one to train on, one to test."""
    path = shared_directory / "cohort/scans/datalist.json"
    with FileLock(shared_directory / "cohort.lock"):
        if not path.exists():
            scanner = Scanner(shape=(64, 96), wavelengths_nm=tuple(range(700, 951, 25)))
            content = json.loads(monai_pa.simulate(path.parent, subjects=2, scanner=scanner).read_text())
            content["validation"] = [content["training"].pop(), content["training"].pop(0)]
            content["test"] = content["test"][::3]
            path.write_text(json.dumps(content))
    return path


@pytest.fixture(scope="session")
def model(cohort, shared_directory):
    path = shared_directory / "model/model"
    with FileLock(shared_directory / "model.lock"):
        return path if (path / "configs").exists() else monai_pa.train("unet_paus", cohort, path, steps=200)


@pytest.fixture
def blank_figures(monkeypatch):
    """Plot the training curves and an evaluation's examples, but save blank files instead of rendering them."""
    create_figure = figures.create_figure

    @contextmanager
    def create_blank_figure(stem, size_in, formats=("png", "pdf"), **options):
        yield Figure(size_in)
        for suffix in formats:
            Image.new("1", (1, 1)).save(f"{stem}.{suffix}")

    def select_figure(stem, *arguments, **options):
        factory = create_blank_figure if stem.name in ("training", "examples") else create_figure
        return factory(stem, *arguments, **options)

    for module_name in ("monai_pa.report.paper_figures", "monai_pa.figures"):
        monkeypatch.setattr(f"{module_name}.create_figure", select_figure)


@pytest.fixture
def test_files(cohort):
    """The PA file of each test case."""
    return [cohort.with_name(case["pa"]) for case in json.loads(cohort.read_text())["test"]]


@pytest.fixture
def edited_list(cohort, tmp_path):
    """Makes a copy of the cohort's list, with absolute paths, after ``change`` has edited its content."""

    def write_list(change):
        content = json.loads(cohort.read_text())
        for case in (case for split in ("training", "validation", "test") for case in content[split]):
            case |= {role: str(cohort.with_name(case[role])) for role in ("pa", "us", "label")}
        change(content)
        (tmp_path / "edited.json").write_text(json.dumps(content))
        return tmp_path / "edited.json"

    return write_list


@pytest.fixture(autouse=True)
def restored_console(monkeypatch):
    """A bundle's ``initialize`` sets up logging for its whole process."""
    for name in ("handlers", "propagate"):
        monkeypatch.setattr(logging.getLogger("monai_pa"), name, getattr(logging.getLogger("monai_pa"), name))


@pytest.fixture
def run_bundle():
    """MONAI's runner, in this process. The name of a built-in bundle stands for its directory."""
    import monai.bundle

    def run_config(run_id, bundle, *configs, **overrides):
        files = [str(ROOT / "bundles" / bundle / "configs" / f"{name}.json") for name in configs]
        texts = {name: str(value) if isinstance(value, Path) else value for name, value in overrides.items()}
        with unwrap_input_error():
            monai.bundle.run(run_id, config_file=files, logging_file=False, **texts)

    return run_config
