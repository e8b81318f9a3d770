"""A run on the disk: its settings, checkpoints and results."""
