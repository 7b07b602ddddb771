"""Moves weights between Hugging Face's safetensors folders and a model's shards."""
