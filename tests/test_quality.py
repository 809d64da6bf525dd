"""Quality checks flag or reject corrupted scans, and accept clean ones."""

import re
from dataclasses import replace

import numpy as np
import pytest
from small_scans import make_phantom, write_scan

import monai_pa
from monai_pa.datalists import map_cases
from monai_pa.datalists.file import read_datalist
from monai_pa.errors import InputError
from monai_pa.io import load_scan, save_scan
from monai_pa.labels import ANATOMY
from monai_pa.quality import find_mask_flags, find_spectral_flag, flag_scan, get_flag_advice
from monai_pa.scan import Scan
from monai_pa.simulation import simulate_random_scan
from monai_pa.spectra import get_haemoglobin_per_cm

WAVELENGTHS_NM = tuple(map(float, range(700, 951, 25)))
PER_CHANNEL = {"axis": (-2, -1), "keepdims": True}


@pytest.fixture(scope="module")
def scans():
    """A signed scan and an unsigned one."""
    simulated_scans = [
        simulate_random_scan(5, index, wavelengths_nm=WAVELENGTHS_NM, coupling_loss_probability=0) for index in (1, 0)
    ]
    assert [bool(scan.pa.min() < 0) for scan in simulated_scans] == [True, False]
    return simulated_scans


@pytest.fixture(params=[0, 1], ids=["signed", "unsigned"])
def scan(scans, request):
    return scans[request.param]


def save_and_load(scan, directory, **options):
    save_scan(scan, directory)
    return load_scan(directory, **options)


def make_series(scan, **middle_frame):
    """Repeat ``scan`` three times, with the arrays in ``middle_frame`` substituted in the second frame."""
    arrays = {role: getattr(scan, role) for role in ("pa", "us", "label")}
    frames = {role: np.concatenate([array, middle_frame.get(role, array), array]) for role, array in arrays.items()}
    return replace(scan, **frames)


def apply_gain(pa, gain, channels=(4,)):
    return pa * np.where(np.isin(range(pa.shape[1]), channels), gain, 1).astype("f4")[:, None, None]


def make_noise(array):
    return np.random.default_rng(0).random(array.shape, "f4")


def convert_to_decibels(pa):
    return 20 * np.log10(np.abs(pa) / np.abs(pa).max() + 1e-6)


@pytest.mark.parametrize("channels", [range(11), [0], [0, 6], [0, 1], [2, 5, 10]])
@pytest.mark.parametrize("scale", [1e-25, 1e25])
def test_clean_scan_has_no_flags(scan, channels, scale):
    scan = flag_scan(
        replace(
            scan, pa=scan.pa[:, channels] * scale, wavelengths_nm=tuple(WAVELENGTHS_NM[channel] for channel in channels)
        )
    )
    assert scan.flags == {} == find_mask_flags(scan, scan.label, ANATOMY)


def test_piecewise_constant_phantom_has_no_flags():
    label = make_phantom()[2].T
    pa = np.select([label == 2, label == 1, label == 3], [4, 2, 0.5])[:, None].repeat(3, axis=1)
    pa[:, 0][label == 1] = 3
    assert flag_scan(Scan("a", pa.astype("f4"), spacing_mm=(0.1, 0.1))).flags == {}


@pytest.mark.parametrize(
    ("corrupt", "flag"),
    [
        (convert_to_decibels, "PA is logarithmic"),
        (lambda pa: (convert_to_decibels(pa) + 50).clip(0), "PA is logarithmic"),
        (lambda pa: np.log1p(3000 * np.abs(pa) / pa.max()), "PA is logarithmic"),
        (lambda pa: pa + 0.2 * pa.max(), "PA has an offset"),
        (lambda pa: pa - 0.2 * pa.max(), "PA has an offset"),
        (lambda pa: np.minimum(pa, np.quantile(pa, 0.99)), "PA saturated"),
        (lambda pa: pa / pa.max(**PER_CHANNEL), "wavelengths scaled one by one"),
        (lambda pa: pa / np.percentile(pa, 99.9, **PER_CHANNEL).astype("f4"), "wavelengths scaled one by one"),
        (lambda pa: pa / np.percentile(np.abs(pa), 99, **PER_CHANNEL).astype("f4"), "wavelengths scaled one by one"),
        (lambda pa: pa / pa.std(**PER_CHANNEL), "wavelengths scaled one by one"),
        (lambda pa: np.rint(apply_gain(250 * pa / pa.max(**PER_CHANNEL), 0.98)), "wavelengths scaled one by one"),
        (np.zeros_like, "PA is blank"),
        (make_noise, "PA is noise"),
        (lambda pa: apply_gain(pa, 0), "800 nm is faulty"),
    ],
)
def test_corrupted_pa_frame_gets_a_spectral_flag(scan, corrupt, flag):
    flags = flag_scan(make_series(scan, pa=corrupt(scan.pa))).flags
    assert flags == {flag: (1,)}
    assert [find_spectral_flag(flags, frame) for frame in range(3)] == [None, flag, None]
    assert get_flag_advice(flag)


@pytest.mark.parametrize(
    ("corrupt", "flag"),
    [
        (np.ones_like, "US is blank"),
        (make_noise, "US is noise"),
        (lambda us: us.clip(None, np.median(us)), "US saturated"),
    ],
)
def test_corrupted_us_frame_gets_a_non_spectral_flag(scan, corrupt, flag):
    corrupted = flag_scan(make_series(scan, us=corrupt(scan.us)))
    assert corrupted.flags == {flag: (1,)} and get_flag_advice(flag)
    assert find_spectral_flag(corrupted.flags, 1) is None and not find_mask_flags(corrupted, corrupted.label, ANATOMY)


@pytest.mark.parametrize("gain", [0, 0.05, 20])
@pytest.mark.parametrize("channels", [(0,), (4,), (10,), (4, 5)])
def test_failed_wavelength_is_dropped(scan, gain, channels):
    result = flag_scan(replace(scan, pa=apply_gain(scan.pa, gain, channels)))
    assert result.flags == {f"{WAVELENGTHS_NM[channel]:g} nm left out": (0,) for channel in channels}
    assert (
        result.wavelengths_nm == tuple(np.delete(WAVELENGTHS_NM, channels))
        and find_spectral_flag(result.flags, 0) is None
    )
    np.testing.assert_array_equal(result.pa, np.delete(scan.pa, channels, axis=1))


def test_long_run_of_weak_wavelengths_is_dropped(scan):
    assert flag_scan(replace(scan, pa=apply_gain(scan.pa, 0.2, range(7, 11)))).wavelengths_nm == WAVELENGTHS_NM[:7]


def test_noise_wavelength_is_dropped_but_channel_without_wavelength_is_only_flagged(scans):
    pa = scans[1].pa.copy()
    pa[:, 4] = 3 * pa[:, 4].std() * make_noise(pa[:, 4])
    assert list(flag_scan(replace(scans[1], pa=pa)).flags) == ["800 nm left out"]
    without_wavelengths = flag_scan(replace(scans[1], pa=apply_gain(pa, 0), wavelengths_nm=None))
    assert list(without_wavelengths.flags) == ["channel 5 is faulty"] and without_wavelengths.pa.shape == pa.shape


def test_dropped_wavelength_survives_saving(scans, tmp_path):
    corrupted = replace(scans[0], pa=apply_gain(scans[0].pa, 0.05))
    reloaded = save_and_load(save_and_load(corrupted, tmp_path / "first"), tmp_path / "second")
    assert list(reloaded.flags) == ["800 nm left out"]
    np.testing.assert_array_equal(reloaded.as_recorded().pa, corrupted.pa)


def test_flags_are_reset_when_images_are_replaced(scans):
    corrupted = flag_scan(replace(scans[0], pa=apply_gain(scans[0].pa, 0), us=make_noise(scans[0].us), spacing_mm=None))
    assert set(corrupted.flags) == {"no pixel size", "US is noise", "800 nm left out"}
    assert flag_scan(corrupted) is corrupted and replace(corrupted, label=None).flags == corrupted.flags
    assert list(flag_scan(replace(corrupted, us=None, spacing_mm=(0.1, 0.1))).flags) == ["800 nm left out"]
    restored = replace(corrupted, pa=scans[0].pa, wavelengths_nm=WAVELENGTHS_NM)
    assert set(flag_scan(restored).flags) == {"no pixel size", "US is noise"}


def test_per_wavelength_scaling_flag_survives_resampling(scans, tmp_path):
    scaled = replace(scans[1], pa=scans[1].pa / scans[1].pa.max(**PER_CHANNEL), us=None)
    resampled = save_and_load(scaled, tmp_path / "first", output_spacing=0.25)
    assert (
        resampled.flags
        == save_and_load(resampled, tmp_path / "second").flags
        == {"wavelengths scaled one by one": (0,)}
    )


def test_nan_is_filled_outside_the_field_of_view_and_rejected_inside(scan, tmp_path):
    depth, x = np.ogrid[-1 : 1 : scan.shape[0] * 1j, -1 : 1 : scan.shape[1] * 1j]
    is_outside = np.hypot(depth, x) > 1.2
    masked = replace(scan, pa=np.where(is_outside, np.nan, scan.pa), us=np.where(is_outside, np.nan, scan.us))
    for result in (flag_scan(masked), save_and_load(masked, tmp_path)):
        assert result.flags == {}
        np.testing.assert_array_equal(result.pa, np.where(is_outside, 0, scan.pa))
        np.testing.assert_array_equal(result.us, np.where(is_outside, scan.us[:, ~is_outside].min(), scan.us))
    masked.pa[0, 3, 60, 60] = np.nan
    with pytest.raises(InputError, match="NaN within the field of view"):
        save_and_load(masked, tmp_path)


@pytest.mark.parametrize("options", [{}, {"paper": True}])
@pytest.mark.parametrize(("pixel_mm", "unit"), [(156, "microns"), (1.56e-4, "metres"), (5, "another unit")])
def test_implausible_pixel_size_is_rejected(tmp_path, pixel_mm, unit, options):
    path = write_scan(tmp_path, "a", *make_phantom()[:2], np.diag([pixel_mm, pixel_mm, 1, 1]))
    with pytest.raises(InputError, match=rf"a_pa.nii: .*{unit}.*--spacing"):
        load_scan(path, **options)
    assert load_scan(path, spacing=0.156).spacing_mm == (0.156, 0.156)


@pytest.mark.parametrize(("side_px", "pixel_mm"), [(500, 0.001), (128, 0.005), (512, 0.5)])
def test_microscopy_and_tomography_fields_are_accepted(side_px, pixel_mm):
    image = np.add.outer(np.arange(side_px), np.arange(side_px)).astype("f4")[None]
    assert flag_scan(Scan("a", us=image, spacing_mm=(pixel_mm, pixel_mm))).flags == {}


@pytest.mark.parametrize("order", [slice(None, None, -1), [6, 7, 8, 9, 10, 0, 1, 2, 3, 4, 5]])
def test_permuted_wavelengths_are_flagged(scan, order):
    flags = find_mask_flags(make_series(scan, pa=scan.pa[:, order]), scan.label.repeat(3, axis=0), ANATOMY)
    assert flags == {"wavelengths out of order": (1,)} and find_spectral_flag(flags, 1)


def test_skin_with_blood_spectrum_is_not_flagged(scan):
    blood = (np.array([0.9, 0.1]) @ get_haemoglobin_per_cm(WAVELENGTHS_NM))[:, None, None]
    assert not find_mask_flags(replace(scan, pa=scan.pa[:, :1] * blood, us=None), scan.label, ANATOMY)


@pytest.mark.parametrize("shifted_role", ["pa", "us"])
def test_shift_between_pa_and_us_is_flagged(scan, shifted_role):
    shifted = replace(scan, **{shifted_role: np.roll(getattr(scan, shifted_role), 30, axis=-2)})
    flags = find_mask_flags(shifted, scan.label, ANATOMY)
    assert list(flags) == ["US does not match"] and find_spectral_flag(flags, 0) is None


@pytest.mark.parametrize("row_step", [1, -1], ids=["upright", "upside down"])
@pytest.mark.parametrize(
    ("missing", "replacement", "message"), [(1, 3, "1 stands for skin"), (5, 4, "5 stands for water")]
)
def test_label_renumbered_by_slicer_is_rejected(tmp_path, missing, replacement, message, row_step):
    pa, us, label = (array[:, ::row_step] for array in make_phantom())
    label = np.where(label == missing, replacement, label).astype("u1")
    assert load_scan(write_scan(tmp_path, "a", pa, us, label=label)).label.max() == 6
    with pytest.raises(InputError, match=rf"a_label.nii: .*{message}.*3D Slicer"):
        load_scan(write_scan(tmp_path, "a", pa, us, label=label - (label > missing)))


def test_flagged_cases_are_logged_once_per_datalist_pass(scans, tmp_path, caplog):
    clean = replace(scans[0], id="clean")
    for scan in (
        clean,
        replace(clean, id="reversed", pa=clean.pa[:, ::-1]),
        replace(clean, id="log", pa=convert_to_decibels(clean.pa)),
    ):
        save_scan(scan, tmp_path)
    datalist = read_datalist(monai_pa.make_datalist(tmp_path, tmp_path / "list.json"))
    for _ in range(2):
        list(map_cases(datalist, datalist.cases, ("pa", "us"), lambda *_: None))
    logged_flags = re.findall(r"(\w+): (wavelengths out of order|PA is logarithmic)\.", caplog.text)
    assert sorted(logged_flags) == [("log", "PA is logarithmic")] * 2 + [("reversed", "wavelengths out of order")] * 2


@pytest.mark.parametrize(
    "flag",
    [
        "upside down",
        "perhaps upside down",
        "unlike the training data",
        "low confidence",
        "tiny field",
        "mostly unlabelled",
        "earlier result",
    ],
)
def test_mask_flags_have_advice_and_are_not_spectral(flag):
    assert get_flag_advice(flag) and find_spectral_flag({flag: (0,)}, 0) is None
