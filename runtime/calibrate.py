"""Measures a link with the collectives that training will use. It touches no model and no RNG."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch

from fsdpc.runtime.channel import Channel
from fsdpc.runtime.link import Link

_LARGEST_PROBE = {"cpu": 8 << 20, "cuda": 256 << 20}
_REPEATS = 3


class LinkCosts(NamedTuple):
    """A collective takes its latency, plus its seconds per byte times the whole bucket's bytes."""

    gather_latency: float
    gather_seconds_per_byte: float
    reduce_latency: float
    reduce_seconds_per_byte: float


def measure_link(link: Link, channel: Channel, typical_bytes: int) -> LinkCosts:
    """Needs no more memory than gathering a layer of `typical_bytes` would."""
    width = max(min(typical_bytes, _LARGEST_PROBE[link.device.type]) // (4 * link.size), 2)
    whole = torch.zeros(link.size, width, dtype=torch.float32, device=link.device)
    shard = torch.zeros(width, dtype=torch.float32, device=link.device)
    transport, streams = link.transport, link.streams

    def timed(job: Callable[..., None], *args: object) -> float:
        best = float("inf")
        # The first round warms up, and absorbs the ranks' different times of arrival.
        for repeats in (1, _REPEATS, _REPEATS):
            start = streams.mark()
            for event in [
                streams.submit("gather", lambda t: job(*args, t)) for _ in range(repeats)
            ]:
                event.wait()
            if repeats > 1:
                best = min(best, streams.seconds(start, streams.mark()) / repeats)
        return best

    small = whole.view(-1)[: link.size].view(link.size, 1)
    mine = [
        timed(transport.gather, [shard[:1]], [small]),
        timed(transport.gather, [shard], [whole]),
        timed(transport.reduce, [small], shard[:1], 1.0),
        timed(transport.reduce, [whole], shard, 1.0),
    ]
    ranks = channel.exchange(mine)
    gather_small, gather_large, reduce_small, reduce_large = map(max, zip(*ranks, strict=True))
    return LinkCosts(
        gather_small,
        max(gather_large - gather_small, gather_large / 100) / whole.nbytes,
        reduce_small,
        max(reduce_large - reduce_small, reduce_large / 100) / whole.nbytes,
    )
