"""Metrics, the score, and predictions from a saved run."""
