"""Sliding window, the way back to the scan's grid, ensembles and export."""
