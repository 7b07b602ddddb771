"""Gathers that send codes, and so give rounded weights.

Note [Rounded gathers]
A program names the weights that it rounds, and all of its gathers of those send codes. Every other
gather is exact, so a copy that stays in the table, or is written back, is never a rounded one.

A forward's backward must see the same values, also where it leaves the program or follows another.
So an iteration keeps the rounding that it began with. It rounds an exact copy by itself, and it
requests an exact one in place of a copy that is rounded otherwise.
"""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor

from fsdpc.runtime import compat
from fsdpc.runtime.comm.streams import Job, Turn
from fsdpc.runtime.params import codes
from fsdpc.runtime.params.collectives import Bucket, Gather
from fsdpc.runtime.params.layouts.plain import PlainLayout
from fsdpc.runtime.params.weight import Copy, Weight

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
        super().prepare_and_submit()
        for weight, copy in self.copies.items():
            copy.code = self.rounding.get(weight)

    def sending(self, shards: list[Tensor], rows: list[Tensor]) -> Job:
        by_code: dict[torch.dtype | None, tuple[list[Tensor], list[Tensor]]] = {}
        for weight, shard, row in zip(self.bucket, shards, rows, strict=True):
            own, gathered = by_code.setdefault(self.rounding.get(weight), ([], []))
            own.append(shard)
            gathered.append(row)
        own, gathered = by_code.get(None, ([], []))
        parcels = [codes.Parcel(*each, code) for code, each in by_code.items() if code is not None]
        send = super().sending(
            own + [each.sent for each in parcels], gathered + [each.received for each in parcels]
        )

        def job(turn: Turn) -> None:
            for parcel in parcels:
                parcel.encode()
            send(turn)
            for parcel in parcels:
                parcel.decode()

        return job


def new_gather(bucket: Bucket, rounding: Rounding, **streams: str) -> Gather:
    if rounding and not rounding.keys().isdisjoint(bucket):
        return RoundedGather(bucket, rounding, **streams)
    return Gather(bucket, **streams)


def usable(copies: dict[Weight, Copy], rounding: Rounding) -> dict[Weight, Copy]:
    """The copies that already have this rounding, or are exact and so can be rounded locally."""
    return {w: copy for w, copy in copies.items() if copy.code in (None, rounding.get(w))}


def with_rounding(copies: dict[Weight, Copy], rounding: Rounding) -> dict[Weight, Copy]:
    """Applies `rounding` to copies that `usable` has accepted.

    An exact copy is rounded into a new one, because other code may hold the original.
    """
    return {
        w: _rounded(copy, rounding[w]) if w in rounding and copy.code is None else copy
        for w, copy in copies.items()
    }


def _rounded(exact: Copy, code: torch.dtype) -> Copy:
    weight, source = exact.weight, exact.tensor
    with torch.no_grad(), compat.no_dispatch_modes():
        rows = source.new_zeros(weight.comm.size, weight.width)
        source = weight.layout.gradient_rows(source.detach())
        rows.view(-1)[: source.numel()].view(source.shape).copy_(source)
        unsharded, finish = weight.layout.rebuild(rows.copy_(codes.round_rows(rows, code)))
        if finish is not None:
            finish()
    rounded = Copy(weight, unsharded.data, exact.arrival, exact)
    rounded.code = code
    return rounded
