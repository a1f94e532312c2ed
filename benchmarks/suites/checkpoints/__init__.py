"""Saves and loads of state dicts."""
