"""Tracking of vessels through a series, and frame times."""

from dataclasses import replace

import numpy as np
import pytest

from monai_pa import labels
from monai_pa.errors import InputError
from monai_pa.labels import ANATOMY
from monai_pa.measurement import measure_scan
from monai_pa.scan import Scan
from monai_pa.simulation import Scanner, simulate_cuff

ROWS, COLUMNS = np.mgrid[:60, :200]


def make_disc(row, column, radius):
    return np.hypot(ROWS - row, COLUMNS - column) <= radius


def make_series(*frames, **details):
    """Return a scan with 0.1 mm pixels. Each of ``frames`` is a list of vessel masks."""
    mask = np.array([np.where(np.any([ROWS < 0, *masks], axis=0), labels.ARTERY, labels.TISSUE) for masks in frames])
    return Scan("arm", label=mask, spacing_mm=(0.1, 0.1), details=details)


def measure_label(scan):
    return measure_scan(scan, scan.label, ANATOMY)


def list_vessel_numbers(result):
    """Return each frame's vessel numbers, from left to right."""
    rows = sorted(result.vessels, key=lambda row: row["x_px"])
    return [[row["vessel"] for row in rows if row["frame"] == frame] for frame in range(len(result.scans))]


def test_drift_equal_to_vessel_spacing_is_tracked():
    frames = [
        [make_disc(30 + index, x + 15 * index, 4) for x in (20, 35, 50)] + [make_disc(12 + index, 90 + 15 * index, 6)]
        for index in range(5)
    ]
    assert list_vessel_numbers(measure_label(make_series(*frames))) == [[1, 2, 3, 4]] * 5


def test_collapsed_vessel_keeps_its_number_after_probe_drift():
    frames = [[make_disc(30, 60 + 8 * index, 6)] for index in range(8)]
    for index in (0, 1, 7):
        frames[index].append(make_disc(25, 30 + 8 * index, 5))
    frames[4].append(make_disc(50, 10, 3))  # a false positive, which must get a new number
    assert list_vessel_numbers(measure_label(make_series(*frames))) == [
        [1, 2],
        [1, 2],
        [2],
        [2],
        [3, 2],
        [2],
        [2],
        [1, 2],
    ]


def test_tracks_survive_empty_frames_and_distant_vessel_gets_new_number():
    pair = [make_disc(30, 40, 5), make_disc(20, 70, 4)]
    scan = make_series([], pair, [], pair, [make_disc(45, 170, 5)])
    assert list_vessel_numbers(measure_label(scan)) == [[], [1, 2], [], [1, 2], [3]]


@pytest.mark.parametrize("outlier", [0, 2])
def test_vessels_merged_in_one_frame_are_split(outlier):
    pair = [make_disc(30, 50, 8), make_disc(30, 68, 7)]
    frames = [pair] * 5
    frames[outlier] = [((ROWS - 30) / 9) ** 2 + ((COLUMNS - 58.5) / 17) ** 2 <= 1]
    result = measure_label(make_series(*frames))
    assert list_vessel_numbers(result) == [[1, 2]] * 5
    (merged,) = frames[outlier]
    assert [np.unique(result.vessel_map[outlier][mask & merged]).tolist() for mask in pair] == [[1], [2]]


@pytest.mark.parametrize("outlier", [0, 2])
def test_vessel_split_in_one_frame_is_merged(outlier):
    frames = [[make_disc(30, 50, 10), make_disc(30, 120, 5)] for _ in range(5)]
    frames[outlier][0] &= abs(COLUMNS - 52) > 1
    result = measure_label(scan := make_series(*frames))
    assert list_vessel_numbers(result) == [[1, 2]] * 5
    assert np.array_equal(result.vessel_map[outlier] == 1, frames[outlier][0])

    scan.label[outlier][frames[outlier][0] & (COLUMNS > 52)] = labels.VEIN
    assert len(list_vessel_numbers(measure_label(scan))[outlier]) == 3


@pytest.mark.parametrize(
    ("details", "times_s"),
    [({"times_s": [10, 12, 17.5]}, [0, 2, 7.5]), ({"frame_interval_s": 0.5}, [0, 0.5, 1]), ({}, [None] * 3)],
)
def test_every_row_has_frame_time(details, times_s):
    result = measure_label(make_series(*[[make_disc(30, 50, 5)]] * 3, **details))
    for row in (*result.scans, *result.classes, *result.vessels):
        assert (row["time_s"], "no times" in row["reason"]) == (times_s[row["frame"]], not details)


@pytest.mark.parametrize(
    "details",
    [{"times_s": [0]}, {"times_s": "soon"}, {"frame_interval_s": 0}, {"times_s": [0, 1], "frame_interval_s": 0}],
)
def test_invalid_frame_times_are_rejected(details):
    with pytest.raises(InputError, match="arm: the times in its sidecar"):
        measure_label(make_series([], [], **details))


def test_simulated_cuff_gives_one_track_per_vessel_with_correlated_so2():
    cuff = simulate_cuff(7, seed=2, drift_mm=0.8, scanner=Scanner(shape=(64, 96), wavelengths_nm=(700, 760, 800, 850)))
    result = measure_label(replace(cuff.scan, label=np.where(cuff.scan.label == labels.VEIN, 1, cuff.scan.label)))
    true_numbers = [cuff.vessel_map[row["frame"], round(row["z_px"]), round(row["x_px"])] for row in result.vessels]
    pairs = {(number, row["vessel"]) for number, row in zip(true_numbers, result.vessels, strict=True)}
    assert len(pairs) == len({*true_numbers}) == result.vessel_map.max() >= 3
    artery = [row for number, row in zip(true_numbers, result.vessels, strict=True) if number == 1]
    assert [row["time_s"] for row in artery] == [0, 50, 100, 150, 200, 250, 300]
    assert np.corrcoef([row["so2_linear"] for row in artery], cuff.so2[:, 0])[0, 1] > 0.95
