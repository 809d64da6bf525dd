import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from monai.bundle import ConfigParser
from monai.networks.nets import BasicUNet
from monai.transforms import ConcatItemsd

import monai_pa
from monai_pa import InputError
from monai_pa.bundle import ModelSpec, configs, open_bundle
from monai_pa.io import find_scans, save_scan
from monai_pa.labels import ANATOMY, PROTOCOL, TISSUE, LabelMap
from monai_pa.networks import SpectralMLP, SpectralUNet
from monai_pa.training import Job, Recipe, read_fine_tuning_outcome
from monai_pa.training.fine_tuning import iter_replay_scans
from monai_pa.training.launch import run_training_config
from monai_pa.training.transfer import derive_fine_tuned_model, transfer_weights
from monai_pa.transforms import DecodingRules, LoadScand, NormalizeEchod, Preprocessing, decode_logits

pytestmark = pytest.mark.usefixtures("blank_figures")

NETWORK_FACTORIES = {
    "unet": lambda model: SpectralUNet(*get_network_sizes(model), widths=[8, 8], basis=7, dropout=0),
    "mlp": lambda model: SpectralMLP(*get_network_sizes(model), widths=[8, 8], basis=7),
    "paper": lambda model: BasicUNet(2, model.channel_count, len(model.classes), [4] * 6, norm=None),
}
DEVICES = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]


def get_network_sizes(model):
    return model.channel_count, len(model.classes), model.pa_channels, model.wavelengths_nm


def build_initial_pipeline(pretrained, model):
    """Return the network with the weights that fine-tuning starts from, and its preprocessing."""
    parser = ConfigParser(configs.nest_config(pretrained.load_config("train") | configs.get_size_entries(model)))
    network = parser.get_parsed_content("network_def")
    transfer_weights(pretrained.load_weights(), pretrained.model, network, model)
    steps = parser.get_parsed_content("train#deterministic_transforms")
    steps = [step for step in steps[1:] if "us" in model.modalities or not isinstance(step, NormalizeEchod)]
    steps = steps if "pa" in model.modalities else steps[-1:]
    return network.eval(), Preprocessing([LoadScand(model.modalities), ConcatItemsd(model.modalities, "image"), *steps])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("architecture", NETWORK_FACTORIES)
@pytest.mark.parametrize("channel_count", [3, 9])
def test_weights_transfer_to_other_wavelengths_and_classes(architecture, channel_count, device):
    source = ModelSpec(("pa", "us"), PROTOCOL, 11, tuple(np.linspace(700, 900, 11)), None)
    label_map = LabelMap({1: "tumour", 2: "skin", 3: "blood"})
    wavelengths_nm = tuple(np.linspace(700, 900, channel_count))
    target = replace(source, pa_channels=channel_count, wavelengths_nm=wavelengths_nm, label_map=label_map)
    offset, slope, us = torch.randn(3, 1, 1, 16, 16)

    def make_image(model):  # The spectra are linear, so interpolation reproduces them exactly.
        return torch.cat([offset + slope * torch.linspace(-1, 1, model.pa_channels).view(1, -1, 1, 1), us], dim=1)

    pretrained, network = (NETWORK_FACTORIES[architecture](model).eval() for model in (source, target))
    transfer_weights(pretrained.state_dict(), source, network.to(device), target)
    expected, logits = pretrained(make_image(source)), network.cpu()(make_image(target))
    torch.testing.assert_close(logits[:, 1:], expected[:, [1, 0]], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    "changes",
    [
        {"pa_channels": 33, "wavelengths_nm": tuple(range(660, 1301, 20))},
        {"pa_channels": 6, "wavelengths_nm": tuple(range(700, 951, 50)), "modalities": ("pa", "us")},
    ],
)
def test_channels_absent_from_the_pretrained_model_have_nonzero_basis_weights(changes):
    pretrained = open_bundle("mlp_pa")
    network, _ = build_initial_pipeline(pretrained, replace(pretrained.model, **changes))
    assert network.basis.matrix.any(dim=1).all()


def test_fine_tuning_outperforms_training_from_scratch_at_equal_steps(cohort, edited_list, run_bundle, tmp_path):
    data = edited_list(lambda content: content.update(training=content["training"][::3][:5], validation=[]))
    settings = {"data_list": data, "output_dir": tmp_path / "a", "steps": 10, "from": "unet_paus"}
    run_bundle("run", "unet_paus", "train", **settings)
    monai_pa.train("unet_paus", data, tmp_path / "b", steps=10)
    fine_tuned_dice, scratch_dice = (
        monai_pa.evaluate(cohort, tmp_path / "scores", model=tmp_path / name).mean_dice for name in "ab"
    )
    assert fine_tuned_dice > max(0.8, scratch_dice + 0.2)
    assert open_bundle(tmp_path / "a").model == open_bundle("unet_paus").model  # It keeps its bands, fat and muscle.
    assert open_bundle(tmp_path / "b").model.wavelengths_nm == tuple(range(700, 951, 25))
    assert open_bundle(tmp_path / "b").model.label_map == PROTOCOL
    metadata = json.loads((tmp_path / "a/configs/metadata.json").read_bytes())["monai_pa"]["training"]
    assert metadata["started_from"] == open_bundle("unet_paus").weights_sha256


@pytest.mark.parametrize(
    ("changes", "is_banded", "subclasses"),
    [
        ({}, True, ("fat", "muscle")),
        ({"modalities": ("pa",)}, True, ("fat", "muscle")),
        ({"modalities": ("us",), "pa_channels": 0, "wavelengths_nm": None}, False, ("fat", "muscle")),
        ({"wavelengths_nm": (532.0, 560.0)}, False, ("fat", "muscle")),
        ({"wavelengths_nm": None}, False, ("fat", "muscle")),
        ({"label_map": LabelMap({**ANATOMY.names, 11: "tumour"})}, True, ("fat", "muscle")),
        ({"label_map": LabelMap({**PROTOCOL.names, 9: "tumour"})}, True, ()),
    ],
)
def test_fine_tuned_model_keeps_bands_and_subclasses_if_the_data_allows(changes, is_banded, subclasses, test_files):
    pretrained, scan = open_bundle("unet_paus"), monai_pa.load_scan(test_files[0])
    data_model = replace(ModelSpec(("pa", "us"), ANATOMY, 2, (750.0, 850.0), None), **changes)
    model = derive_fine_tuned_model(pretrained.model, data_model)
    assert (model.banded, model.label_map.tissue_subclasses) == (is_banded, subclasses)
    scan = replace(scan, pa=scan.pa[:, [2, 6]], wavelengths_nm=data_model.wavelengths_nm)
    network, preprocessing = build_initial_pipeline(pretrained, model)
    logits = network(next(preprocessing.iterate_frames(scan))["image"][None])[0]
    predicted = decode_logits(logits, scan.shape, DecodingRules(model.label_map)).merged
    is_tissue = predicted == model.label_map.without_subclasses.classes.index("tissue")
    assert is_tissue[scan.label[0] == TISSUE].mean() > 0.5  # This is before training. The chance level is 1/7.


def test_upside_down_scan_gives_the_same_weights_as_the_upright_scan(test_files, tmp_path):
    upright = monai_pa.load_scan(find_scans([test_files[0]])[0])
    flipped = replace(upright, **{role: getattr(upright, role)[..., ::-1, :] for role in ("pa", "us", "label")})
    results = set()
    for name, scan in (("a", upright), ("b", flipped)):
        save_scan(scan, tmp_path / name)
        data = monai_pa.make_datalist(tmp_path / name, tmp_path / f"{name}.json")
        bundle = open_bundle(monai_pa.train("unet_us", data, tmp_path / f"model_{name}", start_from="unet_us", steps=2))
        results.add((bundle.weights_sha256, bundle.model.layered))
    assert [is_layered for _, is_layered in results] == [True]


@pytest.mark.parametrize(
    ("labels", "overrides", "expected"),
    [({}, {}, 200), ({}, {"steps_per_epoch": 50}, 1000), ({"11": "nerve"}, {}, 1200)],
    ids=["default", "edited", "new_class"],
)
def test_few_labels_shorten_fine_tuning_unless_the_length_is_set_or_a_class_is_new(
    labels, overrides, expected, test_files, tmp_path, monkeypatch
):
    scan = monai_pa.load_scan(test_files[0])
    scan.label[:, -8:, :8] = 11 if labels else TISSUE
    save_scan(scan, tmp_path)
    case = {role: f"{scan.id}_{role}.nii.gz" for role in ("pa", "us", "label")}
    (tmp_path / "list.json").write_text(json.dumps({"training": [case]} | ({"labels": labels} if labels else {})))
    monkeypatch.setattr(Job, "fit", lambda _, trainer, history: trainer.state.max_epochs * trainer.state.epoch_length)
    settings = {"data_list": tmp_path / "list.json", "output_dir": tmp_path / "model", "from": "unet_paus"}
    assert run_training_config("unet_paus", settings | overrides) == expected


def test_half_of_the_replay_scans_have_the_large_vessels_of_a_neck():
    recipe = Recipe("default", 4, 20, 60, True, rehearsal=16, replay_necks=True)
    scans = iter_replay_scans(open_bundle("unet_paus").model, (), recipe)
    blood_areas_px = np.array([np.isin(scan.label, (1, 8)).sum() for scan, _ in scans])
    assert np.median(blood_areas_px[::2]) > 2 * np.median(blood_areas_px[1::2])


def test_zipped_bundle_is_fine_tuned_with_other_modalities(model, cohort, tmp_path):
    zip_path = monai_pa.export(model, tmp_path / "exported.zip")
    bundle = monai_pa.train("unet_us", cohort, tmp_path / "new", start_from=zip_path, steps=1)
    assert monai_pa.Segmenter(bundle).model.channel_count == 1


def test_training_subjects_of_the_pretrained_model_count_as_seen(model, cohort, edited_list, tmp_path):
    data = edited_list(lambda content: content.update(training=content.pop("test"), validation=[]))
    bundle = monai_pa.train("unet_paus", data, tmp_path / "new", start_from=model, steps=1)
    with pytest.raises(InputError, match="was trained on"):
        monai_pa.evaluate(cohort, tmp_path, model=bundle, split="training")


@pytest.mark.parametrize(("name", "pretrained_name"), [("unet_pa", "mlp_pa"), ("unet_pa", "unet_us")])
def test_incompatible_pretrained_bundle_is_rejected(name, pretrained_name, cohort, tmp_path):
    with pytest.raises(InputError, match=f"is a {pretrained_name}, whose weights are of no use"):
        monai_pa.train(name, cohort, tmp_path, start_from=pretrained_name)


def write_relabelled_datalist(cohort, directory, make_label, **entries):
    """Write a data list of three scans of ``cohort``, each with the label ``make_label(scan)``, and return its path."""
    cases = json.loads(cohort.read_text())["training"][::5][:3]
    for case in cases:
        scan = monai_pa.load_scan(cohort.with_name(case["pa"]))
        save_scan(replace(scan, label=make_label(scan).astype(np.uint8)), directory)
    (directory / "list.json").write_text(json.dumps({"training": cases, **entries}))
    return directory / "list.json"


def test_labels_on_errors_only_improve_the_model(cohort, test_files, tmp_path):
    pretrained, progress_values = monai_pa.Segmenter("unet_paus"), []

    def make_reference(scan):  # This annotator labels the skin two pixels deeper.
        is_below_skin = np.roll(scan.label == 2, 1, axis=1) | np.roll(scan.label == 2, 2, axis=1)
        return np.where((scan.label == TISSUE) & is_below_skin, 2, scan.label % 7)

    def make_corrections(scan):
        return make_reference(scan) * (make_reference(scan) != pretrained(scan))

    data = write_relabelled_datalist(cohort, tmp_path, make_corrections)
    bundle = monai_pa.train(
        "unet_paus", data, tmp_path / "new", start_from="unet_paus", steps=80, progress=progress_values.append
    )
    scans = list(map(monai_pa.load_scan, test_files))
    reference = np.concatenate(list(map(make_reference, scans)))

    def compute_dice_by_class(segmenter):
        mask = np.concatenate(list(map(segmenter, scans)))
        return {
            name: 2 * np.sum((mask == value) & (reference == value)) / np.sum([mask == value, reference == value])
            for name, value in (("skin", 2), ("blood", 1), ("tissue", 3))
        }

    before, after = compute_dice_by_class(pretrained), compute_dice_by_class(monai_pa.Segmenter(bundle))
    assert after["skin"] > before["skin"] + 0.1
    assert after["blood"] > before["blood"] - 0.15
    assert after["tissue"] > before["tissue"]
    outcome = read_fine_tuning_outcome(bundle)
    assert outcome.is_accepted and outcome.final_score > outcome.baseline_score
    assert progress_values == pytest.approx(np.arange(1, 81) / 80)


def test_wrong_labels_keep_the_pretrained_weights_and_log_a_warning(cohort, test_files, tmp_path, caplog):
    validation = [
        case | {role: str(cohort.with_name(case[role])) for role in ("pa", "us", "label")}
        for case in json.loads(cohort.read_text())["validation"]
    ]
    data = write_relabelled_datalist(
        cohort, tmp_path, lambda scan: np.roll(scan.label, 4, axis=1), validation=validation
    )
    bundle = monai_pa.train("unet_paus", data, tmp_path / "new", start_from="unet_paus", steps=25)
    outcome = read_fine_tuning_outcome(bundle)
    assert not outcome.is_accepted and outcome.final_score < outcome.baseline_score
    assert "did not help, so the starting weights are kept" in caplog.text
    scan = monai_pa.load_scan(test_files[0])
    np.testing.assert_array_equal(monai_pa.Segmenter(bundle)(scan), monai_pa.Segmenter("unet_paus")(scan))


def test_new_class_is_learned_from_its_labels_alone_and_other_classes_are_preserved(cohort, test_files, tmp_path):
    rng = np.random.default_rng(0)

    def insert_stone(scan):
        """Add a bright disc to ``scan.us`` in place, and return its mask."""
        rows, columns = np.indices(scan.shape)
        stone = np.hypot(rows - rng.uniform(46, 54), columns - rng.uniform(0.2, 0.8) * scan.shape[1])[None] < 8
        scan.us[stone] = scan.us.max()
        return stone

    data = write_relabelled_datalist(cohort, tmp_path, lambda scan: 11 * insert_stone(scan), labels={11: "stone"})
    bundle = monai_pa.train("unet_us", data, tmp_path / "new", start_from="unet_us", steps=150)
    scan = monai_pa.load_scan(test_files[0])
    stone = insert_stone(scan)
    mask_before, mask_after = (monai_pa.Segmenter(model)(scan) for model in ("unet_us", bundle))
    assert (mask_after[stone] == 11).mean() > 0.7
    assert (mask_after == mask_before)[~stone].mean() > 0.93
    assert open_bundle(bundle).model.layered


def test_resumed_fine_tuning_equals_an_uninterrupted_run(cohort, tmp_path, monkeypatch):
    def interrupt_halfway(progress):
        if progress >= 0.5:
            raise KeyboardInterrupt

    monkeypatch.setattr("monai_pa.training.saving.MAX_SAVE_TIME_FRACTION", float("inf"))
    data = write_relabelled_datalist(cohort, tmp_path, lambda scan: scan.label * (scan.label == 2))
    expected = monai_pa.train("unet_us", data, tmp_path / "expected", start_from="unet_us", steps=10)
    with pytest.raises(KeyboardInterrupt):
        monai_pa.train("unet_us", data, tmp_path / "run", start_from="unet_us", steps=10, progress=interrupt_halfway)
    resumed = monai_pa.train("unet_us", data, tmp_path / "run", resume=True)
    assert open_bundle(resumed).weights_sha256 == open_bundle(expected).weights_sha256
    assert read_fine_tuning_outcome(resumed) == read_fine_tuning_outcome(expected)
