"""Files to facts (the scan), facts and a config to findings (the rules), and their cures."""

from segpilot.preflight.run import check, check_folder

__all__ = ["check", "check_folder"]
