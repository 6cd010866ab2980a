"""Ctrl-C, SIGTERM and SLURM's SIGUSR1."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager

from segpilot.errors import Interrupted

ADVICE = "Run the same command with --resume to go on."


class StopSignals:
    """Within `with`, a signal raises Interrupted; but while `deferred`, it only sets `received`."""

    def __init__(self) -> None:
        self.received = self._deferred = False

    def __enter__(self) -> "StopSignals":
        numbers = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1") if hasattr(signal, name)]
        self._previous = {number: signal.signal(number, self._receive) for number in numbers}
        return self

    def __exit__(self, *exception: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def _receive(self, *signal_and_frame: object) -> None:
        first, self.received = not self.received, True
        if first and not self._deferred:
            raise Interrupted(f"Interrupted. {ADVICE}")

    @contextmanager
    def deferred(self) -> Iterator[None]:
        self._deferred = True
        try:
            yield
        finally:
            self._deferred = False
