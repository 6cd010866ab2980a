"""Files to facts (the scan), facts and a config to findings (the rules), and their cures."""

from segpilot.preflight.run import check

__all__ = ["check"]
