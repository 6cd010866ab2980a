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


class Measured(NamedTuple):
    seconds: float
    megabytes: float
    result: Any


class Process(NamedTuple):
    """What a piece of work returns if its memory is another process's."""

    megabytes: float


def _status(field: str) -> float:
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1000


def measure(work: Callable[[], Any]) -> Measured:
    """The memory is the peak beyond what this process held before. Linux only."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before, started = _status("VmRSS"), time.perf_counter()
    result = work()
    seconds = time.perf_counter() - started
    return Measured(seconds, result.megabytes if isinstance(result, Process) else _status("VmHWM") - before, result)


# A child's peak starts at its parent's size, so a small process stands between us and the one to measure.
_LAUNCHER = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def launch(command: Sequence[object]) -> Process:
    """The peak of the largest process that the command starts."""
    launcher = [str(command[0]), "-S", "-c", _LAUNCHER]
    return Process(int(subprocess.check_output([*launcher, *map(str, command)])) / 1000)


def compare(stage: str, ours: Callable[[], Any], theirs: Callable[[], Any], rounds: int) -> tuple[Any, Any]:
    """Print one row of medians, and return the last result of each."""
    turns = [(measure(theirs), measure(ours)) for _ in range(rounds)]
    peer, own = (statistics.median(turn[side].seconds for turn in turns) for side in (0, 1))
    memory = (max(turn[side].megabytes for turn in turns) for side in (0, 1))
    print(
        "| {} | {:.3g} s | {:.3g} s | {:.1f} | {:,.0f} MB | {:,.0f} MB |".format(stage, peer, own, peer / own, *memory)
    )
    return turns[-1][1].result, turns[-1][0].result


def alone(stage: str, ours: Callable[[], Any]) -> None:
    seconds, megabytes, _ = measure(ours)
    print(f"| {stage} | | {seconds:.3g} s | | | {megabytes:,.0f} MB |")


def agree(what: str, difference: float, tolerance: float) -> None:
    if not difference <= tolerance:
        raise SystemExit(f"{what} differs from the peer's by {difference:.3g}, over the tolerance of {tolerance:g}")
    print(f"| ... {what} differs by {difference:.2g} (allowed: {tolerance:g}) | | | | | |")
