"""The swap store."""

Store = None
