"""Compare delay-and-sum with PATATO's ReferenceBackprojection: 26 x 256 x 2030 samples onto 400 x 400 pixels.

    pip install patato          # preferably in a separate venv with monai-pa, since it installs JAX
    python benchmarks/reconstruction.py [SCAN_DIRECTORY ...]

Both get one simulated sweep. Each is run once untimed, so that compiling does not count. Our time includes the
filter; PATATO's back-projection is timed apart from its filter, and without its optional upsampling. PATATO rounds
each delay down to a sample, which is half a sample late on average, so our image is compared both as it is and
with that lag. Any iThera scan directories that are named are compared too. Both use the same speed of sound;
focus.py measures autofocus.
"""

import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import patato

from monai_pa.io import ReadOptions
from monai_pa.io.scanners.ithera import read_ithera
from monai_pa.reconstruction import Grid, delay_and_sum
from monai_pa.simulation.study import AcquisitionSettings, simulate_study

SIDE_PX, SIDE_MM, SPEED_M_S, LOW_PASS_HZ = 400, 40.0, 1520.0, 7.5e6


def time_call(function: Callable[[], Any], repeat_count: int) -> tuple[Any, float]:
    result, times = function(), []
    for _ in range(repeat_count):
        start = time.perf_counter()
        function()
        times.append(time.perf_counter() - start)
    return result, min(times)


def format_correlation(image: np.ndarray, reference: Any) -> str:
    reference = np.asarray(reference).reshape(image.shape)[:, ::-1]
    per_wavelength = [
        np.corrcoef(plane.ravel(), reference_plane.ravel())[0, 1]
        for plane, reference_plane in zip(image, reference, strict=True)
    ]
    return f"{np.corrcoef(image.ravel(), reference.ravel())[0, 1]:.4f} (worst wavelength {min(per_wavelength):.4f})"


def compare_with_patato(directory: Path, high_pass_hz: float | None, repeat_count: int) -> None:
    data = patato.PAData(patato.iTheraMSOT(str(directory)))[:1]
    is_normal_axis = np.ptp(data.get_scan_geometry(), axis=0) == 0
    preprocessor = patato.PreProcessor(1, 1, irf=False, lp_filter=LOW_PASS_HZ, hp_filter=high_pass_hz)
    back_projector = patato.ReferenceBackprojection(
        np.where(is_normal_axis, 1, SIDE_PX).tolist(), (~is_normal_axis * SIDE_MM / 1e3).tolist()
    )

    def run_filter() -> Any:
        result = preprocessor.run(data.get_time_series(), data)[0]
        np.asarray(result.raw_data)  # waits for JAX's asynchronous dispatch
        return result

    traces, filter_s = time_call(run_filter, repeat_count)
    reference, patato_s = time_call(
        lambda: np.asarray(back_projector.run(traces, data, SPEED_M_S)[0].raw_data), repeat_count
    )
    recording = read_ithera(next(directory.glob("*.msot")), ReadOptions(reconstruction="raw"))
    signals, probe = recording.pa.compute_mean(np.array([0])), recording.geometry.probe
    grid = Grid((SIDE_PX, SIDE_PX), (SIDE_MM / (SIDE_PX - 1),) * 2, (-SIDE_MM / 2,) * 2)
    settings = {"speed_m_s": SPEED_M_S, "band_hz": (high_pass_hz or 0, LOW_PASS_HZ), "output": "signed"}
    image, monai_pa_s = time_call(lambda: delay_and_sum(signals, probe, grid, **settings), repeat_count)
    delayed_image = delay_and_sum(signals, replace(probe, start_s=0.5 / probe.sampling_hz), grid, **settings)
    print(
        f"{directory.name}, {signals.shape}, high-pass {high_pass_hz}: "
        f"PATATO {patato_s:.2f} s + {filter_s:.2f} s filter, monai-pa {monai_pa_s:.3f} s, "
        f"{patato_s / monai_pa_s:.0f} times faster\n"
        f"  correlation: {format_correlation(image, reference)}; "
        f"with PATATO's half-sample lag {format_correlation(delayed_image, reference)}"
    )


def main() -> None:
    with tempfile.TemporaryDirectory() as temporary:
        compare_with_patato(
            simulate_study(Path(temporary) / "study", scans=1, session=AcquisitionSettings(sweeps=1)) / "Scan_1",
            None,
            2,
        )
    for directory in map(Path, sys.argv[1:]):
        for high_pass_hz in (None, 50e3):
            compare_with_patato(directory, high_pass_hz, 5)


if __name__ == "__main__":
    main()
