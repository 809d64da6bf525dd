"""Checkpoints, and resuming an interrupted training run."""

import errno
import os
import signal
import subprocess
import sys
import time

import pandas as pd
import pytest
import torch
from test_configs import copy_and_edit_bundle

import monai_pa
from monai_pa import InputError
from monai_pa.training import Schedule, saving

pytestmark = pytest.mark.usefixtures("blank_figures")


@pytest.fixture(autouse=True)
def save_checkpoint_every_epoch(monkeypatch):
    monkeypatch.setattr(saving, "MAX_SAVE_TIME_FRACTION", float("inf"))


def load_weights(bundle):
    return torch.load(bundle / "models/model.pt", weights_only=True)


def train_until_interrupt(step_count, *arguments, **settings):
    """Train, and raise KeyboardInterrupt after ``step_count`` steps."""
    set_learning_rate = Schedule._set_learning_rate

    def interrupt_at_step(self):
        if self.step_count == step_count:
            raise KeyboardInterrupt
        set_learning_rate(self)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Schedule, "_set_learning_rate", interrupt_at_step)
        monai_pa.train(*arguments, **settings)


def test_resumed_run_equals_an_uninterrupted_run(cohort, tmp_path):
    template = copy_and_edit_bundle("unet_paus", tmp_path / "narrow", network_def__widths=[8, 8, 8])
    uninterrupted = monai_pa.train(template, cohort, tmp_path / "uninterrupted", steps=40, seed=5)
    train_until_interrupt(27, template, cohort, tmp_path / "resumed", steps=40, seed=5)
    resumed = monai_pa.train(template, cohort, tmp_path / "resumed", resume=True)
    torch.testing.assert_close(load_weights(resumed), load_weights(uninterrupted), rtol=0, atol=0)
    curves = [pd.read_csv(bundle / "docs/training.csv").drop(columns="seconds") for bundle in (uninterrupted, resumed)]
    pd.testing.assert_frame_equal(*curves)
    assert sorted(path.name for path in resumed.iterdir()) == ["LICENSE", "configs", "docs", "models"]


def test_checkpoint_is_neither_overwritten_nor_resumed_with_other_settings(cohort, edited_list, tmp_path):
    directory = tmp_path / "run"
    train_until_interrupt(3, "mlp_pa", cohort, directory, steps=6)
    checkpoint_bytes = (directory / "checkpoint.pt").read_bytes()
    smaller_datalist = edited_list(lambda content: content["training"].pop())
    for message, bundle, data, settings in (
        ("adding --resume", "mlp_pa", cohort, {}),
        ("did not have --steps 7", "mlp_pa", cohort, {"resume": True, "steps": 7}),
        ("other scans or labels", "mlp_pa", smaller_datalist, {"resume": True}),
        ("another bundle", "mlp_paus", cohort, {"resume": True}),
    ):
        with pytest.raises(InputError, match=message):
            monai_pa.train(bundle, data, directory, **settings)
    assert (directory / "checkpoint.pt").read_bytes() == checkpoint_bytes


def test_run_killed_while_saving_its_bundle_resumes(cohort, run_bundle, tmp_path):
    train_until_interrupt(3, "mlp_pa", cohort, tmp_path, steps=4)
    for partial_path in ("models", ".partial-abc/configs", ".partial-abc/docs"):
        (tmp_path / partial_path).mkdir(parents=True)
    run_bundle("training", "mlp_pa", "train", data_list=cohort, output_dir=tmp_path, resume="true")
    assert monai_pa.Segmenter(tmp_path).model.pa_channels == 11
    assert not list(tmp_path.glob(".*"))


def test_resuming_preserves_user_files_in_the_output_directory(cohort, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    train_until_interrupt(3, "mlp_pa", cohort, "run", steps=4)
    (tmp_path / "run/LICENSE").write_text("user content")
    assert monai_pa.train("mlp_pa", cohort, "run", resume=True).parent.name == "runs"
    assert (tmp_path / "run/LICENSE").read_text() == "user content"


def test_full_disk_leaves_the_previous_checkpoint_intact(cohort, monkeypatch, tmp_path):
    call_indices = iter(range(99))

    def fail_third_fsync(_):
        if next(call_indices) == 2:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", fail_third_fsync)
    with pytest.raises(InputError, match=r"checkpoint\.pt: cannot be written \(No space"):
        monai_pa.train("mlp_pa", cohort, tmp_path, steps=6)
    assert torch.load(tmp_path / "checkpoint.pt")["schedule"]["steps"] == 2
    monai_pa.train("mlp_pa", cohort, tmp_path, resume=True)
    assert pd.read_csv(tmp_path / "docs/training.csv")["step"].tolist() == [1, 2, 3, 4, 5, 6]


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL")
@pytest.mark.slow
def test_run_locks_its_directory_and_resumes_after_sigkill(cohort, tmp_path):
    command = [sys.executable, "-m", "monai_pa", "train", "mlp_pa", "--data", cohort, "-o", tmp_path, "--steps", "300"]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        while not (tmp_path / "checkpoint.pt").exists():
            assert process.poll() is None
            time.sleep(0.01)
        process.send_signal(signal.SIGSTOP)
        try:
            with pytest.raises(InputError, match="another run is training into it"):
                monai_pa.train("mlp_pa", cohort, tmp_path, resume=True)
        finally:
            process.kill()
    monai_pa.train("mlp_pa", cohort, tmp_path, resume=True)
    assert pd.read_csv(tmp_path / "docs/training.csv")["step"].tolist() == list(range(15, 301, 15))


def test_divergence_after_the_first_epoch_saves_the_last_finite_weights(cohort, monkeypatch, tmp_path):
    set_learning_rate = Schedule._set_learning_rate

    def set_infinite_rate(self):
        set_learning_rate(self)
        if self.step_count == 3:
            self.optimizer.param_groups[0]["lr"] = float("inf")

    monkeypatch.setattr(Schedule, "_set_learning_rate", set_infinite_rate)
    with pytest.raises(InputError, match="has the last good weights"):
        monai_pa.train("mlp_pa", cohort, tmp_path, steps=10)
    assert all(value.isfinite().all() for value in load_weights(tmp_path).values())
