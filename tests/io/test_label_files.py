"""Label files as MITK and 3D Slicer write them."""

import json

import nibabel
import numpy as np
import pytest

from monai_pa import InputError, load_scan
from monai_pa.io import ReadOptions, load_label, save_scan
from monai_pa.labels import ANATOMY, LabelMap
from monai_pa.scan import Scan

SHAPE = (1, 6, 8)
SEGMENT_NAMES = ("Vein", "Epidermis", "1 - Artery", "US-Gel", "Water in US Transducer Head")
FLAT_PIXELS = np.zeros(SHAPE, "<u2")
FLAT_PIXELS[0, 2, 1:6] = 1, 2, 3, 4, 5
FLAT_PIXELS[0, 3, 1] = 1
EXPECTED = np.array([0, 8, 2, 1, 5, 6])[FLAT_PIXELS]
LAYERED_PIXELS = np.stack([FLAT_PIXELS * (FLAT_PIXELS < 3), (FLAT_PIXELS - 2) * (FLAT_PIXELS >= 3)], axis=-1)
# Each segment is (name, pixel value, layer).
FLAT_SEGMENTS = [(name, index + 1, 0) for index, name in enumerate(SEGMENT_NAMES)]
LAYERED_SEGMENTS = list(zip(SEGMENT_NAMES, (1, 2, 1, 2, 3), (0, 0, 1, 1, 1), strict=True))


def write_nrrd(path, array, fields, origin=(0, 0), spacing_mm=0.5):
    """Write a (slice, depth, x) or (slice, depth, x, layer) array with the key-value pairs ``fields``."""
    sizes = (*array.shape[3:], *array.shape[2::-1])
    layer_kind, layer_direction = ("list ", "none ") if array.ndim == 4 else ("", "")
    lines = [
        "NRRD0004\ntype: unsigned short\nendian: little\nencoding: raw\nspace: left-posterior-superior",
        f"dimension: {array.ndim}\nsizes: {' '.join(map(str, sizes))}\nkinds: {layer_kind}domain domain domain",
        f"space directions: {layer_direction}({spacing_mm},0,0) (0,{spacing_mm},0) (0,0,1)",
        f"space origin: ({origin[0]},{origin[1]},0)",
        *(f"{key}:={value}" for key, value in fields.items()),
    ]
    path.write_bytes("\n".join(lines).encode() + b"\n\n" + array.astype("<u2").tobytes())
    return path


def make_slicer_fields(segments, offset="0 0 0"):
    fields = {"Segmentation_ReferenceImageExtentOffset": offset}
    for index, (name, value, layer) in enumerate(segments):
        fields |= {f"Segment{index}_Name": name, f"Segment{index}_LabelValue": value, f"Segment{index}_Layer": layer}
    return fields


def make_mitk_fields(segments):
    groups = [
        {"labels": [{"name": name, "value": value} for name, value, layer in segments if layer == group_layer]}
        for group_layer in sorted({layer for *_, layer in segments})
    ]
    return {"org.mitk.multilabel.segmentation.labelgroups": json.dumps(groups)}


def make_legacy_mitk_fields(segments):
    xml = (
        '<?xml version="1.0" encoding="UTF-8"?>\\n<Label>\\n  <property key="name" type="StringProperty"><string '
        'value="{}"/></property>\\n  <property key="value" type="UShortProperty"><unsigned value="{}"/>'
        "</property></Label>"
    )
    return {
        f"org.mitk.label_{layer:03d}_{index:05d}": xml.format(name, value)
        for index, (name, value, layer) in enumerate([("Exterior", 0, 0), *reversed(segments)])
    }


parametrize_format = pytest.mark.parametrize(
    "make_fields", [make_slicer_fields, make_mitk_fields, make_legacy_mitk_fields]
)


@parametrize_format
@pytest.mark.parametrize(("array", "segments"), [(FLAT_PIXELS, FLAT_SEGMENTS), (LAYERED_PIXELS, LAYERED_SEGMENTS)])
def test_segments_map_by_name_not_by_value(tmp_path, make_fields, array, segments):
    np.testing.assert_array_equal(
        load_label(write_nrrd(tmp_path / "a.nrrd", array, make_fields(segments)), SHAPE), EXPECTED
    )


@parametrize_format
def test_unknown_and_ambiguous_names_require_label_names(tmp_path, make_fields):
    segments = [("Gefäß", 1, 0), ("Background", 2, 0), *FLAT_SEGMENTS[2:], ("empty", 9, 0)]
    path = write_nrrd(tmp_path / "a.nrrd", FLAT_PIXELS, make_fields(segments))
    with pytest.raises(InputError, match=r"'Gefäß' is not a known.*'Background' may mean.*\"Gefäß=CLASS,Background="):
        load_label(path, SHAPE)
    for label_names in ("gefäß=vein, Background=Skin", {"Gefäß": 8, "background": "epidermis"}):
        np.testing.assert_array_equal(
            load_label(path, SHAPE, options=ReadOptions.parse(label_names=label_names)), EXPECTED
        )
    with pytest.raises(InputError, match="mapped to unknown class 'bone'"):
        load_label(path, SHAPE, options=ReadOptions.parse(label_names="Gefäß=bone,Background=unlabelled"))


def test_segments_take_values_from_a_custom_label_map(tmp_path):
    path = write_nrrd(
        tmp_path / "a.nrrd", FLAT_PIXELS.clip(0, 2), make_slicer_fields([("Carotid", 1, 0), ("Background", 2, 0)])
    )
    label = load_label(path, SHAPE, label_map=LabelMap({7: "background", 255: "carotid"}))
    np.testing.assert_array_equal(label, np.array([0, 255, 7])[FLAT_PIXELS.clip(0, 2)])


@parametrize_format
def test_overlapping_segments_and_unnamed_values_are_rejected(tmp_path, make_fields):
    overlapping = LAYERED_PIXELS.copy()
    overlapping[0, 3, 1, 1] = 2
    with pytest.raises(InputError, match="'Vein' and 'US-Gel' overlap"):
        load_label(write_nrrd(tmp_path / "a.nrrd", overlapping, make_fields(LAYERED_SEGMENTS)), SHAPE)
    with pytest.raises(InputError, match="no name for the value 5"):
        load_label(write_nrrd(tmp_path / "a.nrrd", FLAT_PIXELS, make_fields(FLAT_SEGMENTS[:4])), SHAPE)


@parametrize_format
def test_a_volume_loads_as_its_only_labelled_slice(tmp_path, make_fields):
    volume = np.zeros((26, 6, 8), int)
    volume[11] = FLAT_PIXELS[0]
    np.testing.assert_array_equal(
        load_label(write_nrrd(tmp_path / "a.nrrd", volume, make_fields(FLAT_SEGMENTS)), SHAPE), EXPECTED
    )
    volume[12, 0, 0] = 1
    with pytest.raises(InputError, match="labels on 2 of its 26 slices"):
        load_label(write_nrrd(tmp_path / "a.nrrd", volume, make_fields(FLAT_SEGMENTS)), SHAPE)


@pytest.fixture
def scan_directory(tmp_path):
    save_scan(Scan("a", us=np.arange(48, dtype="f4").reshape(SHAPE), spacing_mm=(0.5, 0.5)), tmp_path)
    return tmp_path


@pytest.mark.parametrize("name", ["a_label.seg.nrrd", "a.seg.nrrd"])
def test_a_cropped_slicer_file_is_padded_to_the_scan_shape(scan_directory, name):
    write_nrrd(
        scan_directory / name,
        LAYERED_PIXELS[:, 2:4, 1:6],
        make_slicer_fields(LAYERED_SEGMENTS, "1 2 0"),
        origin=(0.5, 1),
    )
    np.testing.assert_array_equal(load_scan(scan_directory).label, EXPECTED)


def test_a_slicer_file_is_positioned_by_its_origin(scan_directory):
    path, cropped = scan_directory / "a_label.seg.nrrd", LAYERED_PIXELS[:, 2:4, 1:6]
    write_nrrd(path, cropped, make_slicer_fields(LAYERED_SEGMENTS, "1 2 0"), origin=(1, 1.5))
    np.testing.assert_array_equal(load_scan(scan_directory).label, np.roll(EXPECTED, (1, 1), axis=(1, 2)))
    write_nrrd(path, cropped, make_slicer_fields(LAYERED_SEGMENTS, "1 2 0"), origin=(30, 1))
    with pytest.raises(InputError, match="lies beside its scan"):
        load_scan(scan_directory)


def test_a_slicer_offset_outside_a_scan_without_affine_is_rejected(tmp_path):
    path = write_nrrd(
        tmp_path / "a.seg.nrrd", FLAT_PIXELS[:, 2:4, 1:6], make_slicer_fields(FLAT_SEGMENTS, "6 0 0"), origin=(3, 0)
    )
    with pytest.raises(InputError, match="outside"):
        load_label(path, SHAPE)


@pytest.mark.parametrize("orientation", [[[0, -1], [1, -1], [2, 1]], [[1, 1], [0, -1], [2, 1]]])
def test_a_reoriented_label_is_restored_to_the_scan_orientation(scan_directory, orientation):
    upright = nibabel.Nifti1Image(EXPECTED.T.astype("f4"), nibabel.load(scan_directory / "a_us.nii.gz").affine)
    upright.as_reoriented(np.array(orientation)).to_filename(scan_directory / "a_label.nii")
    np.testing.assert_array_equal(load_scan(scan_directory).label, EXPECTED)


@pytest.mark.parametrize(
    ("array", "cause"),
    [(EXPECTED / 3, "must be integers"), (-1.0 * EXPECTED, "must be integers"), (FLAT_PIXELS[:, 1:], "shape")],
)
def test_a_label_with_invalid_values_or_shape_is_rejected(scan_directory, array, cause):
    nibabel.Nifti1Image(array.T, np.eye(4)).to_filename(scan_directory / "a_label.nii")
    with pytest.raises(InputError, match=rf"a_label.nii: .*{cause}"):
        load_scan(scan_directory)


def make_layered_mask():
    mask = np.repeat(np.array([6, 4, 5, 2, 3, 3, 3, 3], "u1"), 10).reshape(1, 8, 10)
    mask[0, 5, 3:6] = 1
    return mask


@pytest.mark.parametrize(
    ("make_fields", "name_template"), [(make_slicer_fields, "Segment_{}"), (make_mitk_fields, "object-{}")]
)
@pytest.mark.parametrize("has_mask_file", [True, False])
def test_segment_numbers_are_label_values_only_if_derived_from_a_mask(
    tmp_path, make_fields, name_template, has_mask_file
):
    mask = make_layered_mask()
    if has_mask_file:
        nibabel.Nifti1Image(mask.T, None).to_filename(tmp_path / "a_seg.nii.gz")

    def write_and_load(values):
        segments = [(name_template.format(value), 9 - value, 0) for value in range(1, 8)]
        return load_label(write_nrrd(tmp_path / "a_label.nrrd", 9 - values, make_fields(segments)), mask.shape)

    edited = mask.copy()
    edited[0, 6, 3:6] = 1
    np.testing.assert_array_equal(write_and_load(edited), edited)
    with pytest.raises(InputError, match=r"has only a number.*--label-names"):
        write_and_load(np.array([0, 6, 4, 5, 2, 3, 1])[mask])  # a new segmentation, numbered from top to bottom
    edited[0, 6, 8] = 7  # an added segment, whose number must not be read as the artefact class
    with pytest.raises(InputError, match=r"7' has only a number"):
        write_and_load(edited)


def test_a_custom_class_extends_the_protocol_label_map(tmp_path):
    path = write_nrrd(
        tmp_path / "a.nrrd",
        FLAT_PIXELS,
        make_slicer_fields([("Nerve", 1, 0), ("tendon sheath", 2, 0), *FLAT_SEGMENTS[2:]]),
    )
    with pytest.raises(InputError, match="--labels '11=Nerve,12=tendon sheath'"):
        load_label(path, SHAPE)
    nerve_map = LabelMap.parse({"11": "nerve"}, "").with_subclasses
    assert nerve_map.names == {**ANATOMY.names, 11: "nerve"}
    with pytest.raises(InputError, match="--labels '11=nerve,12=tendon sheath'"):
        load_label(path, SHAPE, label_map=nerve_map)
    extended_map = LabelMap.parse({"11": "nerve", "12": "tendon sheath"}, "")
    assert load_label(path, SHAPE, label_map=extended_map)[0, 2, 1:6].tolist() == [11, 12, 1, 5, 6]
    assert LabelMap.parse({"128": "a", "255": "b"}, "").classes == ("a", "b")
    assert LabelMap.from_metadata({"11": "a", "12": "b"}, True, "").classes == ("a", "b")
    with pytest.raises(InputError, match="11=nerve"):
        LabelMap.parse({"1": "nerve"}, "")
