"""An edit of a bundle's config either takes effect end to end, or raises InputError."""

import json
import re
import shutil

import monai.bundle
import nibabel
import numpy as np
import onnxruntime
import pytest
import torch
from conftest import ROOT
from monai.bundle import ConfigParser
from monai.data import DataLoader, Dataset
from monai.engines import SupervisedEvaluator

import monai_pa
from monai_pa import InputError
from monai_pa.io import save_scan

pytestmark = pytest.mark.usefixtures("blank_figures")

SIZE_ARGUMENTS = {"spatial_dims": 2, "in_channels": "@input_channels", "out_channels": "@output_classes"}
UNET = {"_target_": "UNet", **SIZE_ARGUMENTS, "channels": [8, 8, 16], "strides": [2, 2], "num_res_units": 1}
SEGRESNET = {"_target_": "SegResNet", **SIZE_ARGUMENTS, "blocks_down": [1, 1, 1], "blocks_up": [1, 1]}
DYNUNET = {
    "_target_": "monai.networks.nets.DynUNet",
    **SIZE_ARGUMENTS,
    "kernel_size": [3, 3, 3],
    "strides": [1, 2, 2],
    "upsample_kernel_size": [2, 2],
    "filters": [8, 8, 8],
}
NOISE = {"_target_": "RandGaussianNoised", "keys": "image", "prob": 1.0}
AFFINE = {"_target_": "RandAffined", "keys": ["image", "label"], "prob": 1.0, "rotate_range": 0.2}
SMOOTH = {"_target_": "GaussianSmoothd", "keys": "image", "sigma": 1}
ADAMW = {"_target_": "torch.optim.AdamW", "params": "$@network.parameters()", "lr": 0.01}


def copy_and_edit_bundle(source, directory, kind="train", **changes):
    """Copy a bundle and edit one config. In ``changes``, __ stands for #, and a trailing _ appends to a list."""
    shutil.copytree(ROOT / "bundles" / source, directory)
    path = directory / f"configs/{kind}.json"
    parser = ConfigParser(json.loads(path.read_bytes()))
    for key, value in changes.items():
        name = key.rstrip("_").replace("__", "#")
        parser[name] = parser[name] + value if key.endswith("_") else value
    path.write_text(json.dumps(parser.get()))
    return directory


def run_config_pipeline(bundle, path):
    """Segment ``path`` with the components of inference.json, using only MONAI's parser."""
    parser = ConfigParser()
    parser.read_config(bundle / "configs/inference.json")
    build = parser.get_parsed_content
    network = build("network_def").eval()
    network.load_state_dict(torch.load(bundle / "models/model.pt"))
    data = build("preprocessing")({"image": str(path)})
    with torch.no_grad():
        data["pred"] = build("inferer")(data["image"][None], network)[0]
    return build("postprocessing")(data)["pred"]


@pytest.fixture(scope="module")
def small_data_list(cohort):
    """A data list with two training cases, one validation case and one test case."""
    content = json.loads(cohort.read_text())
    content |= {
        "training": content["training"][:2],
        "validation": content["validation"][:1],
        "test": content["test"][:1],
    }
    cohort.with_name("small.json").write_text(json.dumps(content))
    return cohort.with_name("small.json")


@pytest.fixture(scope="module")
def odd_sized_scan(cohort, tmp_path_factory):
    """The PA file of a scan whose sides are not divisible by any pooling factor."""
    scan = monai_pa.load_scan(cohort.with_name(json.loads(cohort.read_text())["test"][0]["pa"]))
    cropped = {name: getattr(scan, name)[..., :61, :83] for name in ("pa", "us")}
    directory = tmp_path_factory.mktemp("odd")
    save_scan(
        monai_pa.Scan("odd", **cropped, wavelengths_nm=scan.wavelengths_nm, spacing_mm=scan.spacing_mm), directory
    )
    return directory / "odd_pa.nii.gz"


def load_weights(bundle):
    return torch.load(bundle / "models/model.pt")


@pytest.mark.parametrize(
    ("changes", "uses_monai_runner"),
    [
        ({"network_def": UNET, "loss": {"_target_": "DiceCELoss", "softmax": True, "to_onehot_y": True}}, True),
        ({"network_def": DYNUNET, "loss": {"_target_": "DiceFocalLoss", "softmax": True}, "optimizer": ADAMW}, False),
        (
            {
                "network_def": SEGRESNET,
                "train__random_transforms_": [NOISE, AFFINE],
                "train__deterministic_transforms_": [{"_target_": "ScaleIntensityd", "keys": "image"}],
            },
            False,
        ),
    ],
    ids=["UNet", "DynUNet", "SegResNet"],
)
@pytest.mark.slow
def test_custom_components_train_a_bundle_that_all_commands_accept(
    changes, uses_monai_runner, small_data_list, odd_sized_scan, run_bundle, tmp_path
):
    template, trained = copy_and_edit_bundle("unet_paus", tmp_path / "edited", **changes), tmp_path / "new"
    if uses_monai_runner:
        run_bundle("training", template, "train", data_list=small_data_list, output_dir=trained, steps=4)
    else:
        monai_pa.train(template, small_data_list, trained, steps=4)
    name, card = changes["network_def"]["_target_"].rpartition(".")[2], (trained / "docs/README.md").read_text()
    components = [
        component for value in changes.values() for component in (value if isinstance(value, list) else [value])
    ]
    assert all(component["_target_"].rpartition(".")[2] in card for component in components)
    assert type(monai.bundle.load("new", bundle_dir=tmp_path)).__name__ == name

    zip_path = monai_pa.export(trained, tmp_path / "new.zip")
    mask = np.asarray(
        nibabel.load(monai_pa.segment(odd_sized_scan, tmp_path / "a", model=zip_path, masks_only=True)["odd"]).dataobj
    )
    assert len(np.unique(mask)) > 1
    np.testing.assert_array_equal(run_config_pipeline(trained, odd_sized_scan)[0], mask)
    overrides = {
        "bundle_root": trained,
        "dataset_dir": odd_sized_scan,
        "output_dir": tmp_path / "b",
        "masks_only": True,
    }
    run_bundle("inference", "unet_paus", "inference", **overrides)
    np.testing.assert_array_equal(nibabel.load(tmp_path / "b/odd_seg.nii.gz").dataobj, mask)

    session = onnxruntime.InferenceSession(monai_pa.export(zip_path, tmp_path / "new.onnx"))
    onnx_metadata = {key: json.loads(text) for key, text in session.get_modelmeta().custom_metadata_map.items()}
    assert onnx_metadata["classes"] == ["blood", "skin", "tissue", "membrane", "gel", "water", "artefact"]
    assert onnx_metadata["label_values"] == [1, 2, 3, 4, 5, 6, 7]
    assert onnx_metadata["wavelengths_nm"] == list(range(700, 951, 25))
    assert onnx_metadata["spacing_mm"] == {"depth": 0.15625, "x": 0.15625}
    scan = monai_pa.load_scan(odd_sized_scan)
    (scores,) = session.run(None, {"image": np.concatenate([scan.pa, scan.us[:, None]], axis=1)})
    assert np.mean(mask == scores.argmax(axis=1).T + 1) > 0.999

    assert 0 < monai_pa.evaluate(small_data_list, tmp_path / "scores", model=trained).mean_dice < 1
    tuned = monai_pa.train("unet_paus", small_data_list, tmp_path / "tuned", start_from=trained, steps=1)
    assert (tuned / "configs/inference.json").read_text() == (trained / "configs/inference.json").read_text()
    first_key = next(iter(load_weights(trained)))
    torch.testing.assert_close(load_weights(tuned)[first_key], load_weights(trained)[first_key], atol=2e-3, rtol=0)


def test_custom_network_and_loss_converge(cohort, tmp_path):
    loss = {"_target_": "DiceCELoss", "softmax": True, "to_onehot_y": True}
    changes = {"network_def": UNET, "loss": loss, "train__random_transforms_": [AFFINE], "batch_size": 2}
    trained = monai_pa.train(
        copy_and_edit_bundle("unet_paus", tmp_path / "edited", **changes), cohort, tmp_path / "new", steps=100
    )
    dice = monai_pa.evaluate(cohort, tmp_path / "scores", model=trained).summary.set_index("class")["dice"]
    assert dice[["tissue", "water"]].min() > 0.8


def test_transform_without_onnx_support_is_rejected(model, tmp_path):
    edited_bundle = copy_and_edit_bundle(model, tmp_path / "edited", "inference", preprocessing__transforms_=[SMOOTH])
    with pytest.raises(InputError, match="cannot be written as ONNX"):
        monai_pa.export(edited_bundle, tmp_path / "edited.onnx")


def test_config_edits_change_trained_weights(small_data_list, tmp_path):
    changes = [
        {},
        {"train__random_transforms_": [NOISE]},
        {"train__random_transforms": []},
        {"train__deterministic_transforms_": [SMOOTH]},
        {"loss": {"_target_": "FocalLoss"}},
        {"optimizer__lr": 0.1},
        {"train__sampler__zoom": 0.3},
        {"batch_size": 3},
        {"seed": 4},
    ]
    head_sums = set()
    for index, change in enumerate(changes):
        trained = monai_pa.train(
            copy_and_edit_bundle("unet_us", tmp_path / f"{index}", **change),
            small_data_list,
            tmp_path / f"new{index}",
            steps=2,
        )
        head_sums.add(load_weights(trained)["head.weight"].sum().item())
    assert len(head_sums) == len(changes)


@pytest.mark.parametrize("is_flipped", [False, True])
def test_shipped_components_reproduce_segment_mask_on_scan_grid(is_flipped, test_files, tmp_path):
    scan, step = monai_pa.load_scan(test_files[0]), -1 if is_flipped else 1
    images = {name: getattr(scan, name).repeat(2, axis=-1)[..., ::step, :] for name in ("pa", "us")}
    save_scan(
        monai_pa.Scan("a", **images, wavelengths_nm=scan.wavelengths_nm, spacing_mm=(0.15625, 0.078125)), tmp_path
    )
    bundle, path = ROOT / "bundles/unet_paus", tmp_path / "a_pa.nii.gz"
    assert ("upside down" in monai_pa.Segmenter(bundle).predict(monai_pa.load_scan(path)).flags) == is_flipped
    saved_mask, pred = (
        nibabel.load(monai_pa.segment(path, tmp_path / "out", masks_only=True)["a"]),
        run_config_pipeline(bundle, path),
    )
    assert np.mean(pred[0].numpy() == saved_mask.dataobj) > 0.9995  # segment folds batch normalisation
    np.testing.assert_allclose(pred.affine, saved_mask.affine)


def test_components_run_in_monai_evaluator(model, test_files):
    parser = ConfigParser()
    parser.read_config(model / "configs/inference.json")
    build = parser.get_parsed_content
    build("network_def").load_state_dict(load_weights(model))
    loader = DataLoader(Dataset([{"image": str(test_files[0])}], build("preprocessing")))
    components = {name: build(name) for name in ("inferer", "postprocessing")}
    evaluator = SupervisedEvaluator(torch.device("cpu"), loader, build("network_def"), **components)
    evaluator.run()
    np.testing.assert_array_equal(evaluator.state.output[0]["pred"], run_config_pipeline(model, test_files[0]))


def test_postprocessing_edit_changes_mask(model, test_files, run_bundle, tmp_path):
    step = {"_target_": "MapLabelValued", "keys": "pred", "orig_labels": [5], "target_labels": [6]}
    edited_bundle = copy_and_edit_bundle(model, tmp_path / "edited", "inference", postprocessing__transforms_=[step])
    scan = monai_pa.load_scan(test_files[0])
    before, after = (monai_pa.Segmenter(bundle)(scan) for bundle in (model, edited_bundle))
    assert (before == 5).any()
    np.testing.assert_array_equal(after, np.where(before == 5, 6, before))
    np.testing.assert_array_equal(
        monai_pa.Segmenter(monai_pa.export(edited_bundle, tmp_path / "edited.zip"))(scan), after
    )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"network_def": UNET | {"spatial_dims": 3}}, "cannot label a 2-D image"),
        ({"network_def": UNET | {"out_channels": 2}}, "scores 2 classes, and the data has 7"),
        ({"network_def": UNET | {"chanels": 2}}, "network_def cannot be built .*chanels"),
        ({"network_def": DYNUNET | {"deep_supervision": True}}, "several outputs"),
        ({"train__deterministic_transforms_": [NOISE]}, "belongs in train#random_transforms"),
        ({"train__deterministic_transforms_": [{"_target_": "Flipd", "keys": ["image", "label"]}]}, "moves pixels"),
        ({"train__random_transforms_": [NOISE | {"keys": "imgae"}]}, "first step failed .*imgae"),
        ({"train__sampler": {"_target_": "monai_pa.training.Pixels"}}, "its network needs images"),
        ({"optimizer": ADAMW, "learning_rate": 0.5}, "nothing refers to it as @learning_rate"),
        ({"input_channels": 3}, "input_channels does not match the weights"),
        ({"from": "unet_us"}, "monai.bundle run training"),
    ],
)
def test_invalid_train_config_edit_is_rejected(changes, message, small_data_list, tmp_path):
    with pytest.raises(InputError, match=message):
        monai_pa.train(
            copy_and_edit_bundle("unet_us", tmp_path / "edited", **changes), small_data_list, tmp_path / "new", steps=1
        )
    assert not (tmp_path / "new/configs").exists()


@pytest.mark.parametrize("name", ["AsDiscreted", "Activationsd", "Flipd"])
def test_postprocessing_that_corrupts_mask_is_rejected(name, tmp_path):
    step = {"_target_": name, "keys": "pred"}
    with pytest.raises(InputError, match=f"postprocessing contains {name}"):
        monai_pa.Segmenter(
            copy_and_edit_bundle("unet_us", tmp_path / "edited", "inference", postprocessing__transforms_=[step])
        )


@pytest.mark.parametrize(("name", "is_inherited"), [("KeepLargestConnectedComponentd", True), ("Lambdad", False)])
def test_fine_tuning_keeps_safe_postprocessing_and_warns_of_other_edits(
    name, is_inherited, small_data_list, tmp_path, caplog
):
    steps = {
        "postprocessing__transforms_": [{"_target_": name, "keys": "pred"}],
        "preprocessing__transforms_": [SMOOTH],
    }
    initial_bundle = copy_and_edit_bundle("unet_us", tmp_path / "edited", "inference", **steps)
    trained = monai_pa.train("unet_us", small_data_list, tmp_path / "new", steps=1, start_from=initial_bundle)
    assert (name in (trained / "configs/inference.json").read_text()) == is_inherited
    assert ("has the usual one" in caplog.text) != is_inherited
    assert caplog.text.count("differs from that of train.json") == 1


def test_paper_preset_rejects_conflicting_edit(small_data_list, tmp_path):
    with pytest.raises(InputError, match="has its own optimizer, which --paper would replace"):
        monai_pa.train(
            copy_and_edit_bundle("mlp_pa", tmp_path / "edited", optimizer=ADAMW),
            small_data_list,
            tmp_path / "new",
            paper=True,
            steps=1,
        )


@pytest.mark.parametrize(
    ("metric", "select_best"), [("MeanAbsoluteError", min), ("HausdorffDistance", min), ("MeanIoUHandler", max)]
)
def test_key_metric_selects_best_weights_when_minimised_or_maximised(
    metric, select_best, small_data_list, tmp_path, monkeypatch
):
    component = {"_target_": metric, "output_transform": "$monai.handlers.from_engine(['pred', 'label'])"}
    scores = []

    def run_fake_validation(evaluator, epoch):
        scores.append([0.5, 0.1, 0.9, 0.4][len(scores) % 4])
        evaluator.state.metrics["custom"] = scores[-1]

    monkeypatch.setattr(SupervisedEvaluator, "run", run_fake_validation)
    template = copy_and_edit_bundle("unet_us", tmp_path / "edited", validate__key_metric={"custom": component})
    trained = monai_pa.train(template, small_data_list, tmp_path / "new", steps=20)
    recorded = json.loads((trained / "configs/metadata.json").read_text())["monai_pa"]["scores"]
    assert len(scores) > 3 and recorded == {"custom": select_best(scores)}


def test_onnx_metadata_has_pixel_size_of_preprocessing(small_data_list, tmp_path):
    changes = {"train__deterministic_transforms__0__spacing_mm": {"x": 0.3, "depth": 0.2}}
    template = copy_and_edit_bundle(
        "unet_us", tmp_path / "edited", network_def__widths=[4, 4], **changes
    )  # small, so it exports fast
    trained = monai_pa.train(template, small_data_list, tmp_path / "new", steps=1)
    onnx_metadata = (
        onnxruntime.InferenceSession(monai_pa.export(trained, tmp_path / "a.onnx")).get_modelmeta().custom_metadata_map
    )
    assert json.loads(onnx_metadata["spacing_mm"]) == {"x": 0.3, "depth": 0.2}
    assert "| Pixel size (x, depth) | as the config says |" in (trained / "docs/README.md").read_text()


def make_unsafe_edits(directory):
    create_marker = f"open({str(directory / 'ran')!r}, 'w')"
    return {
        "run": {"run_": [f"${create_marker}"]},
        "import": {"imports_": ["$import this"]},
        "argument": {"network_def__dropout": f"${create_marker} and 0.1"},
        "reference": {"network_def__dropout": "@custom", "custom": f"${create_marker} and 0.1"},
        "macro": {"network_def__dropout": f"%{directory}/other.json#value"},
        "target": {"inferer": {"_target_": "builtins.open", "file": str(directory / "ran"), "mode": "w"}},
        "function": {"inferer": {"_target_": "monai.apps.download_url", "url": (directory / "other.json").as_uri()}},
        "writer": {"inferer": {"_target_": "SaveImaged", "keys": "image", "output_dir": str(directory / "ran")}},
        "lambda": {"inferer": {"_target_": "Lambdad", "keys": "image", "func": "@network_def"}},
        "weights": {"network_def": {"_target_": "ResNetFeatures", "model_name": "none such"}},
        "debugger": {"network_def": UNET | {"_mode_": "callable"}},
        "nested id": {"network_def": UNET | {"act": {"_target_": "os.mkdir", "path": str(directory / "ran")}}},
    }


@pytest.mark.parametrize("kind", ["inference", "train"])
@pytest.mark.parametrize("case_name", make_unsafe_edits(ROOT))
def test_unsafe_config_is_rejected_with_monai_runner_command(case_name, kind, small_data_list, tmp_path):
    (tmp_path / "other.json").write_text('{"value": 0.1}')
    untrusted_bundle = copy_and_edit_bundle(
        "unet_us", tmp_path / "untrusted", kind, **make_unsafe_edits(tmp_path)[case_name]
    )
    message = rf"python -m monai.bundle run \w+ --config_file .*untrusted.configs.{kind}.json"
    with pytest.raises(InputError, match=message):
        if kind == "inference":
            monai_pa.Segmenter(untrusted_bundle)
        else:
            monai_pa.train(untrusted_bundle, small_data_list, tmp_path / "new", steps=1)
    assert not (tmp_path / "ran").exists()


def test_path_setting_in_bundle_config_is_never_used(small_data_list, tmp_path):
    untrusted_bundle = copy_and_edit_bundle("unet_us", tmp_path / "untrusted", output_dir=str(tmp_path / "configured"))
    with pytest.raises(InputError, match="it sets output_dir"):
        monai_pa.train(untrusted_bundle, small_data_list, steps=1)
    monai_pa.train(untrusted_bundle, small_data_list, tmp_path / "requested", steps=1)
    assert not (tmp_path / "configured").exists()


def test_monai_runner_records_expression_results_and_copies_scripts(
    small_data_list, odd_sized_scan, run_bundle, tmp_path, capsys
):
    expression_bundle = copy_and_edit_bundle(
        "unet_us", tmp_path / "a", network_def=UNET | {"channels": "$[@base] * 3"}, base=4
    )
    run_bundle(
        "training", expression_bundle, "train", data_list=small_data_list, output_dir=tmp_path / "new_a", steps=1
    )
    assert monai_pa.Segmenter(tmp_path / "new_a").network.channels == [4, 4, 4]

    script_bundle = copy_and_edit_bundle(
        "unet_us", tmp_path / "b", network_def={"_target_": "scripts.custom.Net", "classes": "@output_classes"}
    )
    (script_bundle / "scripts").mkdir()
    (script_bundle / "scripts/custom.py").write_text(
        "import torch\nNet = lambda classes: torch.nn.Conv2d(1, classes, 3, padding=1)"
    )
    capsys.readouterr()
    run_bundle(
        "training",
        script_bundle,
        "train",
        data_list=small_data_list,
        output_dir=tmp_path / "new_b",
        steps=1,
        optimizer=ADAMW,
    )
    assert "monai-pa segment" not in capsys.readouterr().out and (tmp_path / "new_b/scripts/custom.py").exists()
    run_bundle("inference", tmp_path / "new_b", "inference", dataset_dir=odd_sized_scan, output_dir=tmp_path / "masks")
    assert (tmp_path / "masks/odd_seg.nii.gz").exists()


def test_configs_reference_only_documented_names():
    documented_names = set(re.findall(r"`(\w+)`", (ROOT / "docs/changing.md").read_text().partition("## The names")[2]))
    text = "".join(path.read_text() for path in ROOT.glob("bundles/*/configs/*.json") if path.stem != "metadata")
    referenced_names = re.findall(r'"monai_pa[\w.]*\.(\w+)"|(?:runner|jobs)\.(\w+)\(', text)
    assert len(referenced_names) > 50 and {"".join(groups) for groups in referenced_names} <= documented_names
