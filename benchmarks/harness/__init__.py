"""What every benchmark shares: timing, data, a settled drive, options and tables."""
