"""The machine under a run: its devices, its GPU software, and settings for the process."""
