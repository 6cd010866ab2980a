"""Scores as CSV, one row a case and structure."""

import csv
import io
import re
from pathlib import Path

from segpilot.evaluation.metrics import METRICS, VOLUMES
from segpilot.evaluation.summary import Summary
from segpilot.files import write_text

_NOT_TEXT = re.compile(r"\s*[=+\-@]|[\d\s.,:/eE+%-]+$|(true|false)$", re.IGNORECASE)


def as_text(name: str) -> str:
    """An apostrophe keeps a spreadsheet from running a name as a formula, or turning 007 into 7."""
    return f"'{name}" if _NOT_TEXT.match(name) else name


def write_scores_csv(summary: Summary, path: Path) -> None:
    text = io.StringIO()
    rows = csv.writer(text)
    rows.writerow(["case", "kind", "id", "name", *METRICS, *VOLUMES])
    for case in summary["cases"]:
        for entry in case["classes"] + case["regions"]:
            head = [as_text(case["name"]), "class" if "id" in entry else "region", entry.get("id")]
            rows.writerow([*head, as_text(entry["name"]), *(entry[key] for key in (*METRICS, *VOLUMES))])
    write_text(path, "\ufeff" + text.getvalue())  # without the mark, Excel doesn't read UTF-8
