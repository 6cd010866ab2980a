"""Training batches. Each is a pure function of (seed, step, rank), which is what makes resuming exact."""

import itertools
import threading
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from monai.transforms import Compose

from segpilot.config import Config
from segpilot.config.resolver import resolve
from segpilot.errors import ConfigError
from segpilot.parallel import prefetch, usable_cores
from segpilot.transforms.cache import CachedCase
from segpilot.transforms.configured import build_transforms, run
from segpilot.transforms.patches import RandPatchd
from segpilot.volumes.labels import IGNORED, LabelMap, allowed


def augmentation(config: Config) -> Compose:
    spacing, train = config.preprocess.spacing or (1, 1, 1), config.train
    crop = RandPatchd(resolve(config).crop["patch_size"], spacing, train.foreground_share, train.balance_classes)
    return Compose([crop, *build_transforms("augment", config.augment)])


@dataclass
class Batch:
    image: torch.Tensor
    label: torch.Tensor
    cases: list[str]


class Batches:
    def __init__(
        self,
        config: Config,
        cases: Sequence[CachedCase],
        device: torch.device,
        rank: int = 0,
        world_size: int = 1,
        debug: bool = False,
    ) -> None:
        self._config, self._cases, self._rank, self._world_size = config, cases, rank, world_size
        self._lowest_label = IGNORED if LabelMap.of(config).ignores else 0
        self._debug, self._per_thread = debug, threading.local()
        self._device = device
        self._pin = device.type == "cuda" and not config.train.cache_on_device
        self._held = {
            case.name: {key: torch.tensor(case.array(key), device=device) for key in ("image", "label")}
            for case in (cases if config.train.cache_on_device else ())
        }

    def __getitem__(self, index: int) -> Batch:
        if not hasattr(self._per_thread, "chain"):  # a random transform keeps its draw in itself
            self._per_thread.chain = augmentation(self._config)
        config, chain, size = self._config, self._per_thread.chain, self._config.train.batch_size
        chain.set_random_state(seed_for(config.seed, index, self._rank))
        first = (index * self._world_size + self._rank) * size
        visits = (divmod(number, len(self._cases)) for number in range(first, first + size))
        cases = [self._cases[_shuffled(config.seed, epoch, len(self._cases))[place]] for epoch, place in visits]
        patches = [self._checked(run(chain, {"case": c, **self._held.get(c.name, {})}, c.name), c) for c in cases]
        image, label = (torch.stack(column) for column in zip(*patches, strict=True))
        if self._pin:
            image, label = image.pin_memory(), label.pin_memory()
        return Batch(image, label, [case.name for case in cases])

    def starting_at(self, index: int) -> Generator[Batch, None, None]:
        threads = self._config.train.loader_threads or (1 if self._device.type == "cpu" else min(8, usable_cores()))
        return prefetch(self._on_loader_thread, itertools.count(index), threads)

    def _on_loader_thread(self, index: int) -> Batch:
        if torch.get_num_threads() > 1:  # OpenMP would give each loader a team of its own, to fight the network's
            torch.set_num_threads(1)
        if self._device.type == "cuda":  # or pinning would open a context on the first GPU
            torch.cuda.set_device(self._device)
        return self[index]

    def _checked(self, patch: Any, case: CachedCase) -> tuple[torch.Tensor, torch.Tensor]:
        if not isinstance(patch, dict):
            raise ConfigError("augment: a transform must return one dictionary. train.batch_size counts the patches.")
        image, label = (torch.as_tensor(patch[key]).as_subclass(torch.Tensor) for key in ("image", "label"))
        size, classes = self._config.patch_size, self._config.num_classes
        if image.shape != (len(self._config.data.modality), *size) or label.shape != (1, *size):
            raise ConfigError(
                f"augment: it turned a patch of {list(size)} into an image of {list(image.shape)} and a label "
                f"of {list(label.shape)}. 90-degree turns need two axes of one length."
            )
        label = label.contiguous()
        whole = label.to(torch.int16)
        if label.device.type == "cpu" or self._debug:  # looking at a GPU's tensor stalls it
            lowest, highest = whole.aminmax()
            if lowest < self._lowest_label or highest >= classes or (whole is not label and not whole.equal(label)):
                raise ConfigError(
                    f"augment: the label of {case.name} came out with values other than {allowed(classes)}. "
                    "Move labels with nearest-neighbour interpolation, and change only the image's intensity."
                )
        return image.float(), whole


def seed_for(*numbers: int) -> int:
    return int(np.random.SeedSequence(numbers).generate_state(1)[0])


@lru_cache(maxsize=8)
def _shuffled(seed: int, epoch: int, count: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(count)
