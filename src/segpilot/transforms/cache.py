"""Preprocessed cases on disk, keyed by the files' content and the settings, and read by memory-mapping."""

import inspect
import json
import logging
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import monai
import numpy as np
from filelock import FileLock

from segpilot import components
from segpilot.config import Config
from segpilot.datasets.cases import Case
from segpilot.datasets.reading import label_settings
from segpilot.errors import SegpilotError
from segpilot.files import atomic, write_json
from segpilot.formats.digests import Store, key_of
from segpilot.transforms.preprocessing import preprocess
from segpilot.volumes.labels import IGNORED

VERSION = 1  # raise it with any change to what preprocessing computes
POSITIONS = 5000  # kept of each class, as centres for patches
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class CachedCase:
    name: str
    folder: Path
    shape: tuple[int, ...]
    class_voxels: dict[int, int]  # the background is among them only if some voxels are ignored

    def array(self, name: str) -> np.ndarray:
        """The image, label or positions. Mapped anew each time, so that no change lasts and memory doesn't pile up."""
        return np.load(f"{self.folder}/{name}.npy", mmap_mode="c")  # numpy would resolve a Path, slowly

    def position(self, number: int, random: np.random.RandomState) -> tuple[np.intp, ...]:
        """A random voxel of a class."""
        start = sum(min(voxels, POSITIONS) for other, voxels in self.class_voxels.items() if other < number)
        offset = self.array("positions")[start + random.randint(min(self.class_voxels[number], POSITIONS))]
        return np.unravel_index(offset, self.shape)


def cached(case: Case, digests: dict[str, str], config: Config) -> CachedCase:
    """The case from the cache, built first if need be. `digests` are of the files that the preflight passed."""
    labels = (config.labels.model_dump(include={"map", "others", "ignore"}), label_settings(case, config.labels))
    settings = config.num_classes, labels, config.preprocess.model_dump(), _own_code(config)
    key = key_of(VERSION, monai.__version__, list(digests.values()), list(case.structures), settings)
    folder, store = Path(config.cache_dir, "cases", key), Store(config.cache_dir)
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / ".lock"):  # processes that share the cache build each case once
        if entry := _load(case, folder, store):
            return entry
        data = preprocess(case, config)
        for file, digest in digests.items():
            if store.digest(Path(file)) != digest:
                raise SegpilotError(f"{file} has changed since the preflight read it. Start again.")
        return _save(case, folder, store, data["image"].numpy(), data["label"].numpy())


def _own_code(config: Config) -> list[str]:
    """The source of the user's own transforms, so that editing one rebuilds the cache."""
    sources = []
    for entry in config.preprocess.extra:
        if components.is_import_path(entry.name):
            with suppress(OSError, TypeError):
                sources.append(
                    Path(inspect.getfile(components.find("preprocess.extra", entry.name))).read_text("latin-1")
                )
    return sources


def _load(case: Case, folder: Path, store: Store) -> CachedCase | None:
    if not (folder / "case.json").exists():
        return None
    with suppress(OSError, ValueError, KeyError, TypeError):
        content, checksum = json.loads((folder / "case.json").read_bytes())
        if checksum == _checksum(content, folder, store):
            return CachedCase(case.name, folder, tuple(content["shape"]), dict(content["class_voxels"]))
    log.warning("The cached copy of %s in %s is damaged, and is built again.", case.name, folder)
    return None


def _checksum(content: object, folder: Path, store: Store) -> str:
    return key_of(content, [store.digest(folder / f"{name}.npy") for name in ("image", "label", "positions")])


def _save(case: Case, folder: Path, store: Store, image: np.ndarray, label: np.ndarray) -> CachedCase:
    class_voxels, positions = _class_positions(label.ravel())
    for leftover in folder.glob(".partial-*"):
        leftover.unlink()
    for name, array in ("image", image), ("label", label), ("positions", positions):
        with atomic(folder / f"{name}.npy") as partial, partial.open("wb") as file:
            np.lib.format.write_array_header_1_0(file, np.lib.format.header_data_from_array_1_0(array))
            file.write(array.data)  # unlike np.save, this says why when it fails
    content = {"shape": label.shape[1:], "class_voxels": list(class_voxels.items())}
    write_json(folder / "case.json", [content, _checksum(content, folder, store)])
    return CachedCase(case.name, folder, label.shape[1:], class_voxels)


def _class_positions(label: np.ndarray) -> tuple[dict[int, int], np.ndarray]:
    """Each class's voxel count, and a sample of its offsets, class after class."""
    annotated_background = label.min() == IGNORED  # otherwise patches find the background unaided
    offsets = np.flatnonzero(label > (IGNORED if annotated_background else 0))
    classes = label[offsets]
    offsets = offsets[np.argsort(classes, kind="stable")]
    counts = np.bincount(classes)
    random = np.random.default_rng(0)
    groups = [group for group in np.split(offsets, counts.cumsum()[:-1]) if group.size]
    samples = [random.choice(group, min(group.size, POSITIONS), replace=False) for group in groups]
    voxels = {number: int(count) for number, count in enumerate(counts) if count}
    return voxels, np.concatenate([offsets[:0], *samples])
