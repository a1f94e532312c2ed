"""The AdamW step."""
