"""Volumes in and out, label values, the resampling grid, data set layouts and splits."""
