"""Measure the CPU time of ``segment`` on a study of 200 scans: at first, with nothing to do, and with one new scan.

python benchmarks/incremental.py WORK
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import cycle
from pathlib import Path

import monai_pa
from monai_pa.datalists import open_datalist
from monai_pa.io import load_scan, save_scan
from monai_pa.paths import get_packaged_directory

SCAN_COUNT = 200


def measure_cpu_seconds(function: Callable[[], object]) -> float:
    """Return the user and system time that ``function`` takes, with that of its child processes."""
    start = sum(os.times()[:4])
    function()
    return sum(os.times()[:4]) - start


def run_python(*arguments: object) -> None:
    subprocess.run([sys.executable, *map(str, arguments)], check=True, capture_output=True)


def main(work_directory: Path) -> None:
    with tempfile.TemporaryDirectory(dir=work_directory) as directory:
        inputs, output = Path(directory, "scans"), Path(directory, "results")
        cases = enumerate(cycle(open_datalist().cases))

        def add_scan() -> None:
            index, case = next(cases)
            scan = load_scan(case.files)
            save_scan(replace(scan, id=f"s{index}", pa=scan.pa * (1 + index), label=None), inputs)

        for _ in range(SCAN_COUNT):
            add_scan()
        config_file = get_packaged_directory("bundles") / "unet_paus/configs/inference.json"
        bundle_options = ["--config_file", config_file, "--dataset_dir", inputs, "--output_dir", output]
        commands = {
            "monai_pa.segment": partial(monai_pa.segment, inputs, output),
            "monai-pa segment": partial(run_python, "-m", "monai_pa", "segment", inputs, "-o", output),
            "monai.bundle": partial(run_python, "-m", "monai.bundle", "run", "inference", *bundle_options),
        }
        print(f"import monai: {measure_cpu_seconds(partial(run_python, '-c', 'import monai')):.1f} s")
        for name, command in commands.items():
            shutil.rmtree(output, ignore_errors=True)
            first_s, unchanged_s = measure_cpu_seconds(command), measure_cpu_seconds(command)
            add_scan()
            added_s = measure_cpu_seconds(command)
            print(f"{name}: first run {first_s:.1f} s, nothing to do {unchanged_s:.1f} s, one new scan {added_s:.1f} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work_directory", metavar="work", type=Path)
    main(parser.parse_args().work_directory)
