"""The run folder, its checkpoints and its inference graph."""
