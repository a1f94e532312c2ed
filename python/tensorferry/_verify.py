"""Checking checkpoints."""

verify = None
