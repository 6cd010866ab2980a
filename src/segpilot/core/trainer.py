"""The training loop. Read `compute_loss`, `train_step` and `train` from top to bottom."""

import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from segpilot import components
from segpilot.config import Config
from segpilot.config.resolver import run_folder
from segpilot.core.callbacks import Callbacks
from segpilot.core.data import Batches
from segpilot.core.heads import build_head
from segpilot.core.losses import build_loss
from segpilot.core.models import Model
from segpilot.core.networks import build_network, to_device
from segpilot.core.predictor import build_predictor
from segpilot.core.preprocessing import preprocess_case
from segpilot.core.validation import validate
from segpilot.errors import ConfigError, Interrupted
from segpilot.fine_tuning.weights import prepare_to_fine_tune
from segpilot.inference import probe
from segpilot.runtime.checkpoints import Checkpoint
from segpilot.runtime.devices import Runtime
from segpilot.runtime.tensors import Batch, all_logits, main_logits, map_tensors
from segpilot.training.average import MovingAverage
from segpilot.training.cache import CachedCase
from segpilot.training.history import History, ValidationPoint
from segpilot.training.optimizer import configured_optimizer
from segpilot.training.ranks import Ranks
from segpilot.training.resume import explaining_damage, warn_of_a_higher_rate
from segpilot.training.run_folder import RunFolder, check_storable
from segpilot.training.signals import ADVICE, StopSignals
from segpilot.training.trained_parts import TrainableWeights, TrainedParts
from segpilot.training.updates import Clock, Updater
from segpilot.user_errors import explaining

REPORT_EVERY = 10  # steps; reading the loss waits for the GPU


class Trainer:
    """Holds all that a run learns, and decides when to validate, to save and to stop.

    For a method of your own, subclass it and name it in the config: `trainer: {name: my_parts.Mine, weight: 0.1}`.
    docs/change-it.md lists the methods to override, and examples/ has a recipe for each.

    Example:
        class Confident(segpilot.Trainer):
            def __init__(self, *args, weight, **kwargs):
                super().__init__(*args, **kwargs)
                self.weight = weight

            def compute_loss(self, batch):
                logits = self.logits(batch["image"])
                entropy = -(logits.softmax(1) * logits.log_softmax(1)).sum(1).mean()
                self.log("train/entropy", entropy)
                return self.segmentation_loss(logits, batch) + self.weight * entropy
    """

    def __init__(
        self,
        config: Config,
        runtime: Runtime,
        ranks: Ranks | None = None,
        callbacks: Callbacks | None = None,
        run_folder: RunFolder | None = None,
        resuming: bool = False,
    ) -> None:
        self.config = config
        self.runtime = runtime
        self.ranks = ranks or Ranks()
        self.callbacks = callbacks or Callbacks()
        self.run_folder = run_folder

        # num_classes is written once, in the config, and config/resolver.py sends it to these three.
        torch.manual_seed(config.seed)
        self.network = build_network(config)  # UNETR(out_channels=num_classes)
        self.head = build_head(config)  # AsDiscrete(to_onehot=num_classes), for predictions and for labels
        self.loss = build_loss(config, self.head).to(runtime.device)  # the loss's num_classes

        prepare_to_fine_tune(self.network, config, build_network, resuming)  # train.weights and train.freeze
        to_device(self.network, config, runtime.device)
        self._average = MovingAverage(self.network, config.train.ema)
        self._trainable = TrainableWeights(self.network, self.loss)
        self.clock = Clock(config)
        self.history = History(self.ranks)
        self.must_stop = False

    # One step

    def compute_loss(self, batch: Batch) -> torch.Tensor:
        """Override this for a method of your own. core/data.py says what a batch holds."""
        output = self.forward(batch["image"])
        return self.segmentation_loss(output, batch)

    def train_step(self, batches: Sequence[Batch]) -> Any:
        """Update the weights once, from `train.accumulate` batches. What it returns is logged as the loss."""
        self.optimizer.zero_grad()
        for batch in self.accumulating(batches):
            loss = self.compute_loss(batch)
            self.backward(loss)  # loss.backward(), with loss scaling in fp16
        self.clip_gradients()  # every gradient can be read here
        self.optimizer_step()  # optimizer.step(), unless something isn't finite
        return self.updater.loss

    def build_optimizer(self) -> torch.optim.Optimizer:
        """Override this for parameter groups. `train.schedule` scales the rate of each group."""
        return self.configured_optimizer(weight for _, weight in self.named_parameters())

    # What a step is made of

    def forward(self, image: torch.Tensor, network: torch.nn.Module | None = None) -> Any:
        """Run the trained network, or another, in the run's precision. Returns its whole output, in float32."""
        with self.runtime.autocast(), explaining("model", "the network failed"):
            output = self.updater.run_network(image) if network is None else network(image)
        return map_tensors(lambda tensor: tensor.float() if tensor.is_floating_point() else tensor, output)

    def logits(self, image: torch.Tensor, network: torch.nn.Module | None = None) -> torch.Tensor:
        """Like `forward`, but returns only the full-resolution logits, as (batch, class, x, y, z)."""
        return main_logits(self.forward(image, network))

    def segmentation_loss(self, output: Any, batch: Batch) -> torch.Tensor:
        """The config's `loss` between `batch["label"]` and the result of `forward` or of `logits`."""
        with explaining("loss", f"{self.config.loss.name} failed"):
            return self.loss(all_logits(output), batch["label"], batch["case"], self.progress)

    def log(self, name: str, value: torch.Tensor | float) -> None:
        """Every ten steps, the value's mean goes to TensorBoard and the callbacks. This doesn't wait for the GPU."""
        self.history.add_figure(self.step, name, value)

    def accumulating(self, batches: Sequence[Batch]) -> Iterator[Batch]:
        """Yield the batches. Meanwhile, `backward` divides by their number, and DDP waits for the last one."""
        return self.updater.accumulating(batches)

    def backward(self, loss: torch.Tensor) -> None:
        """Add the loss's gradients to the weights' `grad`. They are true gradients afterwards, also in fp16."""
        self.updater.backward(loss)

    def clip_gradients(self, optimizer: torch.optim.Optimizer | None = None) -> torch.Tensor:
        """Clip an optimiser's gradients to `train.clip_grad_norm`, if that is set. Returns their unclipped norm."""
        return self.updater.clip_gradients(optimizer or self.optimizer)

    def optimizer_step(self, optimizer: torch.optim.Optimizer | None = None) -> None:
        """Step the run's optimiser, or another. The step is skipped if the loss or a gradient is not finite."""
        self.updater.step(optimizer or self.optimizer)

    def named_parameters(self) -> list[tuple[str, torch.nn.Parameter]]:
        """The weights to train: the network's by their own names, and then the loss's, which start with "loss."."""
        return self._trainable.named(self.network, self.loss)

    def configured_optimizer(self, params: Iterable[Any]) -> torch.optim.Optimizer:
        """The config's `optimizer` on these weights or parameter groups."""
        return configured_optimizer(self.config, params, self.runtime.device)

    # The loop

    def train(self, batches: Batches, validation_cases: Sequence[CachedCase], stop: StopSignals) -> None:
        """Train until the steps, the minutes or the patience run out. After a signal, save and raise Interrupted."""
        self.validation_cases = validation_cases
        self._stop = stop
        self._saved_seconds = self.clock.seconds
        self._started = time.monotonic() - self.clock.seconds
        accumulate = self.config.train.accumulate

        with closing(batches.starting_at(self.step * accumulate)) as stream, self.updater.wrapping():
            if self.validation_is_due():  # the run was interrupted just before a validation
                self.validate()
                self.save()

            while not self.is_finished() and not self.must_stop:
                with self.history.waiting_for_data():
                    step_batches = [next(stream) for _ in range(accumulate)]
                loss = self.take_step(step_batches)
                self.synchronise()
                self.report(loss, step_batches)

                if self.validation_is_due():
                    self.validate()
                if self.save_is_due():
                    self.save()

        if self.must_stop:
            raise Interrupted(f"Interrupted, and saved at step {self.step}. {ADVICE}")

    def take_step(self, batches: Sequence[Batch]) -> torch.Tensor | None:
        """Call `train_step`, and do all that every step needs. Returns the loss, or NaN if the step was skipped."""
        self.updater.begin_step(batches[0])  # seeds torch, sets the learning rate, and calls network.train()
        with explaining("trainer", "the step failed"):
            returned = self.train_step(batches)
        loss = self.updater.end_step(returned)  # counts the step
        self._average.update(self.network, self.step)  # for train.ema
        if self.step == 1 and self.config.trainer:
            self.updater.parts.refuse_untrained(vars(self))
        return loss

    def synchronise(self) -> None:
        """Read the clock and the stop signal. All ranks get the same values, and so take the same decisions."""
        stop, seconds = self.ranks.all_reduce_max(self._stop.received, time.monotonic() - self._started)
        self.must_stop = bool(stop)
        self.clock.seconds = seconds

    def report(self, loss: torch.Tensor | None, batches: Sequence[Batch]) -> None:
        self.history.add_loss(self.step, loss, [case for batch in batches for case in batch["case"]])
        if self.step % REPORT_EVERY == 0 or self.is_finished():
            means = self.history.take_means(self.step)
            if means:
                self.callbacks.call(
                    "on_scalars", self.step, means | {"train/learning rate": self.updater.learning_rate}
                )
        self.callbacks.call("on_step", self)

    def validate(self) -> None:
        def may_start(index: int) -> bool:
            self.callbacks.call("on_validation_case", self, index)
            return not self._stop.received

        self.optimizer.zero_grad()  # validation can use the gradients' memory
        cases = self.validation_cases
        result = validate(self.eval_network, self.head, cases, self.config, self.runtime, self.ranks, may_start)
        self.synchronise()
        if result is None:  # a signal came; the resumed run validates first
            return
        self.history.validations.append(ValidationPoint(self.step, result.mean_dice, result.class_dice))
        waited = {"train/share waited for data": self.history.take_share_waited()}
        self.callbacks.call("on_scalars", self.step, result.scalars() | waited)
        self.callbacks.call("on_validation", self, result)

    def is_finished(self) -> bool:
        return self.progress >= 1 or self.is_out_of_patience()

    def is_out_of_patience(self) -> bool:
        patience = self.config.train.patience
        return patience is not None and self.history.validations_since_best >= patience

    def validation_is_due(self) -> bool:
        if not self.validation_cases or self.must_stop or self.step == self.history.validated_step:
            return False
        return self.step % self.config.train.val_every == 0 or self.is_finished()

    def save_is_due(self) -> bool:
        if self.must_stop or self.is_finished() or self.step == self.history.validated_step:
            return True
        return self.clock.seconds - self._saved_seconds > 60 * self.config.train.save_every_minutes

    # The state

    @property
    def step(self) -> int:
        """How many steps have been taken, skipped ones included."""
        return self.clock.step

    @property
    def progress(self) -> float:
        """The share of the run that is done, from 0 to 1: by the steps or by the minutes, whichever is larger."""
        return min(1.0, self.clock.progress())

    @property
    def eval_network(self) -> torch.nn.Module:
        """The network that is validated and saved. Without `train.ema`, it is `self.network`.

        With `train.ema`, it is the moving average, in eval mode. To use it as a teacher, run it under torch.no_grad().
        """
        return self._average.of(self.network)

    @cached_property
    def optimizer(self) -> torch.optim.Optimizer:
        """Built at its first use, so that `build_optimizer` can use what a subclass's __init__ has set."""
        with explaining("trainer", "build_optimizer failed"):
            return self.build_optimizer()

    @cached_property
    def updater(self) -> Updater:
        """Built at its first use, so that it finds the modules and optimisers that a subclass's __init__ has added."""
        parts = TrainedParts({"optimizer": self.optimizer, **vars(self)})
        return Updater(self.network, parts, self.clock, self.runtime, self.ranks)

    @property
    def folder(self) -> Path:
        """The run's folder, for callbacks that write a file."""
        return self.run_folder.path if self.run_folder else run_folder(self.config)

    def state_dict(self) -> dict[str, Any]:
        """All that resuming needs beside `eval_network`. A subclass may add to it. Only rank 0's is saved."""
        raw_weights = self._average.state_dict(self.network)
        return self.updater.state_dict() | raw_weights | {"curves": self.history.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._average.load_state_dict(self.network, state)
        self.updater.load_state_dict(state)
        self.history.load_state_dict(state["curves"])

    def save(self) -> None:
        """Write last.pt, and best.pt if this step has had the best validation so far."""
        self.history.read()  # raises if the loss is no longer finite
        if self.run_folder and self.ranks.is_main:
            with explaining("trainer", "its state_dict failed"):
                state = self.state_dict()
            is_best = self.history.best_step == self.step
            # Store a reference output, to detect changed code on loading.
            probed = probe.take_probe(self.eval_network, self.config, preprocess_case)
            self.run_folder.save(self.step, self.eval_network.state_dict(), probed, state, is_best)
        self.ranks.barrier()  # torchrun ends all ranks when one exits, so the others wait for the file
        self._saved_seconds = self.clock.seconds

    def resume(self, checkpoint: Checkpoint) -> None:
        with explaining_damage(checkpoint):
            state = checkpoint.content["training"]
            last_rate = max(float(group["lr"]) for group in state["optimizer"]["param_groups"])
            self.network.load_state_dict(checkpoint.content["state_dict"])
            self.eval_network.load_state_dict(checkpoint.content["state_dict"])
            self.clock.step = int(checkpoint.content["step"])
            self.load_state_dict(state)
        if probe.CODE not in self.config.preflight.accept:
            probe.check_probe(checkpoint, self.eval_network, self.config, preprocess_case)
        if not self.is_finished():
            self.updater.set_learning_rate()
            warn_of_a_higher_rate(checkpoint, self.config, last_rate, self.updater.learning_rate)


def build_trainer(
    config: Config,
    runtime: Runtime,
    ranks: Ranks | None = None,
    callbacks: Callbacks | None = None,
    folder: RunFolder | None = None,
    checkpoint: Checkpoint | None = None,
) -> Trainer:
    """Build the config's `trainer`, or the default one. With a checkpoint, it goes on where that left off."""
    arguments = (config, runtime, ranks, callbacks, folder, checkpoint is not None)
    if config.trainer is None:
        trainer = Trainer(*arguments)
    else:
        factory = components.find_subclass("trainer.name", config.trainer.name, Trainer)
        trainer = components.build("trainer", factory, config.trainer.arguments, {}, *arguments)
        if not hasattr(trainer, "config"):
            raise ConfigError(f"trainer: {config.trainer.name}.__init__ must call super().__init__(*args, **kwargs).")

    if checkpoint:
        trainer.resume(checkpoint)
    # A wrong schedule or predictor, or a state that can't be saved, should fail now and not when its turn comes.
    with explaining("trainer", "it can't be set up"):
        trainer.updater.scheduler  # noqa: B018
        check_storable(trainer.state_dict())
    build_predictor([Model(config, trainer.eval_network, runtime, list(range(config.num_classes)))])
    return trainer
