"""Shards, streams, collectives, and the machinery that runs an emitted program."""

import gc

# This imports most of torch. Searching what it makes for garbage would add a fifth to the time.
_was_collecting = gc.isenabled()
gc.disable()
try:
    from fsdpc.runtime.support import check_torch

    check_torch()
finally:
    if _was_collecting:
        gc.enable()
