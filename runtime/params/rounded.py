"""Gathers that send codes, and so give rounded weights.

Note [Rounded gathers]
A program names the weights that it rounds, and all of its gathers of those send codes. Every other
gather is exact, so a copy that is retained, resident or written back is never a rounded one.

A forward's backward must see the same values, also where it leaves the program or follows another.
So an iteration keeps the rounding that it began with. It rounds an exact copy by itself, and it
requests an exact one in place of a copy that is rounded otherwise.
"""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor

from fsdpc.runtime import compat
from fsdpc.runtime.comm.streams import Turn
from fsdpc.runtime.params import codes
from fsdpc.runtime.params.collectives import Bucket, Gather
from fsdpc.runtime.params.layouts.plain import PlainLayout
from fsdpc.runtime.params.weight import Weight

Rounding = Mapping[Weight, torch.dtype]  # the dtype of each rounded weight's codes
EXACT: Rounding = {}

_LEAST_ELEMENTS = 4096


def can_round(weight: Weight) -> bool:
    layout, dtype = weight.layout, weight.compute_dtype
    is_dense = isinstance(layout, PlainLayout) and not layout.is_quantized
    return is_dense and dtype.is_floating_point and dtype.itemsize > 1


def is_worth_rounding(weight: Weight) -> bool:
    """True for a large matrix that can be rounded. A norm, a bias or a small matrix would save few
    bytes, and an error in one affects many outputs.
    """
    width, ranks = weight.layout.widest, weight.comm.size
    is_large = width >= codes.BLOCK and width * ranks >= _LEAST_ELEMENTS
    is_matrix = sum(length > 1 for length in weight.layout.param_shape) > 1
    return ranks > 1 and is_large and is_matrix and can_round(weight)


def parse_rounding(names: Mapping[str, str], weights: Mapping[str, Weight]) -> Rounding:
    for name, dtype in names.items():
        if not can_round(weights[name]):
            raise ValueError(
                f"The plan gathers {name} in {dtype}, but only a dense floating-point weight can "
                "be rounded. Remove the attribute `rounded` from it."
            )
    return {weights[name]: codes.DTYPES[dtype] for name, dtype in names.items()} or EXACT


class RoundedGather(Gather):
    """A gather that sends the weights in `rounding` as codes, and the bucket's others exactly.

    Both kinds share one collective. This rank decodes its own row too, so that all ranks have the
    same values.
    """

    def __init__(self, bucket: Bucket, rounding: Rounding, **streams: str) -> None:
        super().__init__(bucket, **streams)
        self.rounding = rounding

    def prepare_and_submit(self) -> None:
        comm, bucket, device = self.comms.gather_comm, self.bucket, self.device
        with compat.no_torch_function():
            self.stamps = {weight: weight.stamp() for weight in bucket}
        shards, dtype = [weight.shard() for weight in bucket], bucket[0].gather_dtype
        rows = [comm.platform.buffers.empty((comm.size, w.width), dtype) for w in bucket]
        rebuilt = [w.layout.rebuild(row) for w, row in zip(bucket, rows, strict=True)]
        if self.group.offloads:
            on_host, shards = shards, [torch.empty_like(each, device=device) for each in shards]
            self.copy(shards, on_host)
        by_code: dict[torch.dtype | None, tuple[list[Tensor], list[Tensor]]] = {}
        for weight, shard, row in zip(bucket, shards, rows, strict=True):
            own, gathered = by_code.setdefault(self.rounding.get(weight), ([], []))
            own.append(shard)
            gathered.append(row)
        own, gathered = by_code.get(None, ([], []))
        parcels = [codes.Parcel(*each, code) for code, each in by_code.items() if code is not None]
        transfer = comm.transport.gather(
            own + [each.sent for each in parcels], gathered + [each.received for each in parcels]
        )
        finishers = [each.decode for each in parcels] + [f for _, f in rebuilt if f is not None]

        def job(turn: Turn) -> None:
            for parcel in parcels:
                parcel.encode()
            transfer(turn)
            for finish in finishers:
                finish()

        self.tensors = {w: tensor for w, (tensor, _) in zip(bucket, rebuilt, strict=True)}
        for weight in self.rounding.keys() & bucket:
            weight.rounded_copies[self.tensors[weight].untyped_storage()] = self.rounding[weight]
        self.submit(job)


def new_gather(bucket: Bucket, rounding: Rounding, **streams: str) -> Gather:
    if rounding and not rounding.keys().isdisjoint(bucket):
        return RoundedGather(bucket, rounding, **streams)
    return Gather(bucket, **streams)


def usable(copies: dict[Weight, Tensor], rounding: Rounding) -> dict[Weight, Tensor]:
    """The copies that already have this rounding, or are exact and so can be rounded locally."""
    return {w: each for w, each in copies.items() if w.code_of(each) in (None, rounding.get(w))}


def with_rounding(copies: dict[Weight, Tensor], rounding: Rounding) -> dict[Weight, Tensor]:
    """Applies `rounding` to copies that `usable` has accepted.

    An exact copy is rounded into a new tensor, because other code may hold the original.
    """
    return {
        w: _rounded(w, each, rounding[w]) if w in rounding and w.code_of(each) is None else each
        for w, each in copies.items()
    }


def _rounded(weight: Weight, exact: Tensor, code: torch.dtype) -> Tensor:
    with torch.no_grad(), compat.no_dispatch_modes():
        rows, source = exact.new_zeros(weight.comm.size, weight.width), exact.detach()
        source = weight.layout.gradient_rows(source)
        rows.view(-1)[: source.numel()].view(source.shape).copy_(source)
        unsharded, finish = weight.layout.rebuild(rows.copy_(codes.round_rows(rows, code)))
        if finish is not None:
            finish()
        weight.rounded_copies[unsharded.untyped_storage()] = code
        return unsharded.data
