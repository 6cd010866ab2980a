"""How one config's values change another's: `extends`, and `--set`."""

from typing import Any

from segpilot.config.schema import Config
from segpilot.config.yaml_text import Key, dotted
from segpilot.errors import ConfigError

_LABEL_MAP = ("labels", "map")
_DEFAULT_NAMES: dict[Key, str] = {
    ("model",): Config.model_fields["model"].default.name,
    ("loss",): Config.model_fields["loss"].default.name,
    ("optimizer",): Config.model_fields["optimizer"].default.name,
    ("train", "schedule"): "constant",
}


def merge(base: dict[Any, Any], change: dict[Any, Any], parent: Key = ()) -> dict[Any, Any]:
    """Mappings merge, lists and labels.map are replaced, null removes, and a new name starts afresh."""
    merged = {} if _is_renamed(base, change, parent) else dict(base)
    for name, value in change.items():
        key = (*parent, name)
        if value is None:
            merged.pop(name, None)
        elif isinstance(value, dict) and key != _LABEL_MAP:
            merged[name] = merge(_as_mapping(merged.get(name), key), value, key)
        else:
            merged[name] = value
    return merged


def _is_renamed(base: dict[Any, Any], change: dict[Any, Any], key: Key) -> bool:
    if key not in _DEFAULT_NAMES or "name" not in change:
        return False
    old_name = base.get("name", _DEFAULT_NAMES[key])
    return str(change["name"]).lower() != str(old_name).lower()


def _as_mapping(value: Any, key: Key) -> dict[Any, Any]:
    if isinstance(value, str) and key in _DEFAULT_NAMES:  # the short form, as in `model: dynunet`
        return {"name": value}
    return value if isinstance(value, dict) else {}


def with_value(content: dict[str, Any], key: Key, value: Any) -> dict[str, Any]:
    """`content` with `key` set to `value`, as --set does it."""
    return merge(content, _change(content, key, value, ()))


def _change(current: Any, key: Key, value: Any, parent: Key) -> Any:
    """The change that sets `key`. Lists and labels.map are replaced whole, so theirs holds a full copy."""
    if not key:
        return value
    name, rest = key[0], key[1:]
    here = (*parent, name)

    if isinstance(current, list):
        if name not in range(len(current)):
            raise ConfigError(f"--set {dotted(here)}: the list's items are 0 to {len(current) - 1}")
        items = list(current)
        items[name] = _change(current[name], rest, value, here)
        if rest and isinstance(current[name], dict):
            items[name] = merge(current[name], items[name], here)
        return items

    mapping = current if isinstance(current, dict) else {}
    change = {name: _change(mapping.get(name), rest, value, here)}
    if parent == _LABEL_MAP:
        return merge(mapping, change, parent)
    return change
