import json

import numpy as np
import pandas as pd
import pytest
import torch
from monai.engines import SupervisedEvaluator
from monai.losses import DiceCELoss, DiceFocalLoss, GeneralizedWassersteinDiceLoss
from monai.networks import one_hot
from PIL import Image

import monai_pa
from monai_pa import InputError, Scan
from monai_pa.bundle import ModelSpec, open_bundle, serialize_model
from monai_pa.io import save_scan
from monai_pa.labels import IGNORE_INDEX, LabelMap
from monai_pa.training import CrossEntropyDiceLoss, LabelledOnly, Muon, OneAgainstRestLoss, Pixels, Recipe, Strips
from monai_pa.training.launch import run_training_config
from monai_pa.training.store import ImageStore

pytestmark = pytest.mark.usefixtures("blank_figures")

STRIP_SAMPLER = Strips(width=64, max_depth=256, zoom=0.1, shear=0.1, shift=0.08)
CPU = torch.device("cpu")


def test_a_short_run_learns_the_layers_of_an_unseen_subject(model, cohort, tmp_path):
    dice = monai_pa.evaluate(cohort, tmp_path, model=model).summary.set_index("class")["dice"]
    assert dice[["skin", "membrane", "gel"]].min() > 0.7
    assert dice[["tissue", "water"]].min() > 0.9
    assert dice["blood"] > 0.4


@pytest.mark.parametrize(
    ("overrides", "expected_index"),
    [({}, 2), ({"recipe::decay": False, "steps": 3}, 1), ({"validate::key_metric::val_mean_dice::num_classes": 7}, 1)],
    ids=["decay", "constant_rate", "custom_metric"],
)
def test_saved_weights_are_the_last_after_a_decay_and_else_the_best(
    overrides, expected_index, cohort, monkeypatch, tmp_path
):
    scores, head_weights = iter([0.2, 0.9, 0.4]), []

    def run_validator(validator, epoch):
        validator.state.metrics["val_mean_dice"] = next(scores)
        head_weights.append(validator.network.head.weight.detach().clone())

    monkeypatch.setattr(SupervisedEvaluator, "run", run_validator)
    bundle = run_training_config("mlp_pa", {"data_list": cohort, "output_dir": tmp_path, "steps": 4} | overrides)
    saved_weight = torch.load(bundle / "models/model.pt")["head.weight"]
    assert [torch.equal(saved_weight, weight) for weight in head_weights] == [
        index == expected_index for index in range(3)
    ]


def test_filters_from_random_weights_stay_mirrored_pairs(model):
    weights = open_bundle(model).load_weights()
    for name, axes in (("stem.0.weight", (0, 3)), ("down.1.0.0.weight", (0, 1, 3))):
        assert (weights[name] - weights[name].flip(axes)).norm() < 0.02 * weights[name].norm()
        assert (weights[name] - weights[name].flip(3)).norm() > 0.5 * weights[name].norm()


def test_weights_that_a_config_loads_itself_are_not_tied(cohort, run_bundle, tmp_path):
    weights = {name: tensor for name, tensor in open_bundle("unet_paus").load_weights().items() if "down.0." in name}
    torch.save(weights, path := tmp_path / "weights.pt")
    steps = ["$runner.initialize('train')", f"$@network.load_state_dict(torch.load({str(path)!r}), strict=False)"]
    settings = {"data_list": cohort, "output_dir": tmp_path / "model", "steps": 1, "learning_rate": 1e-6}
    run_bundle("training", "unet_paus", "train", initialize=steps, **settings)
    trained_weights = open_bundle(tmp_path / "model").load_weights()
    torch.testing.assert_close(trained_weights["down.0.0.0.weight"], weights["down.0.0.0.weight"])


@pytest.mark.parametrize(
    ("steps_per_image", "image_count", "expected"), [(40, 1, 10), (40, 12, 24), (40, 99, 60), (0, 5, 60)]
)
def test_steps_per_epoch_follow_the_image_count_within_limits(steps_per_image, image_count, expected):
    recipe = Recipe("default", 4, 20, 60, True, steps_per_image=steps_per_image)
    assert recipe.limit_steps_per_epoch(image_count) == expected


def test_validation_dice_equals_the_per_image_mean_from_evaluate(model, cohort, tmp_path):
    scores = monai_pa.evaluate(cohort, tmp_path, model=model, split="validation", allow_seen=True).scores
    last_dice = pd.read_csv(model / "docs/training.csv")["validation_dice"].iloc[-1]
    assert last_dice == pytest.approx(scores.groupby("id")["dice"].mean().mean(), abs=2e-3)


def test_training_supports_mixed_image_sizes_custom_classes_and_no_validation_split(tmp_path):
    rng = np.random.default_rng(0)
    for index in range(8):
        rows, columns = np.indices((rng.integers(33, 50), rng.integers(35, 80)))
        disc = np.hypot(rows - rng.integers(10, 24), columns - rng.integers(10, 25)) < 7
        image = rng.uniform(60, 160, disc.shape) - 60 * disc
        Image.fromarray(image.astype(np.uint8)).save(tmp_path / f"s{index}_us.png")
        Image.fromarray(255 * disc.astype(np.uint8)).save(tmp_path / f"s{index}_label.png")
    labels = {0: "background", 255: "disc"}
    data = monai_pa.make_datalist(tmp_path, tmp_path / "list.json", labels=labels, subject_pattern=r"s\d")
    assert json.loads(data.read_text())["validation"] == []
    bundle = monai_pa.train("unet_us", data, tmp_path / "new", steps=80)
    assert open_bundle(bundle).model.spacing_mm is None
    assert monai_pa.evaluate(data, tmp_path / "scores", model=bundle).summary["dice"].min() > 0.85
    assert set(np.unique(monai_pa.Segmenter(bundle)(monai_pa.load_scan(tmp_path / "s0_us.png")))) == {0, 255}


def test_signed_spectra_without_wavelengths_train_from_sparse_labels(tmp_path):
    rng = np.random.default_rng(0)
    expected = np.ones((1, 40, 40), np.uint8)
    expected[:, 20:] = 2
    spectra = np.array([[1, -1, 0.2], [-1, 0.3, 1]])[..., None, None]
    pa = np.where(expected[:, None] == 1, *spectra) + rng.normal(0, 0.2, (1, 3, 40, 40))
    scan = Scan("a", pa=pa.astype(np.float32), label=expected * (rng.random(expected.shape) < 0.02))
    save_scan(scan, tmp_path)
    data = monai_pa.make_datalist(tmp_path, tmp_path / "list.json")
    bundle = monai_pa.train("mlp_pa", data, tmp_path / "new", steps=40)
    assert np.mean(monai_pa.Segmenter(bundle)(scan) == expected) > 0.98


def test_a_bundle_is_never_overwritten(model, cohort):
    original_bytes = (model / "models/model.pt").read_bytes()
    with pytest.raises(InputError, match="never overwritten"):
        monai_pa.train("unet_paus", cohort, model, steps=1)
    assert (model / "models/model.pt").read_bytes() == original_bytes


def test_time_limit_ends_training_before_the_last_epoch(cohort, run_bundle, tmp_path):
    run_bundle("run", "mlp_pa", "train", data_list=cohort, output_dir=tmp_path, minutes=1e-9, epochs=500)
    assert pd.read_csv(tmp_path / "docs/training.csv").dropna()["step"].tolist() == [1]


def test_diverged_loss_raises_input_error(cohort, run_bundle, tmp_path):
    with pytest.raises(InputError, match="diverged"):
        run_bundle("run", "mlp_pa", "train", data_list=cohort, output_dir=tmp_path, steps=50, learning_rate=1e12)


def test_cross_entropy_dice_loss_equals_monai_for_dense_labels():
    logits, label = torch.randn(2, 3, 30, 40), torch.randint(3, (2, 1, 30, 40), dtype=torch.uint8)
    expected = DiceCELoss(to_onehot_y=True, softmax=True, smooth_nr=1, smooth_dr=1)(logits, label)
    assert CrossEntropyDiceLoss()(logits, one_hot(label, 3)).item() == pytest.approx(expected.item(), abs=1e-5)


def wrap_loss(loss):
    model = ModelSpec(("us",), LabelMap({1: "a", 2: "b", 3: "c"}), 0, None, None)
    return LabelledOnly(loss, serialize_model(model), CPU)


def test_wrapped_third_party_loss_approximates_the_loss_of_the_labelled_pixels():
    torch.manual_seed(0)
    logits, label = 3 * torch.randn(2, 3, 200, 200), torch.randint(3, (2, 1, 200, 200), dtype=torch.uint8)
    loss = DiceCELoss(to_onehot_y=True, softmax=True)
    assert wrap_loss(loss)(logits, label).item() == pytest.approx(loss(logits, label).item())
    expected = loss(logits[..., :80], label[..., :80]).item()
    logits[..., 80:], label[..., 80:] = 0, IGNORE_INDEX
    assert wrap_loss(loss)(logits, label).item() == pytest.approx(expected, rel=0.01)


@pytest.mark.parametrize(
    "loss",
    [
        CrossEntropyDiceLoss(),
        OneAgainstRestLoss(),
        DiceCELoss(softmax=True, weight=torch.ones(3)),
        DiceFocalLoss(to_onehot_y=True, softmax=True),
        GeneralizedWassersteinDiceLoss(1 - np.eye(3)),
        torch.nn.CrossEntropyLoss(),
    ],
)
def test_loss_gradient_lowers_wrong_logits_and_is_zero_for_unlabelled_pixels(loss):
    logits = torch.zeros(1, 3, 1, 2, requires_grad=True)
    wrap_loss(loss)(logits, torch.tensor([[[[1, IGNORE_INDEX]]]], dtype=torch.uint8)).backward()
    assert logits.grad[0, :, 0, 0].sign().tolist() == [1, -1, 1]
    assert logits.grad[..., 1].abs().max() < 1e-7


def test_muon_update_has_singular_values_near_the_learning_rate():
    layer = torch.nn.Conv2d(8, 4, 3, bias=True)
    initial_weight = layer.weight.detach().clone()
    layer.weight.grad = torch.randn_like(initial_weight) * torch.tensor([1, 3, 10, 30]).view(4, 1, 1, 1)
    gradient = layer.weight.grad.clone()
    Muon([*layer.parameters(), torch.nn.Parameter(torch.ones(2, 4))], lr=0.1, weight_decay=0).step()
    step = (initial_weight - layer.weight.detach()).flatten(1)
    assert torch.linalg.svdvals(step).tolist() == pytest.approx([0.1] * 4, abs=0.035)
    assert (torch.cosine_similarity(step, gradient.flatten(1)) > 0.9).all()


def test_samplers_keep_image_and_label_aligned_for_mixed_sizes():
    labels = [torch.randint(2, (1, *shape), dtype=torch.uint8) for shape in ((30, 90), (50, 20), (41, 77))]
    labels[0][:, :10] = IGNORE_INDEX
    store = ImageStore({"image": torch.where(label == 1, 1.0, -1.0), "label": label} for label in labels)
    for sampler in (STRIP_SAMPLER, Pixels()):
        batch = next(sampler(store, 50, CPU, np.random.default_rng(0)))
        is_labelled = batch["label"] != IGNORE_INDEX
        assert is_labelled.float().mean() > 0.5
        assert torch.equal(batch["image"][is_labelled] > 0, batch["label"][is_labelled] == 1)


def test_strip_sampler_oversamples_the_rare_class():
    label = torch.zeros(1, 40, 600, dtype=torch.uint8)
    label[:, 18:23, 400:405] = 1
    batch = next(
        STRIP_SAMPLER(ImageStore([{"image": label.float(), "label": label}]), 100, CPU, np.random.default_rng(0))
    )
    assert (batch["label"] == 1).flatten(1).any(dim=1).sum() > 65  # Uniform sampling would give about 10.
