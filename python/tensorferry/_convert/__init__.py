"""Listing a checkpoint of any format, and turning it into safetensors. It needs no torch."""
