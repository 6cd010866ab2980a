"""Scores of masks on the scan's own grid, in numpy and scipy. docs/evaluation.md defines the metrics."""
