"""Train nnU-Net v2 (2-D) for a number of steps, and predict the test split.

Runs in a separate venv, so it imports nothing from monai_pa. ``training.py`` calls it as

    python peer_nnunet.py DATA OUT STEPS

DATA contains ``{training,test}/<id>.npz``, each with ``image`` (channel, x, depth) and ``label`` (x, depth), where
label 0 is the background class. Planning, preprocessing, augmentation, network, loss and optimiser are nnU-Net's
defaults. The polynomial schedule is shortened to end with the last step. Planning, preprocessing and prediction are
not counted as training time. Keep the machine otherwise idle until the first progress line is printed.
"""

import json
import os
import statistics
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import SimpleITK as sitk
import torch

DATASET = "Dataset001_Benchmark"
SPACING = (999.0, 1.0, 1.0)  # nnU-Net's convention for 2-D images
TIMED_STEP_COUNT = 11
CHECKPOINT_FRACTIONS = (1 / 8, 1 / 3)  # fractions of the schedule at which the learning curve is sampled


def write_raw_dataset(data_directory: Path, raw_directory: Path) -> None:
    case_paths = sorted((data_directory / "training").glob("*.npz"))
    for directory in ("imagesTr", "labelsTr"):
        (raw_directory / directory).mkdir(parents=True, exist_ok=True)
    max_label = 0
    for path in case_paths:
        case = np.load(path)
        planes = {f"imagesTr/{path.stem}_{index:04d}": plane for index, plane in enumerate(case["image"])}
        for name, plane in {**planes, f"labelsTr/{path.stem}": case["label"]}.items():
            image = sitk.GetImageFromArray(plane[None])
            image.SetSpacing(SPACING[::-1])
            sitk.WriteImage(image, raw_directory / f"{name}.mha")
        max_label = max(max_label, int(case["label"].max()))
    description = {
        "channel_names": {str(index): f"channel{index}" for index in range(len(planes))},
        "labels": {"background": 0, **{f"class{value}": value for value in range(1, max_label + 1)}},
        "numTraining": len(case_paths),
        "file_ending": ".mha",
    }
    (raw_directory / "dataset.json").write_text(json.dumps(description))


def prepare_trainer() -> Any:
    from nnunetv2.experiment_planning import plan_and_preprocess_api as api
    from nnunetv2.run.run_training import get_trainer_from_args

    extractor = api.DatasetFingerprintExtractor(1, num_processes=2)
    extractor.num_foreground_voxels_for_intensitystats = 1e6  # the default needs over 24 GB for 27 channels
    extractor.run()
    api.plan_experiment_dataset(1)
    api.preprocess_dataset(1, configurations=["2d"], num_processes=[2])
    os.environ.update(nnUNet_n_proc_DA="0")  # with two cores, an augmentation worker only slows the training
    trainer = get_trainer_from_args("1", "2d", "all", device=torch.device("cpu"))
    trainer.on_train_start()
    return trainer


def predict_test_split(trainer: Any, data_directory: Path, output_path: Path, *, use_mirroring: bool) -> None:
    from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor

    trainer.save_checkpoint(str(Path(trainer.output_folder) / "checkpoint_final.pth"))
    predictor = nnUNetPredictor(use_mirroring=use_mirroring, device=torch.device("cpu"), allow_tqdm=False)
    predictor.initialize_from_trained_model_folder(trainer.output_folder_base, ("all",))
    masks = {
        path.stem: predictor.predict_single_npy_array(np.load(path)["image"][:, None], {"spacing": SPACING})[0]
        for path in sorted((data_directory / "test").glob("*.npz"))
    }
    np.savez_compressed(output_path, **masks)


def run_training(
    trainer: Any, data_directory: Path, output_directory: Path, step_count: int, thread_count: int
) -> list[dict[str, Any]]:
    """Time is steps times the median of the first steps, which use all cores. Later steps use ``thread_count``."""
    step_times_s: list[float] = []
    records = []
    trainer.network.train()
    for step in range(1, step_count + 1):
        torch.set_num_threads((os.cpu_count() or 1) if step <= TIMED_STEP_COUNT else thread_count)
        trainer.lr_scheduler.step(trainer.num_epochs * (step - 1) / step_count)
        start_time = time.perf_counter()
        trainer.train_step(next(trainer.dataloader_train))
        step_times_s.append(time.perf_counter() - start_time)
        progress = {"seconds": step * statistics.median(step_times_s[:TIMED_STEP_COUNT]), "steps": step}
        if step % TIMED_STEP_COUNT == 0:
            print(f"step {step} of {step_count}: {progress['seconds']:.0f} s", flush=True)
        if step in [round(fraction * step_count) for fraction in CHECKPOINT_FRACTIONS]:
            records.append({"masks": f"step{step}.npz", **progress})
            predict_test_split(trainer, data_directory, output_directory / f"step{step}.npz", use_mirroring=False)
    for filename, use_mirroring in (("final.npz", False), ("final_mirrored.npz", True)):
        records.append({"masks": filename, **progress})
        predict_test_split(trainer, data_directory, output_directory / filename, use_mirroring=use_mirroring)
    return records


def main(data_directory: Path, output_directory: Path, step_count: int) -> None:
    thread_count = torch.get_num_threads()
    os.environ.update({f"nnUNet_{name}": str(output_directory / name) for name in ("raw", "preprocessed", "results")})
    write_raw_dataset(data_directory, output_directory / "raw" / DATASET)
    records = run_training(prepare_trainer(), data_directory, output_directory, step_count, thread_count)
    (output_directory / "records.json").write_text(json.dumps(records, indent=1))


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3]))
