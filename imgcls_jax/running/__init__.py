"""Carrying out an experiment: one run and all that surrounds its steps, or a series of runs."""
