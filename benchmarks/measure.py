"""Time and peak memory of ours beside a peer's, taken in turns, since a machine's speed drifts."""

import ctypes
import gc
import re
import statistics
import subprocess
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

HEADER = "| stage | peer | segpilot | times as fast | peer's memory | segpilot's |\n|---|---|---|---|---|---|"

# A child's peak starts at its parent's size, so a small process stands between us and the one to measure.
_LAUNCHER = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


class Measured(NamedTuple):
    seconds: float
    megabytes: float
    result: Any


class Process(NamedTuple):
    """What a piece of work returns if its memory is another process's."""

    megabytes: float


class Results(NamedTuple):
    """What the two sides of a comparison returned."""

    ours: Any
    theirs: Any


def measure(work: Callable[[], Any]) -> Measured:
    """The memory is the peak beyond what this process held before. Linux only."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    held = _megabytes("VmRSS")
    started = time.perf_counter()
    result = work()
    seconds = time.perf_counter() - started
    if isinstance(result, Process):
        return Measured(seconds, result.megabytes, result)
    return Measured(seconds, _megabytes("VmHWM") - held, result)


def launch(command: Sequence[object]) -> Process:
    """Run a command whose first word is a Python interpreter. Returns the peak of the largest process in it."""
    words = [str(word) for word in command]
    kilobytes = subprocess.check_output([words[0], "-S", "-c", _LAUNCHER, *words])
    return Process(int(kilobytes) / 1000)


def compare(stage: str, ours: Callable[[], Any], theirs: Callable[[], Any], rounds: int) -> Results:
    """Print one row of medians, and return the last result of each side."""
    their_turns = []
    our_turns = []
    for _ in range(rounds):
        their_turns.append(measure(theirs))
        our_turns.append(measure(ours))
    peer = _summary(their_turns)
    own = _summary(our_turns)
    print(
        f"| {stage} | {peer.seconds:.3g} s | {own.seconds:.3g} s | {peer.seconds / own.seconds:.1f} "
        f"| {peer.megabytes:,.0f} MB | {own.megabytes:,.0f} MB |"
    )
    return Results(own.result, peer.result)


def alone(stage: str, ours: Callable[[], Any]) -> None:
    """Print a row without a peer."""
    own = measure(ours)
    print(f"| {stage} | | {own.seconds:.3g} s | | | {own.megabytes:,.0f} MB |")


def agree(what: str, difference: float, tolerance: float) -> None:
    """End the benchmark if the two sides have not computed the same."""
    if not difference <= tolerance:
        raise SystemExit(f"{what} differs from the peer's by {difference:.3g}, over the tolerance of {tolerance:g}")
    print(f"| ... {what} differs by {difference:.2g} (allowed: {tolerance:g}) | | | | | |")


def _summary(turns: list[Measured]) -> Measured:
    seconds = statistics.median(turn.seconds for turn in turns)
    megabytes = max(turn.megabytes for turn in turns)
    return Measured(seconds, megabytes, turns[-1].result)


def _megabytes(field: str) -> float:
    status = Path("/proc/self/status").read_text()
    return int(re.search(rf"{field}:\s*(\d+)", status)[1]) / 1000
