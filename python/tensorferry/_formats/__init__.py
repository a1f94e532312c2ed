"""File formats. Nothing here imports torch or NumPy."""
