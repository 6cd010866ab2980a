"""Which code trained a run, as its folder launches/ records it."""

import json
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from segpilot.evaluation.runs import run_folders
from segpilot.text import listed


@dataclass(frozen=True)
class Code:
    """Two are equal if the source and the packages are, since a commit may have changed only a config."""

    source: str  # the digest of segpilot's source, or the commit where a run has no digest
    packages: str
    commit: str = field(compare=False)

    def __str__(self) -> str:
        source = f"git commit {_short(self.commit)}" if self.commit else ""
        digest = f"source digest {_short(self.source)}" if self.source != self.commit else ""
        return ", ".join(filter(None, [source, digest, self.packages]))


def _short(digest: str) -> str:
    return digest[:8] + " with edits" * digest.endswith("-dirty")


def read_code(run: Path) -> frozenset[Code]:
    """The code of each fold and each launch of a run. Empty if the run doesn't record it."""
    found = set()
    for file in sorted(file for folder in run_folders(run) for file in folder.glob("launches/from_step_*.json")):
        with suppress(OSError, ValueError, LookupError, TypeError):  # scores can be compared without it
            launch = json.loads(file.read_bytes())
            versions, commit = launch["versions"], launch["git_commit"] or ""
            packages = [f"{name} {versions[name]}" for name in ("segpilot", "monai", "torch") if name in versions]
            found.add(Code(launch.get("source_xxh3", commit), ", ".join(packages), commit))
    return frozenset(found)


def code_warnings(runs: Sequence[str], codes: Sequence[frozenset[Code]]) -> list[str]:
    runs_by_code = defaultdict(list)
    for run, of_run in zip(runs, codes, strict=True):
        for code in sorted(of_run, key=str):
            runs_by_code[code].append(run)
    if len(runs_by_code) < 2:
        return []
    each = "; ".join(f"{listed(own)} ({code})" for code, own in runs_by_code.items())
    return [f"The runs were trained with different code, which may explain a difference: {each}."]
