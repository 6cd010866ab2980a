"""Transforms named in the config, built so that labels follow the image and are never interpolated."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import monai.transforms
import numpy as np

from segpilot import components
from segpilot.config.schema import Component
from segpilot.errors import ConfigError, SegpilotError

Transform = Callable[[Any], Any]
_NEAREST = ("nearest", "nearest-exact", 0)


def build_transforms(key: str, entries: Sequence[Component], with_label: bool = True) -> list[Transform]:
    built = (_build(f"{key}.{index}", entry, with_label) for index, entry in enumerate(entries))
    return [transform for transform in built if transform is not None]


def _build(key: str, entry: Component, with_label: bool) -> Transform | None:
    factory, arguments = components.find(key, entry.name, monai.transforms), entry.arguments
    if inspect.isfunction(factory) and not arguments:
        return factory  # a plain function from a dictionary to a dictionary
    known, is_monais = components.parameters(factory), factory.__module__.startswith("monai.")
    if isinstance(arguments.get("keys"), str):
        arguments["keys"] = [arguments["keys"]]
    if is_monais:
        _supply_keys_and_modes(key, factory, arguments)
    if not with_label and "label" in arguments.get("keys", ()):
        if arguments["keys"] == ["label"]:
            return None
        if "allow_missing_keys" in known:
            arguments["allow_missing_keys"] = True
        else:
            arguments["keys"] = [name for name in arguments["keys"] if name != "label"]
    if is_monais and "prob" in known and "spatial_size" not in arguments:  # with that, it resizes even when idle
        prob = arguments.get("prob", known["prob"].default)
        if not isinstance(prob, int | float) or not 0 <= prob <= 1:
            raise ConfigError(f"{key}.prob: expected a number from 0 to 1, not {prob!r}.")
        return Sometimes(components.build(key, factory, arguments | {"prob": 1.0}, {}), prob)
    return components.build(key, factory, arguments, {})


def _supply_keys_and_modes(key: str, factory: type, arguments: dict[str, Any]) -> None:
    name, known = factory.__name__, components.parameters(factory)
    if not factory.__module__.endswith("dictionary"):
        raise ConfigError(f"{key}: {name} is not a dictionary transform. Their names end in d.")
    # Lowering the resolution lives among the spatial transforms, but leaves everything in its place.
    resamples = (".spatial." in factory.__module__ or "Deform" in name) and "LowResolution" not in name
    moves = resamples or ".croppad." in factory.__module__
    keys = arguments.setdefault("keys", ["image", "label"] if moves else ["image"]) if "keys" in known else []
    if moves and set(keys) != {"image", "label"}:
        raise ConfigError(f"{key}: {name} moves voxels, so its keys must be image and label. Leave keys out.")
    mode = "grid_mode" if "grid_mode" in known else "mode"
    if resamples and mode in known:
        # In zooming and resizing, torch's plain "nearest" would put the label half a voxel off the image.
        nearest = "nearest-exact" if "Zoom" in name or "Resize" in name else "nearest"
        arguments[mode] = _modes(f"{key}.{mode}", arguments.get(mode, known[mode].default), keys, nearest)
    if "Zoom" in name and isinstance(arguments.get("align_corners"), bool):  # torch refuses it with nearest
        arguments["align_corners"] = [None if which == "label" else arguments["align_corners"] for which in keys]


class Sometimes(monai.transforms.Randomizable):
    """Tosses the coin for a MONAI transform, whose bookkeeping when it does nothing took half a batch's time."""

    def __init__(self, transform: Any, prob: float) -> None:
        self.transform, self.prob = transform, prob
        self.set_random_state()

    def set_random_state(self, seed: int | None = None, state: Any = None) -> "Sometimes":
        self.R = np.random.RandomState(np.random.PCG64(seed))  # quicker to seed than the default generator
        self.transform.set_random_state(state=self.R)
        return self

    def __call__(self, data: Any) -> Any:
        return monai.transforms.apply_transform(self.transform, data) if self.R.random() < self.prob else data


def _modes(key: str, mode: Any, keys: Sequence[str], nearest: str) -> list[Any]:
    if isinstance(mode, list) and (len(mode) != len(keys) or mode[list(keys).index("label")] not in _NEAREST):
        raise ConfigError(f"{key}: labels must not be interpolated. Give one mode, which is then the image's.")
    modes = mode if isinstance(mode, list) else [mode] * len(keys)
    return [
        (0 if isinstance(given, int) else nearest) if name == "label" or given == "nearest" else given
        for name, given in zip(keys, modes, strict=True)
    ]


def run(chain: Transform, data: Any, case: str) -> Any:
    """Call a Compose, and take an error out of the wrapping that it adds."""
    try:
        return chain(data)
    except RuntimeError as error:
        cause: BaseException = error
        while cause.__cause__ and str(cause).startswith("applying transform"):
            failed, cause = cause, cause.__cause__
        if cause is error:
            raise
        if isinstance(cause, SegpilotError | MemoryError | OSError):
            raise cause from None
        name = str(failed).removeprefix("applying transform <").split()[0].rpartition(".")[2]
        raise SegpilotError(f"{case}: the transform {name} failed: {cause!r}") from cause
