"""The findings' likeliest cures, as entries of a config."""

from collections.abc import Iterable
from typing import Any

from segpilot.config.yaml_text import Entry
from segpilot.preflight.findings import Finding

_WHOLE_KEYS = ("model", "loss", "optimizer", "regions")  # mappings that are one value, and no section


def flattened(content: dict[str, Any]) -> dict[str, Any]:
    """{"labels": {"map": m}} as {"labels.map": m}."""
    flat = {}
    for key, value in content.items():
        if isinstance(value, dict) and key not in _WHOLE_KEYS:
            for name, item in value.items():
                flat[f"{key}.{name}"] = item
        else:
            flat[key] = value
    return flat


def fix_entries(findings: Iterable[Finding]) -> dict[str, Entry]:
    """Each finding's first cure, under what it assumes.

    A cure's keys belong together. So where it contradicts the cure of an earlier and graver finding, all of
    it is left for the next preflight to judge.
    """
    entries: dict[str, Entry] = {}
    for finding in findings:
        if not finding.cures:
            continue
        cure = finding.cures[0]
        settings = flattened(cure.fix)
        if any(key in entries and entries[key].value != value for key, value in settings.items()):
            continue
        reason = f"{finding.code}: this assumes that {cure.assumes}. {cure.discards}".strip()
        for key, value in settings.items():
            entries.setdefault(key, Entry(value, reason))
    return entries
