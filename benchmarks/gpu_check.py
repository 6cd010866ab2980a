"""Test and time segpilot on this machine's GPU, and write one table for the docs. It needs no data. See docs/gpu.md."""

import argparse
import gc
import itertools
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

import monai
import torch

import reference
import segpilot
from segpilot.commands.demo.api import write_demo
from segpilot.config import Config
from segpilot.core.data import Batches
from segpilot.core.trainer import Trainer
from segpilot.files import write_text
from segpilot.formats.grid import format_shape
from segpilot.parallel import usable_cores
from segpilot.runtime.devices import Runtime, choose_device, choose_precision
from synthetic_ct import FULL_SHAPE, write_scans
from workloads import Scans, noise, predictor_of, race, take_steps, with_monais_augmentation

REPOSITORY = Path(__file__).parents[1]
PARTS = ["tests", "demo", "steps", "prediction", "loader", "layout", "muon", "fp16", "memory", "compile"]
LEAST_DEMO_DICE = 0.8
NETWORKS = ["btcv_tutorial", "btcv_dynunet"]  # the recipes of a UNETR and of a DynUNet
CONV_MUON = {  # as `init` plans it for a medium width
    "btcv_tutorial": "optimizer={name: ConvMuon, lr: 0.03, keep_norm: true}",
    "btcv_dynunet": "optimizer={name: ConvMuon, lr: 0.01}",
}
SMALL_NETWORKS = {
    "btcv_tutorial": ["model.feature_size=4", "model.hidden_size=24", "model.mlp_dim=24", "model.num_heads=2"],
    "btcv_dynunet": ["model.filters=[4, 8, 8, 8]"],
}


@dataclass(frozen=True)
class Row:
    what: str
    result: str
    beside: str = ""
    verdict: str = ""
    failed: bool = False

    def __str__(self) -> str:
        cells = [self.what, self.result, self.beside, "**failed**" if self.failed else self.verdict]
        return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"


class Check:
    """Has a method for each of the PARTS, which yields that part's rows. On the CPU, everything is small."""

    def __init__(self, device: torch.device, scratch: Path) -> None:
        self.device = device
        self.scratch = scratch
        self.is_small = device.type == "cpu"
        self.timed_steps = 2 if self.is_small else 20
        self.rounds = 1 if self.is_small else 3

    @cached_property
    def scans(self) -> Scans:
        write_scans(self.scratch / "scans", (96, 96, 28) if self.is_small else FULL_SHAPE, count=2)
        overrides = [f"device={self.device}"]
        if self.is_small:
            overrides += ["patch_size=32", "train.batch_size=2"]
        return Scans(self.scratch / "scans", self.scratch / "cache", overrides)

    def recipe(self, name: str, *overrides: str) -> Config:
        smaller = SMALL_NETWORKS[name] if self.is_small else []
        return self.scans.recipe(name, *smaller, *overrides)

    def tests(self) -> Iterator[Row]:
        command = [sys.executable, "-m", "pytest", "-m", "gpu", "-q", "--tb=short", "-rf", "tests/gpu"]
        hidden_gpus = {"CUDA_VISIBLE_DEVICES": ""} if self.device.type != "cuda" else {}
        done = subprocess.run(command, cwd=REPOSITORY, env=os.environ | hidden_gpus, capture_output=True, text=True)
        output = (done.stderr + done.stdout).strip()
        if done.returncode != 0:
            print(output, file=sys.stderr)
        yield Row("the `gpu` tests", output.rpartition("\n")[2], failed=done.returncode != 0)

    def demo(self) -> Iterator[Row]:
        overrides = [f"device={self.device}", f"cache_dir={self.scratch / 'cache'}"]
        if self.is_small:
            overrides.append("train.steps=4")
        config = write_demo(self.scratch / "demo").config
        started = time.perf_counter()
        run = segpilot.train(config, overrides)
        result = f"Dice {run.scores.mean_dice:.3f} in {time.perf_counter() - started:.0f} s"
        has_not_learnt = not self.is_small and run.scores.mean_dice < LEAST_DEMO_DICE
        yield Row(f"the demo, {run.config.train.steps} steps", result, failed=has_not_learnt)

    def steps(self) -> Iterator[Row]:
        with race(self.scans, self.recipe("btcv_tutorial")) as both:
            ours, theirs = self._seconds_per_step(both.our_steps, both.their_steps)
        beside = f"{theirs * 1000:.0f} ms in the tutorial's fp32 loop"
        yield Row(
            "a step of btcv_tutorial.yaml, with its data",
            f"{ours * 1000:.0f} ms",
            beside,
            _ratio(theirs / ours),
        )

    def prediction(self) -> Iterator[Row]:
        config = self.recipe("btcv_tutorial")
        runtime = Runtime.choose(config)
        predictor = predictor_of(Trainer(config, runtime))
        peer = reference.Trainer(config, self.device)
        case = self.scans.cases[-1]
        with runtime.active():
            first = _seconds(lambda: predictor.predict(case))
            ours = _seconds(lambda: predictor.predict(case))
            peer.predict(case)
            theirs = _seconds(lambda: peer.predict(case))
        result = f"{ours:.2f} s (the first: {first:.2f} s)"
        yield Row("a scan, from file to mask", result, f"{theirs:.2f} s the tutorial's way", _ratio(theirs / ours))

    def loader(self) -> Iterator[Row]:
        trainer = self._trainer("btcv_dynunet")
        config = trainer.config
        cases = self.scans.cached()
        with trainer.runtime.active():
            without_data = self._time_on_noise(trainer)
            for key, variant in ("batch_augment", config), ("augment", with_monais_augmentation(config)):
                with closing(Batches(variant, cases, self.device).starting_at(0)) as stream:
                    (seconds,) = self._seconds_per_step(lambda steps: take_steps(trainer, stream, steps))
                yield Row(
                    f"a step of btcv_dynunet.yaml, with `{key}`",
                    f"{seconds * 1000:.0f} ms",
                    f"{without_data * 1000:.0f} ms on a batch that is there",
                    f"{seconds / without_data:.2f} times as long",
                )

    def layout(self) -> Iterator[Row]:
        for name in NETWORKS:
            contiguous = self._time_variant(name)
            channels_last = self._time_variant(name, layout=torch.channels_last_3d)
            yield Row(
                f"a step of {name}.yaml, channels-last",
                f"{channels_last * 1000:.0f} ms",
                f"{contiguous * 1000:.0f} ms without",
                f"{contiguous / channels_last:.2f} times as fast",
            )

    def muon(self) -> Iterator[Row]:
        for name in NETWORKS:
            adamw = self._time_variant(name)
            muon = self._time_variant(name, CONV_MUON[name])
            yield Row(
                f"a step of {name}.yaml, with ConvMuon",
                f"{muon * 1000:.0f} ms",
                f"{adamw * 1000:.0f} ms with AdamW",
                f"{muon / adamw:.2f} times as long",
            )

    def fp16(self) -> Iterator[Row]:
        for name in NETWORKS:
            yield self._fp16_row(name, "AdamW")
            yield self._fp16_row(name, "ConvMuon", CONV_MUON[name])

    def _fp16_row(self, name: str, optimizer: str, *overrides: str) -> Row:
        """It compares fp16 with bf16, or with fp32 on a device that has no bf16."""
        what = f"a step of {name}.yaml in fp16, with {optimizer}"
        other = "bf16" if choose_precision("auto", self.device) == "bf16" else "fp32"
        beside = self._time_variant(name, f"precision={other}", *overrides)
        trainer = self._trainer(name, "precision=fp16", *overrides)
        seconds = self._time_on_noise(trainer)
        if trainer.runtime.precision != "fp16":  # on MPS, or after the network has outgrown fp16
            return Row(what, f"not timed, since it ran in {trainer.runtime.precision}")
        verdict = f"{beside / seconds:.2f} times as fast"
        return Row(what, f"{seconds * 1000:.0f} ms", f"{beside * 1000:.0f} ms in {other}", verdict)

    def memory(self) -> Iterator[Row]:
        overrides = [f"device={self.device}", f"cache_dir={self.scratch / 'cache'}"]
        for model in "unetr", "dynunet", "swinunetr":
            plan = segpilot.plan(self.scans.config.data.root, model=model, modality="CT", overrides=overrides)
            patches = f"{plan.config.train.batch_size} patches of {format_shape(plan.config.patch_size)}"
            what = f"the peak memory of `init --model {model}`, {patches}"
            estimate = f"{plan.estimated_gb:.1f} GB estimated"
            if plan.measured_gb is None:
                yield Row(what, "measured only on CUDA", estimate)
            else:
                share = plan.measured_gb / plan.estimated_gb
                yield Row(what, f"{plan.measured_gb:.1f} GB", estimate, f"{share:.2f} times the estimate")

    def compile(self) -> Iterator[Row]:
        for words, layout in ("", torch.contiguous_format), (" and channels-last", torch.channels_last_3d):
            eager = self._time_variant("btcv_tutorial", layout=layout)
            started = time.perf_counter()
            compiled = self._time_variant("btcv_tutorial", "train.compile=true", layout=layout)
            yield Row(
                f"a step of btcv_tutorial.yaml, with `train.compile`{words}",
                f"{compiled * 1000:.0f} ms ({time.perf_counter() - started:.0f} s in all, with compiling)",
                f"{eager * 1000:.0f} ms not compiled",
                f"{eager / compiled:.2f} times as fast",
            )

    def _trainer(self, name: str, *overrides: str) -> Trainer:
        gc.collect()  # the last DynUNet is in a reference cycle, and would keep its memory on the GPU
        config = self.recipe(name, *overrides)
        return Trainer(config, Runtime.choose(config))

    def _time_variant(self, name: str, *overrides: str, layout: torch.memory_format = torch.contiguous_format) -> float:
        trainer = self._trainer(name, *overrides)
        trainer.network.to(memory_format=layout)  # the optimiser has no state yet that would have to follow
        return self._time_on_noise(trainer)

    def _time_on_noise(self, trainer: Trainer) -> float:
        batches = itertools.repeat(noise(trainer.config, self.device))
        with trainer.runtime.active(), trainer.updater.wrapping():
            (seconds,) = self._seconds_per_step(lambda steps: take_steps(trainer, batches, steps))
        return seconds

    def _seconds_per_step(self, *sides: Callable[[int], None]) -> list[float]:
        """The median for each side. They take turns, after one turn in which cuDNN tunes its kernels."""
        turns = []
        for _ in range(1 + self.rounds):
            turns.append([_seconds(partial(side, self.timed_steps)) for side in sides])
        return [statistics.median(times) / self.timed_steps for times in zip(*turns[1:], strict=True)]

    def rows_of(self, part: str) -> Iterator[Row]:
        """A part's rows. If it fails, the last of them says why."""
        try:
            yield from getattr(self, part)()
        except Exception as error:
            traceback.print_exc()
            first_line = str(error).partition("\n")[0][:200]
            yield Row(part, f"{type(error).__name__}: {first_line}", failed=True)
        gc.collect()  # so that the next part finds the GPU's memory free


def _seconds(work: Callable[[], object]) -> float:
    """Of work that waits for the device before it returns."""
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def _ratio(speedup: float) -> str:
    return f"{speedup:.1f} times as fast"


def heading(device: torch.device) -> str:
    runtime = Runtime(device, choose_precision("auto", device))
    machine = f"On {runtime}, with {usable_cores()} cores, torch {torch.__version__} and MONAI {monai.__version__}."
    if device.type == "cpu":
        machine += " The networks and the scans are tiny, so the figures only show that the check runs."
    return f"{machine}\n\n| check | segpilot | beside | verdict |\n|---|---|---|---|"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda", help="cuda (the default), cuda:1, mps, or cpu for a small run")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS, metavar="PART", help=", ".join(PARTS))
    parser.add_argument("--out", type=Path, default=Path("runs/gpu-check.md"), help="default: %(default)s")
    arguments = parser.parse_args()
    if not re.fullmatch(r"auto|cpu|mps|cuda(:\d+)?", arguments.device):
        parser.error(f"--device must be cuda, cuda:N, mps or cpu, not {arguments.device!r}")
    try:
        device = choose_device(arguments.device)
    except segpilot.SegpilotError as error:
        parser.exit(2, f"{error}\nWithout a GPU, `make gpu-check DEVICE=cpu` runs the check small.\n")

    lines = [heading(device)]
    print(lines[0], flush=True)
    any_failed = False
    with tempfile.TemporaryDirectory() as scratch:
        check = Check(device, Path(scratch))
        for part in arguments.only:
            for row in check.rows_of(part):
                print(row, flush=True)
                lines.append(str(row))
                write_text(arguments.out, "\n".join(lines) + "\n")  # what is there survives a time limit
                any_failed |= row.failed
    print(f"\nThe table is in {arguments.out}.")
    return 1 if any_failed else 0


if __name__ == "__main__":
    sys.exit(main())
