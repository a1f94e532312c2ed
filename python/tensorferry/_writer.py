"""The sequential writer."""

Writer = None
