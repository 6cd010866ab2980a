"""From a `name` and arguments in a config to an object, with errors that name the key."""

import inspect
import os
import pkgutil
import re
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from segpilot.errors import ConfigError
from segpilot.text import did_you_mean
from segpilot.user_errors import explaining

_REJECTED_KEYWORD = re.compile(r"got (multiple values for|an unexpected) (?:keyword )?argument '(\w+)'")


@dataclass(frozen=True)
class Built:
    """An object, the derived values that its constructor received, and those that it set by itself."""

    instance: Any
    received: dict[str, Any]
    set_by_itself: list[str]


def is_import_path(name: str) -> bool:
    return "." in name or ":" in name


def find(key: str, name: str, *libraries: ModuleType) -> Any:
    """The class or function that `name` stands for: an import path, or a class in one of `libraries`."""
    if is_import_path(name):
        return _import(key, name)
    if not libraries:
        raise ConfigError(
            f"{key}: {name} is not an import path. Write module.{name}, for module.py in the working directory."
        )

    classes: dict[str, type] = {}
    for library in reversed(libraries):  # so that the first library wins
        classes |= {name: value for name, value in vars(library).items() if inspect.isclass(value)}
    if name in classes:
        return classes[name]
    for spelling, found in classes.items():
        if spelling.lower() == name.lower():
            return found
    raise ConfigError(f"{key}: {libraries[0].__name__} has no {name}.{did_you_mean(name, classes)}")


def find_subclass(key: str, name: str, base: type) -> Any:
    """The class at an import path. It must be a subclass of `base`, which is one of segpilot's public classes."""
    found = find(key, name)
    if not isinstance(found, type) or not issubclass(found, base):
        raise ConfigError(f"{key}: {name} is not a subclass of segpilot.{base.__name__}.")
    return found


def _import(key: str, name: str) -> Any:
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        with explaining(key, passing=(ImportError, AttributeError, ValueError)):
            found = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise ConfigError(
            f"{key}: can't import {name}: {error}. Write module.Class, with the module installed or "
            "in the working directory."
        ) from error
    if not callable(found):
        raise ConfigError(f"{key}: {name} is neither a class nor a function. Write module.Class.")
    return found


def parameters(factory: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    """The named parameters of `factory`, and those that its **kwargs lead to in its base classes."""
    named: dict[str, inspect.Parameter] = {}
    for signature in _signatures(factory):
        for name, parameter in signature.parameters.items():
            if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY) and name != "self":
                named.setdefault(name, parameter)
    return named


def passed_on(factory: Callable[..., Any]) -> set[str]:
    """The parameters that only a base class names, and that reach it through **kwargs."""
    return set(parameters(factory)) - set(inspect.signature(factory).parameters)


def _signatures(factory: Callable[..., Any]) -> list[inspect.Signature]:
    """The factory's own signature, and then those of its base classes, for as long as each has **kwargs."""
    signatures = [inspect.signature(factory)]
    for base in getattr(factory, "__mro__", ())[1:]:
        if not _has_kwargs(signatures[-1]):
            break
        if "__init__" in vars(base):
            signatures.append(inspect.signature(base.__init__))
    return signatures


def _has_kwargs(signature: inspect.Signature) -> bool:
    return any(parameter.kind is parameter.VAR_KEYWORD for parameter in signature.parameters.values())


def build(
    key: str, factory: Callable[..., Any], arguments: dict[str, Any], offered: dict[str, Any], *first: Any
) -> Any:
    """Call `factory` with `first`, the user's `arguments`, and those of the `offered` values that it takes."""
    return construct(key, factory, arguments, offered, *first).instance


def construct(
    key: str, factory: Callable[..., Any], arguments: dict[str, Any], offered: dict[str, Any], *first: Any
) -> Built:
    """Like `build`, but also tells which of the offered values arrived."""
    title = getattr(factory, "__name__", str(factory))
    with explaining(key, f"{title} can't be built"):
        known = parameters(factory)
    unknown = sorted(str(name) for name in arguments if name not in known)
    has_kwargs = _has_kwargs(inspect.signature(factory))
    if unknown and not has_kwargs:
        raise ConfigError(f"{key}.{unknown[0]}: {title} takes no {unknown[0]}.{did_you_mean(unknown[0], known)}")

    received = {name: value for name, value in offered.items() if name in known}
    if has_kwargs and not passed_on(factory) & offered.keys():  # a wrapper may pass its **kwargs to any class
        received = dict(offered)
    set_by_itself: list[str] = []
    with explaining(key, f"{title} refuses its arguments"):
        while True:
            try:
                return Built(factory(*first, **received | arguments), received, set_by_itself)
            except TypeError as error:
                # Only a call shows whether a class sets a value itself, or where it passes its **kwargs.
                rejected = _REJECTED_KEYWORD.search(str(error))
                if rejected is None or rejected[2] not in received or rejected[2] in arguments:
                    raise
                del received[rejected[2]]
                if rejected[1].startswith("multiple"):
                    set_by_itself.append(rejected[2])
