"""Arguments in, exit status out. The only package that prints.

Each command is a module with `run(arguments, terminal)`, imported only when it is called.
"""

import errno
import importlib
from argparse import Namespace
from collections.abc import Sequence

from segpilot.cli.parser import build_parser
from segpilot.cli.terminal import Terminal
from segpilot.errors import Interrupted, SegpilotError


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, such as ["train", "--config", "configs/btcv.yaml"], and return its exit status."""
    arguments = build_parser().parse_args(argv)
    with Terminal() as terminal:
        try:
            return dispatch(arguments, terminal)
        except (SegpilotError, Interrupted) as error:
            terminal.error(str(error))
            return error.exit_status
        except OSError as error:
            full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
            advice = " Free some space and run again; what was saved before is whole." * full
            terminal.error(f"{error.filename or 'A file'}: {error.strerror or error}.{advice}")
            return 1
        except KeyboardInterrupt:
            return 130


def dispatch(arguments: Namespace, terminal: Terminal) -> int:
    return importlib.import_module(f"segpilot.cli.{arguments.command}").run(arguments, terminal)
