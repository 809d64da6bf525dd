"""``segment --format slicer``. 3D Slicer reads images with ITK, so SimpleITK is the reference for positions."""

import shutil

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
from conftest import ROOT
from scipy.spatial.transform import Rotation
from small_scans import make_phantom, read_nifti_array, read_scan_arrays, write_scan

import monai_pa
from monai_pa.io import load_label, write_slicer
from monai_pa.labels import PROTOCOL, LabelMap

OBLIQUE_AFFINE = np.eye(4)
OBLIQUE_AFFINE[:3, :3] = Rotation.from_euler("xyz", [70, 20, -35], degrees=True).as_matrix() * [0.15, 0.2, 1]
OBLIQUE_AFFINE[:3, 3] = [5, -9, 12]


@pytest.mark.parametrize("affine", [OBLIQUE_AFFINE, OBLIQUE_AFFINE * [-1, 1, 1, 1], np.diag([0.15, 0.2, 1, 1]), None])
def test_slicer_mask_overlays_its_scan_and_round_trips(affine, tmp_path):
    _, us, label = make_phantom()
    image = nibabel.Nifti1Image(us, affine)  # with None, the header has a pixel size but no position
    image.header.set_zooms((0.15, 0.2, 1))
    image.to_filename(tmp_path / "a_us.nii")
    write_slicer(tmp_path / "a_label.seg.nrrd", label.T, monai_pa.load_scan(tmp_path / "a_us.nii"), PROTOCOL)
    scan, mask = (sitk.ReadImage(tmp_path / name) for name in ("a_us.nii", "a_label.seg.nrrd"))
    resampled = sitk.Resample(mask, scan, sitk.Transform(), sitk.sitkNearestNeighbor)
    np.testing.assert_array_equal(sitk.GetArrayFromImage(resampled), label.T)
    np.testing.assert_array_equal(monai_pa.load_scan(tmp_path / "a_us.nii").label, label.T)


def test_segment_metadata_matches_a_file_written_by_slicer(tmp_path):
    _, us, label = make_phantom()
    write_slicer(tmp_path / "a.seg.nrrd", label.T, monai_pa.Scan("a", us=us.T), PROTOCOL)
    written = sitk.ReadImage(tmp_path / "a.seg.nrrd")
    blood_fields = [written.GetMetaData(f"Segment0_{key}") for key in ("Name", "LabelValue", "Extent", "Color")]
    assert blood_fields == ["blood", "1", "18 74 24 36 0 0", "0.835294 0.368627 0"]
    assert [written.GetMetaData(f"Segment6_{key}") for key in ("Name", "Extent")] == ["artefact", "0 -1 0 -1 0 -1"]
    if not (reference_path := ROOT.parent / "shared/data/slicer/Segmentation.seg.nrrd").exists():
        pytest.skip("needs a file that 3D Slicer wrote")
    reference_keys = {key for key in sitk.ReadImage(reference_path).GetMetaDataKeys() if key.startswith("Segment")}
    assert reference_keys - set(written.GetMetaDataKeys()) <= {"Segmentation_ConversionParameters"}


def test_custom_classes_keep_their_names_and_values(tmp_path):
    label_map = LabelMap({0: "background", 255: "Gefäß\\n", 300: "two\nlines"})
    mask = np.resize(np.array([0, 255, 300], np.uint16), (2, 4, 5))
    write_slicer(tmp_path / "a.seg.nrrd", mask, monai_pa.Scan("a", label=mask), label_map)
    np.testing.assert_array_equal(load_label(tmp_path / "a.seg.nrrd", mask.shape, label_map=label_map), mask)


def test_slicer_mask_equals_nifti_mask_and_edits_are_not_overwritten(model, test_files, tmp_path):
    path, output_directory = (
        write_scan(tmp_path / "in", "a", *read_scan_arrays(test_files[0])),
        tmp_path / "output_directory",
    )
    expected = read_nifti_array(monai_pa.segment(path, output_directory, model=model)["a"])
    mask_path = monai_pa.segment(path, output_directory, model=model, format="slicer")["a"]
    assert [match.name for match in output_directory.glob("a_seg*")] == ["a_seg.seg.nrrd"]
    np.testing.assert_array_equal(load_label(mask_path), expected.T)
    with pytest.raises(monai_pa.InputError, match="has a label"):  # a predicted mask does not count as a label
        monai_pa.make_datalist(output_directory, tmp_path / "study.json")

    image = sitk.ReadImage(mask_path)
    image[:10, 40:50, 0] = 7
    sitk.WriteImage(image, mask_path)
    edited_bytes = mask_path.read_bytes()
    for mask_format in ("slicer", "nifti"):
        assert monai_pa.segment(path, output_directory, model=model, format=mask_format) == {"a": mask_path}
    assert mask_path.read_bytes() == edited_bytes
    shutil.copy(mask_path, output_directory / "a_label.seg.nrrd")
    assert (monai_pa.load_scan(output_directory / "a_pa.nii").label[0, 40:50, :10] == 7).all()
