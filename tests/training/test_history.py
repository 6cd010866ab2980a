import signal

import pytest

import segpilot
from builders import write_config
from own_parts import Recorder


def test_a_logged_mean_keeps_the_steps_before_an_interruption(config, without_logs):
    class Interrupting(segpilot.Callback):
        def on_step(self, trainer):
            if trainer.step == 7:
                signal.raise_signal(signal.SIGINT)

    def logged_losses(*overrides):
        recorder = Recorder()
        segpilot.train(config, overrides, resume=True, callbacks=[recorder])
        return [
            values["train/loss"] for hook, _, values in recorder.calls if hook == "scalars" and "train/loss" in values
        ]

    write_config(train={"steps": 10})
    with pytest.raises(KeyboardInterrupt):
        segpilot.train(config, callbacks=[Interrupting()])
    (resumed,) = logged_losses()
    assert [resumed] == logged_losses("run_dir=uninterrupted")
