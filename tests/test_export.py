"""Export to a zip and to ONNX, and loading of untrusted bundles."""

import hashlib
import io
import json
import shutil
import stat
import sys
import zipfile
from dataclasses import replace

import monai.bundle
import numpy as np
import onnx
import onnxruntime
import pandas as pd
import PIL.Image
import PIL.PngImagePlugin
import pytest
import torch
from conftest import ROOT

import monai_pa
from monai_pa import InputError
from monai_pa.bundle import open_bundle, read_metadata, serialize_model
from monai_pa.bundle.onnx_export import OVERRIDE_MARGIN
from monai_pa.io import load_label
from monai_pa.simulation import simulate_random_scan

FORMAT_1_DIRECTORY = ROOT / "tests/stored/format_1"


@pytest.fixture(scope="module")
def exported_zip(model, tmp_path_factory):
    return monai_pa.export(model, tmp_path_factory.mktemp("shared") / "for Zoë.v2.zip")


@pytest.fixture
def bundle_copy(tmp_path):
    return shutil.copytree(FORMAT_1_DIRECTORY / "mlp_pa", tmp_path / "copy")


def edit_metadata(bundle, modify):
    metadata = read_metadata(bundle)
    modify(metadata)
    (bundle / "configs/metadata.json").write_text(json.dumps(metadata))


def replace_weights(bundle, weights):
    """Replace the bundle's weights, and record their hash in its metadata."""
    torch.save(weights, bundle / "models/model.pt")
    digest = hashlib.sha256((bundle / "models/model.pt").read_bytes()).hexdigest()
    edit_metadata(bundle, lambda metadata: metadata["monai_pa"].update(weights_sha256=digest))


def zip_bundle(bundle, prefix="copy/", separator="/", extra_members=()):
    path = bundle.with_name("manual.zip")
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for file in bundle.rglob("*"):
            archive.write(file, prefix + file.relative_to(bundle).as_posix().replace("/", separator))
        for name in extra_members:
            archive.writestr(name, "x")
    return path


def expand_archives(content):
    """Return ``content`` followed by the uncompressed content of all nested zip members."""
    if not content.startswith(b"PK"):
        return content
    archive = zipfile.ZipFile(io.BytesIO(content))
    return content + b"".join(expand_archives(archive.read(name)) for name in archive.namelist())


@pytest.mark.filterwarnings("ignore:No hash value provided")
def test_zip_produces_equal_masks_with_api_and_monai_runner(exported_zip, model, test_files, run_bundle, tmp_path):
    monai.bundle.download(exported_zip.stem, bundle_dir=tmp_path, url=exported_zip.as_uri(), progress=False)
    extracted, scan = tmp_path / exported_zip.stem, test_files[0]
    monai_pa.segment(scan, tmp_path / "directory", model=model, masks_only=True)
    monai_pa.segment(scan, tmp_path / "zip", model=exported_zip, masks_only=True)
    run_bundle("inference", extracted, "inference", dataset_dir=scan, output_dir=tmp_path / "run", masks_only=True)
    masks = [
        load_label(next((tmp_path / output_name).glob("*_seg.nii.gz"))) for output_name in ("directory", "zip", "run")
    ]
    assert len(np.unique(masks[0])) > 3
    assert np.array_equal(masks[0], masks[1]) and np.array_equal(masks[0], masks[2])
    assert (extracted / "models/model.pt").is_file()  # otherwise MONAI would try to download it
    for kind in ("train", "inference"):
        loaded = monai.bundle.load(exported_zip.stem, bundle_dir=tmp_path, workflow_type=kind)
        torch.testing.assert_close(loaded.state_dict(), open_bundle(model).load_trained_network().state_dict())
    monai.bundle.verify_net_in_out(
        "network_def", extracted / "configs/metadata.json", extracted / "configs/inference.json"
    )
    assert open_bundle(exported_zip).seen_images == open_bundle(model).seen_images


def test_built_in_export_preserves_weights_and_record(tmp_path):
    built_in, exported = open_bundle("unet_paus"), open_bundle(monai_pa.export("unet_paus", tmp_path / "unet.zip"))
    assert exported.model == built_in.model and exported.is_trained_on_simulation
    torch.testing.assert_close(
        exported.load_trained_network().state_dict(), built_in.load_trained_network().state_dict()
    )
    records = (read_metadata(bundle.root)["monai_pa"] | {"weights_sha256": None} for bundle in (built_in, exported))
    assert next(records) == next(records)


def test_metadata_has_keys_required_by_bundle_specification(exported_zip):
    metadata = read_metadata(exported_zip)
    versions = {f"{name}_version" for name in ("monai", "pytorch", "numpy", "required_packages")}
    assert metadata.keys() >= versions | {"schema", "version", "task", "description", "authors", "copyright"}
    required = "type format modality num_channels spatial_shape dtype value_range is_patch_data channel_def"
    tensors = metadata["network_data_format"]
    for tensor in (tensors["inputs"]["image"], tensors["outputs"]["pred"]):
        assert tensor.keys() >= set(required.split())
        assert len(tensor["channel_def"]) == tensor["num_channels"]


def test_zip_excludes_private_data_and_custom_code(model, cohort, tmp_path):
    directory = shutil.copytree(model, tmp_path / "mueller_model")
    expression = f"$open({str(tmp_path / 'ran')!r}, 'w')"
    (directory / "docs/mueller_notes.txt").write_text("mueller")
    (directory / "docs/README.md").write_text("mueller")
    config = json.loads((directory / "configs/inference.json").read_bytes())
    (directory / "configs/inference.json").write_text(
        json.dumps(config | {"run": [expression], "output_dir": "mueller"})
    )
    (directory / "LICENSE").write_text("Ask before you use it.")
    pd.read_csv(directory / "docs/training.csv").assign(case="mueller").to_csv(
        directory / "docs/training.csv", index=False
    )
    png_metadata = PIL.PngImagePlugin.PngInfo()
    png_metadata.add_text("Source", "mueller")
    PIL.Image.new("L", (2, 2)).save(directory / "docs/training.png", pnginfo=png_metadata)
    weights = torch.load(directory / "models/model.pt")
    torch.save(weights, tmp_path / "mueller.pt")  # torch stores the file name in the checkpoint
    shutil.copy(tmp_path / "mueller.pt", directory / "models/model.pt")

    def modify(metadata):
        metadata.update(description=expression, copyright=expression, authors="A. Lab")
        metadata["monai_pa"]["weights_sha256"] = hashlib.sha256((tmp_path / "mueller.pt").read_bytes()).hexdigest()
        metadata["monai_pa"]["training"] |= {"preset": expression, "list": "/data/mueller.json", "_target_": "mueller"}

    edit_metadata(directory, modify)
    path = monai_pa.export(directory, tmp_path / "out.zip")
    content = expand_archives(path.read_bytes())
    for private_text in ("mueller", "$open", "v01_", "forearm", str(tmp_path.parent), str(cohort.parent), str(ROOT)):
        assert private_text.encode() not in content
    assert not (tmp_path / "ran").exists()
    archive = zipfile.ZipFile(path)
    assert archive.read("out/configs/inference.json") == (model / "configs/inference.json").read_bytes()
    assert archive.read("out/LICENSE") == b"Ask before you use it."
    assert b"not validated on people" in archive.read("out/docs/README.md")
    assert read_metadata(path)["authors"] == "A. Lab"


@pytest.mark.parametrize(
    "zip_options",
    [
        {"extra_members": ["__MACOSX/copy/configs/._metadata.json", "copy/.DS_Store"]},
        {"prefix": ""},
        {"prefix": "copy\\", "separator": "\\"},
    ],
    ids=["Finder", "no root directory", "PowerShell"],
)
def test_manually_zipped_bundle_opens(zip_options, bundle_copy):
    path = zip_bundle(bundle_copy, **zip_options)
    torch.testing.assert_close(*(open_bundle(root).load_trained_network().state_dict() for root in (path, bundle_copy)))


@pytest.mark.parametrize("name", ["../up", "copy/../../up", "/root", "C:/drive", "copy\\..\\..\\up", "beside/file"])
def test_zip_member_outside_root_is_rejected(name, bundle_copy):
    with pytest.raises(InputError, match="outside its directory"):
        open_bundle(zip_bundle(bundle_copy, extra_members=[name]))


def test_zip_with_symlink_oversized_member_or_truncation_is_rejected(bundle_copy):
    link = zipfile.ZipInfo("copy/docs/link")
    link.external_attr = stat.S_IFLNK << 16
    with pytest.raises(InputError, match="contains the symbolic link"):
        open_bundle(zip_bundle(bundle_copy, extra_members=[link]))
    with zipfile.ZipFile(path := zip_bundle(bundle_copy), "a") as archive:
        archive.writestr("copy/docs/padding", "x")
        archive.getinfo("copy/docs/padding").file_size = 2**30
    with pytest.raises(InputError, match="1,024 MiB, past the limit"):
        open_bundle(path)
    path.write_bytes(path.read_bytes()[:-200])
    with pytest.raises(InputError, match="cut short"):
        open_bundle(path)


def test_oversized_network_and_metadata_are_rejected(bundle_copy):
    network = {"name": "mlp", "widths": [64, 10**7], "basis": 7}
    edit_metadata(bundle_copy, lambda metadata: metadata["monai_pa"]["model"].update(network=network))
    with pytest.raises(InputError, match=r"The network in .* past the limit"):
        monai_pa.Segmenter(bundle_copy)
    (bundle_copy / "configs/metadata.json").write_bytes(b" " * 2**25)
    with pytest.raises(InputError, match="past the limit of 16 MiB"):
        open_bundle(zip_bundle(bundle_copy))


@pytest.mark.parametrize("output", ["out.zip", "out.onnx"])
def test_invalid_weights_are_not_exported(output, bundle_copy, tmp_path):
    weights = torch.load(bundle_copy / "models/model.pt")
    torch.save({name: value * 2 for name, value in weights.items()}, bundle_copy / "models/model.pt")
    with pytest.raises(InputError, match="does not match weights_sha256"):
        monai_pa.export(bundle_copy, tmp_path / output)
    for invalid_weights, message in [
        (weights | {"head.bias": torch.zeros(3)}, "does not fit the network"),
        (weights | {"head.bias": weights["head.bias"] * torch.nan}, "not finite"),
        (torch.nn.Linear(1, 1), "more than tensors"),
    ]:
        replace_weights(bundle_copy, invalid_weights)
        with pytest.raises(InputError, match=message):
            monai_pa.export(bundle_copy, tmp_path / output)
    assert list(tmp_path.iterdir()) == [bundle_copy]


def test_existing_output_and_unknown_suffix_are_rejected(bundle_copy, tmp_path):
    path = monai_pa.export(bundle_copy, tmp_path / "old.zip")
    original_content = path.read_bytes()
    with pytest.raises(InputError, match="already exists"):
        monai_pa.export(path, path)
    assert path.read_bytes() == original_content
    with pytest.raises(InputError, match=r"End the name with \.zip or \.onnx"):
        monai_pa.export(path, tmp_path / "out")


@pytest.mark.parametrize(
    ("modalities", "network"),
    [
        (("pa", "us"), {"name": "unet", "widths": [4, 6, 8, 8], "basis": 3, "dropout": 0.1}),
        (("pa",), {"name": "mlp", "widths": [8], "basis": 3}),
        (("us",), {"name": "paper_unet", "widths": [4, 4, 6, 6, 8], "dropout": 0.2}),
        (("pa", "us"), {"name": "paper_mlp", "dropout": 0.2}),
    ],
)
def test_onnx_matches_torch_at_any_size(modalities, network, bundle_copy, tmp_path, capfd):
    spec = replace(open_bundle(bundle_copy).model, modalities=modalities)
    spec = spec if "pa" in modalities else replace(spec, pa_channels=0, wavelengths_nm=None)
    name = f"{network['name'].removeprefix('paper_')}_{''.join(modalities)}"
    edit_metadata(
        bundle_copy,
        lambda metadata: metadata["monai_pa"].update(bundle=name, model=serialize_model(spec) | {"network": network}),
    )
    torch.manual_seed(0)
    pipeline = open_bundle(bundle_copy).build_pipeline()
    untrained, inferer, preprocessing = pipeline["network_def"], pipeline["inferer"], pipeline["preprocessing"]
    for weight in untrained.parameters():
        if weight.ndim > 1:  # the default initialisation attenuates the deep levels, which would hide errors
            torch.nn.init.kaiming_normal_(weight)
    replace_weights(bundle_copy, untrained.state_dict())
    session = onnxruntime.InferenceSession(monai_pa.export(bundle_copy, tmp_path / "model.onnx"))
    for shape, scale in [((1, 1), 1), ((2, 19), 1e-6), ((17, 15), 1e6), ((32, 64), 1), ((50, 37), 1), ((16, 16), 0)]:
        image = scale * np.random.default_rng(0).normal(0.5, 1, (1, spec.channel_count, *shape)).astype(np.float32)
        images = {"pa": image[:, : spec.pa_channels], "us": image[:, -1]}
        scan = monai_pa.Scan("a", **{name: images[name] for name in modalities}, wavelengths_nm=spec.wavelengths_nm)
        with torch.no_grad():
            expected = inferer(preprocessing({"image": scan})["image"][None], untrained.eval())
        np.testing.assert_allclose(session.run(["pred"], {"image": image})[0], expected, atol=2e-4, rtol=1e-4)
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize(("options", "class_count"), [({}, 7), ({"wavelengths": "850,750", "classes": "anatomy"}, 9)])
@pytest.mark.slow
def test_shipped_unet_exports_one_portable_onnx_file_that_matches_segmenter(
    options, class_count, tmp_path, monkeypatch
):
    path = monai_pa.export("unet_paus", tmp_path / "model.onnx", **options)
    onnx.checker.check_model(path, full_check=True)
    assert list(tmp_path.iterdir()) == [path]
    assert not any(local_path.encode() in path.read_bytes() for local_path in (str(ROOT), sys.prefix))

    session = onnxruntime.InferenceSession(path)
    monkeypatch.setattr("monai_pa.networks.architectures.HAS_BFLOAT16", False)  # the ONNX file is float32
    onnx_metadata = {name: json.loads(text) for name, text in session.get_modelmeta().custom_metadata_map.items()}
    assert onnx_metadata["wavelengths_nm"] == ([850, 750] if options else list(range(700, 951, 10)))
    segmenter, override_count = monai_pa.Segmenter("unet_paus", classes=options.get("classes", "protocol")), 0
    for index in range(3):
        scan = simulate_random_scan(0, index, wavelengths_nm=tuple(onnx_metadata["wavelengths_nm"]))
        (scores,) = session.run(None, {"image": np.concatenate([scan.pa, scan.us[:, None]], axis=1)})
        assert scores.shape[1] == class_count
        mask = np.take(onnx_metadata["label_values"], scores.argmax(axis=1))
        assert np.sum(mask != segmenter(scan)) <= 1  # rounding may break one tie differently
        override_count += np.isclose(np.diff(np.sort(scores, axis=1)[:, -2:], axis=1), OVERRIDE_MARGIN, atol=1e-5).sum()
    assert override_count > 20


@pytest.mark.parametrize(
    ("name", "output", "options", "message"),
    [
        ("unet_pa", "a.zip", {"classes": "anatomy"}, "apply only to ONNX export"),
        ("unet_pa", "a.onnx", {"wavelengths": "532,800"}, "supports 660 to 1300 nm"),
        ("unet_us", "a.onnx", {"wavelengths": 800}, "only the channels that it was trained on"),
        ("mlp_pa", "a.onnx", {"classes": "anatomy"}, "does not tell fat and muscle"),
    ],
)
def test_inapplicable_export_option_is_rejected(name, output, options, message, tmp_path):
    with pytest.raises(InputError, match=message):
        monai_pa.export(name, tmp_path / output, **options)
    assert not list(tmp_path.iterdir())


def test_missing_onnx_extra_is_named_in_error(bundle_copy, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(InputError, match=r"monai-pa\[onnx\].*README") as raised:
        monai_pa.export(bundle_copy, tmp_path / "model.onnx")
    assert "pip install" not in str(raised.value)
