"""A weight that is sent as its own hooks say. See Note [Gather hooks] in layouts/hooked.py."""

from __future__ import annotations

import inspect
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from fsdpc.runtime import compat
from fsdpc.runtime.comm.memory.bits import as_bytes, bytes_differ
from fsdpc.runtime.params.layouts.hooked import HookedLayout, Packing
from fsdpc.runtime.params.weight import Weight


class HookedWeight(Weight):
    layout: HookedLayout
    module: nn.Module
    packed_bytes: int | None = None  # of the latest gather

    def bind(self, param: DTensor) -> None:
        if type(shard := compat.local(param)) is not self.layout.kind:
            raise RuntimeError(
                f"The parameter {self.name} was a {self.layout.kind.__name__} when it was sharded, "
                f"and is a {type(shard).__name__} now. Cast or replace it before you shard it."
            )
        super().bind(param)
        if self.packed_bytes is None:
            self.packed_bytes = self.pack()[1].bytes

    @property
    def gather_dtype(self) -> torch.dtype:
        return torch.uint8

    @property
    def is_gathered_in_place(self) -> bool:
        return False

    @property
    def shard_bytes(self) -> int:
        parts = compat.plain_parts(compat.local(self.param))
        return sum(part.nbytes for part in parts) if self.home == self.comm.device else 0

    @property
    def unsharded_bytes(self) -> int:
        assert self.packed_bytes is not None
        return self.packed_bytes

    def pack(self) -> tuple[list[Tensor], Packing]:
        """Runs `fsdp_pre_all_gather`, and returns the bytes to send and their layout.

        The hook may communicate, so every rank that shards the weight must call this method.
        """
        shard: Any = compat.local(self.param)
        layout, dtype = self.layout, self.compute_dtype
        with compat.as_subclass_code():
            finish = shard.fsdp_post_all_gather
            if self.group.offloads and not shard.is_meta:
                # An optimizer on the host does not wait for the compute stream.
                shard = shard.to(self.comm.device, non_blocking=not self.trainable)
            more: tuple[Any, ...] = ()
            if len(inspect.signature(shard.fsdp_pre_all_gather).parameters) > 1:
                more = (layout.shape, layout.strides, self.module, self.group.policy)
            sent, metadata = shard.fsdp_pre_all_gather(layout.hook_mesh, *more)
            packing = Packing(
                shard, sent, self.comm.size, lambda gathered: finish(gathered, metadata, dtype)[0]
            )
            return list(map(as_bytes, sent)), packing

    def new_buffer(self, packing: Packing) -> Tensor:
        buffer = torch.empty(packing.bytes, dtype=torch.uint8, device=self.comm.device)
        self.layout.packings[buffer.untyped_storage()], self.packed_bytes = packing, packing.bytes
        return buffer

    def can_compare(self, unsharded: Tensor) -> bool:
        return self.layout.packings[unsharded.untyped_storage()].sources is not None

    def differences(self, unsharded: Tensor, code: torch.dtype | None = None) -> list[Tensor]:
        """Returns device flags, of which one is set if the copy differs from the shard.

        Tensors that the hook computed are assumed to match, because a rank cannot rerun it alone.
        """
        packing = self.layout.packings[unsharded.untyped_storage()]
        if packing.sources is None or unsharded.is_meta:
            return []
        with compat.no_dispatch_modes():
            parts = compat.plain_parts(compat.local(self.param))
            return [
                bytes_differ(rows[self.comm.rank], as_bytes(parts[at]).to(rows, non_blocking=True))
                for rows, at in zip(packing.rows(unsharded), packing.sources, strict=True)
            ]

    def take_edits(self, unsharded: Tensor) -> None:
        raise RuntimeError(
            f"{self.name} was changed while unsharded, but a {self.layout.kind.__name__} cannot "
            "be written back to its shard. Change it before you shard the model."
        )
