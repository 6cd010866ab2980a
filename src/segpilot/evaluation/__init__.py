"""Metrics on the scan's own grid, and their summary, in numpy and scipy."""
