"""All that a run has learnt, and must get back when it resumes."""

import copy
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.optim.swa_utils import get_ema_multi_avg_fn

from segpilot.config import Config
from segpilot.config.resolver import known_network, planned_steps
from segpilot.modeling.checkpoints import Checkpoint, read_checkpoint
from segpilot.modeling.devices import Runtime
from segpilot.modeling.loss import build_loss
from segpilot.modeling.networks import build_network, place
from segpilot.modeling.optimizer import build_optimizer
from segpilot.modeling.weights import load_to_fine_tune


class State:
    def __init__(self, config: Config, runtime: Runtime, resume_from: Checkpoint | None = None) -> None:
        self.config, self.runtime = config, runtime
        torch.manual_seed(config.seed)
        self.network = build_network(config)
        if config.train.weights and not resume_from:
            load_to_fine_tune(self.network, read_checkpoint(config.train.weights), config)
        place(self.network, config, runtime.device)
        self.forward: Any = self.network  # wrapped by `distribute`
        # What is validated and saved: the network itself, or its moving average.
        self.model = copy.deepcopy(self.network).eval() if config.train.ema else self.network
        self.loss = build_loss(config).to(runtime.device)
        self.optimizer = build_optimizer(config, self.network)
        # fp16 needs the scaling. In any precision, the scaler skips a step whose gradient isn't finite.
        scaling: dict[str, Any] = {} if runtime.precision == "fp16" else {"init_scale": 1, "growth_interval": 2**30}
        self.scaler = torch.amp.GradScaler(runtime.device.type, enabled=runtime.device.type != "mps", **scaling)
        self.step, self.seconds = 0, 0.0
        self.curves: dict[str, list[Any]] = {"loss": [], "dice": []}  # (step, loss); (step, mean, by class)
        if resume_from:
            self._restore(resume_from.content)

    def distribute(self, ranks: int) -> None:
        if ranks > 1:
            unknown = known_network(self.config) is None
            self.forward = DistributedDataParallel(self.network, find_unused_parameters=unknown)
        if self.config.train.compile:
            self.forward = torch.compile(self.forward)

    def share_done(self, steps_ahead: float = 0) -> float:
        """Of the steps or of the minutes, whichever is further on."""
        minutes = self.config.train.max_minutes
        by_time = self.seconds / 60 / minutes if minutes and self.step else 0
        return max((self.step + steps_ahead) / planned_steps(self.config), by_time)

    @property
    def validated_step(self) -> int:
        return self.curves["dice"][-1][0] if self.curves["dice"] else 0

    @property
    def validations_since_best(self) -> int:
        means = [mean for _, mean, _ in self.curves["dice"]]
        return len(means) - 1 - means.index(max(means)) if means else 0

    @property
    def out_of_patience(self) -> bool:
        return self.validations_since_best >= (self.config.train.patience or float("inf"))

    def update_average(self) -> None:
        if self.config.train.ema:
            decay = min(self.config.train.ema, (1 + self.step) / (10 + self.step))  # forget the random start
            get_ema_multi_avg_fn(decay)(list(self.model.parameters()), list(self.network.parameters()), None)
            for average, current in zip(self.model.buffers(), self.network.buffers(), strict=True):
                average.copy_(current)

    def to_resume(self) -> dict[str, Any]:
        """No random state is among it: every stream is seeded anew from (seed, step, rank)."""
        return {
            "network": self.network.state_dict() if self.model is not self.network else None,
            "optimizer": self.optimizer.state_dict(),
            "scaler": self.scaler.state_dict(),
            "precision": self.runtime.precision,
            "seconds": self.seconds,
            "curves": self.curves,
        }

    def _restore(self, content: dict[str, Any]) -> None:
        saved = content["training"]
        self.model.load_state_dict(content["state_dict"])
        self.network.load_state_dict(saved["network"] or content["state_dict"])
        settings = ("initial_lr", "fused", *self.config.optimizer.arguments)  # today's config outranks the saved
        for old, new in zip(saved["optimizer"]["param_groups"], self.optimizer.param_groups, strict=True):
            old |= {name: new[name] for name in settings if name in new}
        self.optimizer.load_state_dict(saved["optimizer"])
        for weight, moments in self.optimizer.state.items():  # fused kernels need the weight's memory layout
            for name, moment in moments.items():
                if isinstance(moment, torch.Tensor) and moment.ndim == 5 and moment.shape == weight.shape:
                    moments[name] = torch.empty_like(weight).copy_(moment)
        if saved["scaler"] and saved["precision"] == self.runtime.precision:
            self.scaler.load_state_dict(saved["scaler"])
        self.step, self.seconds, self.curves = content["step"], saved["seconds"], saved["curves"]
