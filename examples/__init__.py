"""Runnable examples. From the repository's root: `python -m examples.NAME`."""
