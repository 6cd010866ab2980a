"""Arguments in, text and exit status out. This is the only package that prints.

Each command is a module with `run(arguments, terminal)`, which calls a function of `segpilot.api`.
"""

import importlib
import traceback
from argparse import Namespace
from collections.abc import Sequence

from segpilot.cli.parser import build_parser
from segpilot.cli.terminal import Terminal
from segpilot.errors import Interrupted, SegpilotError, explaining_file_errors

CTRL_C = 130


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, such as ["train", "--config", "configs/btcv.yaml"], and return its exit status."""
    arguments = build_parser().parse_args(argv)
    with Terminal() as terminal:
        try:
            return dispatch(arguments, terminal)
        except (SegpilotError, Interrupted) as error:
            if getattr(arguments, "debug", False) and error.__cause__:
                traceback.print_exception(error.__cause__)
            terminal.error(str(error))
            return error.exit_status
        except KeyboardInterrupt:
            return CTRL_C


def dispatch(arguments: Namespace, terminal: Terminal) -> int:
    # A command's module is imported only now, so that --help answers at once.
    module = importlib.import_module(f"segpilot.cli.{arguments.command.replace('-', '_')}")
    with explaining_file_errors():
        return module.run(arguments, terminal)
