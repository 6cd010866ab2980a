"""What a trainer trains beside its network: a loss's parameters, or a module with an optimiser of its own.

DDP and the checkpoint's `state_dict` know only the network, so these parts are synchronised and saved here.
"""

from collections.abc import Mapping
from typing import Any

import torch

from segpilot.errors import ConfigError
from segpilot.training.optimizer import restore_optimizer, weights_of


class TrainableWeights:
    """Remembers which of the network's and the loss's weights are frozen when training is set up."""

    def __init__(self, network: torch.nn.Module, loss: torch.nn.Module) -> None:
        self._frozen = {weight for weight in (*network.parameters(), *loss.parameters()) if not weight.requires_grad}

    def named(self, network: torch.nn.Module, loss: torch.nn.Module) -> list[tuple[str, torch.nn.Parameter]]:
        """All other weights, including those that a subclass of the trainer has added or frozen since."""
        named = [*network.named_parameters(), *loss.named_parameters("loss")]
        return [(name, weight) for name, weight in named if weight not in self._frozen]


class TrainedParts:
    """Finds the optimisers among a trainer's attributes, and gives each weight that they train a lasting name.

    Args:
        attributes: The trainer's attributes by name. They include `network`, `loss` and `optimizer`.
    """

    def __init__(self, attributes: Mapping[str, Any]) -> None:
        if not isinstance(attributes["optimizer"], torch.optim.Optimizer):
            returned = attributes["optimizer"]
            raise ConfigError(f"trainer: build_optimizer must return one optimiser, and returned {returned!r:.40}.")
        self.optimizers = {name: part for name, part in attributes.items() if isinstance(part, torch.optim.Optimizer)}
        self.weights = list(dict.fromkeys(weight for each in self.optimizers.values() for weight in weights_of(each)))
        self._names = {weight: name for name, weight in _named_weights(attributes)}
        for number, weight in enumerate([weight for weight in self.weights if weight not in self._names]):
            self._names[weight] = f"unnamed.{number}"  # such as a weight in a plain list

        in_network = set(attributes["network"].parameters())
        self.beside_network = {weight: self._names[weight] for weight in self.weights if weight not in in_network}
        self._own_modules = {
            name: part
            for name, part in attributes.items()
            if isinstance(part, torch.nn.Module)
            and name != "loss"  # its buffers hold settings, such as class weights, and those come from the config
            and any(weight in self.beside_network for weight in part.parameters())
        }

    def buffers(self) -> dict[str, torch.Tensor]:
        """The buffers of the trainer's own trained modules, such as batch norm's statistics."""
        modules = self._own_modules.items()
        return {name: buffer for prefix, module in modules for name, buffer in module.named_buffers(prefix)}

    def tensors(self) -> dict[str, torch.Tensor]:
        """All weights and buffers beside the network's, by name."""
        return {name: weight.detach() for weight, name in self.beside_network.items()} | self.buffers()

    def state_dict(self) -> dict[str, Any]:
        others = {name: each.state_dict() for name, each in self.optimizers.items() if name != "optimizer"}
        return {
            "optimizer": self.optimizers["optimizer"].state_dict(),
            "other_optimizers": others,
            "other_tensors": self.tensors(),
            "weight_names": {name: self._names_in(each) for name, each in self.optimizers.items()},
        }

    def load_state_dict(self, state: dict[str, Any], settings: list[str]) -> None:
        """A part that the checkpoint lacks starts afresh, as the parameters of a newly named loss do.

        `settings` are the arguments of the config's `optimizer`. Their present values outrank the saved ones.
        """
        if not state.keys() & {"other_optimizers", "other_tensors", "weight_names"}:
            # Such a checkpoint has only the run's optimiser, and that left the loss's parameters out.
            names = [name for name in self._names_in(self.optimizers["optimizer"]) if not name.startswith("loss.")]
            state = state | {"other_optimizers": {}, "other_tensors": {}, "weight_names": {"optimizer": names}}

        saved_tensors = state["other_tensors"]
        for name, tensor in self.tensors().items():
            if name in saved_tensors:
                tensor.copy_(saved_tensors[name])
        saved_optimizers = {"optimizer": state["optimizer"], **state["other_optimizers"]}
        for name, optimizer in self.optimizers.items():
            if name in saved_optimizers:
                saved, saved_names = saved_optimizers[name], state["weight_names"][name]
                restore_optimizer(optimizer, self._names_in(optimizer), saved, saved_names, settings)

    def _names_in(self, optimizer: torch.optim.Optimizer) -> list[str]:
        return [self._names[weight] for weight in weights_of(optimizer)]

    def refuse_untrained(self, attributes: Mapping[str, Any]) -> None:
        """Call this after a step. A weight that got a gradient, but is in no optimiser, would never learn."""
        trained = set(self.weights)
        for name, weight in _named_weights(attributes):
            if weight.grad is not None and weight not in trained:
                raise ConfigError(
                    f"trainer: the loss depends on weights in self.{name.partition('.')[0]} that no optimiser updates "
                    f"({name}). Include them in build_optimizer, or give them an optimiser of their own in __init__. "
                    "If they aren't meant to learn, call requires_grad_(False) on them."
                )


def _named_weights(attributes: Mapping[str, Any]) -> list[tuple[str, torch.Tensor]]:
    named: list[tuple[str, torch.Tensor]] = []
    for name, part in attributes.items():
        if isinstance(part, torch.nn.Module):
            named += part.named_parameters(name)
        elif isinstance(part, torch.nn.Parameter):
            named.append((name, part))
    return named
