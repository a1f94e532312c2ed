"""The commands that need Python. Each `run` gives an exit status."""
