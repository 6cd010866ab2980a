"""Which cases and patches make a batch. A batch depends only on the seed, step and rank, so resuming is exact.

A batch is a dictionary:
    image       float32, as (batch, channel, x, y, z)
    label       int16, as (batch, 1, x, y, z). An ignored voxel is -1
    case        the name of each patch's case
    unlabelled  with `data.unlabelled`: more images, from scans without a label
It also has each of `data.columns`, and whatever the config's transforms add, such as a cached distance map.
"""

import threading
from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import lru_cache
from typing import Any, Literal

import numpy as np
import torch
from monai.data import MetaTensor
from monai.transforms import Compose, Randomizable, Transform

from segpilot.config import Config
from segpilot.config.resolver import resolve
from segpilot.core.preprocessing import preprocess_case
from segpilot.errors import ConfigError
from segpilot.formats.label_map import IGNORED, LabelMap, allowed
from segpilot.parallel import in_parallel
from segpilot.progress import Progress, silent
from segpilot.runtime.tensors import Batch, collate, load_ahead, loader_threads, plain_tensor, seed_for, send_batch
from segpilot.training.cache import CachedCase, cached, prune_cache
from segpilot.training.run_folder import CheckedCase
from segpilot.transforms.batch_augment import BatchAugment
from segpilot.transforms.configured import build_transforms, run

BACKGROUND = 0
# Each use of random numbers mixes its own constant into the seed, so that no two uses draw the same numbers.
BATCH_AUGMENT_STREAM = 2
UNLABELLED_STREAM = 3


def cache_cases(cases: Sequence[CheckedCase], config: Config, progress: Progress = silent) -> list[CachedCase]:
    """Preprocess each case into the cache, unless it is there already. core/preprocessing.py has the steps."""

    def cache(checked: CheckedCase) -> CachedCase:
        return replace(cached(checked.case, checked.digests, config, preprocess_case), columns=checked.case.columns)

    entries = in_parallel("Caching", cache, cases, progress)
    prune_cache(config)
    return entries


def augmentation(config: Config) -> Compose:
    """The dictionary transforms that make one patch of a cached case: the crop, and then the config's `augment`."""
    augment = build_transforms("augment", config.augment, keeps_aligned=config.trainer is not None)
    crop = RandPatchd(
        patch_size=resolve(config).crop["patch_size"],
        spacing=config.preprocess.spacing or (1, 1, 1),
        foreground_share=config.train.foreground_share,
        balance_classes=config.train.balance_classes,
        placement=config.train.patch_placement,
    )
    return Compose([crop, *augment])


class Batches:
    """The endless sequence of a run's batches, augmented and on the training device.

    Threads cut the patches and apply `augment`. `batch_augment` follows on the device. With `debug`, the labels are
    checked even where that waits for a GPU.

    Example:
        batches = Batches(config, cases, torch.device("cuda"))
        batches[7]["image"]  # the same at every call
        for batch in batches.starting_at(0):
            ...
    """

    def __init__(
        self,
        config: Config,
        cases: Sequence[CachedCase],
        device: torch.device,
        rank: int = 0,
        world_size: int = 1,
        debug: bool = False,
        unlabelled: Sequence[CachedCase] = (),
    ) -> None:
        self.config = config
        self.device = device
        self.rank = rank
        self.debug = debug
        train = config.train
        self._sampler = CaseSampler(cases, train.batch_size, config.seed, rank, world_size, train.case_weights)
        self._unlabelled_sampler = None
        if unlabelled:
            size = train.unlabelled_batch_size or train.batch_size
            seed = seed_for(config.seed, UNLABELLED_STREAM)
            self._unlabelled_sampler = CaseSampler(unlabelled, size, seed, rank, world_size)

        # MPS lacks float64, which MONAI's transforms use, and parts of grid_sample. It shares the CPU's memory.
        self._augment_device = torch.device("cpu") if device.type == "mps" else device
        self._batch_augment = BatchAugment(config)
        self._lowest_label = IGNORED if LabelMap.of(config).ignores else 0
        self._per_thread = threading.local()
        self._held_volumes = {}
        if train.cache_on_device:
            for case in (*cases, *unlabelled):
                self._held_volumes[case.folder] = {
                    key: torch.tensor(case.array(key), device=self._augment_device) for key in case.volumes
                }

    def __getitem__(self, index: int) -> Batch:
        """The batch with this number, made on the calling thread."""
        return self.finish(send_batch(self.load(index), self._augment_device), index)

    def starting_at(self, index: int) -> Generator[Batch, None, None]:
        """The batches from this number on, loaded ahead of their use. Close the generator to end its threads."""
        threads = self.config.train.loader_threads or loader_threads(self.device)
        with closing(load_ahead(self.load, index, self._augment_device, threads)) as loaded:
            for number, batch in enumerate(loaded, start=index):
                yield self.finish(batch, number)

    def load(self, index: int) -> Batch:
        """The loader's part of the work: choose the cases, cut a patch of each, and apply `augment`."""
        patches = self._patches(self._sampler, index)
        for patch in patches:
            patch["label"] = self._checked_label(patch["label"], "augment", patch["case"])
        batch = collate(patches, self.device)
        if self._unlabelled_sampler:  # their labels are all -1, and exist only because transforms expect one
            batch["unlabelled"] = collate(self._patches(self._unlabelled_sampler, index), self.device)
        return batch

    def finish(self, batch: Batch, index: int) -> Batch:
        """The device's part of the work: `batch_augment`."""
        unlabelled = batch.pop("unlabelled") if self._unlabelled_sampler else None
        batch = self._batch_augment(batch, seed_for(self.config.seed, index, self.rank, BATCH_AUGMENT_STREAM))
        if self._batch_augment.may_spoil_labels:
            batch["label"] = self._checked_label(batch["label"], "batch_augment", " or ".join(batch["case"]))
        if unlabelled:
            seed = seed_for(self.config.seed, index, self.rank, UNLABELLED_STREAM)
            batch["unlabelled"] = self._batch_augment(unlabelled, seed)["image"]
        return send_batch(batch, self.device)

    def _patches(self, sampler: "CaseSampler", index: int) -> list[dict[str, Any]]:
        if not hasattr(self._per_thread, "chain"):  # a random transform stores its draw, so threads can't share one
            self._per_thread.chain = augmentation(self.config)
        chain = self._per_thread.chain
        chain.set_random_state(seed_for(sampler.seed, index, self.rank))

        patches = []
        for case in sampler.cases_of(index):
            columns = {name: case.columns[name] for name in self.config.data.columns if name in case.columns}
            patch = run(chain, {"case": case, **columns, **self._held_volumes.get(case.folder, {})}, case.name)
            image, label = self._checked_volumes(patch)
            patches.append({**columns, **patch, "image": image.float(), "label": label, "case": case.name})
        return patches

    def _checked_volumes(self, patch: Any) -> tuple[torch.Tensor, torch.Tensor]:
        for key in "image", "label":
            if not isinstance(patch, dict) or not isinstance(patch.get(key), torch.Tensor | np.ndarray):
                raise ConfigError(
                    f"augment: a transform must return one dictionary, with a tensor or an array under '{key}'. "
                    "train.batch_size counts the patches."
                )
        image = plain_tensor(patch["image"])
        label = plain_tensor(patch["label"])
        size = self.config.patch_size
        if image.shape != (len(self.config.data.modality), *size) or label.shape != (1, *size):
            raise ConfigError(
                f"augment: it turned a patch of {list(size)} into an image of {list(image.shape)} and a label "
                f"of {list(label.shape)}. Rotations by 90 degrees need two axes of one length."
            )
        return image, label

    def _checked_label(self, label: torch.Tensor, key: str, cases: str) -> torch.Tensor:
        """The label as int16, unless the transforms under `key` have left a value in it that isn't a class."""
        label = label.contiguous()
        whole = label.to(torch.int16)
        if not label.is_cpu and not self.debug:  # looking at a GPU's tensor waits for the GPU
            return whole
        lowest, highest = whole.aminmax()
        in_range = lowest >= self._lowest_label and highest < self.config.num_classes
        if not in_range or (whole is not label and not whole.equal(label)):
            raise ConfigError(
                f"{key}: the label of {cases} came out with values other than {allowed(self.config.num_classes)}. "
                "Move labels with nearest-neighbour interpolation, and change only the image's intensity."
            )
        return whole


class CaseSampler:
    """Chooses the cases of each batch. An epoch draws each case once, or in proportion to its column `weights`."""

    def __init__(
        self,
        cases: Sequence[CachedCase],
        batch_size: int,
        seed: int,
        rank: int = 0,
        world_size: int = 1,
        weights: str | None = None,
    ) -> None:
        self.cases = cases
        self.batch_size = batch_size
        self.seed = seed
        self.rank = rank
        self.world_size = world_size
        self.weights = np.array([case.columns[weights] for case in cases], float) if weights else None
        if self.weights is not None and not self.weights.any():
            raise ConfigError(f"train.case_weights: {weights} is 0 for every training case, so none would be drawn.")
        self._order_of = lru_cache(maxsize=8)(self._draw_epoch)

    def cases_of(self, index: int) -> list[CachedCase]:
        first_visit = (index * self.world_size + self.rank) * self.batch_size
        cases = []
        for visit in range(first_visit, first_visit + self.batch_size):
            epoch, place = divmod(visit, len(self.cases))
            cases.append(self.cases[self._order_of(epoch)[place]])
        return cases

    def _draw_epoch(self, epoch: int) -> np.ndarray:
        random = np.random.default_rng([self.seed, epoch])
        count = len(self.cases)
        if self.weights is None:
            return random.permutation(count)
        return random.choice(count, size=count, p=self.weights / self.weights.sum())


class RandPatchd(Randomizable, Transform):
    """Cut one patch out of each volume of a cached "case", padded where the case is smaller than the patch.

    It does the work of SpatialPadd and RandCropByPosNegLabeld, and reads only the patch from the disk.

    Args:
        foreground_share: The share of the patches that are placed on a foreground voxel.
        balance_classes: Whether each class of a case is chosen equally often, and not by its size.
        placement: "centred" puts the chosen voxel in the middle of the patch. "anywhere" puts it at any place
            in the patch, as a sliding window finds it, and lets more patches reach the scan's borders.
    """

    def __init__(
        self,
        patch_size: Sequence[int],
        spacing: Sequence[float],
        foreground_share: float,
        balance_classes: bool,
        placement: Literal["centred", "anywhere"] = "centred",
    ) -> None:
        self.patch_size = np.array(patch_size)
        self.affine = torch.tensor([*spacing, 1], dtype=torch.float64).diag()
        self.foreground_share = foreground_share
        self.balance_classes = balance_classes
        self.placement = placement

    def __call__(self, data: dict[str, Any]) -> dict[str, Any]:
        case = data["case"]
        corner = self.choose_corner(case)
        box = [slice(start, start + size) for start, size in zip(corner, self.patch_size, strict=True)]
        patch = {key: value for key, value in data.items() if key != "case"}
        for key in case.volumes:
            if key in data:  # train.cache_on_device holds this volume for all patches, so the cut must be a copy
                cut = data[key][:, *box].clone()
            else:  # a new memory map is copy-on-write, so transforms may change the cut in place
                cut = torch.from_numpy(case.array(key)[:, *box])
            patch[key] = MetaTensor(self._padded(cut), self.affine.clone())
        return patch

    def choose_corner(self, case: CachedCase) -> list[int]:
        """Draw the patch's first voxel."""
        last_corner = np.maximum(case.shape - self.patch_size, 0)
        foreground = [number for number in case.class_voxels if number != BACKGROUND]

        if foreground and self.R.random() < self.foreground_share:
            voxel = case.position(self._choose_class(case, foreground), self.R)
        elif BACKGROUND in case.class_voxels:  # only part of this case is annotated
            voxel = case.position(BACKGROUND, self.R)
        elif self.placement == "anywhere":
            voxel = tuple(self.R.randint(case.shape))
        else:
            return self.R.randint(last_corner + 1).tolist()

        place_in_patch = self.patch_size // 2
        if self.placement == "anywhere":
            place_in_patch = self.R.randint(self.patch_size)
        elif BACKGROUND in case.class_voxels:
            # If only every other slice is drawn, centred patches would always have those slices at the same places,
            # and a strided network would learn stripes.
            place_in_patch = np.clip(place_in_patch + self.R.randint(-2, 2, 3), 0, self.patch_size - 1)
        return np.clip(voxel - place_in_patch, 0, last_corner).tolist()

    def _choose_class(self, case: CachedCase, foreground: list[int]) -> int:
        weights = np.ones(len(foreground))
        if not self.balance_classes:
            weights = np.array([case.class_voxels[number] for number in foreground])
        return self.R.choice(foreground, p=weights / weights.sum())

    def _padded(self, cut: torch.Tensor) -> torch.Tensor:
        """Add zeros on both sides, as the sliding window does to a scan that is smaller than the patch."""
        missing = (self.patch_size - cut.shape[1:]).tolist()
        if not any(missing):
            return cut
        padding = []
        for count in reversed(missing):  # torch takes the last axis first
            padding += [count // 2, count - count // 2]
        return torch.nn.functional.pad(cut, padding)
