"""A finding: a fault, the files that share it, and the cure. Discovery and the preflight's rules both give them."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from segpilot.config.yaml_text import inline

if TYPE_CHECKING:
    from segpilot.datasets.cases import Case

Severity = Literal["error", "warning", "note"]
SEVERITIES: tuple[Severity, ...] = ("error", "warning", "note")


@dataclass(frozen=True)
class AffectedFile:
    """A file that a finding is about. `Survey.culprit` and `Survey.label_of` make one."""

    case: "Case | None"
    file: str
    detail: str = ""
    spot: list[int] | None = None  # the voxel of the image where a picture should look


def affected(files: Iterable[Path]) -> list[AffectedFile]:
    """The files of a finding about the layout. Later, the preflight finds each one's case and shortens its path."""
    return [AffectedFile(None, str(file)) for file in files]


@dataclass(frozen=True)
class Cure:
    """A piece of config that settles a finding.

    Args:
        assumes: What must be true for it to be right. It completes the sentence "If ...".
        fix: The keys to set, nested as in a config.
        discards: The labelled voxels that it gives up, in words.
        by_hand: Only the user can tell that it is right, so neither `init` nor --write-fix writes it.

    Example:
        Cure("255 marks voxels that nobody annotated", {"labels": {"ignore": 255}})
    """

    assumes: str
    fix: dict[str, Any]
    discards: str = ""
    by_hand: bool = False


@dataclass(frozen=True)
class Finding:
    """One fault, for all the files that share it.

    Args:
        code: One of those that the rule declares.
        severity: An error stops training, a warning does so only with --strict, and a note never.
        summary: What was found, in a sentence.
        affected: The files.
        advice: What to do about it, where no line of config can.
        cures: Lines of config, the likeliest first. --write-fix writes that one.

    Example:
        Finding("label-empty", "warning", "A label has only background.", [survey.label_of(case)], "Export it again.")
    """

    code: str
    severity: Severity
    summary: str
    affected: list[AffectedFile] = field(default_factory=list)
    advice: str = ""
    cures: list[Cure] = field(default_factory=list)

    @property
    def fix(self) -> dict[str, Any] | None:
        """The likeliest cure's piece of config."""
        if not self.cures:
            return None
        return self.cures[0].fix

    @property
    def remedy(self) -> list[str]:
        """The cures and the advice, as lines of text."""
        lines: list[str] = []
        for cure in self.cures:
            action = "use instead" if lines else "add to the config"
            lines.append(f"If {cure.assumes}, {action}:")
            for key, value in cure.fix.items():
                lines.append(f"    {key}: {inline(value)}")
            if cure.discards:
                lines.append(f"  {cure.discards}")
        return lines + self.advice.strip().splitlines()

    @property
    def files(self) -> list[str]:
        return list(dict.fromkeys(entry.file for entry in self.affected))

    def examples(self, most: int = 3) -> list[str]:
        """A line for each of the first few files."""
        lines = []
        for entry in self.affected:
            lines.append(f"{entry.file}: {entry.detail}" if entry.detail else entry.file)
        lines = list(dict.fromkeys(lines))
        if len(lines) <= most + 1:
            return lines
        return [*lines[:most], f"and {len(lines) - most} more"]

    @property
    def message(self) -> str:
        return "\n  ".join([self.summary, *self.examples(), *self.remedy])

    def as_json(self) -> dict[str, Any]:
        return {
            "code": self.code,
            "severity": self.severity,
            "files": self.files,
            "message": self.message,
            "fix": self.fix,
        }
