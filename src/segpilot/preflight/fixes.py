"""The findings' likeliest cures, as entries of a config."""

from collections.abc import Iterable
from typing import Any

from segpilot.config.yaml_text import Entry
from segpilot.preflight.findings import Finding


def flattened(content: dict[str, Any]) -> dict[str, Any]:
    """{"labels": {"map": m}} as {"labels.map": m}."""
    flat: dict[str, Any] = {}
    for key, value in content.items():
        section = isinstance(value, dict) and key not in ("model", "loss", "optimizer", "regions")
        flat |= {f"{key}.{name}": item for name, item in value.items()} if section else {key: value}
    return flat


def fix_entries(findings: Iterable[Finding]) -> dict[str, Entry]:
    """Where two findings set one key, the first and graver has its way."""
    entries: dict[str, Entry] = {}
    for finding in findings:
        for cure in finding.cures[:1]:
            for key, value in flattened(cure.fix).items():
                entries.setdefault(key, Entry(value, f"{finding.code}: this assumes that {cure.assumes}."))
    return entries
