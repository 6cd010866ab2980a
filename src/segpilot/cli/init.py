"""segpilot init"""

import shlex
from argparse import Namespace

from segpilot.cli import preflight
from segpilot.cli.terminal import Terminal
from segpilot.config import Config
from segpilot.config.yaml_text import commented, inline
from segpilot.errors import ConfigError, SegpilotError
from segpilot.files import write_text
from segpilot.planning.planner import plan


def run(arguments: Namespace, terminal: Terminal) -> int:
    if arguments.out.exists():
        raise ConfigError(f"{arguments.out} exists. Delete it, or choose another --out.")
    modality = arguments.modality and [name for given in arguments.modality for name in given.split(",")]
    budget = arguments.minutes, arguments.memory
    entries, report = plan(arguments.folder, arguments.model, modality, *budget, _seconds_per_step, terminal.progress)
    preflight.show(report, terminal)
    if not entries:
        raise SegpilotError("There is no readable training case to plan from.")
    write_text(arguments.out, commented(entries))
    for key, (value, reason) in entries.items():
        if "this assumes" in reason:
            terminal.say(f"{key}: {inline(value)}\n  {reason}", "warning")
    if not report.ok:
        raise SegpilotError(f"Wrote {arguments.out}, but it won't train until the errors above are cured.")
    terminal.say(
        f"Wrote {arguments.out}. Read it, and then run: segpilot train --config {shlex.quote(str(arguments.out))}"
    )
    return 0


def _seconds_per_step(config: Config) -> float:
    from segpilot.training.trial import seconds_per_step  # only --minutes needs torch

    return seconds_per_step(config)
