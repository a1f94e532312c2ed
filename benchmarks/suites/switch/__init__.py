"""What the switch does for unchanged frameworks."""
