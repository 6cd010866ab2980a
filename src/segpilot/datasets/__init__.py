"""Which files make which case: lists, patterns, folders and splits."""
