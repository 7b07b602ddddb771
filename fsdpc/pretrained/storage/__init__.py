"""Reads and writes the files of a saved model, knowing nothing of shards."""
