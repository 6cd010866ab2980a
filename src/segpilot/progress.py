"""How long work reports its progress without printing."""

from collections.abc import Callable

Progress = Callable[[str, float, str], None]
"""Called with a task's name, the share of it that is done, and a detail to show."""


def silent(task: str, done: float, detail: str) -> None:
    """The Progress that shows nothing."""
