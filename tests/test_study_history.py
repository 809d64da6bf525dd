"""Whatever commands led to a results directory, its tables equal those of one fresh run."""

import os
import shutil
import tempfile
from contextlib import suppress
from itertools import count
from pathlib import Path
from unittest.mock import patch

import nibabel
import numpy as np
import pytest
from hypothesis import HealthCheck, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule, run_state_machine_as_test
from small_scans import PIXEL, make_phantom, read_nifti_array, write_scan

import monai_pa
from monai_pa.results import ResultStore

STUDY_OPTIONS = [
    ("region", "1:2"),
    ("muscle_region", "5x1"),
    ("chromophores", "hb,hbo2,fat"),
    ("maps", True),
    ("model", "unet_us"),
    ("classes", "anatomy"),
    ("format", "slicer"),
    ("cases", "table"),
]
SCAN_INDICES = st.integers(0, 5)
EXAMPLE_COUNT = int(os.environ.get("MONAI_PA_HISTORY_EXAMPLES", "8"))


class SimulatedKill(BaseException):
    pass


class StudyMachine(RuleBasedStateMachine):
    """The expected state is the input directory, ``options``, ``spacings`` and ``labels``.

    Attributes:
        options: the study's settings.
        spacings, labels: the read option and the correction of each scan that has one, by id.
        archived_labels: corrections that were superseded, which must be in ``earlier/``.
    """

    def __init__(self):
        super().__init__()
        self.root = Path(tempfile.mkdtemp())
        self.scans, self.results = self.root / "s", self.root / "r"
        self.options, self.spacings, self.labels, self.archived_labels = {}, {}, {}, []
        self.numbers = count(1)

    def teardown(self):
        shutil.rmtree(self.root)

    def list_ids(self):
        return sorted(path.name.removesuffix("_pa.nii") for path in self.scans.glob("*_pa.nii"))

    def select_id(self, index):
        return self.list_ids()[index % len(self.list_ids())]

    def write_input(self, scan_id):
        number = next(self.numbers)
        pa, us, _ = make_phantom((1, 1 / (1 + number)))
        write_scan(self.scans, scan_id, np.roll(pa, number, axis=0), np.roll(us, number, axis=0))

    def make_label(self):
        label, left = np.zeros((96, 64, 1), np.uint8), 3 * (next(self.numbers) % 28)
        label[left : left + 8, 50:58] = 1
        return label

    def make_option(self, name, value):
        if name != "cases":
            return value
        path = self.root / f"cases_{next(self.numbers)}.csv"
        rows = [f"{scan_id},{path.stem},{'moved' * (index == 1)}" for index, scan_id in enumerate(self.list_ids())]
        path.write_text("\n".join(["id,group,exclude", *rows]))
        return path

    def check_against_fresh_run(self):
        fresh = self.root / "fresh"
        shutil.rmtree(fresh, ignore_errors=True)
        fresh.mkdir()
        for scan_id, label in self.labels.items():
            np.testing.assert_array_equal(read_nifti_array(self.results / f"{scan_id}_label.nii.gz"), label)
            nibabel.Nifti1Image(label, PIXEL).to_filename(fresh / f"{scan_id}_label.nii.gz")
        archived = [read_nifti_array(path) for path in self.results.glob("earlier/**/*_label.nii.gz")]
        assert all(any(np.array_equal(label, other) for other in archived) for label in self.archived_labels)
        options = {name: value for name, value in self.options.items() if name != "cases"}
        for spacing in {self.spacings.get(scan_id) for scan_id in self.list_ids()}:
            paths = [self.scans / f"{name}_pa.nii" for name in self.list_ids() if self.spacings.get(name) == spacing]
            monai_pa.segment(paths, fresh, spacing=spacing, **options)
        if "cases" in self.options:
            with suppress(monai_pa.InputError):  # after renames the table may match no scan, which a new run refuses
                monai_pa.measure(fresh, fresh, cases=self.options["cases"])
        for name in ("scans.csv", "classes.csv", "vessels.csv"):
            assert (self.results / name).read_text() == (fresh / name).read_text()
        for pattern in ("maps/*", "*_seg.*", "*_overlay.png"):
            actual, expected = ({p.name: p.read_bytes() for p in root.glob(pattern)} for root in (self.results, fresh))
            assert actual == expected

    @initialize()
    def create_study(self):
        for scan_id in "ab":
            self.write_input(scan_id)
        monai_pa.segment(self.scans, self.results)

    @rule()
    def segment_again(self):
        monai_pa.segment(self.scans, self.results)
        self.check_against_fresh_run()

    @rule()
    def measure_again(self):
        monai_pa.measure(self.results, self.results)
        self.check_against_fresh_run()

    @precondition(lambda self: len(self.list_ids()) < 3)
    @rule()
    def add_scan(self):
        self.write_input(f"scan{next(self.numbers)}")
        self.segment_again()

    @precondition(lambda self: len(self.list_ids()) > 1)
    @rule(index=SCAN_INDICES)
    def delete_scan(self, index):
        scan_id = self.select_id(index)
        for path in (*self.scans.glob(f"{scan_id}_*"), *self.results.glob(f"{scan_id}_*")):
            path.unlink()
        self.spacings.pop(scan_id, None)
        self.labels.pop(scan_id, None)
        self.measure_again()

    @rule(index=SCAN_INDICES, is_imported=st.booleans())
    def correct_mask(self, index, is_imported):
        scan_id, label = self.select_id(index), self.make_label()
        directory = Path(tempfile.mkdtemp(dir=self.root)) if is_imported else self.results
        nibabel.Nifti1Image(label, PIXEL).to_filename(directory / f"{scan_id}_label.nii.gz")
        if is_imported:
            if scan_id in self.labels and not np.array_equal(self.labels[scan_id], label):
                self.archived_labels.append(self.labels[scan_id])
            monai_pa.measure(self.scans / f"{scan_id}_pa.nii", self.results, masks=directory)
            shutil.rmtree(directory)
        self.labels[scan_id] = label
        self.measure_again()

    @rule(index=SCAN_INDICES)
    def rename_input(self, index):
        old_id, new_id = self.select_id(index), f"renamed{next(self.numbers)}"
        for path in self.scans.glob(f"{old_id}_*"):
            path.rename(path.with_name(new_id + path.name.removeprefix(old_id)))
        for state in (self.spacings, self.labels):
            if old_id in state:
                state[new_id] = state.pop(old_id)
        self.segment_again()

    @rule(index=SCAN_INDICES, kill_after=st.none() | st.integers(0, 25))
    def replace_input(self, index, kill_after):
        self.write_input(scan_id := self.select_id(index))
        if scan_id in self.labels:
            self.archived_labels.append(self.labels.pop(scan_id))
        if kill_after is not None:
            self.segment_until_killed(kill_after)
        self.segment_again()

    @rule(option=st.sampled_from(STUDY_OPTIONS), index=SCAN_INDICES)
    def change_option(self, option, index):
        name, path = option[0], self.scans / f"{self.select_id(index)}_pa.nii"
        if self.options.pop(name, None):
            monai_pa.measure(self.results, self.results, reset=name)
        else:
            self.options[name] = self.make_option(*option)
            monai_pa.segment(path, self.results, **{name: self.options[name]})
        self.check_against_fresh_run()

    @rule(index=SCAN_INDICES, spacing=st.sampled_from([0.12, 0.2]))
    def change_spacing(self, index, spacing):
        self.spacings[scan_id := self.select_id(index)] = spacing
        monai_pa.segment(self.scans / f"{scan_id}_pa.nii", self.results, spacing=spacing)
        self.check_against_fresh_run()

    @rule(spacing=st.sampled_from([0.13, 0.18]), region=st.sampled_from(["2:3", "2:4"]), kill_after=st.integers(0, 40))
    def interrupt_change(self, spacing, region, kill_after):
        self.segment_until_killed(kill_after, spacing=spacing, region=region)
        self.spacings, self.options["region"] = dict.fromkeys(self.list_ids(), spacing), region
        self.measure_again()

    def segment_until_killed(self, kill_after, **options):
        """Once the request is stored, let ``kill_after`` files be renamed into place, and then none."""
        replace, find_outdated = Path.replace, ResultStore.find_outdated
        renames = []

        def start_counting(store):
            renames.append(None)
            return find_outdated(store)

        def replace_until_killed(path, target):
            if renames:
                renames.append(target)
            if len(renames) > kill_after + 1:
                raise SimulatedKill
            return replace(path, target)

        with (
            patch.object(Path, "replace", replace_until_killed),
            patch.object(ResultStore, "find_outdated", start_counting),
            suppress(SimulatedKill),
        ):
            monai_pa.segment(self.scans, self.results, **options)


@pytest.mark.slow
def test_tables_after_any_history_equal_those_of_a_fresh_run():
    options = settings(
        max_examples=EXAMPLE_COUNT,
        stateful_step_count=8,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(seed(0)(StudyMachine), settings=options)
