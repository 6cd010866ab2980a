"""What only a real GPU can show: half precision, streams, NVML and NCCL."""

import subprocess
import sys
from contextlib import closing

import pytest
import torch

import segpilot
from batch_builders import batches
from builders import REPOSITORY, read_json, write_config
from device_builders import EVERY_BATCH_TRANSFORM, trainer_and_batches
from segpilot.errors import SegpilotError
from segpilot.runtime import gpus
from segpilot.runtime.tensors import seeded

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("optimizer", ["AdamW", "ConvMuon"])
def test_every_precision_learns_and_leaves_torchs_settings_alone(precision, optimizer, config):
    settings = {"optimizer": {"name": optimizer, "lr": 0.02}, "train": {"steps": 150, "val_every": 75}}
    run = segpilot.train(write_config(device="auto", precision=precision, **settings))
    assert run.scores.mean_dice > 0.8
    assert torch.get_float32_matmul_precision() == "highest"
    assert not torch.backends.cudnn.benchmark


def test_a_seed_reaches_the_gpus_generator_and_leaves_no_trace():
    def draw(seed):
        with seeded(seed, torch.device("cuda:0")):
            return torch.rand(8, device="cuda:0")

    before = torch.cuda.get_rng_state(0)
    assert draw(0).equal(draw(0)) and not draw(0).equal(draw(1))
    assert torch.cuda.get_rng_state(0).equal(before)


def test_in_fp16_the_scale_falls_for_an_overflow_and_not_for_a_bad_batch(config):
    trainer, source = trainer_and_batches(device="cuda", precision="fp16")
    trainer.updater.scaler.factor.fill_(2.0**40)
    losses = torch.stack([trainer.take_step([source[step]]) for step in range(60)])
    settled = trainer.updater.scaler.factor.item()
    assert 1 < settled < 2**40
    assert losses[-1] < losses[0]

    bad = source[0]
    bad["image"].fill_(torch.nan)
    assert all(trainer.take_step([bad]).isnan() for _ in range(5))
    assert trainer.updater.scaler.factor.item() == settled


@pytest.mark.parametrize("held", [False, True])
def test_batches_arrive_whole_while_the_gpu_lags_behind(held, config):
    settings = {"patch_size": 64, "batch_augment": EVERY_BATCH_TRANSFORM[:2], "train": {"cache_on_device": held}}
    on_the_cpu, seen = batches(**settings), []
    with closing(batches(device="cuda:0", **settings).starting_at(0)) as stream:
        for _ in range(30):
            batch = next(stream)
            torch.cuda._sleep(10**7)  # the batch is freed, and later ones are copied, before the GPU has read it
            seen.append((batch["image"].clone(), batch["label"].clone()))
    for step, (image, label) in enumerate(seen):
        assert image.cpu().equal(on_the_cpu[step]["image"])
        assert label.cpu().equal(on_the_cpu[step]["label"])


def test_batch_augment_gives_the_cpus_result_and_repeats_itself(config):
    without_noise = EVERY_BATCH_TRANSFORM[:-1]  # each device has a random generator of its own
    on_the_gpu, on_the_cpu = (batches(device=device, batch_augment=without_noise)[3] for device in ("cuda:0", "cpu"))
    torch.testing.assert_close(on_the_gpu["image"].cpu(), on_the_cpu["image"], atol=1e-3, rtol=0)
    assert (on_the_gpu["label"].cpu() != on_the_cpu["label"]).float().mean() < 1e-3
    noisy = batches(device="cuda:0", batch_augment=[*EVERY_BATCH_TRANSFORM, f"{__name__}.add_noise"])
    assert noisy[3]["image"].equal(noisy[3]["image"])


def add_noise(data):
    return data | {"image": data["image"] + torch.randn_like(data["image"])}


def test_monais_transforms_work_on_volumes_that_are_held_on_the_gpu(config):
    augment = [{"name": "RandAffined", "prob": 1, "rotate_range": [0.3] * 3}, {"name": "RandGaussianNoised", "prob": 1}]
    held = batches(device="cuda:0", augment=augment, train={"cache_on_device": True})[0]
    torch.testing.assert_close(held["image"].cpu(), batches(augment=augment)[0]["image"], atol=1e-2, rtol=0)


def test_nvml_finds_the_gpu_that_torch_means():
    _, total = torch.cuda.mem_get_info(0)
    assert 0 < gpus.free_bytes(0) <= total


def test_choosing_a_gpu_opens_no_context():
    program = """
import torch
from segpilot.runtime.devices import choose_device, choose_precision
device = choose_device("auto")
choose_precision("auto", device)
assert device.type == "cuda"
assert not any(torch._C._cuda_hasPrimaryContext(index) for index in range(torch.cuda.device_count()))
"""
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


def test_running_out_of_memory_is_explained(config):
    with pytest.raises(SegpilotError, match=r"Out of memory on cuda:\d, with [\d.]+ GB free"):
        segpilot.train(write_config(device="cuda", model={"name": "own_parts.Greedy"}))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_two_ranks_train_over_nccl(config):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    settings = write_config(device="auto", precision="auto", train={"steps": 150})
    subprocess.run([*torchrun, REPOSITORY / "scripts/train.py", "--config", settings], check=True, timeout=300)
    assert read_json("run/metrics.json")["mean_dice"] > 0.8
