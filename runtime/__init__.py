"""Shards, streams, collectives, and the machinery that runs an emitted program."""

from fsdpc.runtime.support import check_torch

check_torch()
