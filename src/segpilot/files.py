"""Text in, however it was saved, and files out, whole or not at all."""

import json
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import charset_normalizer

ENCODINGS = ["utf_8", "utf_16", "cp1252"]  # the last is what Excel and old Notepad write


def read_text(path: Path, limit: int) -> str:
    """Raises ValueError for a file of more than `limit` bytes, or one that isn't text."""
    with path.open("rb") as file:
        raw = file.read(limit + 1)
    if len(raw) > limit:
        raise ValueError(f"it is larger than the limit of {limit:,} bytes")
    # Every reading that decodes is kept, however odd it looks: a name such as "Müller→°" is no sign of damage.
    readings = charset_normalizer.from_bytes(raw, cp_isolation=ENCODINGS, threshold=10, preemptive_behaviour=False)
    reading = min(readings, key=lambda match: ENCODINGS.index(match.encoding), default=None)
    if reading is None or "\0" in str(reading):
        raise ValueError("it is not text; save it as UTF-8")
    return str(reading)


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """A hidden name to write to, which becomes `path` only if the block ends well."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".partial-{uuid.uuid4().hex[:8]}{''.join(path.suffixes[-2:])}")
    try:
        yield partial
        os.replace(partial, path)
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), str(path)) from error
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with atomic(path) as partial:
        partial.write_text(text, encoding="utf-8", errors="backslashreplace", newline="")


def write_json(path: Path, content: Any) -> None:
    write_text(path, json.dumps(content, indent=1, ensure_ascii=False, allow_nan=False) + "\n")
