"""The safetensors format and shard indexes."""
