"""From a `name` and arguments in a config to an object, with errors that name the key."""

import inspect
import os
import pkgutil
import sys
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

from segpilot.errors import ConfigError
from segpilot.text import did_you_mean


def find(key: str, name: str, *libraries: ModuleType) -> Any:
    """The class that `name` stands for: an import path, or a name in one of `libraries`."""
    if is_import_path(name):
        if os.getcwd() not in sys.path:
            sys.path.append(os.getcwd())
        try:
            return pkgutil.resolve_name(name)
        except (ImportError, AttributeError, ValueError) as error:
            raise ConfigError(
                f"{key}: can't import {name}: {error}. Write module.Class, with the module installed or "
                "in the working directory."
            ) from error
    classes = {
        attribute: value
        for library in reversed(libraries)
        for attribute, value in vars(library).items()
        if inspect.isclass(value)
    }
    for attribute in (name, *classes):
        if attribute in classes and attribute.lower() == name.lower():
            return classes[attribute]
    raise ConfigError(f"{key}: {libraries[0].__name__} has no {name}.{did_you_mean(name, classes)}")


def is_import_path(name: str) -> bool:
    return "." in name or ":" in name


def parameters(factory: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(factory).parameters


def build(key: str, factory: Callable[..., Any], arguments: dict[str, Any], offered: dict[str, Any]) -> Any:
    """Call `factory` with the user's `arguments`, and with those of `offered` that it takes."""
    known = parameters(factory)
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in known.values()):
        for name in sorted(arguments.keys() - known.keys()):
            raise ConfigError(f"{key}.{name}: {factory.__name__} takes no {name}.{did_you_mean(name, known)}")
    try:
        return factory(**{name: value for name, value in offered.items() if name in known} | arguments)
    except (TypeError, ValueError, AssertionError, KeyError, IndexError, NotImplementedError) as error:
        raise ConfigError(f"{key}: {factory.__name__} refuses its arguments: {error}") from error
