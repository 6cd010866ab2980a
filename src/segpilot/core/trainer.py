"""The training loop. Read `compute_loss`, `train_step` and `train` from top to bottom."""

import time
from collections.abc import Sequence
from contextlib import closing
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
from segpilot.core.networks import build_network, to_device
from segpilot.core.validation import validate
from segpilot.errors import ConfigError, Interrupted
from segpilot.runtime import probe
from segpilot.runtime.cache import CachedCase
from segpilot.runtime.checkpoints import Checkpoint
from segpilot.runtime.devices import Runtime
from segpilot.runtime.history import History, ValidationPoint
from segpilot.runtime.ranks import Ranks
from segpilot.runtime.resume import explaining_damage, warn_of_a_higher_rate
from segpilot.runtime.run_folder import RunFolder, check_storable
from segpilot.runtime.signals import ADVICE, StopSignals
from segpilot.runtime.tensors import Batch, all_logits, map_tensors
from segpilot.runtime.updates import Updater, refuse_stray_weights
from segpilot.runtime.weights import prepare_to_fine_tune
from segpilot.transforms.preprocessing import preprocess_case
from segpilot.user_errors import explaining

REPORT_EVERY = 10  # steps; reading the loss waits for the GPU


class Trainer:
    """Holds all that a run learns, and decides when to validate, to save and to stop.

    For a method of your own, subclass it and name it in the config: `trainer: {name: my_parts.Mine, weight: 0.1}`.
    Whatever has weights to train belongs in the network, where the optimiser, DDP and the checkpoint find it.

    Example:
        class Mine(segpilot.Trainer):
            def __init__(self, *args, weight, **kwargs):
                super().__init__(*args, **kwargs)
                self.weight = weight

            def compute_loss(self, batch):
                logits = self.forward(batch["image"])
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
        self.updater = Updater(config, self.network, runtime, self.ranks)
        self.history = History(self.ranks)
        self.must_stop = False

    # One step

    def compute_loss(self, batch: Batch) -> torch.Tensor:
        """Override this for a method of your own. core/data.py says what a batch holds."""
        output = self.forward(batch["image"])
        return self.segmentation_loss(output, batch)

    def forward(self, image: torch.Tensor, network: torch.nn.Module | None = None) -> Any:
        """The output of the network in training, or of another. It runs in mixed precision, and returns float32."""
        with self.runtime.autocast(), explaining("model", "the network failed"):
            output = self.updater.wrapped(image) if network is None else network(image)
        return map_tensors(lambda tensor: tensor.float() if tensor.is_floating_point() else tensor, output)

    def segmentation_loss(self, output: Any, batch: Batch) -> torch.Tensor:
        """The config's `loss` between an output's logits and `batch["label"]`."""
        with explaining("loss", "the loss failed"):
            return self.loss(all_logits(output), batch["label"], batch["case"], self.progress)

    def log(self, name: str, value: torch.Tensor | float) -> None:
        """Every ten steps, the mean goes to TensorBoard and the callbacks. This doesn't wait for the GPU."""
        self.history.add_figure(self.step, name, value)

    def train_step(self, batches: Sequence[Batch]) -> torch.Tensor:
        """One update from the gradients of all `batches`. Returns the loss, which is NaN if the step was skipped."""
        for batch in self.updater.accumulating(batches):  # first seeds torch, and sets the learning rate
            loss = self.compute_loss(batch)
            self.updater.backward(loss)
        return self.updater.step()  # clips, steps the optimiser unless something isn't finite, and updates the EMA

    # The loop

    def train(self, batches: Batches, validation_cases: Sequence[CachedCase], stop: StopSignals) -> None:
        """Train until the steps, the minutes or the patience run out. After a signal, save and raise Interrupted."""
        self.validation_cases = validation_cases
        self._stop = stop
        self._saved_seconds = self.updater.clock.seconds
        self._started = time.monotonic() - self.updater.clock.seconds
        accumulate = self.config.train.accumulate

        with closing(batches.starting_at(self.step * accumulate)) as stream, self.updater.wrapping():
            if self.validation_is_due():  # the run was interrupted just before a validation
                self.validate()
                self.save()

            while not self.is_finished() and not self.must_stop:
                with self.history.waiting_for_data():
                    step_batches = [next(stream) for _ in range(accumulate)]
                with explaining("trainer", "the step failed"):
                    self.train_step(step_batches)
                if self.step == 1 and self.config.trainer:
                    refuse_stray_weights(self)
                self.synchronise()
                self.report(step_batches)

                if self.validation_is_due():
                    self.validate()
                if self.save_is_due():
                    self.save()

        if self.must_stop:
            raise Interrupted(f"Interrupted, and saved at step {self.step}. {ADVICE}")

    def synchronise(self) -> None:
        """Read the clock and the stop signal. All ranks get the same values, and so take the same decisions."""
        stop, seconds = self.ranks.all_reduce_max(self._stop.received, time.monotonic() - self._started)
        self.must_stop = bool(stop)
        self.updater.clock.seconds = seconds

    def report(self, batches: Sequence[Batch]) -> None:
        cases = [case for batch in batches for case in batch["case"]]
        self.history.add_loss(self.step, self.updater.last_loss, cases)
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
        return self.updater.clock.seconds - self._saved_seconds > 60 * self.config.train.save_every_minutes

    # The state

    @property
    def step(self) -> int:
        """How many steps have been taken, skipped ones included."""
        return self.updater.clock.step

    @property
    def progress(self) -> float:
        """From 0 to 1, by the steps or by the minutes, whichever is further on."""
        return min(1.0, self.updater.clock.progress())

    @property
    def eval_network(self) -> torch.nn.Module:
        """What is validated and saved. Without `train.ema`, that is the network itself.

        With it, it is a moving average of the network, in eval mode. As a teacher, run it under torch.no_grad().
        """
        return self.network if self.updater.average is None else self.updater.average

    @property
    def optimizer(self) -> torch.optim.Optimizer:
        return self.updater.optimizer

    @property
    def folder(self) -> Path:
        """The run's folder, for callbacks that write a file."""
        return self.run_folder.path if self.run_folder else run_folder(self.config)

    def state_dict(self) -> dict[str, Any]:
        """What resuming needs beside `eval_network`. Add your own to it. Only rank 0's is saved."""
        return self.updater.state_dict() | {"curves": self.history.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.updater.load_state_dict(state)
        self.history.load_state_dict(state["curves"])

    def save(self) -> None:
        """Write last.pt, and best.pt if this step has had the best validation so far."""
        self.history.read()  # raises if the loss is no longer finite
        if self.run_folder and self.ranks.is_main:
            with explaining("trainer", "its state_dict failed"):
                state = self.state_dict()
            is_best = self.history.best_step == self.step
            probed = probe.take_probe(self.eval_network, self.config, preprocess_case)  # for it to check itself
            self.run_folder.save(self.step, self.eval_network.state_dict(), probed, state, is_best)
        self.ranks.barrier()  # torchrun ends all ranks when one exits, so the others wait for the file
        self._saved_seconds = self.updater.clock.seconds

    def resume(self, checkpoint: Checkpoint) -> None:
        with explaining_damage(checkpoint):
            state = checkpoint.content["training"]
            last_rate = float(state["optimizer"]["param_groups"][0]["lr"])
            self.network.load_state_dict(checkpoint.content["state_dict"])
            self.eval_network.load_state_dict(checkpoint.content["state_dict"])
            self.updater.clock.step = int(checkpoint.content["step"])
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
    """The config's `trainer`, or ours, at step 0 or where a run's last.pt left off. Nothing else imports that class."""
    ours = (config, runtime, ranks, callbacks, folder, checkpoint is not None)
    if config.trainer is None:
        trainer = Trainer(*ours)
    else:
        factory = components.find("trainer.name", config.trainer.name)
        if not isinstance(factory, type) or not issubclass(factory, Trainer):
            raise ConfigError(f"trainer.name: {config.trainer.name} is no subclass of segpilot.Trainer.")
        trainer = components.build("trainer", factory, config.trainer.arguments, {}, *ours)

    if checkpoint:
        trainer.resume(checkpoint)
    # A wrong schedule, or a state that can't be saved, should fail now and not when its turn comes.
    with explaining("trainer", "its __init__ must call super().__init__(*args, **kwargs)"):
        trainer.updater.scheduler  # noqa: B018
        check_storable(trainer.state_dict())
    return trainer
