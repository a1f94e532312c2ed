"""Benchmarks, and the harness that they share. Run one with `python -m benchmarks.NAME`."""
