"""What a rule says: a fault, the files that share it, and the cure."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from segpilot.config.yaml_text import inline
from segpilot.datasets.cases import Case

Severity = Literal["error", "warning", "note"]
SEVERITIES = ("error", "warning", "note")


@dataclass(frozen=True)
class Culprit:
    case: Case | None
    file: str
    detail: str = ""
    spot: list[int] | None = None  # where a picture should look


@dataclass(frozen=True)
class Cure:
    assumes: str  # completes "If ..."
    fix: dict[str, Any]  # a piece of config


@dataclass(frozen=True)
class Finding:
    code: str
    severity: Severity
    summary: str
    culprits: list[Culprit] = field(default_factory=list)
    advice: str = ""
    cures: list[Cure] = field(default_factory=list)  # the likeliest first

    @property
    def fix(self) -> dict[str, Any] | None:
        return self.cures[0].fix if self.cures else None

    @property
    def remedy(self) -> list[str]:
        lines = []
        for index, cure in enumerate(self.cures):
            lines.append(f"If {cure.assumes}, {'use instead' if index else 'add to the config'}:")
            lines += [f"    {key}: {inline(value)}" for key, value in cure.fix.items()]
        return lines + self.advice.strip().splitlines()

    @property
    def files(self) -> list[str]:
        return list(dict.fromkeys(culprit.file for culprit in self.culprits))

    def examples(self, most: int = 3) -> list[str]:
        lines = list(dict.fromkeys(f"{c.file}: {c.detail}" if c.detail else c.file for c in self.culprits))
        return lines if len(lines) <= most + 1 else [*lines[:most], f"and {len(lines) - most} more"]

    @property
    def message(self) -> str:
        return "\n  ".join([self.summary, *self.examples(), *self.remedy])

    def as_json(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("code", "severity", "files", "message", "fix")}


Findings = Iterator[Finding]


def after_accepting(finding: Finding, accepted: dict[str, list[str]]) -> list[Finding]:
    """What preflight.accept covers stays in the report, as a note."""
    names = accepted.get(finding.code)
    if not names or finding.severity == "note":
        return [finding]
    covered = [c for c in finding.culprits if "all" in names or (c.case and c.case.is_among(names))]
    note = Finding(finding.code, "note", f"accepted by preflight.accept: {finding.summary}", covered)
    if "all" in names or (covered and len(covered) == len(finding.culprits)):
        return [note]
    rest = [culprit for culprit in finding.culprits if culprit not in covered]
    return [replace(finding, culprits=rest), note] if covered else [finding]
