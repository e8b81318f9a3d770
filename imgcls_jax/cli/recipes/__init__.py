"""The scripts that `imgcls train` fills in and runs."""
