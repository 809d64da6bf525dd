"""Compare the shipped U-Nets, without fine-tuning, with their targets on real and simulated scans.

python benchmarks/people.py REAL WORK

REAL is the directory that CONTRIBUTING.md describes. Only images that are held out from training are scored.
"""

import argparse
import logging
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from landmarks import score_landmarks
from transfer import SCANNERS, UNETS, ensure_cohort, load_test_scans, print_table, score_segmenter, select_wavelengths

import monai_pa
from monai_pa import labels
from monai_pa.evaluation.metrics import MIN_OVERLAP_FRACTION
from monai_pa.simulation import SITES, Optics, Scanner, Subject, sample_anatomy, simulate_scan
from tools.pretraining.real_images import VESSEL_VALUE, find_image_paths, is_held_out

MAX_DARK_SKIN_ITA_DEGREES = 10  # brown and dark skin in the classification of Del Bino et al.
WRIST_COUNT = 27
# (mean Dice, blood Dice) on each of SCANNERS for the weights of release 0.2.0, which were trained on simulation only.
BASELINE_DICE = {
    "unet_paus": [(0.936, 0.891), (0.956, 0.926), (0.948, 0.900)],
    "unet_pa": [(0.925, 0.847), (0.931, 0.883), (0.837, 0.862)],
    "unet_us": [(0.918, 0.713), (0.920, 0.724), (0.921, 0.693)],
}


class TargetResult(NamedTuple):
    metric: str
    target: str
    measured: str
    is_met: bool


@dataclass(frozen=True)
class LandmarkSummary:
    detections: list[bool]
    false_blood_mm2: float
    median_muscle_error_mm: float
    p90_muscle_error_mm: float

    @classmethod
    def from_table(cls, table: pd.DataFrame) -> LandmarkSummary:
        errors_mm = table["muscle_errors_mm"].sum()  # the sum of a column of lists concatenates them
        false_blood_mm2 = table["false_blood_mm2"].mean()
        return cls(table["detections"].sum(), false_blood_mm2, np.median(errors_mm), np.quantile(errors_mm, 0.9))

    def __str__(self) -> str:
        return f"{format_count(self.detections)}, {self.false_blood_mm2:.1f} mm2, {self.median_muscle_error_mm:.2f} mm"


def format_count(detections: list[bool]) -> str:
    return f"{sum(detections)} of {len(detections)}"


@cache
def load_segmenter(name: str) -> monai_pa.Segmenter:
    return monai_pa.Segmenter(name, classes="anatomy")


def find_held_out_paths(real_directory: Path, dataset: str) -> dict[str, Path]:
    paths = find_image_paths(real_directory, dataset)
    return {image_id: path for image_id, path in paths.items() if is_held_out(dataset, image_id)}


def evaluate_real_pa(real_directory: Path) -> list[TargetResult]:
    landmarks = pd.read_csv(real_directory / "people/landmarks.csv")
    cases = pd.read_csv(real_directory / "people/cases.csv", index_col="id")
    rows = {}
    for scan_id, path in find_held_out_paths(real_directory, "people").items():
        scan = monai_pa.load_scan(path)
        prediction = load_segmenter("unet_pa" if scan.us is None else "unet_paus").predict(scan)
        has_dark_skin = cases.loc[scan_id, "ita_degrees"] < MAX_DARK_SKIN_ITA_DEGREES
        rows[scan_id] = score_landmarks(scan, prediction.mask[0], landmarks[landmarks["id"] == scan_id])
        rows[scan_id] |= {"flags": prediction.flags, "has_dark_skin": has_dark_skin}
    table = pd.DataFrame.from_dict(rows, orient="index")
    rounded_errors_mm = [np.round(errors_mm, 2) for errors_mm in table["muscle_errors_mm"]]
    print(table.assign(muscle_errors_mm=rounded_errors_mm).round(2).to_string())

    overall = LandmarkSummary.from_table(table)
    dark, light = (LandmarkSummary.from_table(table[table["has_dark_skin"] == is_dark]) for is_dark in (True, False))
    is_dark_no_worse = (
        np.mean(dark.detections) >= np.mean(light.detections)
        and dark.false_blood_mm2 <= light.false_blood_mm2
        and dark.median_muscle_error_mm <= light.median_muscle_error_mm
    )
    detections, false_blood_mm2 = overall.detections, overall.false_blood_mm2
    skin_error_mm = table["skin_error_mm"].max()
    return [
        TargetResult("real: marked vessels detected", "9 of 10", format_count(detections), np.mean(detections) >= 0.9),
        TargetResult("real: false-positive blood, mm2 per scan", "2", f"{false_blood_mm2:.1f}", false_blood_mm2 <= 2),
        TargetResult(
            "real: muscle boundary error, median and 90th percentile, mm",
            "0.25, 0.6",
            f"{overall.median_muscle_error_mm:.2f}, {overall.p90_muscle_error_mm:.2f}",
            overall.median_muscle_error_mm <= 0.25 and overall.p90_muscle_error_mm <= 0.6,
        ),
        TargetResult("real: the above by skin tone", "dark no worse", f"dark {dark}; light {light}", is_dark_no_worse),
        TargetResult("real: skin line error, worst scan, mm", "0.2", f"{skin_error_mm:.2f}", skin_error_mm <= 0.2),
    ]


def evaluate_real_us(real_directory: Path) -> TargetResult:
    """Average Dice over the images that contain a vessel, as `monai-pa evaluate` does."""
    dice_scores = []
    for path in find_held_out_paths(real_directory, "vessel-us").values():
        scan = monai_pa.load_scan(path, roles=("us", "label"))
        predicted, reference = load_segmenter("unet_us")(scan) == labels.ARTERY, scan.label == VESSEL_VALUE
        if reference.any():
            dice_scores.append(2 * (predicted & reference).sum() / (predicted.sum() + reference.sum()))
    dice = np.mean(dice_scores)
    return TargetResult(f"real: vessel-us, Dice on {len(dice_scores)} images", "0.75", f"{dice:.2f}", dice >= 0.75)


def evaluate_simulated_wrists() -> TargetResult:
    """Simulate wrists in a water bath with the detector arc and delay-and-sum, because no real scans are available."""
    scanner = Scanner(
        shape=(400, 500),
        pixel_mm=0.05,
        wavelengths_nm=(800.0,),
        membrane_depth_mm=(2, 7),
        membrane_mm=(0, 0),
        gel_mm=(0, 0),
        reconstruction="signed",
        band_hz=(0.05e6, 7e6),
        optics=Optics(h2o_fraction=1.0),
    )
    site = replace(SITES["forearm"], sag_mm=(6.0, 14.0), coupling_loss_probability=0.0)
    detections = []
    for rng in np.random.default_rng(2).spawn(WRIST_COUNT):
        anatomy = sample_anatomy(rng, Subject.from_rng(rng), site, scanner)
        mask = load_segmenter("unet_pa")(replace(simulate_scan(rng, "wrist", anatomy, scanner), us=None))[0]
        roi, radius = anatomy.vessels[0].outline.compute_radius_map(scanner.make_grid())
        detections.append(np.mean(mask[roi][radius <= 1] == labels.ARTERY) >= MIN_OVERLAP_FRACTION)
    metric = "simulated wrists in a water bath: radial artery detected"
    return TargetResult(metric, "8 of 9", format_count(detections), np.mean(detections) >= 8 / 9)


def evaluate_second_simulator(work_directory: Path) -> list[TargetResult]:
    scans = {scanner: load_test_scans(ensure_cohort(work_directory, scanner)) for scanner in SCANNERS}
    segmenters = {name: monai_pa.Segmenter(name) for name in UNETS}
    dice = {
        (name, scanner): score_segmenter(segmenters[name], scans[scanner]) for name in UNETS for scanner in SCANNERS
    }
    changes = {
        (name, scanner): {"mean": dice[name, scanner]["mean"] - mean, "blood": dice[name, scanner]["blood"] - blood}
        for name in UNETS
        for scanner, (mean, blood) in zip(SCANNERS, BASELINE_DICE[name], strict=True)
    }
    print_table("Change in Dice on the second simulator", changes)
    results = []
    for subset_nm, max_drop in (((750, 850), 0.02), ((800,), 0.04)):
        subset_scans = [select_wavelengths(scan, np.isin(scan.wavelengths_nm, subset_nm)) for scan in scans["tidy"]]
        drop = max(
            dice[name, "tidy"]["blood"] - score_segmenter(segmenters[name], subset_scans)["blood"] for name in UNETS[:2]
        )
        metric = f"simulated: drop in blood Dice with only {' and '.join(map(str, subset_nm))} nm"
        results.append(TargetResult(metric, str(max_drop), f"{drop:.3f}", drop <= max_drop))
    drop = -pd.DataFrame(changes).min(axis=None)
    metric = "second simulator: largest drop in mean or blood Dice"
    return [*results, TargetResult(metric, "0.01", f"{drop:.3f}", drop <= 0.01)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("real", type=Path)
    parser.add_argument("work", type=Path)
    arguments = parser.parse_args()
    logging.getLogger("monai_pa").setLevel(logging.ERROR)
    results = [
        *evaluate_real_pa(arguments.real),
        evaluate_real_us(arguments.real),
        evaluate_simulated_wrists(),
        *evaluate_second_simulator(arguments.work),
    ]
    print("\nThe landmarks of the real PA scans are model-labelled.")
    print(pd.DataFrame(results).to_string(index=False))
