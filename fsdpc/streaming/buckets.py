"""Groups a stream's pieces into buckets, and gathers the weights of one."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from fsdpc.runtime import compat
from fsdpc.runtime.comm.streams import Job
from fsdpc.runtime.params.collectives import Gather
from fsdpc.runtime.params.layouts.partitioned import PartitionedLayout
from fsdpc.runtime.params.weight import Weight
from fsdpc.runtime.tensors.owners import weight_of
from fsdpc.streaming.pieces import Piece


class _HeldGather(Gather):
    """`start` only allocates, so that no rank sends before all have found the memory."""

    job: Job | None = None

    def submit(self, job: Job) -> None:
        self.job = job

    def launch(self) -> None:
        job, self.job = self.job, None
        assert job is not None
        super().submit(job)


class Bucket:
    def __init__(self) -> None:
        self.pieces: list[Piece] = []
        self.weights: dict[Weight, torch.dtype] = {}  # and what each is sent as
        self.bytes = 0
        self.gathers: list[_HeldGather] = []
        self.foreign: list[DTensor] = []  # that the script has distributed itself
        self.tensors: dict[int, Tensor] = {}  # by the id of the model's tensor
        self.uses: dict[int, int] = {}

    def add(self, piece: Piece, weights: dict[Weight, torch.dtype], size: int) -> None:
        self.pieces.append(piece)
        self.weights |= weights
        self.bytes += size
        for tensor, _ in piece.sources():
            self.uses[id(tensor)] = self.uses.get(id(tensor), 0) + 1
            if isinstance(tensor, DTensor) and weight_of(tensor) is None:
                self.foreign.append(tensor)

    def allocate(self) -> None:
        alike: dict[tuple[Any, torch.dtype], list[Weight]] = {}
        for weight, dtype in self.weights.items():
            alike.setdefault((weight.comms, dtype), []).append(weight)
        for (_, dtype), weights in alike.items():
            self.gathers.append(gather := _HeldGather(weights, "gather"))
            gather.dtype = dtype
            gather.start()

    def launch(self) -> None:
        for gather in self.gathers:
            gather.launch()
        parts = [w for w in self.weights if isinstance(w.layout, PartitionedLayout)]
        if parts or self.foreign:
            self.wait()  # theirs are collectives of another group, which must not overtake ours
        # Now, because a rank whose consumer has left builds no piece.
        for weight in parts:
            whole = weight.layout.whole(weight.layout.present(self.tensors[id(weight.param)]))
            self.tensors[id(weight.param)] = compat.arrived(whole)
        self.tensors |= {id(each): each.full_tensor().clone() for each in self.foreign}

    def wait(self) -> None:
        gathers, self.gathers = self.gathers, []
        for gather in gathers:
            gather.wait()
            self.tensors |= {
                id(weight.param): copy.tensor for weight, copy in gather.copies.items()
            }

    def take(self, tensor: Tensor, device: torch.device) -> Tensor:
        self.uses[id(tensor)] -= 1
        if id(tensor) not in self.tensors:
            return tensor.detach().to(device, copy=True)
        if self.uses[id(tensor)]:
            return self.tensors[id(tensor)].clone()
        return self.tensors.pop(id(tensor))


def into_buckets(pieces: Sequence[Piece], dtype: torch.dtype | None, most: int) -> deque[Bucket]:
    buckets = deque[Bucket]()
    for piece in pieces:
        weights, size = dict[Weight, torch.dtype](), 0
        for tensor, may_cast in piece.sources():
            given = dtype if dtype and tensor.is_floating_point() else tensor.dtype
            sent = given if may_cast and given.itemsize < tensor.dtype.itemsize else tensor.dtype
            if (weight := weight_of(tensor)) is not None:
                weights.setdefault(weight, sent)
            # As much again for the transport's buffer, and later for a cast, merge or conversion.
            size += tensor.numel() * (sent.itemsize + max(sent.itemsize, given.itemsize))
        last = buckets[-1] if buckets else None
        clashes = last and any(last.weights.get(w, sent) != sent for w, sent in weights.items())
        if last is None or clashes or last.bytes + size > most:
            buckets.append(Bucket())
        buckets[-1].add(piece, weights, size)
    return buckets
