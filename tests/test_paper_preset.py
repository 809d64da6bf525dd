"""``paper.json`` reproduces the paper's networks, losses, augmentation and schedules."""

import numpy as np
import pytest
import torch
from monai.bundle import ConfigParser
from torch import nn

import monai_pa
from monai_pa.bundle import load_packaged_config, nest_config
from monai_pa.training.store import ImageStore


def parse_paper_config(name, **overrides):
    sizes = {"input_channels": 27 if "us" in name else 26, "output_classes": 7, "device": "cpu"}
    return ConfigParser(nest_config(load_packaged_config(name, "train", paper=True) | sizes | overrides))


def find_layers(network, layer_type):
    return [module for module in network.modules() if isinstance(module, layer_type)]


def test_unet_has_the_original_architecture():
    build = parse_paper_config("unet_paus").get_parsed_content
    network, recipe = build("network_def"), build("recipe")
    convolutions = [layer for layer in find_layers(network, nn.Conv2d) if layer.kernel_size == (3, 3)]
    assert [layer.out_channels for layer in convolutions[::2]] == [64, 128, 256, 512, 1024, 512, 256, 128, 64]
    assert convolutions[0].in_channels == 27
    assert [layer.p for layer in find_layers(network, nn.Dropout)] == [0.25] * 18
    layer_types = (nn.LeakyReLU, nn.MaxPool2d, nn.ConvTranspose2d)
    assert [len(find_layers(network, layer_type)) for layer_type in layer_types] == [18, 4, 4]
    assert not find_layers(network, (nn.BatchNorm2d, nn.InstanceNorm2d))
    assert (build("learning_rate"), recipe.batch_size, recipe.steps_per_epoch, recipe.epochs) == (1e-3, 25, 11, 1000)
    assert build("inferer")(torch.zeros(1, 27, 9, 20), network).shape == (1, 7, 9, 20)


def test_mlp_has_four_hidden_layers_of_twice_the_input_width():
    build = parse_paper_config("mlp_pa").get_parsed_content
    network, recipe = build("network_def"), build("recipe")
    assert [layer.out_features for layer in find_layers(network, nn.Linear)] == [52, 52, 52, 52, 7]
    assert [layer.p for layer in find_layers(network, nn.Dropout)] == [0.2] * 4
    assert (build("learning_rate"), recipe.batch_size, recipe.steps_per_epoch, recipe.epochs) == (1e-4, 1e4, 1000, 200)
    assert type(build("loss")).__name__ == "OneAgainstRestLoss"


def test_augmentation_flips_along_x_and_rotates_by_a_small_angle():
    label = torch.zeros(1, 60, 100, dtype=torch.uint8)
    label[:, 30:] = 1
    label[:, 40:50, 10:20] = 2
    store = ImageStore([{"image": label.float(), "label": label}])
    parser = parse_paper_config("unet_us", batch_size=40, **{"train::dataset": store})
    batches = parser.get_parsed_content("train#dataloader")
    batches.reseed(0)
    batch = next(iter(batches))
    masks = batch["label"][:, 0].numpy()
    boundary_rows = (masks > 0).argmax(axis=1)
    angles_deg = np.degrees(np.arctan((boundary_rows[:, 85] - boundary_rows[:, 15]) / 70))
    assert 3 < np.abs(angles_deg).max() < 11  # Rotation and shear each contribute up to 5 degrees.
    is_unflipped = [np.nonzero(mask == 2)[1].mean() < 50 for mask in masks]
    assert 10 < sum(is_unflipped) < 30
    assert (masks[:, 0] == 0).all()
    assert (batch["image"].round() == batch["label"]).float().mean() > 0.98


@pytest.mark.parametrize(("name", "class_name"), [("unet_us", "BasicUNet"), ("mlp_paus", "PaperMLP")])
def test_preset_trains_a_bundle_that_segments(name, class_name, cohort, test_files, run_bundle, tmp_path):
    run_bundle("training", name, "train", "paper", data_list=cohort, output_dir=tmp_path, steps=1, batch_size=2)
    segmenter = monai_pa.Segmenter(tmp_path)
    assert type(segmenter.network).__name__ == class_name
    assert segmenter(monai_pa.load_scan(test_files[0])).shape == (1, 64, 96)
