"""Saves that run in the background, which other saves and loads of a path wait for."""
