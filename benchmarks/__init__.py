"""Suites time contenders with the harness. Run one with `python -m benchmarks.suites.NAME`."""
