"""Common file variants: TIFF tags, colour images, MATLAB containers, per-wavelength files and dataset layouts."""

import json

import h5py
import matplotlib
import nibabel
import numpy as np
import PIL.Image
import pytest
import scipy.io
import SimpleITK as sitk
import tifffile
from scanner_files import REAL_DATA_DIRECTORY, needs_real_files, render_phantom, render_spectral_phantom

from monai_pa import InputError, convert, load_scan
from monai_pa.datalists.file import read_datalist
from monai_pa.io import find_scans, load_label
from monai_pa.workflows.datalist import make_datalist

PA, WAVELENGTHS_NM = render_spectral_phantom(40, 50), (700, 800, 850)
GREY = (250 * render_phantom(40, 50)).astype("u1")
MASK = (GREY > 99).astype("u1")


def write_with_pillow(path, array, **options):
    PIL.Image.fromarray(array).save(path, **options)


def write_with_nibabel(path, array):
    nibabel.Nifti1Image(array, np.diag([0.4, 0.5, 1, 1])).to_filename(path)


@pytest.mark.parametrize(
    ("write", "expected"),
    [
        (lambda path: tifffile.imwrite(path, 255 - GREY, photometric="miniswhite"), GREY),
        (lambda path: tifffile.imwrite(path, ~GREY.astype("u2"), photometric="miniswhite"), GREY),
        (lambda path: write_with_pillow(path, GREY, compression="tiff_lzw", tiffinfo={262: 0}), GREY),
        (lambda path: tifffile.imwrite(path, np.rot90(GREY), extratags=[(274, "H", 1, 6)]), GREY),
        (lambda path: write_with_pillow(path, np.rot90(GREY), compression="tiff_lzw", tiffinfo={274: 6}), GREY),
        (
            lambda path: tifffile.imwrite(
                path, GREY, imagej=True, colormap=np.tile(np.arange(256, dtype="u1")[::-1], (3, 1))
            ),
            GREY,
        ),
        (
            lambda path: tifffile.imwrite(path, GREY, imagej=True, metadata={"cf": 1, "c0": -5, "c1": 2, "c2": 0.5}),
            -5 + 2.0 * GREY + 0.5 * GREY * GREY,
        ),
    ],
)
def test_tiff_photometric_orientation_and_calibration_tags_are_applied(tmp_path, write, expected):
    write(tmp_path / "a_pa.tif")
    np.testing.assert_array_equal(load_scan(tmp_path).pa[0, 0], expected)


def test_label_values_survive_inversion_and_scaling_headers(tmp_path):
    tifffile.imwrite(tmp_path / "picture.tif", 255 - 255 * MASK, photometric="miniswhite")
    tifffile.imwrite(tmp_path / "classes.tif", 3 * MASK, photometric="miniswhite")
    values = np.arange(21.0).reshape(3, 7)
    nibabel.Nifti1Image(values.T, np.eye(4), dtype="u1").to_filename(tmp_path / "scaled.nii")
    for name, expected in (("picture.tif", 255 * MASK), ("classes.tif", 3 * MASK), ("scaled.nii", values)):
        np.testing.assert_array_equal(load_label(tmp_path / name)[0], expected)


def write_vector_image(path, rgb):
    sitk.WriteImage(sitk.GetImageFromArray(rgb, True), path)


def write_palette_image(path, rgb):
    colours, indices = np.unique(rgb.reshape(-1, 3), axis=0, return_inverse=True)
    image = PIL.Image.fromarray(indices.reshape(rgb.shape[:2]).astype("u1"))
    image.putpalette(colours.tobytes())
    image.save(path)


RGB_WRITERS = {
    **dict.fromkeys((".png", ".bmp", ".tif"), write_with_pillow),
    ".PNG": write_palette_image,
    ".TIF": write_palette_image,
    ".jpg": lambda path, rgb: write_with_pillow(path, rgb, quality=100),
    ".tiff": lambda path, rgb: tifffile.imwrite(path, rgb.transpose(2, 0, 1), photometric="rgb"),
    ".ome.tif": lambda path, rgb: tifffile.imwrite(path, rgb.astype("u2"), photometric="rgb"),
    **dict.fromkeys((".nrrd", ".mha", ".nii.gz"), write_vector_image),
    ".nii": lambda path, rgb: write_with_nibabel(
        path, rgb.copy().view([(channel, "u1") for channel in "RGB"])[..., 0].T
    ),
    ".npy": np.save,
    ".mat": lambda path, rgb: scipy.io.savemat(path, {"cdata": rgb}),
}


@pytest.mark.parametrize("suffix", RGB_WRITERS)
def test_grey_rgb_loads_as_one_frame_and_a_colour_map_is_rejected(tmp_path, suffix):
    for role in ("pa", "us"):
        RGB_WRITERS[suffix](path := tmp_path / f"{role}_{role}{suffix}", np.dstack([GREY] * 3))
        pixels = getattr(load_scan(path), role)
        np.testing.assert_allclose(pixels.reshape(1, 40, 50), GREY[None], atol=suffix == ".jpg")
    RGB_WRITERS[suffix](
        path := tmp_path / f"jet_pa{suffix}", matplotlib.colormaps["jet"](GREY, bytes=True)[..., :3].copy()
    )
    with pytest.raises(InputError, match="holds colours"):
        load_scan(path)


def test_grey_saved_as_three_slices_is_one_frame(tmp_path):
    write_with_nibabel(tmp_path / "a_us.nii", np.dstack([GREY.T] * 3))
    np.testing.assert_array_equal(load_scan(tmp_path).us, GREY[None])


def test_three_specified_wavelengths_are_not_rgb_and_tinted_us_becomes_grey(tmp_path):
    write_vector_image(tmp_path / "a_pa.nrrd", stack := (80 * PA).astype("u1").transpose(1, 2, 0))
    write_with_pillow(tmp_path / "a_us.png", (GREY[..., None] * [1, 0.8, 0.5]).astype("u1"))
    scan = load_scan(tmp_path, wavelengths=WAVELENGTHS_NM)
    np.testing.assert_array_equal(scan.pa[0], stack.transpose(2, 0, 1))
    np.testing.assert_allclose(scan.us[0], 0.826 * GREY, atol=1.5)


def make_cell_array(entries):
    cell_array = np.empty((1, len(entries)), object)
    for index, entry in enumerate(entries):
        cell_array[0, index] = entry
    return cell_array


def write_matlab_7_3(path, variables):
    """Write MATLAB's HDF5 layout: reversed axes, structs as groups, and cell arrays as object references."""

    def write_variable(group, name, value):
        if isinstance(value, dict):
            node, matlab_class = group.create_group(name), "struct"
            for field_name, field_value in value.items():
                write_variable(node, field_name, field_value)
        elif isinstance(value, str):
            node, matlab_class = group.create_dataset(name, data=np.array([[*map(ord, value)]], "u2").T), "char"
        elif (value := np.atleast_2d(value)).dtype == object:
            targets = group.file.require_group("#refs#")
            references = [[write_variable(targets, f"{name}{index}", item).ref] for index, item in enumerate(value[0])]
            node, matlab_class = group.create_dataset(name, data=references, dtype=h5py.ref_dtype), "cell"
        else:
            complex_dtype = [("real", "f8"), ("imag", "f8")]
            value = value.astype(complex).view(complex_dtype) if np.iscomplexobj(value) else value
            node, matlab_class = group.create_dataset(name, data=value.T), "double"
        node.attrs["MATLAB_class"] = np.bytes_(matlab_class)
        return node

    with h5py.File(path, "w", userblock_size=512) as file:
        for name, value in variables.items():
            write_variable(file, name, value)
        file.create_dataset("text", data=np.ones((1, 6), "u4")).attrs["MATLAB_class"] = np.bytes_("string")


PA_CHANNELS_LAST = PA.transpose(1, 2, 0).astype(float)
MATLAB_LAYOUTS = {
    "struct": {
        "scan": {"recon": PA_CHANNELS_LAST, "wl": WAVELENGTHS_NM, "who": "me"},
        "probe": {"spacing": 0.95, "lambda": 3e-4},
    },
    "cell": {
        "images": make_cell_array(PA),
        "lambda": np.multiply(WAVELENGTHS_NM, 1e-9),
        "notes": make_cell_array(["left", "forearm"]),
    },
    "cell in a struct": {
        "data": {"pa": make_cell_array(PA)},
        "settings": {"laser": {"wavelengths": make_cell_array(WAVELENGTHS_NM)}},
    },
    "complex": {
        "iq": np.ascontiguousarray(PA_CHANNELS_LAST * np.exp(1j * np.arange(40))[:, None, None]),
        "WL": np.divide(WAVELENGTHS_NM, 1e3),
    },
}


@pytest.mark.parametrize("save", [scipy.io.savemat, write_matlab_7_3])
@pytest.mark.parametrize("layout", MATLAB_LAYOUTS)
def test_matlab_structs_cells_and_complex_arrays_load(tmp_path, save, layout):
    save(tmp_path / "a.mat", MATLAB_LAYOUTS[layout])
    scan = load_scan(tmp_path, axes="wzx" if "cell" in layout else "zxw")
    np.testing.assert_allclose(scan.pa[0], PA, atol=1e-6)
    assert (scan.wavelengths_nm, scan.spacing_mm) == (WAVELENGTHS_NM, None)


def test_a_struct_array_loads_and_variable_selects_among_structs(tmp_path):
    sweep = np.array([[*zip(PA, WAVELENGTHS_NM, strict=True)]], [("image", object), ("lambda", object)])
    scipy.io.savemat(tmp_path / "a.mat", {"sweep": sweep})
    scan = load_scan(tmp_path / "a.mat", axes="zx")
    assert np.array_equal(scan.pa[0], PA) and scan.wavelengths_nm == WAVELENGTHS_NM
    scipy.io.savemat(
        tmp_path / "b.mat",
        {"rest": {"pa": PA_CHANNELS_LAST, "us": GREY}, "cuff": {"pa": 2 * PA_CHANNELS_LAST, "us": MASK}},
    )
    with pytest.raises(InputError, match=r"rest.pa .* cuff.pa .*--variable"):
        load_scan(tmp_path / "b.mat", axes="zxw")
    scan = load_scan(tmp_path / "b.mat", axes="zxw", variable="cuff.pa")
    assert np.array_equal(scan.pa[0], 2 * PA) and np.array_equal(scan.us[0], MASK)


@needs_real_files
def test_a_matlab_string_variable_is_ignored():
    assert load_scan(REAL_DATA_DIRECTORY / "failing/mat-with-string/in", axes="zxw").pa.shape == (1, 6, 48, 48)


@pytest.mark.parametrize("name", ["arm_{}nm.tif", "arm-{} NM_pa.nii", "arm_pa_wl{}.npy", "{}nm_arm.png"])
def test_per_wavelength_files_form_one_scan(tmp_path, name):
    stack = (80 * PA).astype("u1")
    for nm, image in zip((700, 850, 1064), stack, strict=True):
        save = {"nii": lambda path, array: write_with_nibabel(path, array.T), "npy": np.save}.get(
            name[-3:], write_with_pillow
        )
        save(tmp_path / name.format(nm), image)
    write_with_pillow(tmp_path / "arm_us.png", GREY)
    (files,) = find_scans([tmp_path, tmp_path / name.format(850)])
    scan = load_scan(files, **({"axes": "zx"} if files.path.suffix in (".npy", ".mat") else {}))
    assert np.array_equal(scan.pa[0], stack) and np.array_equal(scan.us[0], GREY)
    assert (scan.id, scan.wavelengths_nm) == ("arm", (700, 850, 1064))


def test_per_wavelength_files_are_listed_and_converted_as_one_scan(tmp_path):
    for nm, image in zip(WAVELENGTHS_NM, PA, strict=True):
        tifffile.imwrite(tmp_path / f"arm_{nm}nm.tif", [image, 2 * image])
    tifffile.imwrite(tmp_path / "arm_label.tif", [1 + 2 * MASK] * 2)
    datalist = read_datalist(make_datalist(tmp_path, tmp_path / "lists/a.json"))
    np.testing.assert_array_equal(datalist.load(datalist.cases[0])[0].pa, [PA, 2 * PA])
    (tmp_path / "lists/a_spectra.png").unlink()
    for _ in range(2):
        assert list(convert(tmp_path, tmp_path, wavelengths="850,800,700").converted) == ["arm"]
    np.testing.assert_array_equal(load_scan(tmp_path / "arm_pa.nii.gz").pa, [PA, 2 * PA])
    np.testing.assert_allclose(nibabel.load(tmp_path / "arm_pamean.nii.gz").get_fdata().T[0], PA.mean(0), atol=1e-6)
    tifffile.imwrite(tmp_path / "arm_900nm.tif", GREY)
    with pytest.raises(InputError, match=r"arm_900nm.tif: differs in shape"):
        load_scan(tmp_path)


def test_per_wavelength_files_with_separate_labels_are_separate_scans(tmp_path):
    for name in ("a_700nm_pa", "a_700nm_label", "a_800nm_pa", "a_800nm_label"):
        write_with_pillow(tmp_path / f"{name}.png", MASK)
    assert [(files.id, bool(files.label)) for files in find_scans([tmp_path])] == [("a_700nm", 1), ("a_800nm", 1)]


def write_and_load_dataset(root, description, images, suffix=".nii.gz"):
    for split, case in (("Tr", "c_001"), ("Tr", "c_002"), ("Ts", "c_003")):
        for directory, files in (("images", images), ("labels", {"": MASK})):
            (root / f"{directory}{split}").mkdir(parents=True, exist_ok=True)
            for channel_suffix, array in files.items():
                path = root / f"{directory}{split}/{case}{channel_suffix}{suffix}"
                write_with_pillow(path, array) if suffix == ".png" else write_with_nibabel(path, array.T)
    (root / "dataset.json").write_text(json.dumps(description))
    datalist = read_datalist(make_datalist(root, root.with_suffix(".json")))
    assert [[case.id for case in split] for split in (datalist.training, datalist.test)] == [
        ["c_001", "c_002"],
        ["c_003"],
    ]
    assert datalist.label_map.names == {0: "background", 1: "vessel"}
    return datalist.load(datalist.test[0])[0]


def test_nnunet_and_decathlon_datasets_load(tmp_path):
    channels, stack = dict(enumerate(["PA 700", "US", "800nm", "850"])), np.insert(PA, 1, GREY, axis=0)
    nnunet = {"channel_names": channels, "labels": {"background": 0, "vessel": 1}}
    decathlon = {"modality": channels, "labels": {"0": "background", "1": "vessel"}}
    for scan in (
        write_and_load_dataset(tmp_path / "a", nnunet, {f"_{index:04d}": image for index, image in enumerate(stack)}),
        write_and_load_dataset(tmp_path / "b", decathlon, {"": stack[:, None]}),
    ):
        assert (
            np.array_equal(scan.pa[0], PA)
            and np.array_equal(scan.us[0], GREY)
            and scan.wavelengths_nm == WAVELENGTHS_NM
        )
    scan = write_and_load_dataset(tmp_path / "c", nnunet | {"channel_names": {"0": "zscore"}}, {"_0000": GREY}, ".png")
    assert scan.pa is None and np.array_equal(scan.us[0], GREY)
