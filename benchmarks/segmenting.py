"""Time segmentation through each interface against the peers, and the Learn button, fine-tuning and a rerun.

    python benchmarks/segmenting.py WORK --nnunet-python NNUNET_VENV/bin/python

It takes about ten minutes. If ``training.py`` has filled WORK from vessel-us, those models are timed too.
"""

import argparse
import gzip
import math
import shutil
import statistics
import subprocess
import sys
import tempfile
import timeit
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from monai.bundle import ConfigParser
from monai.networks.nets import BasicUNet
from training import create_task, train_nnunet

import monai_pa
from monai_pa.bundle import get_size_entries, load_packaged_config, nest_config
from monai_pa.datalists import open_datalist, write_datalist
from monai_pa.io import write_nifti
from monai_pa.paths import get_packaged_directory
from monai_pa.workflows.label import open_session
from monai_pa.workflows.learn import learn_from_labels

MODEL = "unet_paus"
STUDY_SCAN_COUNT, SERIES_FRAME_COUNT = 101, 160
CLI_EXECUTABLE = Path(sys.executable).with_name("monai-pa")
BUNDLE_COMMAND = (sys.executable, "-m", "monai.bundle", "run", "--config_file")
CONFIG_DIRECTORY = get_packaged_directory("bundles") / MODEL / "configs"


def measure_median_s(function: Callable[[], object], repeat_count: int) -> float:
    return statistics.median(timeit.repeat(function, number=1, repeat=repeat_count))


def run_command(*command: object) -> str:
    return subprocess.run([str(part) for part in command], check=True, capture_output=True, text=True).stdout


def build_paper_unet(segmenter: monai_pa.Segmenter, channel_count: int) -> torch.nn.Module:
    config = load_packaged_config(MODEL, "train", paper=True) | get_size_entries(segmenter.model)
    return ConfigParser(nest_config(config | {"input_channels": channel_count})).get_parsed_content("network_def")


@torch.inference_mode()
def time_forward_pass(network: torch.nn.Module, shape: tuple[int, ...]) -> float:
    """Return the median seconds of five passes, after a first one, on a (channel, depth, x) image."""
    run_network = partial(network.eval(), torch.randn(1, *shape))
    run_network()
    return measure_median_s(run_network, 5)


def time_peers(
    segmenter: monai_pa.Segmenter, scan: monai_pa.Scan, task_directory: Path, nnunet_python: Path | None
) -> dict[str, float]:
    """Return seconds per peer. The two plain networks are timed on the forward pass only."""
    channel_count = sum(image[0].size for image in (scan.pa, scan.us) if image is not None) // math.prod(scan.shape)
    networks = {
        "the paper's U-Net": build_paper_unet(segmenter, channel_count),
        "BasicUNet": BasicUNet(2, channel_count, len(segmenter.model.classes)),
    }
    times_s = {name: time_forward_pass(network, (channel_count, *scan.shape)) for name, network in networks.items()}
    if nnunet_python:
        model, case = next(task_directory.glob("nnunet/results/*/*")), min(task_directory.glob("arrays/test/*.npz"))
        stdout = run_command(nnunet_python, Path(__file__).with_name("peer_nnunet_speed.py"), model, case)
        times_s["nnU-Net without mirroring"] = float(stdout.split()[-1])
    return times_s


def print_timing(name: str, seconds: float, peer_times_s: dict[str, float]) -> None:
    ratios = [f"{peer} {peer_s / seconds:.1f} times ({1e3 * peer_s:.0f} ms)" for peer, peer_s in peer_times_s.items()]
    print(f"{name}: {1e3 * seconds:.1f} ms; {', '.join(ratios)}", flush=True)


def time_in_memory(scans: list[monai_pa.Scan], segmenter: monai_pa.Segmenter) -> float:
    return statistics.median(measure_median_s(partial(segmenter, scan), 9) for scan in scans)


def copy_cohort_scans(root: Path, scan_count: int) -> Path:
    """Return a new directory with the first ``scan_count`` scans of the built-in cohort, as uncompressed .nii."""
    (directory := root / str(scan_count)).mkdir()
    for case in open_datalist().cases[:scan_count]:
        for path in (case.files.pa, case.files.us):
            (directory / path.stem).write_bytes(gzip.decompress(path.read_bytes()))
        shutil.copy(case.files.pa.with_name(f"{case.id}_pa.json"), directory)
    return directory


def write_scan_files(scan: monai_pa.Scan, directory: Path, sidecar: Path) -> Path:
    for role in ("pa", "us"):
        write_nifti(directory / f"a_{role}.nii", getattr(scan, role), scan)
    shutil.copy(sidecar, directory / "a_pa.json")
    return directory


def benchmark_interfaces(root: Path, series: monai_pa.Scan, time_reference: Callable[[], float]) -> None:
    single_scan, study = (copy_cohort_scans(root, scan_count) for scan_count in (1, STUDY_SCAN_COUNT))
    bundle_command = (*BUNDLE_COMMAND, CONFIG_DIRECTORY / "inference.json")
    interfaces = {
        "Python": lambda inputs, output, masks_only: monai_pa.segment(inputs, output, masks_only=masks_only),
        "monai-pa": lambda inputs, output, masks_only: run_command(
            CLI_EXECUTABLE, "segment", inputs, "-o", output, *(["--masks-only"] if masks_only else [])
        ),
        "monai.bundle": lambda inputs, output, masks_only: run_command(
            *bundle_command, "--dataset_dir", inputs, "--output_dir", output, "--masks_only", masks_only
        ),
    }

    def time_interface(name: str, inputs: Path, masks_only: bool) -> float:
        with tempfile.TemporaryDirectory(dir=root) as output_root:
            return measure_median_s(lambda: interfaces[name](inputs, tempfile.mkdtemp(dir=output_root), masks_only), 2)

    print(f"import monai: {measure_median_s(partial(run_command, sys.executable, '-c', 'import monai'), 3):.1f} s")
    for name in interfaces:
        for masks_only, mode in ((True, "masks only"), (False, "with tables and report")):
            single_s = time_interface(name, single_scan, masks_only)
            marginal_s = (time_interface(name, study, masks_only) - single_s) / (STUDY_SCAN_COUNT - 1)
            peer_times_s = {"the paper's U-Net": time_reference()}
            print_timing(f"{name}, {mode}: one scan {single_s:.2f} s, and each further one", marginal_s, peer_times_s)
    sidecar = next(single_scan.glob("*.json"))
    series_s = time_interface("Python", write_scan_files(series, root / "series", sidecar), True)
    print_timing("A series from its file, masks only, each frame", series_s / series.frame_count, peer_times_s)
    large_scan = replace(series, pa=np.tile(series.pa[:1], (2, 5)), us=np.tile(series.us[:1], (2, 5)))
    large_scan_s = time_interface("Python", write_scan_files(large_scan, root / "large", sidecar), False)
    print(f"Ten times the pixels, with the report: {large_scan_s:.2f} s")


def benchmark_learning(root: Path) -> None:
    """Time the Learn button, from five labels until all twenty scans have new masks."""
    monai_pa.segment(copy_cohort_scans(root, 20), output_directory := root / "study")
    for case in open_datalist().cases[:5]:
        shutil.copy(case.files.label, output_directory)
    with open_session(output_directory) as session:
        times_s = [measure_median_s(partial(learn_from_labels, session), 1) for _ in range(2)]
    print("Learn, twice:", *(f"{seconds:.1f} s" for seconds in times_s), flush=True)


def benchmark_commands(root: Path, time_reference: Callable[[], float]) -> None:
    """Time fine-tuning on five labels, and the commands that have nothing to compute."""
    data, study = open_datalist(), copy_cohort_scans(root, 19)
    write_datalist(data := replace(data, path=root / "five.json", training=data.training[:5], validation=(), test=()))
    options = ("--data", data.path, "--from", MODEL, "-o", root / "model")
    seconds = measure_median_s(partial(run_command, CLI_EXECUTABLE, "train", MODEL, *options), 1)
    print(f"Fine-tuning on five labels: {seconds:.1f} s, or {seconds / time_reference():.0f} forward passes")
    monai_pa.segment(study, root / "rerun")
    for arguments in (("--help",), ("--version",), ("segment", study, "-o", root / "rerun")):
        print(f"{arguments[0]}: {measure_median_s(partial(run_command, CLI_EXECUTABLE, *arguments), 3):.2f} s")


def main(work_directory: Path, nnunet_python: Path | None) -> None:
    if (us_directory := work_directory / "vessel-us").is_dir():
        datalist, segmenter = (
            open_datalist(us_directory / "datalist.json"),
            monai_pa.Segmenter(us_directory / "ours_1_0"),
        )
        scan = datalist.load(min(datalist.test, key=lambda case: case.id))[0]
        seconds = time_in_memory([scan], segmenter)
        print_timing(f"Real US, {scan.shape}", seconds, time_peers(segmenter, scan, us_directory, nnunet_python))

    task = create_task(work_directory / "untrained", None)
    scans = [task.data.load(case)[0] for case in task.data.test]
    if nnunet_python:  # one step suffices, because nnU-Net's speed depends on its plan and not on its weights
        subset = replace(task.data, training=task.data.training[::10], test=task.data.test[:1])
        train_nnunet(replace(task, data=subset, nnunet_steps=1), nnunet_python)
    segmenter = monai_pa.Segmenter(MODEL)
    peer_times_s = time_peers(segmenter, scans[0], task.directory, nnunet_python)
    print_timing("One scan in memory", time_in_memory(scans, segmenter), peer_times_s)
    anatomy_segmenter = monai_pa.Segmenter(MODEL, classes="anatomy")
    print_timing("The same with fat and muscle", time_in_memory(scans, anatomy_segmenter), peer_times_s)
    frames = [scans[index % len(scans)] for index in range(SERIES_FRAME_COUNT)]
    arrays = {role: np.concatenate([getattr(frame, role) for frame in frames]) for role in ("pa", "us")}
    series = replace(scans[0], **arrays, label=None)
    frame_s = measure_median_s(partial(segmenter, series), 5) / SERIES_FRAME_COUNT
    print_timing("A series in memory, each frame", frame_s, peer_times_s)
    # A virtual machine's speed drifts, so the reference is timed again beside each of the long measurements.
    shape = (scans[0].pa.shape[1] + 1, *scans[0].shape)
    time_reference = partial(time_forward_pass, build_paper_unet(segmenter, shape[0]), shape)
    with tempfile.TemporaryDirectory(dir=work_directory) as directory:
        benchmark_interfaces(Path(directory), series, time_reference)
        benchmark_learning(Path(directory))
        benchmark_commands(Path(directory), time_reference)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work_directory", metavar="work", type=Path)
    parser.add_argument("--nnunet-python", type=Path)
    arguments = parser.parse_args()
    main(arguments.work_directory, arguments.nnunet_python)
