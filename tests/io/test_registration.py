"""Registration of a US image or a label to its scan's grid, from the header geometry."""

import nibabel
import numpy as np
import pytest
import tifffile

from monai_pa.errors import InputError
from monai_pa.io import load_label, load_scan

X, DEPTH = np.mgrid[:40, :30]
IMAGE = (np.sin(X / 5) + DEPTH / 9).astype("f4")
LABEL = np.where(np.hypot(X - 22, DEPTH - 14) < 5, 1, 0).astype("u1")


def make_affine(x_px=0, depth_px=0, spacing_mm=(0.2, 0.2)):
    return nibabel.affines.from_matvec(np.diag([*spacing_mm, 1]), [0.2 * x_px, 0.2 * depth_px, 0])


def write_and_load_scan(directory, transform, affine, scan_affine=None, **options):
    nibabel.Nifti1Image(IMAGE, make_affine() if scan_affine is None else scan_affine).to_filename(
        directory / "a_pa.nii"
    )
    for role, array in (("us", IMAGE), ("label", LABEL)):
        image = nibabel.Nifti1Image(transform(array), affine)
        if affine is None:
            image.header.set_zooms((0.2, 0.2))
        image.to_filename(directory / f"a_{role}.nii")
    return load_scan(directory, **options)


@pytest.mark.parametrize(
    ("transform", "affine"),
    [
        (lambda array: np.roll(array, (-8, -4), axis=(0, 1)), make_affine(8, 4)),
        (lambda array: array[8:, 4:], make_affine(8, 4)),
        (lambda array: array[::-1], make_affine(39, 0, (-0.2, 0.2))),
        (lambda array: array[::-1, ::-1], make_affine(39, 29, (-0.2, -0.2))),
        (lambda array: array.T, make_affine()[:, [1, 0, 2, 3]]),
        (lambda array: array.repeat(2, 0).repeat(2, 1), make_affine(-0.25, -0.25, (0.1, 0.1))),
    ],
)
def test_registration_uses_origin_direction_and_spacing(tmp_path, transform, affine):
    scan = write_and_load_scan(tmp_path, transform, affine)
    np.testing.assert_array_equal(scan.label[0].T, LABEL)
    np.testing.assert_allclose(scan.us[0].T[8:, 4:], IMAGE[8:, 4:], atol=1e-4)


@pytest.mark.parametrize(
    ("affine", "scan_affine", "options"),
    [
        (np.eye(4), make_affine(5, 5), {}),
        (None, make_affine(5, 5), {}),
        (make_affine(5, 5), np.eye(4), {}),
        (make_affine(spacing_mm=(-0.2, -0.2)), make_affine(), {}),  # ITK's default affine with nibabel's
        (make_affine(), make_affine(-19.5, 0), {}),  # a spacing-only affine with a scanner's origin
        (make_affine(0.5, 0.5), make_affine(), {}),
        (make_affine(), make_affine(spacing_mm=(0.3, 0.3)), {"spacing": 0.2}),
    ],
)
def test_images_without_distinct_positions_are_not_resampled(tmp_path, affine, scan_affine, options):
    scan = write_and_load_scan(tmp_path, np.copy, affine, scan_affine, **options)
    np.testing.assert_array_equal(scan.label[0].T, LABEL)
    np.testing.assert_array_equal(scan.us[0].T, IMAGE)


@pytest.mark.parametrize("roles", [("pa", "us"), ("pa", "label")])
@pytest.mark.parametrize(
    "affine", [make_affine(35, 0), make_affine(spacing_mm=(200, 200)), make_affine(1, 1)[[0, 2, 1, 3]]]
)
def test_non_overlapping_image_is_rejected(tmp_path, affine, roles):
    with pytest.raises(InputError, match=rf"a_{roles[1]}.nii: .* lies beside its scan"):
        write_and_load_scan(tmp_path, np.copy, affine, roles=roles)


@pytest.mark.parametrize(
    ("transform", "role"), [(np.transpose, "us"), (np.transpose, "label"), (lambda array: array[::2], "label")]
)
def test_same_affine_with_different_shape_is_rejected(tmp_path, transform, role):
    with pytest.raises(InputError, match=rf"a_{role}.nii: .*grid"):
        write_and_load_scan(tmp_path, transform, make_affine(3, 3), make_affine(3, 3), roles=("pa", role))


def test_reversed_frame_order_is_restored(tmp_path):
    series = np.stack([LABEL, 0 * LABEL, 0 * LABEL], axis=2)
    reoriented = nibabel.Nifti1Image(series, make_affine()).as_reoriented(np.array([[0, 1], [1, 1], [2, -1]]))
    reoriented.to_filename(tmp_path / "a.nii")
    np.testing.assert_array_equal(load_label(tmp_path / "a.nii", (3, 30, 40), affine=make_affine()), series.T)


def test_tiff_calibration_and_min_is_white_are_applied(tmp_path):
    signed = (1000 * IMAGE.T - 500).astype(int)
    calibration = {"cf": 0, "c0": -32768, "c1": 1}
    tifffile.imwrite(tmp_path / "a_pa.tif", (signed + 32768).astype("u2"), imagej=True, metadata=calibration)
    for mask, software in ((LABEL.T == 0, "a scanner"), (LABEL.T == 1, None)):
        tifffile.imwrite(tmp_path / "a_label.tif", mask, photometric="miniswhite", software=software)
        scan = load_scan(tmp_path)
        np.testing.assert_array_equal(scan.label[0].T, LABEL)
    np.testing.assert_array_equal(scan.pa[0, 0], signed)


def test_unsupported_format_is_logged(tmp_path, caplog):
    nibabel.Nifti1Image(IMAGE, make_affine()).to_filename(tmp_path / "a_pa.nii")
    (tmp_path / "loop.avi").write_bytes(b"video")
    assert load_scan(tmp_path).us is None
    assert "passing over loop.avi" in caplog.text
