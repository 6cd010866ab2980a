"""Transforms named in the config, built so that labels follow the image and are never interpolated."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import monai.transforms

from segpilot import components
from segpilot.config.schema import Component
from segpilot.errors import ConfigError, SegpilotError

Transform = Callable[[Any], Any]
_NEAREST = ("nearest", "nearest-exact", 0)


def build_transforms(key: str, entries: Sequence[Component], with_label: bool = True) -> list[Transform]:
    built = (_build(f"{key}.{index}", entry, with_label) for index, entry in enumerate(entries))
    return [transform for transform in built if transform is not None]


def _build(key: str, entry: Component, with_label: bool) -> Transform | None:
    factory = components.find(key, entry.name, monai.transforms)
    module, arguments = getattr(factory, "__module__", ""), entry.arguments
    if inspect.isfunction(factory) and not arguments:
        return factory  # a plain function from a dictionary to a dictionary
    known = components.parameters(factory)
    if module.startswith("monai.") and not module.endswith("dictionary"):
        raise ConfigError(f"{key}: {entry.name} is not a dictionary transform. Their names end in d.")
    # Lowering the resolution lives among the spatial transforms, but leaves everything in its place.
    moves = module.startswith(("monai.transforms.spatial", "monai.transforms.croppad"))
    moves = (moves or factory.__name__ == "RandSmoothDeformd") and "LowResolution" not in factory.__name__
    if module.startswith("monai.") and "keys" in known:
        arguments.setdefault("keys", ["image", "label"] if moves else ["image"])
    keys = [arguments["keys"]] if isinstance(arguments.get("keys"), str) else arguments.get("keys", [])
    if moves and set(keys) != {"image", "label"}:
        raise ConfigError(f"{key}: {entry.name} moves voxels, so its keys must be image and label. Leave keys out.")
    mode = "grid_mode" if "grid_mode" in known else "mode"
    if moves and mode in known and "croppad" not in module:
        arguments[mode] = _modes(f"{key}.{mode}", arguments.get(mode, known[mode].default), keys)
        if "align_corners" in arguments and not isinstance(arguments["align_corners"], list) and "Zoom" in entry.name:
            arguments["align_corners"] = [None if name == "label" else arguments["align_corners"] for name in keys]
    if not with_label and "label" in keys:
        if keys == ["label"]:
            return None
        if "allow_missing_keys" in known:
            arguments["allow_missing_keys"] = True
        else:
            arguments["keys"] = [name for name in keys if name != "label"]
    if module.startswith("monai.") and "prob" in known and "spatial_size" not in arguments:
        prob = arguments.get("prob", known["prob"].default)
        if not isinstance(prob, int | float) or not 0 <= prob <= 1:
            raise ConfigError(f"{key}.prob: expected a number from 0 to 1, not {prob!r}.")
        return Sometimes(components.build(key, factory, arguments | {"prob": 1.0}, {}), prob)
    return components.build(key, factory, arguments, {})


class Sometimes(monai.transforms.Compose):
    """Tosses the coin for a MONAI transform, whose bookkeeping when it does nothing took half a batch's time."""

    def __init__(self, transform: Transform, prob: float) -> None:
        super().__init__([transform])
        self.prob = prob

    def __call__(self, data: Any, *arguments: Any, **options: Any) -> Any:
        return super().__call__(data, *arguments, **options) if self.R.random() < self.prob else data


def _modes(key: str, mode: Any, keys: Sequence[str]) -> list[Any]:
    if not isinstance(mode, list):
        return [(0 if isinstance(mode, int) else "nearest") if name == "label" else mode for name in keys]
    if len(mode) != len(keys) or mode[list(keys).index("label")] not in _NEAREST:
        raise ConfigError(f"{key}: labels must not be interpolated. Give one mode, which is then the image's.")
    return mode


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
