"""Measure each command's time and peak memory on one scan, on 90, and on ten times each. Linux only.

python benchmarks/scale.py WORK
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from itertools import cycle
from pathlib import Path

import numpy as np

from monai_pa.datalists import open_datalist
from monai_pa.io import load_scan, save_scan
from monai_pa.paths import get_packaged_directory
from monai_pa.scan import Scan

ROLES = ("pa", "us", "label")


def create_study(directory: Path, scan_count: int, tiles: tuple[int, int] | None = None) -> Path:
    """Link the cohort's scans cyclically or, with ``tiles``, tile its first scan. Write a data list per split."""
    directory.mkdir()
    for index, case in zip(range(scan_count), cycle(open_datalist().cases)):
        if tiles:
            scan = load_scan(case.files)
            arrays = {role: np.tile(getattr(scan, role), tiles) for role in ROLES}
            save_scan(Scan("s0", **arrays, wavelengths_nm=scan.wavelengths_nm, spacing_mm=scan.spacing_mm), directory)
            continue
        for suffix in ("pa.json", *(f"{role}.nii.gz" for role in ROLES)):
            (directory / f"s{index}_{suffix}").symlink_to(case.files.pa.with_name(f"{case.id}_{suffix}"))
    cases = [{role: f"{directory.name}/s{index}_{role}.nii.gz" for role in ROLES} for index in range(scan_count)]
    for split in ("training", "test"):
        directory.with_name(f"{directory.name}_{split}.json").write_text(json.dumps({split: cases}))
    return directory


def profile_command(arguments: list[object], output_directory: Path) -> str:
    """Run Python with ``arguments``, delete ``output_directory``, and return the wall time and peak RSS as text."""

    start_time = time.perf_counter()
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen([sys.executable, *map(str, arguments)], stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        log.seek(0)
        assert status == 0, log.read().decode()
    elapsed_s = time.perf_counter() - start_time
    shutil.rmtree(output_directory, ignore_errors=True)
    return f"{elapsed_s:.1f} s, {usage.ru_maxrss / 2**20:.2f} GB"


def build_commands(study: Path, output: Path) -> dict[str, list[object]]:
    cli, config_directory = ["-m", "monai_pa"], get_packaged_directory("bundles") / "unet_paus/configs"
    training_list, test_list = (f"{study}_{split}.json" for split in ("training", "test"))

    def build_bundle_command(run_id: str, config_name: str, *options: object) -> list[object]:
        config_file = config_directory / f"{config_name}.json"
        return ["-m", "monai.bundle", "run", run_id, "--config_file", config_file, "--output_dir", output, *options]

    return {
        "segment": [*cli, "segment", study, "-o", output],
        "segment, monai.bundle": build_bundle_command("inference", "inference", "--dataset_dir", study),
        "segment, Python": ["-c", "import monai_pa, sys; monai_pa.segment(*sys.argv[1:])", study, output],
        "measure": [*cli, "measure", study, "-o", output],
        "datalist": [*cli, "datalist", study, "-o", output / "list.json"],
        "convert": [*cli, "convert", study, "-o", output],
        "train": [*cli, "train", "unet_paus", "--data", training_list, "-o", output, "--steps", 100],
        "train, monai.bundle": build_bundle_command("training", "train", "--data_list", training_list, "--steps", 100),
        "evaluate": [*cli, "evaluate", "--data", test_list, "--model", "unet_paus", "-o", output],
        "evaluate, monai.bundle": build_bundle_command("evaluating", "evaluate", "--data_list", test_list),
    }


def main(work_directory: Path, command_names: list[str] | None) -> None:
    with tempfile.TemporaryDirectory(dir=work_directory) as directory:
        root, output = Path(directory), Path(directory) / "out"
        sizes = {"1": (1,), "1 of 10x": (1, (2, 5)), "90": (90,), "900": (900,)}
        studies = {size: create_study(root / f"study{index}", *sizes[size]) for index, size in enumerate(sizes)}
        print("--help", profile_command(["-m", "monai_pa", "--help"], output))
        for suffix in ("zip", "onnx"):
            arguments = ["-m", "monai_pa", "export", "unet_paus", "-o", output / f"a.{suffix}"]
            print("export", suffix, profile_command(arguments, output))
        for name in command_names or build_commands(root, output):
            # Only the CLI runs on the largest study, because the other interfaces share its per-scan code.
            size_names = list(sizes)[: 3 if "," in name else 4]
            commands = {size: build_commands(studies[size], output)[name] for size in size_names}
            print(name, {size: profile_command(command, output) for size, command in commands.items()}, flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work_directory", metavar="work", type=Path)
    parser.add_argument("--only", nargs="*")
    options = parser.parse_args()
    main(options.work_directory, options.only)
