"""Measure the errors of skin detection and US offset estimation on simulated scans with a known US offset.

python benchmarks/us_offset.py [--scans 60] [--seed 0]
"""

import argparse
import itertools

import numpy as np

from monai_pa.reconstruction import Grid, resample_images
from monai_pa.reconstruction.alignment import estimate_us_offset, find_skin
from monai_pa.simulation import SITES, Scanner, Subject, sample_anatomy, simulate_scan


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scans", type=int, default=60)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    rng = np.random.default_rng(arguments.seed)
    skin_errors, offset_errors = [], []
    configurations = itertools.cycle(itertools.product(SITES.values(), ("envelope", "signed", "nonnegative")))
    for site, signal_kind in itertools.islice(configurations, arguments.scans):
        scanner = Scanner(shape=(160, 256), membrane_depth_mm=(6, 12), reconstruction=signal_kind, misregistration_mm=0)
        anatomy, grid = sample_anatomy(rng, Subject.from_rng(rng), site, scanner), scanner.make_grid()
        scan = simulate_scan(rng, "", anatomy, scanner)
        offset_mm, us_grid = rng.uniform(-3, 3), Grid.from_pixel_size(grid.field_mm, 40 / 210)
        us = resample_images(scan.us[0], grid.shift_depth(offset_mm), us_grid)
        skin = find_skin(scan.pa[0], grid)
        estimate_mm = estimate_us_offset(skin, us, us_grid) if skin else None
        skin_errors.append(skin.median_depth_mm - np.median(anatomy.skin_mm) if skin else np.inf)
        offset_errors.append(np.inf if estimate_mm is None else estimate_mm - offset_mm)
    for name, errors, tolerance_mm in (("skin depth", skin_errors, 0.5), ("US offset", offset_errors, 0.3)):
        abs_errors = np.abs(errors)
        print(
            f"{name}: median error {np.median(abs_errors):.2f} mm; of {len(abs_errors)}, "
            f"{(abs_errors <= tolerance_mm).sum()} within {tolerance_mm} mm, {np.isinf(abs_errors).sum()} not found; "
            f"worst found {abs_errors[np.isfinite(abs_errors)].max():.2f} mm"
        )


if __name__ == "__main__":
    main()
