"""Files to facts: each case is read once, and reduced to what the rules need to know."""

from segpilot.preflight.scan.case import scan

__all__ = ["scan"]
