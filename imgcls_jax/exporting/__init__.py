"""Writing a run's model for programs that do not have this package."""
