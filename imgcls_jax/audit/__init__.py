"""Faults in a data set: copies, leaks, blanks, imbalance and likely wrong labels."""
