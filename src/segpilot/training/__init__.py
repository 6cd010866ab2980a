"""The loop, validation, the run's folder, and distributed training. Start reading at loop.py."""
