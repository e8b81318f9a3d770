"""The machine: devices, processes, memory, files and the terminal."""
