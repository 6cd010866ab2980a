"""Each stage of segpilot beside the plain MONAI way, on a data set in BTCV's layout. See docs/benchmarks.md."""

import argparse
import itertools
import json
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from monai.data import DataLoader
from monai.metrics import compute_hausdorff_distance
from monai.networks import one_hot
from monai.transforms import Compose

import reference
from measure import Process, agree, alone, compare, launch
from segpilot.config import Config, load_config
from segpilot.datasets.cases import Case
from segpilot.evaluation.metrics import dice, score_case
from segpilot.formats.readers import open_volume
from segpilot.inference.models import Model
from segpilot.inference.predict import predict
from segpilot.inference.scan_grid import to_scan_grid
from segpilot.modeling.devices import Runtime
from segpilot.modeling.post import PostTransforms
from segpilot.preflight import check
from segpilot.progress import silent
from segpilot.training.loop import train_step
from segpilot.training.run import cache_cases
from segpilot.training.state import State
from segpilot.transforms.batches import Batch, Batches
from segpilot.transforms.cache import cached
from segpilot.transforms.preprocessing import preprocess

CONFIGS = Path(__file__).parents[1] / "configs"
NNUNET_CHECK = """
import sys
from nnunetv2.experiment_planning.verify_dataset_integrity import verify_dataset_integrity
verify_dataset_integrity(sys.argv[1], 2)
"""


class Bench:
    def __init__(self, root: Path, scratch: Path, rounds: int, nnunet_python: str | None) -> None:
        self.root, self.scratch, self.rounds, self.nnunet_python = root.resolve(), scratch, rounds, nnunet_python
        self.report = check(self.configured("btcv"))
        if not self.report.ok:
            raise SystemExit(f"{root} fails the preflight of configs/btcv.yaml")
        self.config, self.scanned = self.report.config, self.report.survey.scanned
        self.cases = [case for case, _ in self.scanned]

    def configured(self, name: str, *overrides: str) -> Config:
        places = f"data.root={self.root}", f"cache_dir={self.scratch / 'cache'}"
        return load_config(CONFIGS / f"{name}.yaml", [*places, *overrides])

    @cached_property
    def first(self) -> dict[str, Any]:
        return preprocess(self.cases[0], self.config)

    def scores(self, classes: int = 14) -> torch.Tensor:
        """Like a trained network's: the label two voxels off, under noise."""
        label = self.first["label"].long().roll((2, 1), (1, 2))
        scores = torch.empty(classes, *label.shape[1:]).uniform_(generator=torch.Generator().manual_seed(0))
        return scores.scatter_(0, label, 4.0)

    def linked(self, copies: int) -> Path:
        """The cases in nnU-Net's layout, each under `copies` names."""
        folder = self.scratch / f"Dataset{copies:03}_linked"
        for name in ("imagesTr", "labelsTr"):
            (folder / name).mkdir(parents=True, exist_ok=True)
        for number, case in enumerate(self.cases * copies):
            for link, file in (f"imagesTr/c{number}_0000", case.images[0]), (f"labelsTr/c{number}", case.label):
                if not (folder / f"{link}.nii.gz").exists():
                    (folder / f"{link}.nii.gz").symlink_to(file)
        described = {"channel_names": {0: "CT"}, "labels": {name: n for n, name in enumerate(self.config.names)}}
        described |= {"numTraining": len(self.cases) * copies, "file_ending": ".nii.gz"}
        (folder / "dataset.json").write_text(json.dumps(described))
        return folder

    def preflight(self) -> None:
        def ours(copies: int = 1, afresh: bool = True) -> Process:
            if afresh:
                shutil.rmtree(self.scratch / "facts", ignore_errors=True)
            settings = f"data.root={self.linked(copies)}", f"cache_dir={self.scratch}", "preflight.accept=split-leak"
            command = [sys.executable, "-m", "segpilot", "preflight", "--config", CONFIGS / "btcv.yaml"]
            return launch([*command, *(f"--set={setting}" for setting in settings)])

        stage = f"preflight of {len(self.cases)} cases"
        if self.nnunet_python:
            theirs = [self.nnunet_python, "-c", NNUNET_CHECK, self.linked(1)]
            compare(f"{stage}, beside nnU-Net's check", ours, lambda: launch(theirs), self.rounds)
        else:
            alone(stage, ours)
        alone("the same again, on unchanged files", lambda: ours(afresh=False))
        alone("preflight of ten times the cases", lambda: ours(10))

    def preprocessing(self) -> None:
        (case, facts), chain, numbers = (
            self.scanned[0],
            Compose(reference.preprocessing(self.config)),
            itertools.count(),
        )

        def ours() -> None:
            cached(case, facts.digests, self.config.model_copy(update={"cache_dir": f"{self.scratch}/{next(numbers)}"}))

        _, theirs = compare(
            "preprocess one case into the cache", ours, lambda: chain(reference.files(case)), self.rounds
        )
        # The crops can differ by a voxel: ours is taken before resampling, and MONAI's after.
        shift = (
            np.linalg.solve(self.first["resampling"].target.affine, theirs["image"].affine.numpy())[:3, 3]
            .round()
            .astype(int)
        )
        for key, tolerance in ("image", 1e-3), ("label", 0):
            own = self.first[key][:, *(slice(max(0, by), None) for by in shift)]
            peer = theirs[key].as_tensor()[:, *(slice(max(0, -by), None) for by in shift)]
            common = tuple(slice(min(sizes)) for sizes in zip(own.shape, peer.shape, strict=True))
            agree(f"the {key}", (own[common] - peer[common]).abs().max().item(), tolerance)

    def launch(self) -> None:
        def ours() -> Batch:
            report = check(self.config)
            return Batches(self.config, cache_cases(report.survey.scanned, self.config, silent), torch.device("cpu"))[0]

        ours()
        time.sleep(2)  # until then, the new cache files' digests aren't trusted
        ours()
        stage = f"second launch to the first batch, {len(self.cases)} cases"
        compare(stage, ours, lambda: reference.batch(reference.dataset(self.config, self.cases), 0), 1)

    def batches(self) -> None:
        cases, theirs = (
            cache_cases(self.scanned[:3], self.config, silent),
            reference.dataset(self.config, self.cases[:3]),
        )
        threads, steps = torch.get_num_threads(), itertools.count()
        torch.set_num_threads(1)

        def repeated(make: Callable[[int], Any], times: int = 20) -> Callable[[], Any]:
            return lambda: all(make(next(steps)) for _ in range(times))

        ours = Batches(self.config, cases, torch.device("cpu")).__getitem__
        stage = "20 augmented batches of 4 patches, one thread"
        compare(stage, repeated(ours), repeated(lambda step: reference.batch(theirs, step)), self.rounds)
        for count in 30, 300:
            many = Batches(self.config, cases * (count // 3), torch.device("cpu"))
            alone(f"200 batches out of {count} cases", repeated(many.__getitem__, 200))
        torch.set_num_threads(threads)

    def validation(self) -> None:
        def ours(scores: torch.Tensor) -> list[float | None]:
            post = PostTransforms(self.config.model_copy(update={"num_classes": len(scores)}))
            return [dice(*counts) for counts in post.overlap(scores, self.first["label"]).tolist()]

        scores = self.scores()
        stage, theirs = "post-transforms and Dice of one case", lambda: reference.dice(scores, self.first["label"])
        own, peer = compare(stage, lambda: ours(scores), theirs, self.rounds)
        agree("Dice", np.nanmax(np.abs(np.array(own, float) - peer)), 1e-6)
        scores = self.scores(118)
        alone("the same with 118 classes", lambda: ours(scores))

    def way_back(self) -> None:
        uncropped = self.config.preprocess.model_copy(update={"crop_foreground": False})
        self.first = preprocess(self.cases[0], self.config.model_copy(update={"preprocess": uncropped}))
        chain = Compose(reference.preprocessing(self.config)[:-1])  # no crop, so that both start from the same scores
        data, scores = chain(reference.files(self.cases[0])), self.scores()

        def ours() -> np.ndarray:
            return to_scan_grid([(scores, self.first["resampling"])])

        stage = "from logits to the mask on the scan's grid"
        own, peer = compare(stage, ours, lambda: reference.way_back(scores, data, chain), 1)
        agree("a share of the voxels", (own != peer.numpy()).mean(), 1e-5)
        scores = self.scores(118)
        alone("the same with 118 classes", ours)
        del self.first

    def metrics(self) -> None:
        label = open_volume(self.cases[0].label)
        truth = label.read()[..., 0].astype(np.int16)
        prediction = np.asfortranarray(to_scan_grid([(self.scores(), self.first["resampling"])]))
        hot = [one_hot(torch.tensor(mask)[None, None], 14, torch.bool) for mask in (prediction, truth)]
        own, peer = compare(
            "all metrics of one case, beside MONAI's HD95 alone",
            lambda: score_case(prediction, truth, label.grid, [[number] for number in range(1, 14)], 2),
            lambda: compute_hausdorff_distance(*hot, percentile=95, spacing=label.grid.spacing.tolist()),
            self.rounds,
        )
        agree("HD95, in mm,", np.abs([entry["hd95_mm"] for entry in own] - peer[0].numpy()).max(), 1e-4)

    def steps(self, compiled: bool = False) -> None:
        small, full = ("hippocampus_unetr",), ("btcv", "train.batch_size=1")
        variants = [(small, "precision=auto"), (small, "precision=fp32"), (small, "train.fused_attention=false")]
        for recipe, setting in [(small, "train.compile=true")] if compiled else [*variants, (full, "precision=auto")]:
            self._step(recipe[0], self.configured(*recipe, setting), setting, 20 if recipe is small else 1)

    def compiled(self) -> None:
        self.steps(compiled=True)

    def _step(self, name: str, config: Config, setting: str, steps: int) -> None:
        runtime = Runtime.choose(config)
        state, peer = State(config, runtime), reference.Trainer(config, runtime.device)
        state.distribute(1)
        shape = (config.train.batch_size, 1, *config.patch_size)
        batch = Batch(torch.rand(shape), torch.randint(config.num_classes, shape), [])

        def ours(times: int = steps) -> float:
            Runtime.choose(config)  # the peer turns TF32 off
            return [train_step(state, [batch]) for _ in range(times)][-1].item()

        def theirs(times: int = steps) -> list[float]:
            return [peer.step(batch.image, batch.label) for _ in range(times)]

        ours(1), theirs(1)
        compare(f"{steps} training steps of {name}, {setting} ({runtime.precision})", ours, theirs, self.rounds)

    def cuda(self) -> None:
        if not torch.cuda.is_available():
            print("| CUDA: not run, since there is no GPU | | | | | |")
            return
        self.end_to_end(self.config, steps=50)

    def end_to_end(self, config: Config, steps: int) -> None:
        runtime = Runtime.choose(config)
        state, peer = State(config, runtime), reference.Trainer(config, runtime.device)
        stream = Batches(config, cache_cases(self.scanned, config, silent), runtime.device).starting_at(0)
        workers = min(8, os.cpu_count() or 1)
        loader = DataLoader(reference.dataset(config, self.cases), workers, persistent_workers=True, pin_memory=True)
        their_stream = (batch for _ in itertools.count() for batch in loader)

        def ours() -> float:
            Runtime.choose(config)
            return [train_step(state, [next(stream)]) for _ in range(steps)][-1].item()

        def theirs() -> list[float]:
            return [peer.step(batch["image"], batch["label"]) for batch in itertools.islice(their_stream, steps)]

        def our_mask() -> list[str]:
            model = Model(config, state.model.eval(), Runtime.choose(config), list(range(config.num_classes)))
            return predict([model], [Case("a", self.cases[0].images)], self.scratch / "masks", overwrite=True)

        ours(), theirs()
        compare(f"{steps} steps with their data on {runtime}", ours, theirs, self.rounds)
        compare(f"one predicted scan on {runtime}", our_mask, lambda: peer.predict(self.cases[0]), self.rounds)
        stream.close()


STAGES = ["preflight", "preprocessing", "launch", "batches", "validation", "way_back", "metrics", "steps", "cuda"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path, help="full-size CT scans with 14 classes, in a layout that segpilot reads")
    parser.add_argument("--only", nargs="+", choices=[*STAGES, "compiled"], default=STAGES)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--nnunet-python", metavar="PYTHON", help="an interpreter that has nnunetv2, for its check")
    arguments = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(arguments.root, Path(scratch), arguments.rounds, arguments.nnunet_python)
        print("| stage | peer | segpilot | times as fast | peer's memory | segpilot's |\n|---|---|---|---|---|---|")
        for stage in arguments.only:
            getattr(bench, stage)()


if __name__ == "__main__":
    main()
