"""segpilot train"""

import os
from argparse import Namespace
from contextlib import nullcontext
from pathlib import Path

from filelock import FileLock

from segpilot.cli import preflight
from segpilot.cli.terminal import Terminal
from segpilot.config import Config, load_config
from segpilot.config.resolver import SOURCE_OF, resolve
from segpilot.errors import SegpilotError
from segpilot.preflight.run import check
from segpilot.training.signals import StopSignals


def run(arguments: Namespace, terminal: Terminal) -> int:
    if arguments.debug:
        os.environ["CUDA_LAUNCH_BLOCKING"] = "1"  # read once, when CUDA starts
    with StopSignals() as stop:
        config = load_config(arguments.config, arguments.set)
        if arguments.dry_run:
            _show_derived(config, terminal)
        # Under torchrun one rank reads the files, and the others find its facts.
        with FileLock(Path(config.cache_dir, ".preflight.lock")) if "RANK" in os.environ else nullcontext():
            report = check(config, terminal.progress)
        preflight.show(report, terminal)
        if not report.ok:
            hint = " `segpilot preflight --write-fix F` writes the cures into a config."
            raise SegpilotError(
                "The preflight failed, so nothing was trained." + hint * any(f.fix for f in report.findings)
            )

        from segpilot.cli import evaluate  # torch takes seconds to import, and only now is it needed
        from segpilot.training.run import train
        from segpilot.training.trial import dry_run

        if arguments.dry_run:
            dry_run(report)
        elif summary := train(report, stop, terminal.progress, arguments.resume, arguments.debug):
            evaluate.show(summary, terminal)
    return 0


def _show_derived(config: Config, terminal: Terminal) -> None:
    resolved = resolve(config)
    receivers = {
        f"model ({config.model.name})": resolved.network,
        f"loss ({config.loss.name})": resolved.loss,
        "AsDiscrete for predictions": resolved.post_prediction,
        "AsDiscrete for labels": resolved.post_label,
        "CheckLabelsd": resolved.check_labels,
        "the training crop": resolved.crop,
        "the sliding window": resolved.sliding_window,
    }
    sources = SOURCE_OF | {"patch_size": "patch_size", "strides": "patch_size and preprocess.spacing"}
    rows = [
        (sources[name], f"{name}={value}", receiver)
        for receiver, values in receivers.items()
        for name, value in values.items()
        if name in sources
    ]
    terminal.table(["from", "derived", "goes to"], sorted(rows, key=lambda row: row[0]), numbers=False)
