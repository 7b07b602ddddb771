"""Shards, streams, collectives, and the machinery that runs an emitted program."""
