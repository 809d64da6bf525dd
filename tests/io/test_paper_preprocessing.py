"""The paper's preprocessing against a literal implementation of its appendix, and the automatic alignment."""

import h5py
import numpy as np
import pytest
import torch
from literal_appendix import run_appendix_preprocessing
from monai.data import MetaTensor, list_data_collate
from monai.transforms import Compose
from skimage.transform import resize

from monai_pa import InputError, convert, load_scan
from monai_pa.io import ReadOptions, save_scan
from monai_pa.io.scanners.processing import process_recording
from monai_pa.io.scanners.recording import Recording
from monai_pa.reconstruction import Grid, Series
from monai_pa.scan import Scan
from monai_pa.transforms.recording import (
    AverageSectionsd,
    CorrectPulseEnergyd,
    CropToCommonFieldd,
    ResizeAntiAliasedd,
    SelectSharpestd,
)

# The appendix crops the PA from a depth of 7.9 mm, and the US from 7.0 mm.
APPENDIX_OPTIONS = {"us_offset": -0.9, "window_top": 7.0}
FIELD_MM = ((-20, 20), (-20, 20))
PULSE_ENERGY = np.random.default_rng(1).uniform(5, 15, (9, 2))


def make_noise_sweeps():
    """Return nine sweeps of PA and US as (sweep, wavelength, depth, x)."""
    rng = np.random.default_rng(0)
    return rng.random((9, 2, 400, 400), np.float32), rng.random((9, 2, 200, 200), np.float32)


@pytest.fixture(scope="module", params=[2, 3])
def appendix_case(request):
    """PA and US sweeps whose sharpest section is the parameter, and the appendix's section, PA and US for them."""
    pa, us = make_noise_sweeps()
    us[2 * request.param : 2 * request.param + 2, :, 35:135] *= 1.2
    us[:2, :, 140:] *= 9  # the highest gradients, but outside the window
    section, expected_pa, expected_us = run_appendix_preprocessing(pa.transpose(0, 3, 2, 1), us.transpose(0, 3, 2, 1))
    assert section == request.param
    return pa, us, (section, expected_pa.T, expected_us.T)


def assert_scan_equals_appendix(scan, expected):
    section, expected_pa, expected_us = expected
    assert scan.details["sweeps_averaged"] == [[2 * section + 1, 2 * section + 2]]
    assert scan.spacing_mm == (40 / 256, 40 / 256)
    np.testing.assert_allclose(scan.pa[0], expected_pa, atol=1e-5)
    np.testing.assert_allclose(scan.us[0], expected_us.mean(axis=0), atol=1e-5)


def write_patato_images(path, pa, us):
    with h5py.File(path, "w") as file:
        file["wavelengths"] = 700 + 10 * np.arange(pa.shape[1])
        for name, images in (("recons/iThera BP/0", pa), ("ultrasound/ultrasound/0", us)):
            file[name] = images[:, :, ::-1, None]
            file[name].attrs.update({f"RECONSTRUCTION_FIELD_OF_VIEW_{axis}": 0.04 for axis in "XZ"})
    return path


def test_transforms_equal_the_appendix(appendix_case):
    pa, us, (section, expected_pa, expected_us) = appendix_case
    transforms = [
        CorrectPulseEnergyd("pa"),
        CorrectPulseEnergyd("pa"),  # must have no effect
        CropToCommonFieldd(40, 40, us_offset_mm=-0.9, window_top_mm=7.0),
        AverageSectionsd(["pa", "us"]),
        ResizeAntiAliasedd(["pa", "us"]),
        SelectSharpestd(),
    ]
    result = Compose(transforms)({"pa": pa * PULSE_ENERGY[..., None, None], "us": us, "energy": PULSE_ENERGY})
    assert result["section"] == section
    np.testing.assert_allclose(result["pa"], expected_pa, atol=1e-5)
    np.testing.assert_allclose(result["us"], expected_us, atol=1e-5)


def test_load_scan_and_convert_equal_the_appendix(appendix_case, tmp_path):
    pa, us, expected = appendix_case
    path = write_patato_images(tmp_path / "a.hdf5", pa, us)
    assert_scan_equals_appendix(load_scan(path, **APPENDIX_OPTIONS), expected)
    assert_scan_equals_appendix(load_scan(convert(path, tmp_path / "out", **APPENDIX_OPTIONS).converted["a"]), expected)


def test_recording_with_pulse_energies_equals_the_appendix(appendix_case, tmp_path):
    """No file format stores images without the energy correction, so the recording is built in memory."""
    pa, us, expected = appendix_case
    pa_series = Series.from_reader(
        np.ones((9, 2)), lambda sweep, channel: pa[sweep, channel] * PULSE_ENERGY[sweep, channel]
    )
    us_series = Series.from_reader(np.ones((9, 1)), lambda sweep, _: us[sweep].mean(axis=0))
    pa_grid, us_grid = Grid.from_shape(FIELD_MM, (400, 400)), Grid.from_shape(FIELD_MM, (200, 200))
    recording = Recording("test", (700, 710), pa_series, pa_grid, "", us_series, us_grid, energy=PULSE_ENERGY)
    scan, _ = process_recording(recording, "a", tmp_path, ReadOptions.parse(**APPENDIX_OPTIONS))
    assert_scan_equals_appendix(scan, expected)


def test_crop_transform_estimates_the_same_alignment_as_load_scan(tmp_path):
    pa, us = (images.astype(np.float32) for images in render_forearm(9, -1, "decibels"))
    scan = load_scan(write_patato_images(tmp_path / "a.hdf5", pa, us), paper=True)
    result = CropToCommonFieldd(pa_field_mm=40, us_field_mm=40, paper=True)({"pa": pa, "us": us})
    for key in ("us_offset", "us_offset_mm", "window_top_mm"):
        assert result[key] == pytest.approx(scan.details[key])


def test_tensors_keep_their_metadata_and_can_be_collated():
    data = {"pa": MetaTensor(torch.ones(4, 2, 8, 8), meta={"id": "a"}), "energy": torch.full((4,), 2.0)}
    transforms = [CorrectPulseEnergyd(), CropToCommonFieldd(40, window_top_mm=5), ResizeAntiAliasedd("pa", (2, 4))]
    result = Compose(transforms)(data)
    assert result["pa"].meta["id"] == "a" and result["field_mm"] == ((-15, 5), (-20, 20))
    np.testing.assert_allclose(list_data_collate([result, result])["pa"], np.full((2, 4, 2, 2, 4), 0.5))


@pytest.mark.parametrize("shape", [(7, 90), (31, 40), (64, 17), (3, 2)])
def test_resizing_equals_scikit_image(shape):
    image = np.random.default_rng(0).random((31, 40))
    resized = ResizeAntiAliasedd("pa", shape)({"pa": image})["pa"]
    np.testing.assert_allclose(resized, resize(image, shape, anti_aliasing=True), atol=1e-5)


def test_sharpest_pa_is_selected_from_fewer_sweeps_than_sections():
    pa = np.eye(4) * np.array([1.0, 3, 2])[:, None, None, None]
    assert SelectSharpestd()(AverageSectionsd("pa")({"pa": pa}))["section"] == 1


def test_zero_energy_is_rejected():
    with pytest.raises(InputError, match=r"energy at \[1, 0\] is zero"):
        CorrectPulseEnergyd()({"pa": np.ones((2, 1, 4, 4)), "energy": [[1.0], [0.0]]})


def render_layers(side_px, lines, sag_mm=1.5):
    """Render curved (central depth, height) lines in a 40 mm field. Also return each pixel's depth minus the sag."""
    depth, x = np.meshgrid(*[(np.arange(side_px) + 0.5) * 40 / side_px] * 2, indexing="ij")
    flattened_mm = depth - sag_mm * (x / 20 - 1) ** 2
    return sum(
        height * np.exp(-((flattened_mm - line_mm) ** 2) / (2 * 0.17**2)) for line_mm, height in lines
    ), flattened_mm


def render_forearm(skin_mm, offset_mm, us_style):
    rng = np.random.default_rng(0)
    pa, _ = render_layers(400, [(skin_mm, 1)])
    pa[round(10 * skin_mm) + 40 :][:6, 60:330] += 4  # a vessel in longitudinal section
    pa[round(10 * skin_mm) - 2 :][:2, 200:203] += 50  # a hair
    line_mm = skin_mm + offset_mm
    if us_style == "no membrane":
        us, flattened_mm = render_layers(210, [(line_mm, 30)])
    else:  # ripples, the membrane, the skin and the dermis
        us, flattened_mm = render_layers(
            210, [(line_mm - 2.2, 6), (line_mm - 1.6, 9), (line_mm - 1, 24), (line_mm, 19), (line_mm + 1, 12)]
        )
    us += np.interp(flattened_mm, [line_mm - 5, line_mm - 1], [-30, 0]) + rng.normal(0, 4, us.shape)
    return (pa + rng.normal(0, 0.05, pa.shape))[None, None], (10 ** (us / 20) if us_style == "linear" else us)[
        None, None
    ]


@pytest.mark.parametrize("us_style", ["decibels", "linear", "no membrane"])
@pytest.mark.parametrize(("skin_mm", "offset_mm"), [(14, 0), (9, -1), (17, 2.3)])
def test_us_offset_and_skin_depth_are_estimated(tmp_path, us_style, skin_mm, offset_mm):
    scan = load_scan(
        write_patato_images(tmp_path / "a.hdf5", *render_forearm(skin_mm, offset_mm, us_style)), paper=True
    )
    assert scan.details["us_offset"] == "estimated"
    assert scan.details["us_offset_mm"] == pytest.approx(offset_mm, abs=0.15)
    assert scan.shape == (128, 256)
    skin_row = scan.pa[0, 0, :40, 90:120].mean(axis=1).argmax()
    assert skin_row * scan.spacing_mm[0] == pytest.approx(4, abs=0.6)
    assert scan.us[0, skin_row - 3 : skin_row + 4, 90:120].mean(axis=1).argmax() == pytest.approx(3, abs=1)


def test_noise_gives_no_skin_line_and_no_us_offset(tmp_path):
    path = write_patato_images(tmp_path / "a.hdf5", *(sweeps[:1] for sweeps in make_noise_sweeps()))
    scan = load_scan(path)
    assert (scan.shape, scan.details["us_offset"]) == ((256, 256), "not found")
    with pytest.raises(InputError, match=r"a.hdf5: the PA shows no skin line.*--window-top"):
        load_scan(path, paper=True)
    with pytest.raises(InputError, match=r"--window-top up to 20.00"):
        load_scan(path, window_top=21)


def test_image_file_is_cropped_with_its_label_and_keeps_world_coordinates(tmp_path):
    pa, _ = render_forearm(14, 0, "decibels")
    label = np.repeat(np.arange(8, dtype="u1"), 50)[None, :, None].repeat(400, axis=2)
    save_scan(Scan("a", pa.astype("f4"), label=label, spacing_mm=(0.1, 0.1)), tmp_path)
    full_field, window = load_scan(tmp_path), load_scan(tmp_path, window_top=10)
    assert full_field.shape == (400, 400)
    np.testing.assert_array_equal(window.label[0, :, 0], np.repeat([2, 3, 4, 5], 32))
    np.testing.assert_allclose(window.affine @ [-0.5, -0.5, 0, 1], full_field.affine @ [-0.5, 99.5, 0, 1], atol=1e-4)
