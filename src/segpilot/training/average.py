"""The exponential moving average of a network's weights, for `train.ema`."""

import copy
from typing import Any

import torch
from torch.optim.swa_utils import get_ema_multi_avg_fn


class MovingAverage:
    """Holds a copy of a network with averaged weights. Without a decay, it holds nothing and does nothing."""

    def __init__(self, network: torch.nn.Module, decay: float | None) -> None:
        self._decay = decay
        if decay:
            self._copy = copy.deepcopy(network).eval().requires_grad_(False)

    def of(self, network: torch.nn.Module) -> torch.nn.Module:
        """The averaged copy, or without a decay the network itself."""
        return self._copy if self._decay else network

    def update(self, network: torch.nn.Module, step: int) -> None:
        """Move the average towards the network's weights."""
        if not self._decay:
            return
        decay = min(self._decay, (1 + step) / (10 + step))  # forget the random start quickly
        get_ema_multi_avg_fn(decay)(list(self._copy.parameters()), list(network.parameters()), None)
        for averaged, current in zip(self._copy.buffers(), network.buffers(), strict=True):
            if averaged.is_floating_point():  # batch norm's latest statistics wouldn't fit the averaged weights
                averaged.lerp_(current, 1 - decay)
            else:
                averaged.copy_(current)

    def state_dict(self, network: torch.nn.Module) -> dict[str, Any]:
        """A checkpoint holds the averaged weights, so resuming needs the trained ones too."""
        return {"network": network.state_dict() if self._decay else None}

    def load_state_dict(self, network: torch.nn.Module, state: dict[str, Any]) -> None:
        if state["network"]:
            network.load_state_dict(state["network"])
