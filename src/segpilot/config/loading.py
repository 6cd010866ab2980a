"""Config files, `extends` and `--set` to a Config, or to one error that lists every problem."""

import copy
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from segpilot.config import resolver, schema
from segpilot.config.schema import Config
from segpilot.config.yaml_text import MAX_BYTES, MAX_DEPTH, Document, Key, dotted, spelled
from segpilot.errors import ConfigError
from segpilot.files import read_text
from segpilot.text import did_you_mean

_SECTIONS = {
    name: field.annotation.model_fields
    for name, field in Config.model_fields.items()
    if isinstance(field.annotation, type) and issubclass(field.annotation, schema.Section)
}
_ALL_KEYS = [*Config.model_fields, *(f"{name}.{key}" for name, keys in _SECTIONS.items() for key in keys)]


def load_config(path: str | Path, overrides: Sequence[str] = ()) -> Config:
    """Read a YAML file. Each of `overrides` is 'key.path=value', as after --set."""
    path = Path(path)
    content: dict[str, Any] = {}
    documents = _chain(path, ())
    for document in documents:
        content = merge(content, document.value)
    content.setdefault("run_dir", f"runs/{path.stem}")
    return make_config(content, str(path), overrides, documents)


def config_files(path: Path) -> list[Path]:
    """The file, and all that it extends."""
    return [Path(document.source) for document in _chain(path, ())]


def make_config(
    content: dict[str, Any], source: str, overrides: Sequence[str] = (), documents: Sequence[Document] = ()
) -> Config:
    """A Config from plain values. `source` is what an error names, if `documents` know no better place."""
    documents = [*documents]
    for override in overrides:
        key, document = parse_override(override)
        content = merge(content, _nested(content, key, document.value))
        documents.append(document)
    places = {key: place for document in documents for key, place in document.places.items()}
    config, problems = _validate(content)
    lines = [line for document in documents for line in document.problems]
    for key, problem in problems:
        below = [place for place in places if place[: len(key)] == key]  # --set names only the last key of its path
        known = [place for place in (key, *below, *(key[:n] for n in range(len(key) - 1, 0, -1))) if place in places]
        lines.append(f"{places[known[0]] if known else source}: {dotted(key)}: {problem}")
    if lines or config is None:
        raise ConfigError("\n".join(dict.fromkeys(lines)))
    return config


def merge(base: dict[Any, Any], change: dict[Any, Any], parent: Key = ()) -> dict[Any, Any]:
    """Mappings merge, lists and labels.map are replaced, null removes, and a new name starts afresh."""
    if len(parent) == 1 and parent[0] in ("model", "loss", "optimizer"):
        old = base.get("name", Config.model_fields[parent[0]].default.name)
        if str(change.get("name", old)).lower() != str(old).lower():
            base = {}
    merged = dict(base)
    for name, value in change.items():
        key = (*parent, name)
        if value is None:
            merged.pop(name, None)
        elif isinstance(value, dict) and key != ("labels", "map"):
            inherited = merged.get(name)
            if isinstance(inherited, str) and not parent:  # the short form, as in `model: dynunet`
                inherited = {"name": inherited}
            merged[name] = merge(inherited if isinstance(inherited, dict) else {}, value, key)
        else:
            merged[name] = value
    return merged


def _chain(path: Path, extended_by: tuple[Path, ...]) -> list[Document]:
    """The file's ancestors, oldest first, and then the file."""
    if path.resolve() in extended_by or len(extended_by) > MAX_DEPTH:
        raise ConfigError(f"{path}: extends: leads in a circle, or through more than {MAX_DEPTH} files")
    try:
        document = Document(read_text(path, MAX_BYTES), str(path))
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        origin = f", which {extended_by[-1]} extends" if extended_by else ""
        raise ConfigError(f"{path}: can't read this config{origin}: {cause}") from error
    if not isinstance(document.value, dict):
        raise ConfigError(f"{path}:1: expected lines of 'key: value'. `segpilot init` writes a config.")
    parent = document.value.pop("extends", None)
    if parent is None:
        return [document]
    return [*_chain(path.parent / str(parent).replace("\\", "/"), (*extended_by, path.resolve())), document]


def parse_override(override: str) -> tuple[Key, Document]:
    names, equals, text = override.partition("=")
    if not equals or not names.strip() or names.count(".") > MAX_DEPTH:
        raise ConfigError(f"--set {override}: expected key.path=value, as in --set train.steps=100")
    key: Key = ()
    for name in names.strip().split("."):
        key = (*key, int(name) if name.removeprefix("-").isdecimal() else spelled(key, name))
    if text.startswith(("{case}", "{structure}")):  # a pattern, which YAML would take for a mapping
        text = "'" + text.replace("'", "''") + "'"
    document = Document(text, f"--set {override}", key)
    document.places[key] = document.source
    return key, document


def _nested(current: Any, key: Key, value: Any, parent: Key = ()) -> Any:
    """The change that sets `key`. Lists and labels.map are replaced whole, so theirs holds a full copy."""
    if not key:
        return value
    name, here = key[0], (*parent, key[0])
    if isinstance(current, list):
        if name not in range(len(current)):
            raise ConfigError(f"--set {dotted(here)}: the list's items are 0 to {len(current) - 1}")
        item = _nested(current[name], key[1:], value, here)
        if key[1:] and isinstance(current[name], dict):
            item = merge(current[name], item, here)
        return [*current[:name], item, *current[name + 1 :]]
    current = current if isinstance(current, dict) else {}
    change = {name: _nested(current.get(name), key[1:], value, here)}
    return merge(current, change, parent) if parent == ("labels", "map") else change


def _validate(content: dict[str, Any]) -> tuple[Config | None, list[tuple[Key, str]]]:
    try:
        config = Config.model_validate(content)
        return config, list(resolver.problems(config))
    except ValidationError as error:
        problems = [(_key_of(detail), _explain(detail)) for detail in error.errors()]
    # Keys that contradict each other are reported in the same go, judged on the sound remainder.
    remainder = copy.deepcopy(content)
    for key, _ in problems:
        if key[0] in _SECTIONS and len(key) > 1 and isinstance(remainder.get(key[0]), dict):
            remainder[key[0]].pop(key[1], None)
        else:
            remainder.pop(key[0], None)
    complete = "num_classes" in remainder and "modality" in remainder.get("data", {})
    try:
        stand_ins = {"num_classes": schema.MAX_CLASSES, "data": {"root": "?", "modality": "?"}}
        more = resolver.problems(Config.model_validate(merge(stand_ins, remainder)))
        problems += [entry for entry in more if complete or entry[0][0] in ("model", "patch_size")]
    except ValidationError:
        pass
    return None, problems


def _key_of(detail: Mapping[str, Any]) -> Key:
    return tuple(part for part in detail["loc"] if part != "[key]")


def _explain(detail: Mapping[str, Any]) -> str:
    key = _key_of(detail)
    if detail["type"] == "missing":
        return "required, but missing."
    if detail["type"] == "extra_forbidden":
        if key[-1] in resolver.SOURCE_OF:
            return resolver.written_by_hand(key[-1])
        moved = [known for known in _ALL_KEYS if known.rpartition(".")[2] == key[-1]]
        siblings = _SECTIONS.get(key[0], {}) if len(key) > 1 else Config.model_fields
        return "unknown key." + (f" Did you mean {moved[0]}?" if moved else did_you_mean(key[-1], siblings))
    if detail["type"] == "value_error":
        return str(detail["ctx"]["error"])
    if detail["type"] == "model_type":
        return f"expected keys and values, not {detail['input']!r:.60}."
    return f"{detail['msg'].replace('Input should', 'should')}, not {detail['input']!r:.60}."
