"""Views, compares and digests a tensor's memory as bytes, so that a NaN equals itself."""

from __future__ import annotations

import zlib

import torch
from torch import Tensor

from fsdpc.runtime import compat

# Primes, so that the rows of a matrix are unlikely to be a multiple of either apart.
_PERIODS = 1021, 1019


def as_bytes(tensor: Tensor) -> Tensor:
    """A flat view of a contiguous tensor, or a copy of any other."""
    return compat.flat(tensor.detach().contiguous()).view(torch.uint8)


def bytes_differ(one: Tensor, other: Tensor) -> Tensor:
    """A flag on the device."""
    return (as_bytes(one) != as_bytes(other)).any()


def digest(tensor: Tensor, period: int = _PERIODS[0]) -> Tensor:
    """Sums the words that lie `period` apart, in one kernel. It is at most two periods long.

    A plain sum would miss a write that only reorders the values.
    """
    flat = compat.flat(tensor if tensor.is_contiguous() else tensor.contiguous())
    is_whole_words = not (flat.nbytes % 8 or flat.storage_offset() * flat.itemsize % 8)
    words = flat.view(torch.int64 if is_whole_words else torch.uint8)
    # The rows overlap, so that the last one ends with the last word.
    rows = max(len(words) // period, 1)
    table = compat.alias(words, (rows, len(words) - (rows - 1) * period), (period, 1), 0)
    return table.sum(0, dtype=words.dtype)  # a sum of another dtype would copy the words


def checksum(tensor: Tensor) -> int:
    """One number for the values, their order and their alignment. The host waits for it."""
    with torch.no_grad(), compat.no_dispatch_modes():
        raw = as_bytes(tensor)
        sums = torch.cat([digest(raw, period) for period in _PERIODS])
        return zlib.crc32(sums.cpu().numpy().tobytes())
