"""Transfers that formats and tensors on disk are built from. Nothing here imports a framework."""
