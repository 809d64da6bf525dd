"""Dice against training time: monai-pa, nnU-Net and MONAI's BasicUNet, with the same splits and metrics.

    python benchmarks/training.py WORK --nnunet-python NNUNET_VENV/bin/python --vessel-us DIRECTORY

It takes about an hour on two cores. Finished results are cached in WORK, so an interrupted run resumes.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import peer_basicunet
from training_plot import plot_dice_against_time

import monai_pa
from monai_pa.datalists import DataList, find_cases_in_directory, open_datalist, split_by_test_subjects, write_datalist
from monai_pa.io import write_nifti
from monai_pa.labels import LabelMap

BASICUNET_CHECKPOINTS_S = (30, 60)


@dataclass(frozen=True)
class Task:
    """A data set and its runs. ``seed_counts`` is keyed by monai-pa's training minutes, with None for the default."""

    directory: Path
    data: DataList
    modalities: tuple[str, ...]
    background: str
    target_classes: tuple[str, ...]
    nnunet_steps: int
    seed_counts: dict[float | None, int]

    @property
    def nnunet_to_class_index(self) -> np.ndarray:
        """The monai-pa class index for each nnU-Net class index. nnU-Net requires the background at index 0."""
        classes = self.data.label_map.classes
        return np.array(sorted(range(len(classes)), key=lambda index: classes[index] != self.background), np.uint8)

    def compute_scores(self, name: str, **source: Path) -> dict[str, float]:
        evaluation = monai_pa.evaluate(self.data.path, self.directory / "scores" / name, **source)
        dice_by_class = evaluation.summary.set_index("class")["dice"]
        return {"mean": evaluation.mean_dice, **dice_by_class[list(self.target_classes)]}

    def score_masks(self, name: str, masks: dict[str, np.ndarray]) -> dict[str, float]:
        directory = self.directory / "masks" / name
        for case in self.data.test:
            mask = self.data.label_map.to_values(masks[case.id])[None]
            write_nifti(directory / f"{case.id}_seg.nii.gz", mask, self.data.load(case)[0])
        return self.compute_scores(name, predictions=directory)


def create_task(work_directory: Path, vessel_us: Path | None) -> Task:
    """Create the task for ``vessel_us``, or else the simulated cohort. nnU-Net needs almost an hour for either."""
    if not vessel_us:
        seed_counts = {0.25: 3, None: 3}
        return Task(
            work_directory / "simulated", open_datalist(), ("pa", "us"), "tissue", ("blood",), 2176, seed_counts
        )
    cases = find_cases_in_directory(vessel_us)
    test_cases = tuple(case for case in cases if int(case.id[1:]) % 5 == 0)
    data = DataList(
        work_directory / "vessel-us/datalist.json",
        training=tuple(case for case in cases if case not in test_cases),
        label_map=LabelMap({0: "other", 1: "nerve", 2: "vessel"}),
        read_options={"spacing": 0.156},
    )
    data = replace(split_by_test_subjects(data, (), 0), test=test_cases)
    write_datalist(data)
    return Task(data.path.parent, data, ("us",), "other", ("vessel", "nerve"), 750, {0.25: 3, 0.5: 3, 1: 3})


def run_monai_pa(task: Task) -> Iterator[dict]:
    """Train through the command line, so that ``wall_seconds`` includes imports, loading and saving.

    ``peak_gb`` is an upper bound, because Linux initialises a child's peak RSS to the size of its parent.
    """
    command = [Path(sys.executable).with_name("monai-pa"), "train", f"unet_{''.join(task.modalities)}"]
    for minutes, seed_count in task.seed_counts.items():
        length_options = ["--minutes", str(minutes)] if minutes else []
        for seed in range(seed_count):
            name = f"ours_{minutes or 'default'}_{seed}"
            bundle, usage_path = task.directory / name, task.directory / f"{name}.usage"
            if not usage_path.exists():
                options = ["--data", task.data.path, "-o", bundle, "--seed", str(seed), *length_options]
                start_time = time.perf_counter()
                _, status, resources = os.wait4(subprocess.Popen([*command, *options]).pid, 0)
                assert status == 0
                usage = {"wall_seconds": time.perf_counter() - start_time, "peak_gb": resources.ru_maxrss / 1e6}
                usage_path.write_text(json.dumps(usage))
            metadata = json.loads((bundle / "configs/metadata.json").read_bytes())["monai_pa"]["training"]
            yield {
                "method": "monai-pa",
                "run": " ".join(length_options) or "default",
                "seconds": metadata["seconds"],
                "steps": metadata["steps_done"],
                **json.loads(usage_path.read_text()),
                **task.compute_scores(name, model=bundle),
            }


def run_basicunet(task: Task) -> Iterator[dict]:
    for seconds, steps, masks in peer_basicunet.train_basicunet(task.data, task.modalities, BASICUNET_CHECKPOINTS_S):
        run = {"run": f"{seconds:.0f} s", "seconds": seconds, "steps": steps}
        yield {"method": "BasicUNet", **run, **task.score_masks(f"basicunet_{steps}", masks)}


def train_nnunet(task: Task, python: Path) -> Path:
    array_directory, output_directory = task.directory / "arrays", task.directory.resolve() / "nnunet"
    if not (output_directory / "records.json").exists():
        for split in ("training", "test"):
            (array_directory / split).mkdir(parents=True, exist_ok=True)
            for case in getattr(task.data, split):
                scan, label = task.data.load(case, task.modalities)
                image = np.concatenate([getattr(scan, name).reshape(-1, *scan.shape) for name in task.modalities])
                label = np.argsort(task.nnunet_to_class_index).astype(np.uint8)[label[0]]
                np.savez(array_directory / split / f"{case.id}.npz", image=image.transpose(0, 2, 1), label=label.T)
        script = Path(__file__).with_name("peer_nnunet.py")
        subprocess.run([python, script, array_directory, output_directory, str(task.nnunet_steps)], check=True)
    return output_directory


def run_nnunet(task: Task, python: Path) -> Iterator[dict]:
    output_directory = train_nnunet(task, python)
    for record in json.loads((output_directory / "records.json").read_text()):
        masks = {
            name: task.nnunet_to_class_index[mask.T]
            for name, mask in np.load(output_directory / record["masks"]).items()
        }
        name = Path(record.pop("masks")).stem
        yield {"method": "nnU-Net", "run": name, **record, **task.score_masks(f"nnunet_{name}", masks)}


def load_or_run(path: Path, run: Callable[[], Iterator[dict]]) -> pd.DataFrame:
    if not path.exists():
        pd.DataFrame(run()).to_csv(path, index=False)
    return pd.read_csv(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path)
    parser.add_argument("--nnunet-python", type=Path, help="without it, nnU-Net is skipped")
    parser.add_argument("--vessel-us", type=Path, help="without it, the simulated cohort is used")
    arguments = parser.parse_args()
    task = create_task(arguments.work, arguments.vessel_us)
    task.directory.mkdir(parents=True, exist_ok=True)
    runs = {"nnunet": partial(run_nnunet, task, arguments.nnunet_python)} if arguments.nnunet_python else {}
    runs |= {"ours": partial(run_monai_pa, task), "basicunet": partial(run_basicunet, task)}
    table = pd.concat(load_or_run(task.directory / f"{name}.csv", run) for name, run in runs.items())
    print(table.groupby(["method", "run"], sort=False).agg(["mean", "min", "max"]).round(3).to_string())
    plot_dice_against_time(table, task.target_classes, task.directory / "dice-against-time")


if __name__ == "__main__":
    main()
