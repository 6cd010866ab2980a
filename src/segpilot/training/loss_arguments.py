"""From the config's `loss` to the arguments of its class, and a check that the derived values have arrived."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from monai.losses import DiceCELoss, DiceLoss

from segpilot import components
from segpilot.config import Config
from segpilot.errors import ConfigError

if TYPE_CHECKING:
    from segpilot.core.heads import Head


def loss_arguments(config: Config, factory: Any, head: Head) -> dict[str, Any]:
    arguments = config.loss.arguments
    if config.train_on != "classes":
        arguments.pop("include_background", None)  # no channel is the background's
    for name, value in head.loss_settings.items():
        if arguments.get(name, value) != value:
            raise ConfigError(f"loss.{name}: {head.meaning}, so this is {value}. Remove it.")
    if isinstance(arguments.get("weight"), dict | list):
        arguments["weight"] = _channel_weights(arguments, factory, head)
    if isinstance(arguments.get("lambda_false"), dict | list):
        arguments["lambda_false"] = torch.tensor(_by_channel("lambda_false", arguments, head, default=0.0))
    return arguments


def is_dice_ce(factory: Any) -> bool:
    return isinstance(factory, type) and issubclass(factory, DiceCELoss)


def check_arrival(built: components.Built, derived: dict[str, Any], config: Config) -> None:
    """A subclass can drop its **kwargs, or set a value itself. MONAI's losses keep what they really got."""
    terms = built.instance.modules() if isinstance(built.instance, torch.nn.Module) else []
    holder = next((term for term in terms if isinstance(term, DiceLoss)), built.instance)
    passed_on = components.passed_on(type(built.instance))
    for name in (*built.received, *built.set_by_itself):
        actual = getattr(holder, name, derived[name])
        if name in passed_on and actual != derived[name]:
            raise ConfigError(
                f"loss: {config.loss.name} needs {name}={derived[name]}, but was built with {name}={actual}. "
                f"Pass its **kwargs on to its base class, and don't set {name} yourself."
            )


def _by_channel(name: str, arguments: dict[str, Any], head: Head, default: float) -> list[float]:
    """An argument that is a list with a number for each output channel, or that gives some channels by name."""
    weights = arguments[name]
    if isinstance(weights, dict):
        by_channel = dict(zip(head.channel_ids(f"loss.{name}", list(weights)), weights.values(), strict=True))
        weights = [by_channel.get(channel, default) for channel in range(head.channels)]
    are_numbers = all(isinstance(weight, int | float) and weight >= 0 for weight in weights)
    if len(weights) != head.channels or not are_numbers:
        raise ConfigError(f"loss.{name}: needs a number of 0 or more for each of the {head.channels} output channels.")
    return weights


def _channel_weights(arguments: dict[str, Any], factory: Any, head: Head) -> torch.Tensor:
    weights = _by_channel("weight", arguments, head, default=1.0)
    # MONAI's losses want no weight for a background that they leave out. DiceCELoss alone does.
    if not arguments.get("include_background", True) and not is_dice_ce(factory):
        weights = weights[1:]
    if factory is torch.nn.BCEWithLogitsLoss:
        return torch.tensor(weights, dtype=torch.float32).reshape(-1, 1, 1, 1)
    return torch.tensor(weights, dtype=torch.float32)
