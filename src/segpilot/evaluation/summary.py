from typing import Any

from segpilot.evaluation.statistics import mean

Summary = dict[str, Any]
__all__ = ["Summary", "mean"]
