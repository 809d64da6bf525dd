"""Scans as NIfTI files, for the tests of segmenting and measuring."""

import json

import nibabel
import numpy as np

from monai_pa.spectra import get_haemoglobin_per_cm

WAVELENGTHS = list(range(700, 951, 25))
PIXEL = np.diag([0.15625, 0.15625, 1, 1])


def read_nifti_array(path):
    return np.asarray(nibabel.load(path).dataobj)


def write_scan(directory, name, pa, us, affine=PIXEL, wavelengths=WAVELENGTHS, label=None):
    directory.mkdir(exist_ok=True, parents=True)
    for role, array in (("pa", pa), ("us", us), ("label", label)):
        if array is not None:
            nibabel.Nifti1Image(array, affine).to_filename(directory / f"{name}_{role}.nii")
    if wavelengths and pa is not None:
        (directory / f"{name}_pa.json").write_text(json.dumps({"wavelengths_nm": wavelengths}))
    return directory / f"{name}_pa.nii"


def read_scan_arrays(pa_file):
    return read_nifti_array(pa_file), read_nifti_array(str(pa_file).replace("_pa.nii", "_us.nii"))


def read_directory(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def make_phantom(so2=(0.98, 0.6)):
    """PA, US and label, 96 x 64 x 1: flat layers, and discs of blood with a radius of 6 pixels at x = 24 and 68."""
    x, z = np.mgrid[:96, :64]
    label = np.select([z < 6, z < 10, z < 13, z < 16], [6, 4, 5, 2], 3).astype(np.uint8)
    nm = np.array(WAVELENGTHS)
    oxy, deoxy = get_haemoglobin_per_cm(nm)
    pa = np.where((label == 2)[..., None], 4 * (nm / 700) ** -3.48, 0.03 * (oxy + deoxy) * (label == 3)[..., None])
    for centre, fraction in zip((24, 68), so2, strict=True):
        inside = np.hypot(x - centre, z - 30) <= 6
        label[inside], pa[inside] = 1, fraction * oxy + (1 - fraction) * deoxy
    rng = np.random.default_rng(0)
    pa, us = pa + 1e-3 * rng.random(pa.shape), rng.random(label.shape) * (label != 1)
    return pa[:, :, None].astype(np.float32), us[..., None].astype(np.float32), label[..., None]
