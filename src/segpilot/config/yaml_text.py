"""YAML text to plain values, safely, with the place of every key; and back."""

import re
import textwrap
from typing import Any, NamedTuple

import yaml

from segpilot.errors import ConfigError

MAX_BYTES, MAX_DEPTH, MAX_VALUES = 256 * 1024, 20, 50_000
Key = tuple[Any, ...]
_EXPONENT = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+")
_DECIMAL = re.compile(r"[-+]?((0|[1-9]\d*)|[1-9]\d{0,2}(_\d{3})+|\d*\.\d*([eE][-+]\d+)?|\.inf|\.nan)", re.I)
_OWN_SPELLING = {"regions", "class_names", "model", "loss", "optimizer"}  # their keys are not ours


def dotted(key: Key) -> str:
    return ".".join(str(part) for part in key)


class Document:
    """`value` is the content, `places` says where each key stands, and `problems` lists repeated keys."""

    def __init__(self, text: str, source: str, under: Key = ()) -> None:
        self.source = source
        self.places: dict[Key, str] = {}
        self.problems: list[str] = []
        self._values = 0
        try:
            root = yaml.compose(text, yaml.SafeLoader)
            self.value: Any = None if root is None else self._convert(root, under, 0)
        except RecursionError:
            raise ConfigError(f"{source}: nested deeper than the limit of {MAX_DEPTH} levels") from None
        except yaml.MarkedYAMLError as error:
            line = error.problem_mark.line + 1 if error.problem_mark else 1
            raise ConfigError(
                f"{source}:{line}: not valid YAML: {error.problem}. Indent with spaces, and put 'single "
                "quotes' around text that has braces, colons or backslashes."
            ) from error
        except (yaml.YAMLError, ValueError) as error:
            raise ConfigError(f"{source}: not valid YAML: {error}") from error

    def _place(self, node: yaml.Node) -> str:
        return self.source if self.source.startswith("--") else f"{self.source}:{node.start_mark.line + 1}"

    def _convert(self, node: yaml.Node, key: Key, depth: int) -> Any:
        self._values += 1
        if depth > MAX_DEPTH or self._values > MAX_VALUES:
            raise ConfigError(f"{self._place(node)}: over the limit of {MAX_DEPTH} levels or {MAX_VALUES:,} values")
        if node.tag.rpartition(":")[2] not in {"map", "seq", "str", "int", "float", "bool", "null", "timestamp"}:
            raise ConfigError(f"{self._place(node)}: {dotted(key)}: only plain values are read, not {node.tag}")
        if isinstance(node, yaml.ScalarNode):
            return _scalar(node)
        if isinstance(node, yaml.SequenceNode):
            self.places |= {(*key, index): self._place(item) for index, item in enumerate(node.value)}
            return [self._convert(item, (*key, index), depth + 1) for index, item in enumerate(node.value)]
        return self._mapping(node, key, depth)

    def _mapping(self, node: yaml.Node, key: Key, depth: int) -> dict[Any, Any]:
        merged: dict[Any, Any] = {}
        own: dict[Any, Any] = {}
        for name_node, value_node in node.value:
            if name_node.tag.endswith(":merge"):
                bases = self._convert(value_node, key, depth + 1)
                for base in bases if isinstance(bases, list) else [bases]:
                    merged = dict(base or {}) | merged
                continue
            if not isinstance(name_node, yaml.ScalarNode):
                raise ConfigError(
                    f"{self._place(name_node)}: {dotted(key)}: put quotes around a value that starts with {{"
                )
            name = spelled(key, _scalar(name_node))
            if name in own:
                self.problems.append(
                    f"{self._place(name_node)}: {dotted((*key, name))}: written twice, first at "
                    f"{self.places[*key, name]}. Keep one."
                )
            self.places[*key, name] = self._place(name_node)
            own[name] = self._convert(value_node, (*key, name), depth + 1)
        return merged | own


def spelled(parent: Key, name: Any) -> Any:
    """Our own keys are read in any letter case."""
    ours = not parent or (len(parent) == 1 and parent[0] not in _OWN_SPELLING)
    return name.lower() if isinstance(name, str) and (ours or name == "Name") else name


def _scalar(node: yaml.ScalarNode) -> Any:
    """As PyYAML reads it, except that 1e-4 is a number, and names such as 007, 1_2 or 2024-01-31 are text."""
    kind = node.tag.rpartition(":")[2]
    if node.style is None and _EXPONENT.fullmatch(node.value):
        return float(node.value)
    if kind == "timestamp" or (kind in ("int", "float") and not _DECIMAL.fullmatch(node.value)):
        return node.value
    return yaml.SafeLoader("").construct_object(node)


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


_Dumper.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(f"{_EXPONENT.pattern}$"), "-+.0123456789")


def dump(content: Any) -> str:
    return yaml.dump(content, Dumper=_Dumper, sort_keys=False, allow_unicode=True, default_flow_style=None)


def inline(value: Any) -> str:
    """One line of YAML."""
    text = yaml.dump([value], Dumper=_Dumper, sort_keys=False, allow_unicode=True, default_flow_style=True, width=2**30)
    return text.strip()[1:-1]


class Entry(NamedTuple):
    value: Any
    reason: str = ""


def commented(entries: dict[str, Entry]) -> str:
    """A config from entries by key or section.key, each under its reason as a comment."""
    sections: dict[str, list[str]] = {}
    for key, (value, reason) in entries.items():
        section, _, name = key.partition(".")
        lines = sections.setdefault(section, [f"{section}:"] if name else [])
        indent = "  " if name else ""
        lines += [f"{indent}# {line}" for line in textwrap.wrap(_printable(reason), 100)]
        if isinstance(value, list) and value and isinstance(value[0], dict):
            lines += [f"{indent}{name or section}:", *(f"{indent}  - {inline(item)}" for item in value)]
        else:
            lines.append(f"{indent}{name or section}: {inline(value)}")
    return "\n\n".join("\n".join(lines) for lines in sections.values()) + "\n"


def _printable(text: str) -> str:
    return "".join(letter if letter.isprintable() else " " for letter in text)
