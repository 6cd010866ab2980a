import gc
import math
import subprocess
import sys
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch

import segpilot
from builders import preflight, read_json, rewrite, write_dataset
from segpilot.commands.init import trial
from segpilot.commands.init.sizing import QUIET_CPU_SHARE
from segpilot.config import load_config
from segpilot.core.trainer import Trainer
from segpilot.parallel import usable_cores
from segpilot.runtime.devices import Runtime


@pytest.fixture(autouse=True)
def short_trials(monkeypatch):
    monkeypatch.setattr(trial, "SECONDS", 0)


def test_a_trial_measures_and_leaves_nothing_behind(config):
    report = preflight()
    files = set(Path().rglob("*"))
    random_state = torch.get_rng_state()
    measured = trial.measure(report.config, report.survey)
    for seconds in measured.step_seconds, measured.window_seconds, measured.preprocess_seconds:
        assert 0 < seconds < math.inf
    assert measured.peak_gb is None
    assert set(Path().rglob("*")) == files
    assert torch.get_rng_state().equal(random_state)


def test_a_busy_machine_is_noticed():
    spinners = [subprocess.Popen([sys.executable, "-c", "print(flush=True)\nwhile True: pass"], stdout=subprocess.PIPE)
                for _ in range(2 * usable_cores())]  # fmt: skip
    try:
        for spinner in spinners:
            spinner.stdout.readline()
        assert trial._cpu_share() < QUIET_CPU_SHARE
    finally:
        for spinner in spinners:
            spinner.kill()
            spinner.communicate()


def test_a_step_that_does_not_fit_takes_forever(config, monkeypatch):
    monkeypatch.setattr(Trainer, "train_step", lambda self, batches: torch.empty(2**55))
    report = preflight()
    assert trial.measure(report.config, report.survey).step_seconds == math.inf


def test_a_step_that_does_not_fit_leaves_no_activations_behind(config, monkeypatch):
    activations = []

    def failing_step(self, batches):
        self.network.cycle = [self.network, torch.ones(3)]  # as a DynUNet holds its heads
        activations.append(weakref.ref(self.network.cycle[1]))
        torch.empty(2**55)

    monkeypatch.setattr(Trainer, "train_step", failing_step)
    report = preflight(precision="fp32")
    gc.disable()
    try:
        trial.measure(report.config, report.survey)
    finally:
        gc.enable()
    assert [reference() for reference in activations] == [None]


@pytest.mark.parametrize(("fp32_seconds", "written"), [(0.05, "fp32"), (0.095, "auto")])
def test_fp32_is_planned_where_it_clearly_beats_bf16(fp32_seconds, written, monkeypatch):
    write_dataset("data", modality={"0": "CT"})
    seconds = {"bf16": 0.1, "fp32": fp32_seconds}
    monkeypatch.setattr(Runtime, "choose", lambda config: Runtime(torch.device("cpu"), "bf16"))
    monkeypatch.setattr(trial, "_time_steps", lambda trainer, stream: seconds[trainer.runtime.precision])
    assert segpilot.plan("data", model="dynunet", minutes=1).config.precision == written


@pytest.mark.gpu
def test_the_peak_memory_grows_with_the_batch(config):
    def peak_gb(batch_size):
        report = preflight(device="cuda", patch_size=96, train={"batch_size": batch_size})
        return trial.measure(report.config, report.survey).peak_gb

    assert peak_gb(8) > 2 * peak_gb(1) > 0


@pytest.mark.parametrize("model", ["unetr", "segresnet", "mednext"])
def test_a_network_is_timed_and_too_few_minutes_are_said(model, caplog):
    write_dataset("data", modality={"0": "CT"})
    planned = segpilot.plan("data", model=model, minutes=0.001)
    assert planned.config.train.steps is None
    assert 0 < planned.config.train.max_minutes < 0.001
    assert "will take about" in caplog.text


def test_a_plan_for_thick_slices_trains_predicts_and_exports(cli):
    write_dataset("data", modality={"0": "MR"})  # a CT's window would crop the slices to the patch
    for path in Path("data").glob("*/*.nii.gz"):
        rewrite(path, lambda array: np.pad(array, [(0, 68), (0, 70), (0, 0)], "edge"), np.diag([1, 1, 6, 1]))
    assert "x 1 voxels" in cli("init", "data", "--out", "mine.yaml", "--model", "dynunet", "--minutes", 0.001)
    cli("train", "--config", "mine.yaml", "--set=train.max_minutes=null", "--set=train.steps=400")
    assert read_json("runs/mine/metrics.json")["mean_dice"] > 0.8  # with the two classes confused, it is about 0.35
    cli("export", "--run", "runs/mine", "--out", "mine.onnx")
    config = load_config("mine.yaml")
    window = config.inference.window_size
    assert window[1] * config.preprocess.spacing[1] >= 80 and window[2] == 1  # the scans are 88 mm wide
    assert read_json("mine.onnx.json")["input"]["shape"][2:] == list(window) != list(config.patch_size)
