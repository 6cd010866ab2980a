"""What a checkpoint records beside its tensors, read without torch. runtime/checkpoints.py adds the tensors.

Checkpoints are passed on, so case names and paths are withheld from them. They stay in the run's folder, and a
checkpoint that is opened there gets them back.
"""

import copy
import json
import pickle
import re
import zipfile
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from segpilot import migrations
from segpilot.config import Config, load_config
from segpilot.config.loading import make_config
from segpilot.errors import ConfigError, SegpilotError

FORMAT = 1
DIGEST_LENGTH = 16
WRAPPERS = ("state_dict", "model_state_dict", "model", "net", "network", "network_weights")
Content = dict[str, Any]
Key = tuple[str | int, ...]

# The keys that name cases or files, and what stands in their place.
_PRIVATE_KEYS: dict[Key, Any] = {
    ("data", "root"): "(withheld)",
    ("data", "datalist"): None,
    ("data", "unlabelled"): None,
    ("data", "drafts"): None,
    ("data", "exclude"): [],
    ("labels", "annotated"): {},
    ("train", "weights"): None,
    ("callbacks",): [],
    ("run_dir",): "run",
    ("cache_dir",): "cache",
}
ABSOLUTE_PATH = re.compile(r"(~|[A-Za-z][\w+]*:)?[/\\].")  # also C:\scans and sqlite:///runs.db


@dataclass(frozen=True)
class Record:
    """A checkpoint's content. For a checkpoint that segpilot didn't write, our own entries are None or empty."""

    path: Path
    content: Content

    @property
    def is_ours(self) -> bool:
        return _is_ours(self.content)

    @property
    def state_dict(self) -> Content:
        """The state dict, without the keys that scripts wrap it in. Only a `Checkpoint` has real tensors in it."""
        content = self.content
        while wrapper := next((key for key in WRAPPERS if isinstance(content.get(key), dict)), None):
            content = content[wrapper]
        return content

    @property
    def settings(self) -> Content:
        """The run's config, as plain values."""
        return self._stored("config") or {}

    @property
    def source_values(self) -> list[int] | None:
        """The value that the user's label files have for each class."""
        return self._stored("source_values")

    @property
    def channel_names(self) -> list[str]:
        """The words that marked each channel's file in training, in the network's order."""
        return list(self._stored("channel_names") or ())

    @property
    def fingerprint(self) -> Content | None:
        """The statistics of the training scans, for `Fingerprint.from_json`."""
        return self._stored("fingerprint")

    @cached_property
    def trained_on(self) -> frozenset[str]:
        """Digests of the scans that these weights, or those that they started from, have trained on.

        A scan is there with the digest of each image file's bytes, and with `CaseFacts.image_hash` of its values.
        """
        return frozenset(digest[:DIGEST_LENGTH] for digest in self._stored("trained_on") or ())

    def has_trained_on(self, digests: Iterable[str]) -> bool:
        """`digests` are those of one scan's images. Leave out its label, since two scans may have equal labels."""
        return not self.trained_on.isdisjoint(digest[:DIGEST_LENGTH] for digest in digests)

    def config(self, overrides: Iterable[str] = ()) -> Config:
        """The config to predict with. The training machine's settings, and keys that we don't know, are left out."""
        if not self.is_ours:
            raise ConfigError(f"{self.path} was not written by segpilot. Describe it with --config.")
        settings = copy.deepcopy(self.settings)
        for key in _unknown_keys(migrations.upgrade_config(self.settings), Config):
            del _parent(settings, key)[key[-1]]
        settings.pop("device", None)
        settings.pop("cache_dir", None)
        if settings.get("precision") == "fp16":  # that is for GPUs without bf16
            del settings["precision"]
        return make_config(settings, str(self.path), list(overrides))

    def _stored(self, key: str) -> Any:
        return self.content.get(key) if self.is_ours else None


def _is_ours(content: Content) -> bool:
    return {"format", "config", "step", "state_dict"} <= content.keys() and isinstance(content["config"], dict)


def _unknown_keys(settings: Content, section: type[BaseModel]) -> Iterator[Key]:
    """The keys that a fork has added to the schema. If one changes predictions, the checkpoint's probe fails."""
    for name, value in settings.items():
        if name not in section.model_fields:
            yield (name,)
            continue
        inner = section.model_fields[name].annotation
        if isinstance(inner, type) and issubclass(inner, BaseModel) and inner.model_config["extra"] == "forbid":
            yield from ((name, *key) for key in _unknown_keys(value if isinstance(value, dict) else {}, inner))


def checkpoint_path(run: str | Path) -> Path:
    """`run` is a checkpoint, or a run's folder, which stands for its last.pt."""
    path = Path(run)
    if path.is_dir():
        path = path / "last.pt"
    if not path.is_file():
        folds = sorted(Path(run).glob("fold_*/last.pt"))
        hint = f" Name each fold, as in {folds[0].parent}." if folds else ""
        raise ConfigError(f"{path}: there is no such checkpoint.{hint}")
    return path


def read_record(run: str | Path) -> Record:
    """All of a checkpoint but its tensors, in milliseconds.

    Example:
        read_record("runs/mine").has_trained_on([facts.image_hash])
    """
    path = checkpoint_path(run)
    if not zipfile.is_zipfile(path):  # torch's format before 1.6, which we never write
        return Record(path, {})
    try:
        with zipfile.ZipFile(path) as archive:
            [name] = [name for name in archive.namelist() if re.fullmatch(r"[^/]*/data\.pkl", name)]
            content = _InertUnpickler(archive.open(name)).load()
    except Exception as error:  # pickle has no one error for a damaged file
        raise damaged(path, error) from error
    return Record(path, opened(content, path) if isinstance(content, dict) else {})


def damaged(path: Path, error: Exception) -> SegpilotError:
    return SegpilotError(f"{path} is damaged or no checkpoint ({error!s:.150}). Restore it from a copy.")


class _Inert(dict[Any, Any]):
    """Stands in for a tensor, and for any other object in a pickle."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def __call__(self, *args: Any, **kwargs: Any) -> "_Inert":
        return self

    __setstate__ = append = __call__


class _InertUnpickler(pickle.Unpickler):
    """An unpickler that imports nothing, and so can run no code."""

    def find_class(self, module: str, name: str) -> type:
        return OrderedDict if (module, name) == ("collections", "OrderedDict") else _Inert

    def persistent_load(self, storage: Any) -> None:
        return None


def opened(content: Content, path: Path) -> Content:
    """The loaded content in today's form. In its run's folder, a checkpoint gets its case names and paths back."""
    if not _is_ours(content):
        return content
    if content["format"] != FORMAT:
        raise SegpilotError(f"{path} has format {content['format']}, from a newer segpilot. Update segpilot.")
    try:
        content = migrations.upgrade_checkpoint(content, path.parent)
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise damaged(path, error) from error

    with suppress(OSError, LookupError, TypeError, ValueError):
        split = json.loads(path.with_name("split.json").read_bytes())
        content["training"].setdefault("split", {part: split[part] for part in ("training", "validation")})
    if content.get("withheld") and path.with_name("split.json").exists():
        with suppress(SegpilotError):
            complete = load_config(path.with_name("config.yaml")).plain()
            for key in content["withheld"]:
                with suppress(LookupError, TypeError):
                    _parent(content["config"], key)[key[-1]] = _parent(complete, key)[key[-1]]
    return content


def shareable(content: Content) -> Content:
    """A checkpoint's content without case names and paths. `withheld` lists the config's keys that had them."""
    content = dict(content)
    if "training" in content:
        content["training"] = {key: value for key, value in content["training"].items() if key != "split"}
    config = content["config"] = copy.deepcopy(content["config"])
    withheld = {tuple(key) for key in content.get("withheld", [])}
    for key, stand_in in list(_stand_ins(config)):
        with suppress(LookupError):
            if _parent(config, key)[key[-1]] != stand_in:
                _parent(config, key)[key[-1]] = stand_in
                withheld.add(key)
    return content | {"withheld": sorted(map(list, withheld), key=str)}


def _stand_ins(config: Content) -> Iterator[tuple[Key, Any]]:
    yield from _shortened_paths(config, ())
    yield from copy.deepcopy(_PRIVATE_KEYS).items()
    for name in ("use_image_header", "resample"):
        yield ("labels", name), ["all"] if "all" in config.get("labels", {}).get(name, []) else []
    accepted = config.get("preflight", {}).get("accept", {})
    yield ("preflight", "accept"), {code: ["all"] for code, cases in accepted.items() if "all" in cases}


def _shortened_paths(value: Any, key: Key) -> Iterator[tuple[Key, str]]:
    """Absolute paths in the config, each cut to its file's name. A pattern keeps everything from its {case} on."""
    if isinstance(value, dict | list):
        for name, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _shortened_paths(item, (*key, name))
    elif isinstance(value, str) and ABSOLUTE_PATH.match(value):
        parts = re.split(r"[/\\]", value)
        first = next((index for index, part in enumerate(parts) if "{" in part), -1)
        yield key, "/".join(parts[first:])


def _parent(config: Content, key: Key) -> Any:
    section: Any = config
    for name in key[:-1]:
        section = section[name]
    return section
