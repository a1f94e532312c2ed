"""Loads other than that of one large, cold file by one process."""
