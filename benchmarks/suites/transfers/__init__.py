"""Whole tensors and scattered reads."""
