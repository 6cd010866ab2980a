"""Content digests, and a folder of small results that are keyed by them."""

import functools
import importlib.util
import json
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import xxhash

from segpilot.files import write_text
from segpilot.formats.itk import companions

SETTLED_NS = 2 * 10**9  # a file changed again within a timestamp's resolution would look unchanged


def key_of(*parts: Any) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(parts, default=str).encode())


@functools.cache
def source_digest(*modules: str) -> str:
    """A digest of the source code of these modules and packages, given by import path.

    As part of a cache's key, it makes an edit to the code retire whatever the old code computed.
    """
    hasher = xxhash.xxh3_128()
    for module in modules:
        spec = importlib.util.find_spec(module)
        if spec is None or spec.origin is None:
            raise ModuleNotFoundError(module)
        files = [Path(spec.origin)]
        if spec.submodule_search_locations:
            files = sorted(files[0].parent.rglob("*.py"))
        for file in files:
            hasher.update(file.read_bytes())
    return hasher.hexdigest()


class Store:
    """One file an entry, so that processes share it without locks. If it can't be written, work is redone."""

    def __init__(self, cache_dir: str) -> None:
        self._folder = Path(cache_dir, "facts")

    def get(self, key: str) -> str | None:
        with suppress(OSError, ValueError):
            checksum, _, text = (self._folder / key).read_text(encoding="utf-8").partition("\n")
            if checksum == key_of(text):
                return text
        return None

    def put(self, key: str, text: str) -> None:
        with suppress(OSError):
            write_text(self._folder / key, f"{key_of(text)}\n{text}")

    def digest(self, path: Path) -> str:
        """Of a volume's bytes. They are read again only if the file may have changed."""
        digests = [self._file_digest(file) for file in companions(path)]
        return digests[0] if len(digests) == 1 else key_of(*digests)

    def _file_digest(self, path: Path) -> str:
        now, stat = time.time_ns(), path.stat()
        key = key_of(path.absolute(), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_ino)
        if known := self.get(key):
            return known
        hasher = xxhash.xxh3_128()
        with path.open("rb", buffering=0) as file:
            while block := file.read(2**20):
                hasher.update(block)
        if now - max(stat.st_mtime_ns, stat.st_ctime_ns) > SETTLED_NS:
            self.put(key, hasher.hexdigest())
        return hasher.hexdigest()
