"""Downsampling for large structures, and mixed precision."""

import json

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image

import monai_pa
from monai_pa.networks import SpectralUNet, fuse_for_inference
from monai_pa.networks.architectures import HAS_BFLOAT16
from monai_pa.training.data import choose_downsampling


def draw_disc(radius, shape=(141, 150), centre=(60, 70)):
    rows, columns = np.indices(shape)
    return (np.hypot(rows - centre[0], columns - centre[1]) < radius).astype(np.uint8)


def test_thinnest_class_determines_downsampling():
    label_with_line = draw_disc(30)
    label_with_line[120:123] = 2
    assert choose_downsampling([draw_disc(30)], 2) == 2
    assert choose_downsampling([draw_disc(60, (600, 600))], 2) == 8
    assert choose_downsampling([draw_disc(6)], 2) == 1
    assert choose_downsampling([label_with_line], 3) == 1
    assert choose_downsampling([draw_disc(30)], 3) == 1
    assert choose_downsampling([draw_disc(30, (100, 100))], 2) == 1


@pytest.mark.slow
def test_downsampled_model_keeps_scan_grid_in_segment_onnx_and_fine_tuning(tmp_path):
    rng = np.random.default_rng(0)
    for index in range(4):
        label = draw_disc(25, centre=rng.integers(40, 100, 2))
        Image.fromarray(label).save(tmp_path / f"s{index}_label.png")
        Image.fromarray((rng.uniform(0, 80, label.shape) + 120 * (1 - label)).astype(np.uint8)).save(
            tmp_path / f"s{index}_us.png"
        )
    cases = [{"us": f"s{index}_us.png", "label": f"s{index}_label.png"} for index in range(3)]
    (data_list := tmp_path / "list.json").write_text(json.dumps({"labels": {0: "other", 1: "cyst"}, "training": cases}))
    model = monai_pa.train("unet_us", data_list, tmp_path / "model", steps=60)
    segmenter, scan = monai_pa.Segmenter(model), monai_pa.load_scan(tmp_path / "s3_us.png")
    mask = segmenter(scan)
    assert next(segmenter.preprocessing.iterate_frames(scan))["image"].shape == (1, 71, 75)
    assert 2 * (mask & scan.label).sum() / (mask.sum() + scan.label.sum()) > 0.93
    session = onnxruntime.InferenceSession(monai_pa.export(model, tmp_path / "model.onnx"))
    (scores,) = session.run(None, {"image": scan.us[None].astype(np.float32)})
    assert (scores.argmax(axis=1) == mask).mean() > 0.999
    tuned = monai_pa.train("unet_us", data_list, tmp_path / "tuned", steps=2, start_from=model)
    assert monai_pa.Segmenter(tuned).model.downsampling == 2
    from_shipped = monai_pa.train("unet_us", data_list, tmp_path / "from_shipped", steps=1, start_from="unet_us")
    assert monai_pa.Segmenter(from_shipped).model.downsampling == 1


def test_fused_network_matches_unfused_in_mixed_precision():
    network = SpectralUNet(3, 4, 2, None, [8, 8, 8], 2, 0, mixed_precision=True)
    image = torch.randn(2, 3, 21, 30)
    network(image)  # updates the batch normalisation statistics
    with torch.no_grad():
        mixed_precision_logits = network.eval()(image)
        network.mixed_precision = False
        float32_logits = network(image)
        network.mixed_precision = HAS_BFLOAT16
        assert torch.equal(fuse_for_inference(network)(image), mixed_precision_logits)
    assert mixed_precision_logits.dtype == torch.float32
    assert torch.equal(mixed_precision_logits, float32_logits) != HAS_BFLOAT16
    torch.testing.assert_close(mixed_precision_logits, float32_logits, atol=0.02, rtol=0.02)
