"""segpilot cross-validate"""

from argparse import Namespace
from functools import partial

from segpilot.api.cross_validate import cross_validate
from segpilot.cli import evaluate, preflight
from segpilot.cli.terminal import Terminal


def run(arguments: Namespace, terminal: Terminal) -> int:
    show_report = partial(preflight.show, terminal=terminal)
    result = cross_validate(arguments.config, arguments.set, progress=terminal.progress, on_preflight=show_report)
    evaluate.show(result.scores, terminal)
    return 0
