"""The grid that a volume lies on, and what a label value means."""
