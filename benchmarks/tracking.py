"""The identity accuracy of vessel tracking on simulated cuff series.

    python benchmarks/tracking.py --seeds 100:112 --model unet_paus

A row of vessels.csv is assigned to the true vessel with the largest overlap, if true vessels cover a third of it. True
vessels and track numbers are then matched one to one. A row is correct if it has the matched number, so an extra
fragment of a vessel is an error. A vessel keeps its number if every frame in which it is detected has a correct row.
"""

import argparse
from collections import Counter
from dataclasses import replace

import numpy as np
from scipy.optimize import linear_sum_assignment

from monai_pa.labels import ANATOMY, ARTERY, VEIN
from monai_pa.measurement import measure_scan
from monai_pa.scan import Scan
from monai_pa.simulation import simulate_cuff

DRIFTS_MM = (0.1, 0.4, 1.0)


def score_tracks(vessel_map: np.ndarray, true_map: np.ndarray) -> Counter:
    rows = []  # frame index, true vessel, track number
    for frame_index, (number_image, true_image) in enumerate(zip(vessel_map, true_map, strict=True)):
        for number in np.unique(number_image[number_image > 0]):
            overlap = true_image[number_image == number]
            if np.count_nonzero(overlap) > len(overlap) / 3:
                rows.append((frame_index, np.bincount(overlap[overlap > 0]).argmax(), number))
    frames, vessels, numbers = np.array(rows, int).reshape(-1, 3).T
    contingency = np.zeros((true_map.max() + 1, vessel_map.max() + true_map.max() + 1), int)
    np.add.at(contingency, (vessels, numbers), 1)
    is_correct = linear_sum_assignment(contingency, maximize=True)[1][vessels] == numbers
    is_stable = [
        {*frames[vessels == vessel]} == {*frames[(vessels == vessel) & is_correct]} for vessel in np.unique(vessels)
    ]
    return Counter(rows=len(rows), correct=int(is_correct.sum()), vessels=len(is_stable), stable=sum(is_stable))


def label_frames_independently(scan: Scan, mask: np.ndarray) -> np.ndarray:
    """Return the baseline vessel map, in which each frame is numbered from left to right."""
    vessel_maps = []
    for index in range(scan.frame_count):
        frame = replace(scan, pa=scan.pa[[index]], us=None, details={})
        vessel_maps.append(measure_scan(frame, mask[[index]], ANATOMY).vessel_map)
    return np.concatenate(vessel_maps)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", default="100:112", help="start:stop; the seed also selects the probe's drift")
    parser.add_argument("--frames", type=int, default=30)
    parser.add_argument("--model", help="also track the masks that this model predicts")
    arguments = parser.parse_args()
    if arguments.model:
        from monai_pa import Segmenter

        segmenter = Segmenter(arguments.model)
    totals: dict[str, Counter] = {}
    for seed in range(*map(int, arguments.seeds.split(":"))):
        cuff = simulate_cuff(arguments.frames, seed=seed, drift_mm=DRIFTS_MM[seed % len(DRIFTS_MM)])
        # With one value for all blood, touching vessels must be split.
        masks = {"reference": np.where(cuff.scan.label == VEIN, ARTERY, cuff.scan.label)}
        if arguments.model:
            masks["predicted"] = segmenter(cuff.scan)
        for name, mask in masks.items():
            vessel_maps = {
                "tracked": measure_scan(cuff.scan, mask, ANATOMY).vessel_map,
                "left to right": label_frames_independently(cuff.scan, mask),
            }
            for method, vessel_map in vessel_maps.items():
                totals.setdefault(f"{name}, {method}", Counter()).update(score_tracks(vessel_map, cuff.vessel_map))
    for name, total in totals.items():
        print(
            f"{name}: {total['stable']} of {total['vessels']} vessels keep their number, and "
            f"{total['correct'] / total['rows']:.1%} of {total['rows']} rows are correct"
        )


if __name__ == "__main__":
    main()
