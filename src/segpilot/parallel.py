"""Work that is spread over threads."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from segpilot.progress import Progress

Item = TypeVar("Item")
Result = TypeVar("Result")

MAX_THREADS_WITH_VOLUMES = 4  # each may hold a whole scan in memory


def usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):  # a cluster's job may use only some of the machine's cores
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def prefetch(work: Callable[[Item], Result], items: Iterable[Item], threads: int) -> Generator[Result, None, None]:
    """Like map(work, items), but computed by threads that stay a few items ahead of the reader."""
    pool = ThreadPoolExecutor(threads)
    pending: deque[Future[Result]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(work, item))
            if len(pending) >= 2 * threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def in_parallel(task: str, work: Callable[[Item], Result], items: Sequence[Item], progress: Progress) -> list[Result]:
    """The result of `work` for each item, in order, with the progress reported under the name `task`."""
    threads = min(usable_cores(), MAX_THREADS_WITH_VOLUMES)
    results = []
    for result in prefetch(work, items, threads):
        results.append(result)
        progress(task, len(results) / len(items), f"{len(results)} of {len(items)}")
    return results
