"""The five built-in bundles, run with MONAI's bundle tools."""

import json
import shutil
import subprocess
import sys

import monai.bundle
import nibabel
import numpy as np
import pandas as pd
import pytest
import torch
from conftest import ROOT

import monai_pa
from monai_pa import InputError
from monai_pa.bundle import (
    BUILT_IN_BUNDLES,
    EDITABLE_IDS,
    derive_configs,
    find_edited_ids,
    load_packaged_config,
    open_bundle,
)
from monai_pa.errors import find_input_error

pytestmark = pytest.mark.usefixtures("blank_figures")

BUNDLES_DIRECTORY = ROOT / "bundles"


def load_weights(bundle):
    return torch.load(bundle / "models/model.pt", weights_only=True)


def load_metadata(bundle):
    return json.loads((bundle / "configs/metadata.json").read_text(encoding="utf-8"))


def load_mask(directory, pa_file):
    return np.asarray(nibabel.load(directory / pa_file.name.replace("_pa", "_seg")).dataobj)


def test_built_in_configs_differ_only_in_editable_entries(tmp_path):
    assert sorted(path.name for path in BUNDLES_DIRECTORY.iterdir() if path.is_dir()) == sorted(BUILT_IN_BUNDLES)
    for file in ("LICENSE", "configs/logging.conf", "configs/multi_gpu_train.json"):
        assert len({(BUNDLES_DIRECTORY / name / file).read_bytes() for name in BUILT_IN_BUNDLES}) == 1, file
    for name in BUILT_IN_BUNDLES:
        for kind, config in derive_configs(name, open_bundle(name).model, load_packaged_config(name, "train")).items():
            assert config == load_packaged_config(name, kind)
            differing_ids = find_edited_ids(config, load_packaged_config("unet_paus", kind))
            assert set(differing_ids) <= {*EDITABLE_IDS[kind], "network_def"}


@pytest.mark.parametrize("name", BUILT_IN_BUNDLES)
def test_bundle_trains_evaluates_and_infers(name, cohort, test_files, run_bundle, tmp_path):
    trained = tmp_path / "new"
    run_bundle("training", name, "train", data_list=cohort, output_dir=trained, steps=3)
    run_bundle("evaluating", trained, "evaluate", data_list=cohort, output_dir=tmp_path / "scores")
    run_bundle(
        "inference", name, "inference", bundle_root=trained, dataset_dir=test_files[0], output_dir=tmp_path / "masks"
    )
    assert len(pd.read_csv(tmp_path / "scores/scores.csv")) == 7 * len(test_files)
    assert load_mask(tmp_path / "masks", test_files[0]).shape == (96, 64, 1)
    assert {str(path.relative_to(BUNDLES_DIRECTORY / name)) for path in (BUNDLES_DIRECTORY / name).rglob("*")} == {
        str(path.relative_to(trained)) for path in trained.rglob("*")
    }
    for root in (BUNDLES_DIRECTORY / name, trained):
        for config in ("train", "inference"):
            monai.bundle.verify_net_in_out(
                "network_def", root / "configs/metadata.json", root / f"configs/{config}.json"
            )


def test_configs_define_required_workflow_properties(model, cohort, test_files, tmp_path):
    inputs_by_kind = {"train": {"data_list": str(cohort)}, "infer": {"dataset_dir": str(test_files[0])}}
    for kind, config in (("train", "train"), ("infer", "inference")):
        workflow = monai.bundle.ConfigWorkflow(
            str(model / f"configs/{config}.json"),
            workflow_type=kind,
            logging_file=False,
            output_dir=str(tmp_path),
            **inputs_by_kind[kind],
        )
        workflow.initialize()
        assert workflow.check_properties() == []


def test_monai_runner_and_api_produce_equal_masks_and_scores(model, cohort, test_files, run_bundle, tmp_path):
    run_bundle("run", model, "inference", data_list=cohort, output_dir=tmp_path / "a", masks_only="true")
    monai_pa.segment(test_files, tmp_path / "b", model=model)
    segmenter = monai_pa.Segmenter(model)
    for path in test_files:
        np.testing.assert_array_equal(load_mask(tmp_path / "a", path), load_mask(tmp_path / "b", path))
        assert np.mean(load_mask(tmp_path / "a", path) == segmenter(monai_pa.load_scan(path)).T) > 0.9995
    assert not list((tmp_path / "a").glob("*.png"))
    run_bundle("run", model, "evaluate", data_list=cohort, output_dir=tmp_path / "c")
    monai_pa.evaluate(cohort, tmp_path / "d", model=model)
    monai_pa.evaluate(cohort, tmp_path / "e", predictions=tmp_path / "b")
    assert len({(tmp_path / directory / "scores.csv").read_text() for directory in "cde"}) == 1


def test_monai_runner_and_api_train_equal_weights_for_equal_seed(cohort, run_bundle, tmp_path):
    run_bundle("run", "unet_pa", "train", data_list=cohort, output_dir=tmp_path / "a", steps=4, seed=3)
    same_seed, other_seed = (
        monai_pa.train("unet_pa", cohort, tmp_path / str(seed), steps=4, seed=seed) for seed in (3, 4)
    )
    torch.testing.assert_close(load_weights(tmp_path / "a"), load_weights(same_seed), rtol=0, atol=0)
    assert not torch.equal(load_weights(same_seed)["head.weight"], load_weights(other_seed)["head.weight"])


def test_monai_loads_trained_weights(model):
    network = monai.bundle.load(model.name, bundle_dir=model.parent)
    torch.testing.assert_close(dict(network.state_dict()), load_weights(model))


def test_default_output_directory_is_unique_per_run(cohort, run_bundle, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for _ in range(2):
        run_bundle("training", "mlp_pa", "train", data_list=cohort, steps=1)
    run_directories = list((tmp_path / "runs").iterdir())
    stdout = capsys.readouterr().out
    assert len(run_directories) == 2
    assert all(f"--model runs/{path.name}" in stdout for path in run_directories)
    assert not (tmp_path / "models").exists()


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ({"epocs": 5}, "Did you mean --epochs"),
        ({"epochz": [5]}, "Did you mean --epochs"),
        ({"steps": "many"}, "--steps: 'many' is not a whole number"),
        ({"resume": "yes please"}, "--resume: 'yes please' is neither"),
        ({"data": "study.json"}, "--data is not a setting of this config. Did you mean --data_list"),
        ({"recipe_": {"a": 1}}, "--recipe_ is not a setting"),
        ({"recipe#decai": False}, "recipe cannot be built .*decai"),
        ({"train#transforms": [1]}, "--train#transforms is not a setting"),
        ({"learning_rate": -1}, "--learning_rate: -1 is not a number above 0|Invalid learning rate"),
        ({"form": "mlp_pa"}, "Did you mean --from"),
        ({"seed": 1.5}, "--seed: 1.5 is not a whole number"),
        ({"amp": "maybe"}, "neither true nor false"),
        ({"output_dir": 202401}, "not as a path"),
        ({"data_list": "nowhere.json"}, "nowhere.json: the data list cannot be opened"),
    ],
)
def test_invalid_override_raises_input_error(override, message, cohort, run_bundle, tmp_path):
    with pytest.raises(InputError, match=message):
        run_bundle("training", "mlp_pa", "train", **{"data_list": cohort, "output_dir": tmp_path} | override)


def test_string_false_is_parsed_as_false(model, test_files, run_bundle, tmp_path):
    run_bundle("run", model, "inference", dataset_dir=test_files[0], output_dir=tmp_path, masks_only="false")
    assert len(list(tmp_path.glob("*_overlay.png"))) == 1


def test_monai_cli_prints_input_error_last(tmp_path):
    config = BUNDLES_DIRECTORY / "unet_pa/configs/inference.json"
    command = [sys.executable, "-m", "monai.bundle", "run", "inference", "--config_file", config, "--dataset_dir", "."]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 1
    assert result.stderr.splitlines()[-1].startswith("error: ")
    assert "holds no scans" in result.stderr.splitlines()[-1]


def test_monai_run_raises_with_input_error_as_cause(tmp_path):
    config, exception_hook = BUNDLES_DIRECTORY / "unet_pa/configs/inference.json", sys.excepthook
    with pytest.raises(RuntimeError) as raised:
        monai.bundle.run("inference", config_file=str(config), logging_file=False, dataset_dir=str(tmp_path))
    assert "holds no scans" in str(find_input_error(raised.value))
    assert sys.excepthook is exception_hook


def test_reading_metadata_imports_neither_torch_nor_monai():
    script = """
import sys
from monai_pa.bundle import BUILT_IN_BUNDLES, METADATA_PATH, find_bundle_root, read_metadata

for name in BUILT_IN_BUNDLES:
    assert (find_bundle_root(name) / METADATA_PATH).is_file()
    assert read_metadata(find_bundle_root(name))["monai_pa"]["bundle"] == name
assert not {"torch", "monai", "pandas", "matplotlib"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_weights_with_wrong_hash_are_rejected(model, tmp_path):
    bundle_copy = shutil.copytree(model, tmp_path / "copy")
    torch.save({name: value * 2 for name, value in load_weights(model).items()}, bundle_copy / "models/model.pt")
    with pytest.raises(InputError, match="does not match weights_sha256"):
        monai_pa.Segmenter(bundle_copy)


def test_class_names_are_not_evaluated_as_config_expressions(edited_list, test_files, run_bundle, tmp_path):
    names = ["$import no_such_module", "%missing#key", "@nothing", "\\back", "d", "e", "f", "g"]
    data_list = edited_list(lambda content: content.update(labels=dict(enumerate(names, 1))))
    trained = monai_pa.train("mlp_pa", data_list, tmp_path / "new", steps=1)
    assert open_bundle(trained).model.classes == tuple(names)
    run_bundle("run", trained, "inference", dataset_dir=test_files[0], output_dir=tmp_path / "masks")
    assert load_mask(tmp_path / "masks", test_files[0]).shape == (96, 64, 1)


def test_metadata_records_data_summary_without_identifiers(model, cohort):
    record = load_metadata(model)["monai_pa"]
    assert record["model"]["wavelengths_nm"] == list(range(700, 951, 25))
    assert record["model"]["spacing_mm"] == {"x": 0.15625, "depth": 0.15625}
    counts = {"training_images": 16, "validation_images": 2, "subjects": 1}
    assert record["data"] == {"simulated": True, **counts, "wavelengths_nm": record["model"]["wavelengths_nm"]}
    assert record["scores"]["validation_mean_dice"] == pytest.approx(
        pd.read_csv(model / "docs/training.csv")["validation_dice"].max(), abs=1e-5
    )
    for path in (model / "configs/metadata.json", model / "docs/README.md"):
        text = path.read_text(encoding="utf-8")
        assert not any(word in text for word in ("v01", "v02", "forearm", str(cohort.parent)))
        assert "not validated on people" in text


@pytest.mark.slow
def test_distributed_training_writes_one_bundle(cohort, tmp_path):
    configs = [str(BUNDLES_DIRECTORY / f"unet_pa/configs/{name}.json") for name in ("train", "multi_gpu_train")]
    # After training, each process writes the sum of its weights.
    sum_expression = "sum(p.sum().item() for p in @network.parameters())"
    write_sum = f"$open('sum' + str(torch.distributed.get_rank()), 'w').write(repr({sum_expression}))"
    (tmp_path / "write_sum.json").write_text(json.dumps({"+run": [write_sum]}))
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command += ["--nproc_per_node=2", "-m", "monai.bundle", "run", "training"]
    command += ["--config_file", str([*configs, "write_sum.json"]), "--data_list", cohort, "--minutes", "0.02"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=240)
    assert result.returncode == 0, result.stderr
    (bundle,) = (tmp_path / "runs").iterdir()
    assert (tmp_path / "sum0").read_text() == (tmp_path / "sum1").read_text()
    assert monai_pa.Segmenter(bundle).model.pa_channels == 11
