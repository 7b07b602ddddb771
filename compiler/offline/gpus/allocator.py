"""What the caching allocator reserves for a step, beyond the tensors that are live at its peak."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence

from fsdpc.passes.analysis.memory import GRADIENTS
from fsdpc.runtime.comm.memory.headroom import LIVE_SHARE, TIGHT_SHARE
from fsdpc.runtime.params.weight import Weight


def reserved_bytes(peak: int, largest: int, in_other_pools: int, usable: int) -> int:
    """`largest` is the largest tensor that a kernel makes. Blocks are never merged across
    allocations, so one of that size lies free, or split, while another is needed. Each stream has
    a pool of its own, and `in_other_pools` is what those hold that is not live at the peak.

    Before it fails the allocator frees what it has cached, so it needs less than it would take.
    """
    least = int(peak / TIGHT_SHARE)
    taken = max(peak + largest, least) + in_other_pools
    return max(min(taken, int(usable / LIVE_SHARE)), least)


def fsdp2_pools(weights: Sequence[Weight], layers: Sequence[str], live: Mapping[str, int]) -> int:
    """FSDP2 allocates a gather's buffer on one side stream, and sharded gradients on another.
    fsdpc allocates on the compute stream alone.
    """
    buffers, named = Counter[str | None](), set(layers)
    for weight in weights:
        buffers[weight.layer if weight.layer in named else None] += weight.unsharded_bytes
    gradients = sum(weight.shard_bytes for weight in weights if weight.trainable)
    return max(buffers.values(), default=0) + max(gradients - live.get(GRADIENTS, 0), 0)
