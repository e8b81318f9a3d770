"""Whole jobs: a run, resuming it, seeds and folds, comparisons and the learning-rate finder."""
