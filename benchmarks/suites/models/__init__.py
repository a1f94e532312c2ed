"""Running models that are larger than their memory."""
