"""Preprocessed cases on disk, read by memory-mapping.

Each case is one folder. Its name is a digest of the files' content, the settings, and the source of the code that
reads and preprocesses. Reading an entry marks it as used, and entries that have long been unused are deleted.
"""

import functools
import inspect
import json
import logging
import marshal
import os
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

import monai
import numpy as np
import xxhash
from filelock import FileLock

from segpilot import components
from segpilot.config import Config
from segpilot.datasets.cases import Case
from segpilot.datasets.reading import label_settings
from segpilot.errors import SegpilotError
from segpilot.files import atomic, cache_folder, remove_unused, write_json
from segpilot.formats.digests import Store, key_of, source_digest
from segpilot.formats.label_map import IGNORED

if TYPE_CHECKING:
    from segpilot.core.preprocessing import Preprocessed

POSITIONS = 5000  # so many voxels of each class are kept, as centres for patches
_POSITIONS_FILE = "positions.npy"
_PARSING = threading.Lock()  # numpy parses a header with ast, which in Python 3.11 can fail in two threads at once
_OUR_PREPROCESSING = (
    "segpilot.core.preprocessing",
    "segpilot.formats",
    "segpilot.datasets.reading",
    "segpilot.datasets.repairs",
    "segpilot.datasets.structures",
    "segpilot.runtime.interpolation",
    "segpilot.transforms",
)

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class CachedCase:
    """A preprocessed case in the cache."""

    name: str
    folder: Path
    shape: tuple[int, ...]  # without the channels
    class_voxels: dict[int, int]  # for each class present; the background is listed only if some voxels are ignored
    columns: dict[str, Any] = field(default_factory=dict)  # those of `data.columns` and `train.case_weights`
    volumes: tuple[str, ...] = ("image", "label")  # and those that the user's preprocessing added

    def array(self, name: str) -> np.ndarray:
        """One of `volumes`, as (channel, x, y, z). It is mapped anew each time, so a change to it doesn't last."""
        _mark_as_used(self.folder)
        return self._mapped(_file_name(self.volumes.index(name)))

    def _mapped(self, file: str) -> np.ndarray:
        with _PARSING:
            return np.load(f"{self.folder}/{file}", mmap_mode="c")  # numpy would resolve a Path, slowly

    def position(self, number: int, random: np.random.RandomState) -> tuple[np.intp, ...]:
        """A random voxel of the class with this number."""
        start = 0
        for other, voxels in self.class_voxels.items():
            if other < number:
                start += min(voxels, POSITIONS)
        kept = min(self.class_voxels[number], POSITIONS)
        offset = self._mapped(_POSITIONS_FILE)[start + random.randint(kept)]
        return np.unravel_index(offset, self.shape)


def cached(
    case: Case, digests: dict[str, str], config: Config, preprocess: Callable[[Case, Config], "Preprocessed"]
) -> CachedCase:
    """The case from the cache, built first if need be. Without a label, it gets one in which every voxel is ignored.

    `digests` are those of its files as the preflight passed them, and `preprocess` is `preprocess_case`.
    """
    key = key_of(_settings_key(config, preprocess), _case_key(case, digests, config))
    folder = cache_folder(config.cache_dir, "cases").absolute() / key
    folder.mkdir(exist_ok=True)
    _mark_as_used(folder)
    store = Store(config.cache_dir)
    with FileLock(folder / ".lock"):  # processes that share the cache build each case once
        if entry := _load(case, folder, store):
            return entry
        preprocessed = preprocess(case, config)
        image = preprocessed.image.numpy()
        label = np.full_like(image[:1], IGNORED, np.int16) if preprocessed.label is None else preprocessed.label.numpy()
        others = {name: volume.numpy() for name, volume in preprocessed.others.items()}
        for file in case.files:
            if store.digest(file) != digests[str(file)]:
                raise SegpilotError(f"{file} has changed since the preflight read it. Start again.")
        return _save(case, folder, store, {"image": image, "label": label, **others})


def _settings_key(config: Config, preprocess: Callable) -> str:
    code = [monai.__version__, source_digest(__name__), code_digest(preprocess)]
    for key in "before", "extra":
        for index, entry in enumerate(getattr(config.preprocess, key)):
            if components.is_import_path(entry.name):
                code.append(code_digest(components.find(f"preprocess.{key}.{index}", entry.name)))
    labels = config.labels.model_dump(include={"map", "others", "ignore"})
    return key_of(config.num_classes, config.data.modality, labels, config.preprocess.model_dump(), code)


def _case_key(case: Case, digests: dict[str, str], config: Config) -> str:
    parts: list[Any] = [list(digests.values()), list(case.structures), case.reference]
    if config.preprocess.before or config.preprocess.extra:  # the user's steps can read the case's name and columns
        parts += [case.name, case.columns]
    return key_of(*parts, label_settings(case, config.labels))


def _mark_as_used(folder: Path) -> None:
    with suppress(PermissionError):  # in a cache that several users share
        os.utime(folder)


def prune_cache(config: Config) -> None:
    """Delete the preprocessed cases and the preflight's facts that no run has used for KEPT_DAYS."""
    root = cache_folder(config.cache_dir)
    remove_unused([*root.glob("cases/*"), *root.glob("facts/*")])


def _load(case: Case, folder: Path, store: Store) -> CachedCase | None:
    if not (folder / "case.json").exists():
        return None
    with suppress(OSError, ValueError, KeyError, TypeError):
        content, checksum = json.loads((folder / "case.json").read_bytes())
        if checksum == _checksum(content, folder, store):
            return _described(case, folder, content)
    log.warning("The cached copy of %s in %s is damaged, and is built again.", case.name, folder)
    return None


def _described(case: Case, folder: Path, content: dict[str, Any]) -> CachedCase:
    shape, volumes = tuple(content["shape"]), tuple(content["volumes"])
    return CachedCase(case.name, folder, shape, dict(content["class_voxels"]), volumes=volumes)


def _file_name(number: int) -> str:
    """The file of a case's volume. The user's keys needn't be valid file names, so their volumes are numbered."""
    return {0: "image.npy", 1: "label.npy"}.get(number, f"volume{number}.npy")


def _checksum(content: Any, folder: Path, store: Store) -> str:
    files = [*map(_file_name, range(len(content["volumes"]))), _POSITIONS_FILE]
    return key_of(content, [store.digest(folder / file) for file in files])


def _save(case: Case, folder: Path, store: Store, volumes: dict[str, np.ndarray]) -> CachedCase:
    for leftover in folder.glob(".partial-*"):
        leftover.unlink()
    for number, volume in enumerate(volumes.values()):
        _write_array(folder / _file_name(number), volume)
    offsets = _offsets_by_class(volumes["label"].ravel())
    _write_array(folder / _POSITIONS_FILE, _sample_positions(offsets))

    content = {
        "shape": volumes["label"].shape[1:],
        "class_voxels": [(number, group.size) for number, group in offsets.items()],
        "volumes": list(volumes),
    }
    write_json(folder / "case.json", [content, _checksum(content, folder, store)])
    return _described(case, folder, content)


def _write_array(path: Path, array: np.ndarray) -> None:
    with atomic(path) as partial, partial.open("wb") as file:
        np.lib.format.write_array_header_1_0(file, np.lib.format.header_data_from_array_1_0(array))
        file.write(array.data)  # unlike np.save, this reports a full disk as such


def _offsets_by_class(label: np.ndarray) -> dict[int, np.ndarray]:
    """Where each class's voxels are in a flat label."""
    # In a fully annotated case, random patches hit the background anyway, so its positions are not needed.
    lowest_class = 0 if label.min() == IGNORED else 1
    offsets = np.flatnonzero(label >= lowest_class)
    classes = label[offsets]
    offsets = offsets[np.argsort(classes, kind="stable")]
    groups = np.split(offsets, np.bincount(classes).cumsum()[:-1])
    return {number: group for number, group in enumerate(groups) if group.size}


def _sample_positions(offsets: dict[int, np.ndarray]) -> np.ndarray:
    """Up to POSITIONS offsets of each class, class after class."""
    random = np.random.default_rng(0)
    samples = [np.empty(0, np.intp)]
    for group in offsets.values():
        samples.append(random.choice(group, min(group.size, POSITIONS), replace=False))
    return np.concatenate(samples)


@functools.cache  # Python goes on running the code that it imported, whatever happens to the files since
def code_digest(transform: Any) -> str:
    """A digest of the module that defines a class or function, and of its author's other modules that it imports."""
    hasher = xxhash.xxh3_128()
    module = inspect.getmodule(transform)
    if module is None or _source_file(module) is None:  # a notebook's cell
        for function in _functions_of(transform):
            hasher.update(marshal.dumps(function.__code__, 2))  # later versions depend on reference counts
    if module is not None:
        for file in _files_reached_from(module):
            hasher.update(file.read_bytes())
    return hasher.hexdigest()


def _functions_of(transform: Any) -> list[Any]:
    if inspect.isfunction(transform):
        return [transform]
    return [function for _, function in inspect.getmembers(transform, inspect.isfunction)]


def _files_reached_from(start: ModuleType) -> list[Path]:
    reached = {start.__name__: start}
    pending = [start]
    while pending:
        for value in list(vars(pending.pop()).values()):
            module = _home_of(value)
            if module is not None and module.__name__ not in reached and _belongs_with(module, start):
                reached[module.__name__] = module
                pending.append(module)
    files = [_source_file(reached[name]) for name in sorted(reached)]
    return [file for file in files if file is not None]


def _home_of(value: Any) -> ModuleType | None:
    if inspect.ismodule(value):
        return value
    if inspect.isclass(value) or inspect.isfunction(value):
        return sys.modules.get(value.__module__)
    return None


def _belongs_with(module: ModuleType, start: ModuleType) -> bool:
    """Whether a module is part of our preprocessing, or is the user's code: in their package, or not installed."""
    package = module.__name__.partition(".")[0]
    if package == start.__name__.partition(".")[0]:
        return package != "segpilot" or module.__name__.startswith(_OUR_PREPROCESSING)
    file = _source_file(module)
    if file is None or package == "segpilot" or package in sys.stdlib_module_names:
        return False
    return "site-packages" not in file.parts and "dist-packages" not in file.parts


def _source_file(module: ModuleType) -> Path | None:
    name = vars(module).get("__file__")
    if isinstance(name, str) and Path(name).is_file():
        return Path(name)
    return None
