"""Compare the shipped U-Nets' masks in bfloat16 and float32, on the built-in cohort's test scans and on real scans.

python benchmarks/precision.py PEOPLE

On a CPU without bfloat16 instructions, torch emulates the format, which is slow.
"""

import sys
from unittest.mock import patch

import numpy as np
from transfer import score_segmenter

import monai_pa
from monai_pa.datalists import open_datalist
from monai_pa.io import find_scans
from monai_pa.networks import architectures

if __name__ == "__main__":
    simulated_scans = [monai_pa.load_scan(case.files) for case in open_datalist().test]
    real_scans = [monai_pa.load_scan(files) for files in find_scans([sys.argv[1]]) if files.us]
    for name in ("unet_paus", "unet_pa", "unet_us"):
        with patch.object(architectures, "HAS_BFLOAT16", True):
            bfloat16_segmenter = monai_pa.Segmenter(name)
        with patch.object(architectures, "HAS_BFLOAT16", False):
            float32_segmenter = monai_pa.Segmenter(name)
        real_fraction, simulated_fraction = (
            np.mean([np.mean(bfloat16_segmenter(scan) != float32_segmenter(scan)) for scan in scans])
            for scans in (real_scans, simulated_scans)
        )
        bfloat16_dice, float32_dice = (
            score_segmenter(segmenter, simulated_scans) for segmenter in (bfloat16_segmenter, float32_segmenter)
        )
        differences = ", ".join(f"{key} {bfloat16_dice[key] - float32_dice[key]:+.4f}" for key in float32_dice)
        print(f"{name}: {real_fraction:.3%} of real pixels, {simulated_fraction:.3%} of simulated. Dice: {differences}")
