"""Weights as codes of one byte, with a scale for each block.

A block is `BLOCK` elements in a row of one rank's shard. Its scale has the dtype that the weight
computes in, and so has all arithmetic here. The rounded values therefore follow from the exact
unsharded weight alone, and any rank can make them again.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from fsdpc.runtime import compat

BLOCK = 128
DTYPES = {name: getattr(torch, name) for name in ("int8", "float8_e4m3fn", "float8_e5m2")}
# A CPU makes its passes over this many blocks while they are in its cache. A GPU takes all at once.
_CACHED_BLOCKS = 1 << 11
_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


def blocks_in(width: int) -> int:
    return -(-width // BLOCK)


def encoded_bytes(width: int, dtype: torch.dtype) -> int:
    """The bytes of the codes and scales for one rank's row of `width` elements."""
    return blocks_in(width) * (BLOCK + dtype.itemsize)


class Parcel:
    """Some weights' codes and then their scales, in one row for each rank.

    `encode` fills `sent`, a gather fills `received`, and `decode` fills `rows`. Neither allocates:
    until the gather, `rows` and `received` serve as their working memory.
    """

    def __init__(self, shards: Sequence[Tensor], rows: Sequence[Tensor], code: torch.dtype) -> None:
        """Each weight has a flat shard, and rows for all ranks that are at least as long."""
        self.shards, self.rows, self.code = shards, rows, code
        self.counts = [blocks_in(each.shape[1]) for each in rows]
        largest, self.blocks = max(rows, key=Tensor.numel), sum(self.counts)
        # In the weights' dtype, so that a transport can pack it with those that travel exactly.
        self.sent = largest.new_empty(self.blocks * (BLOCK // largest.itemsize + 1))
        self.received = largest.new_empty(len(largest), len(self.sent))
        self.scratch = largest.view(-1) if largest.numel() >= BLOCK else largest.new_empty(BLOCK)
        self.most = _CACHED_BLOCKS if largest.is_cpu else max(self.blocks, 1)

    def _parts(self, message: Tensor) -> tuple[Tensor, Tensor]:
        end = message.shape[-1] - self.blocks
        return message[..., :end].view(self.code), message[..., end:]

    def encode(self) -> None:
        codes, scales = self._parts(self.sent)
        codes, scales, spare = codes.view(-1, BLOCK), scales[:, None], self.received.view(-1, 1)
        step = min(len(self.scratch) // BLOCK, self.most)
        for first in range(0, self.blocks, step):
            last = min(first + step, self.blocks)
            values = self.scratch[: (last - first) * BLOCK]
            pieces = list(self._pieces(first * BLOCK, last * BLOCK))
            if sum(len(piece) for _, piece in pieces) < len(values):
                values.zero_()
            if pieces:
                targets = [values[at : at + len(piece)] for at, piece in pieces]
                compat.copy_each(targets, [piece for _, piece in pieces])
            values = values.view(-1, BLOCK)
            _encode(values, codes[first:last], scales[first:last], spare[: last - first])

    def _pieces(self, low: int, high: int) -> Iterator[tuple[int, Tensor]]:
        """Yields the shards' slices for codes `low` to `high`, each with its offset from `low`."""
        start = 0
        for shard, count in zip(self.shards, self.counts, strict=True):
            first, last = max(low, start), min(high, start + len(shard))
            if first < last:
                yield first - low, shard[first - start : last - start]
            start += count * BLOCK

    def decode(self) -> None:
        codes, scales = self._parts(self.received)
        start, step = 0, max(self.most // len(codes), 1) if codes.is_cpu else self.most
        for rows, count in zip(self.rows, self.counts, strict=True):
            for first in range(0, count, step):
                out, at = rows[:, first * BLOCK : (first + step) * BLOCK], start + first
                _decode(codes[:, at * BLOCK : at * BLOCK + out.shape[1]], scales[:, at:], out)
            start += count


def round_rows(rows: Tensor, code: torch.dtype) -> Tensor:
    """Returns `rows` as a rounded gather would give them: encoded as `code`, then decoded."""
    ranks, width = rows.shape
    values = rows.new_zeros(ranks, blocks_in(width) * BLOCK)
    values[:, :width] = rows
    blocks = values.view(-1, BLOCK)
    codes, scales = torch.empty_like(blocks, dtype=code), blocks.new_empty(len(blocks), 1)
    _encode(blocks, codes, scales, torch.empty_like(scales))
    _decode(codes, scales, blocks)
    return values[:, :width]


def _encode(values: Tensor, codes: Tensor, scales: Tensor, spare: Tensor) -> None:
    """Fills `codes` and `scales` from `values`, and overwrites `values` and `spare`. All four have
    one row per block.
    """
    limits = torch.finfo(values.dtype)
    top = torch.finfo(codes.dtype).max if codes.is_floating_point() else 127
    # float16 has too little range to do without its subnormal numbers.
    least = limits.tiny * (limits.eps if values.dtype == torch.float16 else 1)
    torch.amax(values, 1, keepdim=True, out=scales)
    torch.amin(values, 1, keepdim=True, out=spare)
    torch.maximum(scales, spare.neg_(), out=scales)
    # A scale is never 0 or infinite, so zeros stay zeros and infinities stay infinite.
    scales.div_(top).add_(least).clamp_(max=limits.max)
    values.div_(scales).clamp_(-top, top)
    codes.copy_(values if codes.is_floating_point() else values.round_())


def _decode(codes: Tensor, scales: Tensor, out: Tensor) -> None:
    """`out` may end inside a block, and `scales` may go on past it."""
    if codes.is_cpu and codes.dtype == torch.float8_e4m3fn:
        _widen_e4m3(codes, out)
    else:
        out.copy_(codes)
    whole, rest = divmod(out.shape[1], BLOCK)
    out[:, : whole * BLOCK].unflatten(1, (whole, BLOCK)).mul_(scales[:, :whole, None])
    if rest:
        out[:, whole * BLOCK :].mul_(scales[:, whole, None])


def _widen_e4m3(codes: Tensor, out: Tensor) -> None:
    """Casts float8_e4m3fn codes into `out` by moving their bits.

    torch's CPU cast takes one element at a time, and is several times slower. The code for NaN
    comes out finite here, but only a block whose scale is NaN has that code.
    """
    limits = torch.finfo(out.dtype)
    shift, sign = round(-math.log2(limits.eps)) - 3, -1 << limits.bits - 1
    bits = out.view(_INTEGERS[out.itemsize]).copy_(codes.view(torch.int8))
    bits.mul_(1 << shift).bitwise_and_(sign | 0x7F << shift)
    out.mul_(torch.finfo(codes.dtype).tiny / limits.tiny)
