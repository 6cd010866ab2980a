"""How long work reports its progress without printing, and how it spreads over threads."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

Progress = Callable[[str, float, str], None]
"""Called with a task's name, the share of it that is done, and a detail to show."""


def silent(task: str, done: float, detail: str) -> None:
    """The Progress that shows nothing."""


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def ahead(work: Callable[[Item], Result], items: Iterable[Item], threads: int) -> Generator[Result, None, None]:
    """map(work, items), computed by threads that stay a few items ahead of the reader."""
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
    results = []
    for result in ahead(work, items, min(usable_cores(), 4)):  # each thread may hold a volume
        results.append(result)
        progress(task, len(results) / len(items), f"{len(results)} of {len(items)}")
    return results
