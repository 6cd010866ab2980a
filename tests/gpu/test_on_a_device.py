"""Training, resuming, validation and prediction, each on the stand-in device and, where there is one, on a GPU."""

import warnings
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np
import pytest
import torch

import segpilot
from builders import TINY_NETWORKS, voxels, write_config
from device_builders import EVERY_BATCH_TRANSFORM, trainer_and_batches
from stand_in_device import stand_in_device

pytestmark = pytest.mark.usefixtures("without_logs")
REGIONS = {"train_on": "regions", "regions": {"organ": [1, 2], "lesion": [2]}}
PARTIAL = {"labels": {"annotated": {"case0": [1]}}}
HEADS = {
    "classes": {},
    "regions": REGIONS,
    "partial labels": PARTIAL,
}
RECIPES = HEADS | {
    "ignored voxels": {"labels": {"ignore": 9}, "loss": {"weight": [1, 2, 3]}},
    "a trainer that logs": {
        "trainer": {"name": "own_parts.WithReconstruction", "weight": 0.1},
        "model": {"name": "own_parts.Reconstructing"},
    },
    "fp16": {"precision": "fp16"},
    "class weights": {"loss": {"weight": [1, 2, 3], "include_background": False}},
    "muon": {"optimizer": {"name": "ConvMuon"}},
    "muon in fp16": {"optimizer": {"name": "ConvMuon", "keep_norm": True}, "precision": "fp16"},
    "focal loss": {"loss": {"name": "DiceFocalLoss"}},
    "average, clipping, accumulation": {"train": {"ema": 0.9, "clip_grad_norm": 1, "accumulate": 2}},
    "sgd": {"optimizer": {"name": "SGD", "momentum": 0.9, "nesterov": True}, "train": {"schedule": "poly"}},
    "batch_augment": {"batch_augment": EVERY_BATCH_TRANSFORM},
    "cache_on_device": {"train": {"cache_on_device": True}, "augment": [{"name": "RandFlipd", "prob": 1}]},
    **{name: TINY_NETWORKS[name] for name in ("unetr", "swinunetr", "dynunet", "segresnet", "own")},
}
UNFUSED = {"optimizer": {"name": "RMSprop", "lr": 0.001}}
SCAN = "data/imagesTr/case3.nii.gz"


class StandIn:
    name = "auto"
    tolerance = 0.001

    @contextmanager
    def in_use(self):
        with stand_in_device() as self.record:
            yield
        assert self.record.operations > 0
        assert not self.record.float64

    @contextmanager
    def counting_waits(self):
        self.record.waits = waits = []
        yield waits
        self.record.waits = []


class Cuda:
    name = "cuda:0"  # the one whose memory is watched
    tolerance = 0.05  # a GPU rounds differently, and Adam's first steps magnify that

    @contextmanager
    def in_use(self):
        torch.cuda.reset_peak_memory_stats()
        held = torch.cuda.memory_allocated()
        yield
        assert torch.cuda.max_memory_allocated() > held

    @contextmanager
    def counting_waits(self):
        waits = []
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                yield waits
            finally:
                torch.cuda.set_sync_debug_mode("default")
        waits += [f"{each.filename}:{each.lineno}" for each in caught if "called a synchronizing" in str(each.message)]


@pytest.fixture(params=[StandIn, pytest.param(Cuda, marks=pytest.mark.gpu)])
def device(request, config):
    return request.param()


def waits_of_a_step(device, **settings):
    """Of the second one, since the first sets up the optimiser."""
    with device.in_use():
        trainer, batches = trainer_and_batches(device=device.name, **settings)
        with trainer.runtime.active(), closing(batches.starting_at(0)) as stream:
            trainer.take_step([next(stream)])
            with device.counting_waits() as waits:
                loss = trainer.take_step([next(stream) for _ in range(trainer.config.train.accumulate)])
        assert loss.isfinite()
    return waits


@pytest.mark.parametrize("recipe", RECIPES)
def test_no_step_waits_for_the_device(recipe, device):
    assert waits_of_a_step(device, **RECIPES[recipe]) == []


def test_an_unfused_optimiser_waits_once_a_step(device):
    assert len(waits_of_a_step(device, **UNFUSED)) == 1


def test_the_loop_waits_only_to_report_the_loss(device):
    class CountBetweenReports(segpilot.Callback):
        def on_step(self, trainer):
            if trainer.step == 2:
                self.counting = device.counting_waits()
                self.waits = self.counting.__enter__()
            if trainer.step == 9:
                self.counting.__exit__(None, None, None)

    counter = CountBetweenReports()
    with device.in_use():
        segpilot.train(write_config(device=device.name, train={"steps": 10}), callbacks=[counter])
    assert counter.waits == []


@pytest.mark.parametrize(
    "optimizer", [{}, RECIPES["sgd"], RECIPES["muon"], UNFUSED], ids=["adamw", "sgd", "muon", "unfused"]
)
def test_a_step_that_is_not_finite_changes_nothing(optimizer, device):
    with device.in_use():
        trainer, batches = trainer_and_batches(device=device.name, model={"width": 4}, **optimizer)
        for is_bad in True, False, True, False:
            batch = batches[trainer.step]
            if is_bad:
                batch["image"].fill_(torch.nan)
            before = torch.cat([values.flatten().float() for values in floating_state(trainer)])
            assert trainer.take_step([batch]).isnan() == is_bad
            after = torch.cat([values.flatten().float() for values in floating_state(trainer)])
            assert after.isfinite().all()
            assert after.equal(before) == is_bad


def floating_state(trainer):
    return [values for values in trainer.network.state_dict().values() if values.is_floating_point()]


@pytest.mark.parametrize("head", HEADS)
def test_a_run_trains_resumes_validates_and_predicts_as_on_the_cpu(head, device):
    def run(name, on):
        settings = {"train": {"steps": 2, "ema": 0.9}, "batch_augment": EVERY_BATCH_TRANSFORM[:1], **HEADS[head]}
        config = write_config(device=on, run_dir=name, inference={"mirror": True}, **settings)
        segpilot.train(config)
        finished = segpilot.train(config, ["train.steps=4"], resume=True)
        predictor = segpilot.Predictor.load(name, name, overrides=[f"device={on}"])
        return finished.scores.mean_dice, predictor.predict(SCAN, probabilities=True)

    expected_dice, expected = run("cpu", "cpu")
    with device.in_use():
        dice, prediction = run("device", device.name)
    on_the_cpu = segpilot.Predictor.load("device", overrides=["device=cpu"]).predict(SCAN)

    assert dice == pytest.approx(expected_dice, abs=device.tolerance)
    assert np.abs(prediction.probabilities - expected.probabilities).mean() < device.tolerance
    assert (prediction.labels != voxels("device/validation/case3.nii.gz")).mean() < 0.01
    assert (prediction.labels != on_the_cpu.labels).mean() < 0.01


def test_a_dry_run(device, cli):
    with device.in_use():
        assert "One training step" in cli("train", "--config", write_config(device=device.name), "--dry-run")
    assert not Path("run").exists()
