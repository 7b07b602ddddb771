"""How a bucket's bytes cross the link.

An unsharded tensor here is contiguous, padded to a multiple of the group's size, and viewed as one
row per rank. Each method allocates the buffers that it needs before it returns its job, so running
out of memory does not leave a collective half done. See Note [Buffer lifetime].
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from fsdpc.runtime import compat
from fsdpc.runtime.comm.streams import Job, Turn

_PIECE = 1 << 19  # elements
# A smaller tensor is copied into a shared buffer, which is quicker than a transfer of its own.
_SMALL_BYTES = 256 << 10
_COMMON_DTYPES = {torch.float32, torch.bfloat16, torch.float16, torch.uint8}

# torch 2.13 renamed these.
_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
_reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


def is_scaled_early(dtype: torch.dtype) -> bool:
    """Whether a sum over many ranks could overflow."""
    return dtype == torch.float16


class Scales(NamedTuple):
    """The factors for a gradient before the sum over ranks, and after it."""

    before: float = 1.0
    after: float = 1.0

    @staticmethod
    def split(scale: float, dtype: torch.dtype) -> Scales:
        """Splits `scale` into the two factors. Only float16 is scaled before the sum.

        Applying all of it before would underflow small gradients, and all of it after would
        overflow large sums. So `before` is a power of two near its square root, which adds no
        rounding error.
        """
        before = 2.0 ** math.floor(math.log2(scale) / 2) if is_scaled_early(dtype) else 1.0
        return Scales(before, scale / before)


class Transport:
    def __init__(self, group: dist.ProcessGroup) -> None:
        self.group, self.rank, self.size = group, group.rank(), group.size()

    def gather(self, shards: Sequence[Tensor], gathered: Sequence[Tensor]) -> Job:
        """Fills `gathered`, casting to their dtype. A flat shard may be shorter than its row."""
        raise NotImplementedError

    def reduce(self, gradients: Sequence[Tensor], out: Tensor, scales: Scales) -> Job:
        """Writes this rank's rows of the scaled sum over ranks into the flat `out`."""
        raise NotImplementedError

    @classmethod
    def gather_buffer(cls, unsharded_bytes: int) -> int:
        """Bytes that a weight needs beside itself while it is gathered."""
        raise NotImplementedError

    @classmethod
    def reduce_buffer(cls, unsharded_bytes: int, copied: bool, ranks: int) -> int:
        """The extra bytes that a gradient needs while it is reduced.

        `unsharded_bytes` is its size in the reduce dtype. It is `copied` if it has to be cast,
        padded, transposed or scaled before it is sent.
        """
        raise NotImplementedError

    def _width(self, gradient: Tensor) -> int:
        length = gradient.shape[0]
        return length and -(-length // self.size) * (gradient.numel() // length)

    def _is_sendable(self, gradient: Tensor, width: int, dtype: torch.dtype) -> bool:
        """Whether `gradient` can be sent as it is, with no staging copy."""
        return (
            type(gradient) is Tensor
            and gradient.dtype == dtype
            and not is_scaled_early(dtype)
            and gradient.numel() == width * self.size
            and gradient.is_contiguous()
        )


class CoalescedTransport(Transport):
    """One launch per bucket, straight between the tensors that kernels use. Made for NCCL.

    Only small tensors are packed, and only a gradient that needs a cast or padding is copied.
    """

    @classmethod
    def packs(cls, unsharded_bytes: int) -> bool:
        return unsharded_bytes < _SMALL_BYTES

    @classmethod
    def gather_buffer(cls, unsharded_bytes: int) -> int:
        return unsharded_bytes * cls.packs(unsharded_bytes)

    @classmethod
    def reduce_buffer(cls, unsharded_bytes: int, copied: bool, ranks: int) -> int:
        return unsharded_bytes * (copied or cls.packs(unsharded_bytes))

    def gather(self, shards: Sequence[Tensor], gathered: Sequence[Tensor]) -> Job:
        transfers, copies, small, sent, widths = [], [], [], [], []
        are_full = True  # the small ones' shards fill their rows
        for shard, unsharded in zip(shards, gathered, strict=True):
            width = unsharded.shape[1]
            fills_row = shard.dtype == unsharded.dtype and shard.numel() == width
            if not width:
                continue
            if self.packs(unsharded.nbytes):
                small.append(unsharded)
                sent.append(shard)
                widths.append(width)
                are_full &= fills_row
            elif fills_row:
                transfers.append((compat.flat(unsharded), shard))
            else:
                row = _part(unsharded, self.rank * width, width)
                transfers.append((compat.flat(unsharded), row))
                copies.append((row, shard))
        if small:
            packed = self.allocate(gathered[0], width := sum(widths))
            transfers.append((compat.flat(packed), mine := _part(packed, self.rank * width, width)))
            if not are_full:
                copies += zip(mine.split_with_sizes(widths), sent, strict=True)

        def job(turn: Turn) -> None:
            if small and are_full:
                torch.cat(sent, out=mine)
            _fill(copies)
            with turn:
                if transfers:
                    self.all_gather(transfers)
            if small:
                torch.split_with_sizes_copy(packed, widths, dim=1, out=small)

        return job

    def reduce(self, gradients: Sequence[Tensor], out: Tensor, scales: Scales) -> Job:
        # All ranks must cut the bucket alike, so only shapes decide: a gradient's own dtype and
        # strides may differ between them. Small neighbours share a transfer, in the bucket's order.
        runs: list[tuple[bool, list[Tensor], list[int]]] = []
        dtype, row_bytes = out.dtype, self.size * out.itemsize
        for gradient in gradients:
            if width := self._width(gradient):
                packs = self.packs(width * row_bytes)
                if not (packs and runs and runs[-1][0]):
                    runs.append((packs, [], []))
                runs[-1][1].append(gradient)
                runs[-1][2].append(width)
        transfers, packings, stagings, start = [], [], [], 0
        for packs, run, widths in runs:
            buffer, width = run[0], sum(widths)
            if packs:
                packings.append((_packable(run, dtype), buffer := self.allocate(out, width)))
            elif not self._is_sendable(run[0], width, dtype):
                stagings.append((run[0], buffer := self.allocate(out, width)))
            transfers.append((_part(out, start, width), compat.flat(buffer)))
            start += width
        before, after = scales

        def job(turn: Turn) -> None:
            _stage(stagings, before)
            for run, packed in packings:
                _pack(run, packed, before)
            with turn:
                if transfers:
                    self.reduce_scatter(transfers)
            if after != 1:
                out.mul_(after)

        return job

    def allocate(self, like: Tensor, width: int) -> Tensor:
        return like.new_empty(self.size, width)

    def all_gather(self, transfers: Sequence[tuple[Tensor, Tensor]]) -> None:
        gathered, own = ([_as_sent(t) for t in each] for each in zip(*transfers, strict=True))
        if len(transfers) > 1:
            compat.all_gather_each(self.group, gathered, own)
        else:
            _all_gather(gathered[0], own[0], self.group)

    def reduce_scatter(self, transfers: Sequence[tuple[Tensor, Tensor]]) -> None:
        if transfers[0][0].is_complex():  # NCCL has no such dtype
            real = transfers[0][0].dtype.to_real()
            transfers = [(out.view(real), given.view(real)) for out, given in transfers]
        if len(transfers) > 1:
            compat.reduce_scatter_each(self.group, *map(list, zip(*transfers, strict=True)))
        else:
            _reduce_scatter(*transfers[0], group=self.group)


class HostCoalescedTransport(CoalescedTransport):
    """For CPU tensors, where a copy is no quicker than a transfer unless it is very small."""

    @classmethod
    def packs(cls, unsharded_bytes: int) -> bool:
        return unsharded_bytes < _SMALL_BYTES // 16


class PackedTransport(CoalescedTransport):
    """One flat collective per bucket, as in FSDP2, for a backend that cannot coalesce."""

    @classmethod
    def packs(cls, unsharded_bytes: int) -> bool:
        return True


class CustomTransport(PackedTransport):
    """Uses the script's own `AllGather` or `ReduceScatter`, of FSDP2's interface."""

    def __init__(self, group: dist.ProcessGroup, comm: Any) -> None:
        super().__init__(group)
        self.comm = comm

    def allocate(self, like: Tensor, width: int) -> Tensor:
        flat = self.comm.allocate((self.size * width,), dtype=like.dtype, device=like.device)
        return flat.view(self.size, width)

    def all_gather(self, transfers: Sequence[tuple[Tensor, Tensor]]) -> None:
        self._call(*transfers[0])

    def reduce_scatter(self, transfers: Sequence[tuple[Tensor, Tensor]]) -> None:
        self._call(*transfers[0], op=dist.ReduceOp.SUM)

    def _call(self, output: Tensor, given: Tensor, **more: Any) -> None:
        work = self.comm(
            output_tensor=output, input_tensor=given, group=self.group, async_op=False, **more
        )
        if work is not None:
            work.wait()


class DirectTransport(Transport):
    """One batch of sends and receives per bucket, straight between the tensors. Made for gloo.

    gloo's own all-gather copies twice, and its reduce-scatter sends twice the necessary bytes.
    """

    def __init__(self, group: dist.ProcessGroup) -> None:
        super().__init__(group)
        self.peers = [(self.rank + step) % self.size for step in range(1, self.size)]

    @classmethod
    def gather_buffer(cls, unsharded_bytes: int) -> int:
        return 0

    @classmethod
    def reduce_buffer(cls, unsharded_bytes: int, copied: bool, ranks: int) -> int:
        """The first peer's part arrives in the result, and each other peer's in an inbox."""
        return unsharded_bytes * copied + unsharded_bytes // ranks * max(ranks - 2, 0)

    def gather(self, shards: Sequence[Tensor], gathered: Sequence[Tensor]) -> Job:
        def job(turn: Turn) -> None:
            exchanges = []
            first, later = list[tuple[Tensor, Tensor]](), list[tuple[Tensor, Tensor]]()
            for shard, unsharded in zip(shards, gathered, strict=True):
                if not (width := unsharded.shape[1]):
                    continue
                own = _part(unsharded, self.rank * width, width)
                # A shard that needs no cast or padding is sent as it is, and copied as it travels.
                as_is = shard.dtype == own.dtype and shard.numel() == width
                (later if as_is else first).append((own, shard))
                inboxes = [_part(unsharded, peer * width, width) for peer in self.peers]
                exchanges.append(([shard if as_is else own] * len(inboxes), inboxes))
            _fill(first)
            with turn:
                arrivals, sends = self._start(exchanges)
                try:
                    _fill(later)
                finally:
                    _wait([*itertools.chain(*arrivals), *sends])

        return job

    def reduce(self, gradients: Sequence[Tensor], out: Tensor, scales: Scales) -> Job:
        widths, dtype = list(map(self._width, gradients)), out.dtype
        buffers = [
            each if self._is_sendable(each, width, dtype) else out.new_empty(self.size, width)
            for each, width in zip(gradients, widths, strict=True)
        ]
        inboxes = [out, *(torch.empty_like(out) for _ in self.peers[1:])]
        before, after = scales

        # A scale that is a power of two gives the same bits on each term as on their sum.
        is_exact = math.frexp(after)[0] == 0.5 and not is_scaled_early(dtype)
        one = out.new_ones(1) if is_exact and after != 1 and self.peers else None

        def finish(outgoing: Sequence[Tensor], incoming: Sequence[Tensor]) -> None:
            total, *others = incoming
            for other in others:
                total.add_(other)
            if one is not None:  # adds and scales in one pass
                row = compat.alias(total, (1, total.numel()), (total.numel(), 1), 0)
                row.addr_(one, outgoing[-1], beta=after, alpha=after)
                return
            (total.add_ if self.peers else total.copy_)(outgoing[-1])
            if after != 1:
                total.mul_(after)

        def job(turn: Turn) -> None:
            _stage([(g, b) for g, b in zip(gradients, buffers, strict=True) if b is not g], before)
            # Each piece is summed while the next ones travel, so little is left at the end.
            pieces, start, order = [], 0, (*self.peers, self.rank)
            for buffer, width in zip(buffers, widths, strict=True):
                for at in range(0, width, _PIECE):
                    length = min(_PIECE, width - at)
                    outgoing = [_part(buffer, rank * width + at, length) for rank in order]
                    pieces.append((outgoing, [_part(each, start + at, length) for each in inboxes]))
                start += width
            with turn:
                arrivals, sends = self._start(pieces)
                for index, arrival in enumerate(arrivals):
                    if index:
                        finish(*pieces[index - 1])
                    _wait(arrival)
                _wait(sends)
            if pieces:
                finish(*pieces[-1])

        return job

    def _start(
        self, exchanges: Sequence[tuple[Sequence[Tensor], Sequence[Tensor]]]
    ) -> tuple[list[list[dist.Work]], list[dist.Work]]:
        """Each exchange has outboxes and inboxes in the order of `peers`. Returns the receives of
        each, and all sends.

        gloo sends only after the peer announces its receive. All receives are therefore posted
        first, so that their announcements do not queue behind data.
        """
        group, peers = self.group, list(enumerate(self.peers))
        arrivals = [[group.recv([boxes[i]], p, 0) for i, p in peers] for _, boxes in exchanges]
        sends = [group.send([boxes[i]], p, 0) for boxes, _ in exchanges for i, p in peers]
        return arrivals, sends


def _part(contiguous: Tensor, start: int, length: int) -> Tensor:
    """A flat run of its elements."""
    return compat.alias(contiguous, (length,), (1,), start)


def _packable(gradients: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
    """Makes the gradients contiguous and of one dtype. `interleave` takes only one dtype, and would
    allocate for a tensor that is not contiguous.
    """
    if len({each.dtype for each in gradients}) > 1:
        return [each.to(dtype).contiguous() for each in gradients]
    return [each.contiguous() for each in gradients]


def _pack(gradients: Sequence[Tensor], packed: Tensor, scale: float) -> None:
    compat.interleave(gradients, packed.shape[0], packed)
    if scale != 1:
        packed.mul_(scale)


def _stage(pairs: Sequence[tuple[Tensor, Tensor]], scale: float) -> None:
    """Casts, pads and scales each gradient into a buffer of its own."""
    if pairs:
        targets = [buffer.view(-1)[: each.numel()].view(each.shape) for each, buffer in pairs]
        compat.copy_each(targets, [each for each, _ in pairs])
    for gradient, buffer in pairs:
        if buffer.numel() > gradient.numel():
            buffer.view(-1)[gradient.numel() :].zero_()
        if scale != 1:
            buffer.mul_(scale)


def _wait(works: Sequence[dist.Work]) -> None:
    for work in reversed(works):  # so the thread sleeps once, and takes the core from compute once
        work.wait()


def _fill(copies: Sequence[tuple[Tensor, Tensor]]) -> None:
    """Copies each shard to the start of its row."""
    rows, shards = [], []
    for row, shard in copies:
        if length := shard.numel():
            rows.append(row if row.numel() == length else row[:length])
            shards.append(shard)
    if rows and rows[0].itemsize == 2 and all(each.dtype == rows[0].dtype for each in shards):
        # CUDA's foreach copy goes through float32, which would change codes that look like a NaN.
        rows, shards = ([each.view(torch.int16) for each in given] for given in (rows, shards))
    if rows:
        compat.copy_each(rows, shards, non_blocking=True)


def _as_sent(tensor: Tensor) -> Tensor:
    """Views an uncommon dtype as bytes. Backends lack some, and a gather does no arithmetic."""
    return tensor if tensor.dtype in _COMMON_DTYPES else tensor.view(torch.uint8)
