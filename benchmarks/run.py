"""Each stage of segpilot beside the plain MONAI way, on a data set in BTCV's layout. See docs/benchmarks.md."""

import argparse
import itertools
import json
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from monai.data import MetaTensor
from monai.metrics import compute_hausdorff_distance
from monai.networks import one_hot
from monai.transforms import Compose

import reference
from measure import HEADER, Process, agree, alone, compare, launch
from segpilot.config import Config
from segpilot.core.data import Batches, cache_cases
from segpilot.core.heads import Head, build_head
from segpilot.core.preprocessing import Preprocessed, preprocess_case
from segpilot.core.trainer import Trainer
from segpilot.evaluation.metrics import ScoredStructure, dice, score_case
from segpilot.formats.readers import open_volume
from segpilot.inference.scan_grid import NetworkOutput, blocks_on_scan_grid, network_axis
from segpilot.inference.sliding_window import SLAB_SCORES, Slab
from segpilot.preflight import check
from segpilot.runtime.devices import Runtime
from segpilot.runtime.tensors import Batch
from segpilot.training.cache import cached
from segpilot.training.run_folder import CheckedCase
from segpilot.transforms.batch_augment import BatchAugment
from workloads import CONFIGS, Scans, noise, predictor_of, race, take_steps, with_monais_augmentation

CPU = torch.device("cpu")
NNUNET_CHECK = """
import sys
from nnunetv2.experiment_planning.verify_dataset_integrity import verify_dataset_integrity
verify_dataset_integrity(sys.argv[1], 2)
"""
STAGES = [
    "preflight",
    "preprocessing",
    "launch",
    "batches",
    "augmentation",
    "validation",
    "way_back",
    "metrics",
    "steps",
    "cuda",
]


class Bench:
    """Has a method for each of the STAGES, which prints that stage's rows."""

    def __init__(self, root: Path, scratch: Path, rounds: int, nnunet_python: str | None) -> None:
        self.scratch = scratch
        self.rounds = rounds
        self.nnunet_python = nnunet_python
        self.scans = Scans(root, scratch / "cache")
        self.config = self.scans.config
        self.cases = self.scans.cases

    @cached_property
    def first(self) -> Preprocessed:
        return preprocess_case(self.cases[0], self.config)

    def head(self, classes: int) -> Head:
        return build_head(self.config.model_copy(update={"num_classes": classes, "class_names": None}))

    def preflight(self) -> None:
        def ours(copies: int = 1, afresh: bool = True) -> Process:
            if afresh:
                shutil.rmtree(self.scratch / "facts", ignore_errors=True)
            command = [sys.executable, "-m", "segpilot", "preflight", "--config", CONFIGS / "btcv.yaml"]
            command.append(f"--set=data.root={self._linked(copies)}")
            command.append(f"--set=cache_dir={self.scratch}")
            command.append("--set=preflight.accept=split-leak")
            return launch(command)

        def theirs() -> Process:
            return launch([self.nnunet_python, "-c", NNUNET_CHECK, self._linked(1)])

        stage = f"preflight of {len(self.cases)} cases"
        if self.nnunet_python:
            compare(f"{stage}, beside nnU-Net's check", ours, theirs, self.rounds)
        else:
            alone(stage, ours)
        alone("the same again, on unchanged files", lambda: ours(afresh=False))
        alone("preflight of ten times the cases", lambda: ours(copies=10))

    def _linked(self, copies: int) -> Path:
        """The cases in nnU-Net's layout, each under `copies` names."""
        folder = self.scratch / f"Dataset{copies:03}_linked"
        if folder.exists():
            return folder
        (folder / "imagesTr").mkdir(parents=True)
        (folder / "labelsTr").mkdir()
        for number, case in enumerate(self.cases * copies):
            (folder / f"imagesTr/c{number}_0000.nii.gz").symlink_to(case.images[0])
            (folder / f"labelsTr/c{number}.nii.gz").symlink_to(case.label)
        description = {
            "channel_names": {0: "CT"},
            "labels": {name: number for number, name in enumerate(self.config.names)},
            "numTraining": len(self.cases) * copies,
            "file_ending": ".nii.gz",
        }
        (folder / "dataset.json").write_text(json.dumps(description))
        return folder

    def preprocessing(self) -> None:
        checked = self.scans.checked[0]
        chain = Compose(reference.preprocessing(self.config))

        def ours() -> None:
            empty_cache = tempfile.mkdtemp(dir=self.scratch)
            cached(
                checked.case,
                checked.digests,
                self.config.model_copy(update={"cache_dir": empty_cache}),
                preprocess_case,
            )

        def theirs() -> dict[str, Any]:
            return chain(reference.files(checked.case))

        peer = compare("preprocess one case into the cache", ours, theirs, self.rounds).theirs
        # The crops can differ by a voxel: ours is taken before resampling, and MONAI's after.
        their_grid_in_ours = np.linalg.solve(self.first.resampling.target.affine, peer["image"].affine.numpy())
        shift = their_grid_in_ours[:3, 3].round().astype(int)
        agree("the image", largest_difference(self.first.image, peer["image"].as_tensor(), shift), 1e-3)
        agree("the label", largest_difference(self.first.label, peer["label"].as_tensor(), shift), 0)

    def launch(self) -> None:
        def ours() -> Batch:
            scanned = check(self.config).survey.scanned
            checked = [CheckedCase(entry.case, entry.facts.digests) for entry in scanned]
            return Batches(self.config, cache_cases(checked, self.config), CPU)[0]

        def theirs() -> dict[str, Any]:
            return reference.batch(reference.dataset(self.config, self.cases), 0)

        ours()
        time.sleep(2)  # until then, the new cache files' digests aren't trusted
        ours()
        compare(f"second launch to the first batch, {len(self.cases)} cases", ours, theirs, rounds=1)

    def batches(self) -> None:
        cases = self.scans.cached(3)
        dataset = reference.dataset(self.config, self.cases[:3])
        ours = repeated(Batches(self.config, cases, CPU).__getitem__, 20)
        theirs = repeated(lambda index: reference.batch(dataset, index), 20)
        with one_thread():
            compare("20 augmented batches of 4 patches, one thread", ours, theirs, self.rounds)
            for count in 30, 300:
                many = Batches(self.config, cases * (count // len(cases)), CPU)
                alone(f"200 batches out of {count} cases", repeated(many.__getitem__, 200))

    def augmentation(self) -> None:
        config = self.scans.recipe("btcv_dynunet", "patch_size=128", "train.batch_size=2")
        cases = self.scans.cached(3)
        loader = Batches(config, cases, CPU)
        loader_with_monai = Batches(with_monais_augmentation(config), cases, CPU)
        always = [entry.model_copy(update={"prob": 1}) for entry in config.batch_augment]
        with one_thread():
            self._augment("RandAffine on two 128^3 patches, one thread", config, always[:1], loader.load(0))
            self._augment("... and the DynUNet recipe's four changes of intensity", config, always, loader.load(0))
            stage = "the loader's work for 20 such batches, beside that with the recipe's list under `augment`"
            compare(stage, repeated(loader.load, 20), repeated(loader_with_monai.load, 20), self.rounds)

    def _augment(self, stage: str, config: Config, entries: list[Any], batch: Batch) -> None:
        config = config.model_copy(update={"batch_augment": entries})
        augment = BatchAugment(config)
        chain = reference.dictionary_transforms(config)

        def ours(seed: int) -> None:
            augment({"image": batch["image"].clone(), "label": batch["label"].clone(), "case": batch["case"]}, seed)

        def theirs(seed: int) -> None:
            chain.set_random_state(seed)
            for image, label in zip(batch["image"], batch["label"], strict=True):
                chain({"image": MetaTensor(image), "label": MetaTensor(label)})

        compare(stage, repeated(ours, 1), repeated(theirs, 1), self.rounds)

    def validation(self) -> None:
        label = self.first.label

        def ours() -> list[float | None]:
            counts = self.head(len(logits)).overlap(logits, label)
            return [dice(*class_counts) for class_counts in counts.tolist()]

        logits = trained_logits(label, 14)
        own, peer = compare(
            "post-transforms and Dice of one case", ours, lambda: reference.dice(logits, label), self.rounds
        )
        agree("Dice", np.nanmax(np.abs(np.array(own, float) - peer)), 1e-6)
        logits = trained_logits(label, 118)
        alone("the same with 118 classes", ours)

    def way_back(self) -> None:
        # Without the crop, both sides start from the same logits.
        uncropped = preprocess_case(self.cases[0], self.scans.recipe("btcv", "preprocess.crop_foreground=false"))
        chain = Compose(reference.preprocessing(self.config)[:-1])
        data = chain(reference.files(self.cases[0]))

        def ours() -> np.ndarray:
            return self._mask(logits, uncropped)

        logits = trained_logits(uncropped.label, 14)
        stage = "from logits to the mask on the scan's grid"
        own, peer = compare(stage, ours, lambda: reference.way_back(logits, data, chain), rounds=1)
        agree("a share of the voxels", (own != peer.numpy()).mean(), 1e-5)
        logits = trained_logits(uncropped.label, 118)
        alone("the same with 118 classes", ours)

    def _mask(self, logits: torch.Tensor, case: Preprocessed) -> np.ndarray:
        """What the Predictor makes of these logits."""
        head = self.head(len(logits))
        output = NetworkOutput(as_slabs(logits, network_axis(case.resampling, 2)), case.resampling)
        mask = np.zeros(open_volume(self.cases[0].label).grid.shape, np.int16, order="F")
        for block in blocks_on_scan_grid([output], 2, head.background_logits(), head.decode):
            mask[block.index] = head.decode(block.logits[0]).numpy()
        return mask

    def metrics(self) -> None:
        label = open_volume(self.cases[0].label)
        truth = label.read()[..., 0].astype(np.int16)
        prediction = self._mask(trained_logits(self.first.label, 14), self.first)
        structures = [ScoredStructure(str(number), [number]) for number in range(1, 14)]
        hot_prediction = one_hot(torch.tensor(prediction)[None, None], 14, torch.bool)
        hot_truth = one_hot(torch.tensor(truth)[None, None], 14, torch.bool)
        spacing = label.grid.spacing.tolist()
        own, peer = compare(
            "all metrics of one case, beside MONAI's HD95 alone",
            lambda: score_case(prediction, truth, label.grid, structures, 2),
            lambda: compute_hausdorff_distance(hot_prediction, hot_truth, percentile=95, spacing=spacing),
            self.rounds,
        )
        agree("HD95, in mm,", np.abs([entry.hd95_mm for entry in own] - peer[0].numpy()).max(), 1e-4)

    def steps(self) -> None:
        self._steps("hippocampus_unetr", "precision=auto", 20)
        self._steps("hippocampus_unetr", "precision=fp32", 20)
        self._steps("hippocampus_unetr", "train.fused_attention=false", 20)
        self._steps("btcv_tutorial", "train.batch_size=1", 1)

    def compiled(self) -> None:
        self._steps("hippocampus_unetr", "train.compile=true", 20)

    def _steps(self, recipe: str, setting: str, steps: int) -> None:
        config = self.scans.recipe(recipe, setting)
        runtime = Runtime.choose(config)
        trainer = Trainer(config, runtime)
        peer = reference.Trainer(config, runtime.device)
        batch = noise(config, runtime.device)

        def ours(steps: int = steps) -> None:
            take_steps(trainer, itertools.repeat(batch), steps)

        def theirs(steps: int = steps) -> None:
            for _ in range(steps):
                peer.step(batch["image"], batch["label"])

        with runtime.active(), trainer.updater.wrapping():
            ours(1)
            theirs(1)
            compare(f"{steps} training steps of {recipe}, {setting} ({runtime.precision})", ours, theirs, self.rounds)

    def cuda(self) -> None:
        if not torch.cuda.is_available():
            print("| CUDA: not run, since there is no GPU | | | | | |")
            return
        with race(self.scans, self.config) as both:
            runtime = both.trainer.runtime
            both.our_steps(50)
            both.their_steps(50)
            stage = f"50 steps with their data on {runtime}"
            compare(stage, lambda: both.our_steps(50), lambda: both.their_steps(50), self.rounds)

            predictor = predictor_of(both.trainer)
            case = self.cases[0]
            stage = f"one predicted scan on {runtime}"
            compare(stage, lambda: predictor.predict(case), lambda: both.peer.predict(case), self.rounds)


def trained_logits(label: torch.Tensor, classes: int) -> torch.Tensor:
    """Like a trained network's: the label two voxels off, under noise."""
    shifted = label.long().roll((2, 1), (1, 2))
    logits = torch.empty(classes, *label.shape[1:]).uniform_(generator=torch.Generator().manual_seed(0))
    return logits.scatter_(0, shifted, 4.0)


def as_slabs(logits: torch.Tensor, axis: int) -> Iterator[Slab]:
    """In slabs as thick as those that the stitching hands over."""
    thickness = max(1, SLAB_SCORES // logits.select(axis + 1, 0).numel())
    for number, planes in enumerate(logits.split(thickness, dim=axis + 1)):
        yield Slab(axis, number * thickness, planes)


def largest_difference(ours: torch.Tensor, theirs: torch.Tensor, shift: np.ndarray) -> float:
    """Where the two overlap. Their first voxel lies at `shift` in ours."""
    for dim, offset in enumerate(shift.tolist(), start=1):
        our_start = max(0, offset)
        their_start = max(0, -offset)
        length = min(ours.shape[dim] - our_start, theirs.shape[dim] - their_start)
        ours = ours.narrow(dim, our_start, length)
        theirs = theirs.narrow(dim, their_start, length)
    return (ours - theirs).abs().max().item()


def repeated(work: Callable[[int], Any], times: int) -> Callable[[], None]:
    """A function that calls `work` so many times, each time with a number that it hasn't had yet."""
    numbers = itertools.count()

    def run() -> None:
        for _ in range(times):
            work(next(numbers))

    return run


@contextmanager
def one_thread() -> Iterator[None]:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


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
        print(HEADER)
        for stage in arguments.only:
            getattr(bench, stage)()


if __name__ == "__main__":
    main()
