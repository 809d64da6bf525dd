"""Count the flagged scans, among clean scans and for each kind of corruption.

python benchmarks/flags.py DIRECTORY [DIRECTORY ...]

Each directory holds clean scans of one scanner, with two or more wavelengths. The shipped U-Nets predict the masks.
"""

import argparse
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd

import monai_pa
from monai_pa import quality
from monai_pa.io import find_scans
from monai_pa.scan import Scan

rng = np.random.default_rng(0)
get_segmenter = cache(monai_pa.Segmenter)


def scale_random_channel(pa: np.ndarray, gain: float) -> np.ndarray:
    return pa * np.where(np.arange(pa.shape[1]) == rng.integers(pa.shape[1]), gain, 1)[:, None, None]


def convert_to_decibels(pa: np.ndarray) -> np.ndarray:
    return 20 * np.log10(np.abs(pa) / np.abs(pa).max() + 1e-6)


PA_CORRUPTIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "clean": lambda pa: pa,
    "one wavelength zero": lambda pa: scale_random_channel(pa, 0),
    "one wavelength at 5 %": lambda pa: scale_random_channel(pa, 0.05),
    "decibels": convert_to_decibels,
    "decibels from 0 to 40": lambda pa: (convert_to_decibels(pa) + 40).clip(0),
    "log(1 + 1000 x)": lambda pa: np.log1p(1000 * np.abs(pa) / np.abs(pa).max()),
    "log(1 + 100 x)": lambda pa: np.log1p(100 * np.abs(pa) / np.abs(pa).max()),
    "offset of 10 %": lambda pa: pa + 0.1 * pa.max(),
    "clipped at 1 %": lambda pa: np.minimum(pa, np.quantile(pa, 0.99)),
    "scaled one by one": lambda pa: pa / pa.max(axis=(2, 3), keepdims=True),
    "noise": lambda pa: rng.random(pa.shape),
    "opposite order": lambda pa: pa[:, ::-1],
}


def is_flagged(scan: Scan) -> bool:
    scan = quality.flag_scan(scan)
    if scan.flags:
        return True
    segmenter = get_segmenter("unet_pa" if scan.us is None else "unet_paus")
    return bool(quality.find_mask_flags(scan, segmenter(scan), segmenter.label_map, predicted=True))


def crop_or_pad(us: np.ndarray, shape: tuple[int, int]) -> np.ndarray:
    us = us[:, : shape[0], : shape[1]]
    return np.pad(us, [(0, 0), (0, shape[0] - us.shape[1]), (0, shape[1] - us.shape[2])], "reflect")


def count_flagged_scans(directory: Path) -> dict[str, str]:
    scans = [monai_pa.load_scan(files, roles=("pa", "us")) for files in find_scans([directory])]
    results_by_corruption = {
        name: [is_flagged(replace(scan, pa=corrupt(scan.pa).astype(np.float32))) for scan in scans]
        for name, corrupt in PA_CORRUPTIONS.items()
    }
    us_scans = [scan for scan in scans if scan.us is not None]
    other_scans = us_scans[len(us_scans) // 2 :] + us_scans[: len(us_scans) // 2]
    results_by_corruption["another scan's US"] = [
        is_flagged(replace(scan, us=crop_or_pad(other.us, scan.shape)))
        for scan, other in zip(us_scans, other_scans, strict=True)
    ]
    results_by_corruption["US 3 mm too deep"] = [
        is_flagged(replace(scan, us=np.roll(scan.us, round(3 / scan.spacing_mm[0]), axis=1))) for scan in us_scans
    ]
    return {name: f"{sum(results)} of {len(results)}" for name, results in results_by_corruption.items()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directories", type=Path, nargs="+")
    counts = {directory.name: count_flagged_scans(directory) for directory in parser.parse_args().directories}
    print(pd.DataFrame(counts).to_string())
