"""Measures how long this device takes to encode and decode weights."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from fsdpc.runtime.params import codes
from fsdpc.runtime.params.weight import Weight

_REPEATS = 3


class CodingCosts(NamedTuple):
    latency: float = 0.0
    encode_seconds_per_element: float = 0.0
    decode_seconds_per_element: float = 0.0

    def seconds(self, weight: Weight) -> float:
        """The coding time of one gather, in which a rank encodes its own row and decodes all."""
        each = self.encode_seconds_per_element + weight.comm.size * self.decode_seconds_per_element
        return self.latency + weight.layout.widest * each


def measure_coding(weights: Sequence[Weight], code: torch.dtype) -> CodingCosts:
    """Times encoding and decoding, in about the memory that gathering the largest weight needs."""
    if not weights:
        return CodingCosts()
    weight = max(weights, key=lambda each: each.unsharded_bytes)
    comm, dtype, streams = weight.comm, weight.compute_dtype, weight.comm.streams
    width = min(weight.unsharded_bytes, comm.platform.largest_probe) // dtype.itemsize // comm.size

    def timed(work: Callable[[], None]) -> float:
        # On a CPU, use this thread's CPU time, which other load on the machine does not inflate.
        start, began = streams.mark(), streams.launch_clock()
        work()
        return streams.launch_clock() - began or streams.seconds(start, streams.mark())

    def both(width: int) -> tuple[float, float]:
        shard = torch.arange(width, device=comm.device).float().sin_().to(dtype)
        parcel = codes.Parcel([shard], [shard.new_empty(comm.size, width)], code)
        encoding = min(timed(parcel.encode) for _ in range(_REPEATS))
        parcel.received.copy_(parcel.sent)
        return encoding, min(timed(parcel.decode) for _ in range(_REPEATS))

    small, large = both(codes.BLOCK), both(width := max(width, codes.BLOCK))
    encoding, decoding = (max(b - a, 0.0) / width for a, b in zip(small, large, strict=True))
    return CodingCosts(sum(small), encoding, decoding / comm.size)
