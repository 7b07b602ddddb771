"""Tensors that would share memory with a parameter or a gradient in one process."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Iterable
from typing import Literal, cast

from torch import Tensor, nn

from fsdpc.runtime import compat
from fsdpc.runtime.comm.memory.bits import checksum
from fsdpc.runtime.params.weight import Weight

_MOST_RECENT = 4
Kind = Literal["early", ".data", ".grad"]
_LOST: dict[Kind, str] = {
    "early": (
        "A tensor that shared memory with {} before the model was sharded has been written to, and "
        "that cannot reach the shards. Take the view, .data or state dict after sharding, or "
        ".clone() it to keep a copy."
    ),
    ".data": (
        "The plain tensor that became the .data of {} has been written to since, and that cannot "
        "reach the shards. Set .data again after each write, or write to the parameter itself."
    ),
    ".grad": (
        "The plain tensor that became the .grad of {} has been written to since, and that cannot "
        "reach the shards. Set .grad again after each write, or write to .grad itself."
    ),
}


def check_no_aliases(model: nn.Module) -> None:
    """Raises if a trainable parameter shares memory with another tensor, as its shard would not."""
    spans: dict[int, list[tuple[int, int, str, Tensor]]] = {}
    for name, each in (*model.named_parameters(), *model.named_buffers()):
        if (storage := compat.storage_id(each)) and each.numel() and not each.is_meta:
            start = int(each.storage_offset()) * each.itemsize
            end = start + compat.span(each) * each.itemsize
            spans.setdefault(storage, []).append((start, end, name, each))
    for alike in spans.values():
        alike.sort(key=lambda span: span[0])
        for (_, end, name, one), (start, _, later, other) in itertools.pairwise(alike):
            # Two views with gaps may lie between each other's elements.
            is_dense = any(compat.span(each) == each.numel() for each in (one, other))
            if start < end and is_dense and (one.requires_grad or other.requires_grad):
                raise ValueError(
                    f"{name} and {later} are two tensors with the same memory, which sharding "
                    f"would part. To tie them, write model.{later} = model.{name}. To train them "
                    "apart, give one a .clone() of its values."
                )


class _Alias:
    def __init__(self, weight: Weight, kind: Kind, tensor: Tensor, shard: Tensor | None) -> None:
        self.weight, self.kind = weight, kind
        self.shard = None if shard is None else weakref.ref(shard.untyped_storage())
        self.tensor: Tensor | None = tensor.detach()  # None once it is known to be written to
        self.sum = checksum(tensor)
        # The first check sets it, since other parts of a flat buffer may be filled until then.
        self.version: int | None = None

    @property
    def is_in_use(self) -> bool:
        if self.shard is None:
            return True
        with compat.no_torch_function():
            holder = (
                self.weight.param if self.kind == ".data" else compat.grad_of(self.weight.param)
            )
        return holder is not None and compat.local(holder).untyped_storage() is self.shard()

    def is_written(self) -> bool:
        if self.tensor is None:
            return True
        before, self.version = self.version, compat.version(self.tensor)
        return before not in (None, self.version) or checksum(self.tensor) != self.sum


class Aliases:
    """Watches plain tensors whose memory would, in one process, be a weight's or a gradient's.

    A write to one cannot reach the shards, so it raises.
    """

    def __init__(self, inner: Iterable[Aliases]) -> None:
        # By storage. Those under None were written to before the script dropped them.
        self.held: dict[int | None, list[_Alias]] = {}
        for storage, aliases in (item for each in inner for item in each.held.items()):
            self.held.setdefault(storage, []).extend(aliases)

    def watch(self, weight: Weight, kind: Kind, tensor: Tensor, shard: Tensor | None) -> None:
        """Watches `tensor` until `shard`, its copy, is replaced. With None there is no end.

        A tensor on another device is not watched, since one process would move it too.
        """
        storage = compat.storage_id(tensor)
        has_values = tensor.device == weight.comm.device and tensor.numel() and not tensor.is_meta
        if storage and has_values and (shard is not None or compat.count_aliases(tensor) > 1):
            # A loop over the parameters must not leave all of its temporaries here.
            self.release(list(itertools.islice(reversed(self.held), _MOST_RECENT)))
            self.held.setdefault(storage, []).append(_Alias(weight, kind, tensor, shard))

    def release(self, storages: Iterable[int | None]) -> None:
        """Frees those of `storages` that the script no longer holds."""
        for storage in filter(None, storages):
            aliases = self.held[storage]
            if compat.count_aliases(cast(Tensor, aliases[0].tensor)) == len(aliases):
                del self.held[storage]
                for alias in (each for each in aliases if each.is_in_use and each.is_written()):
                    alias.tensor = None
                    self.held.setdefault(None, []).append(alias)

    def check(self, kind: Kind) -> None:
        in_use = ((key, [a for a in each if a.is_in_use]) for key, each in self.held.items())
        self.held = {storage: aliases for storage, aliases in in_use if aliases}
        self.release(list(self.held))
        for storage, aliases in self.held.items():
            for alias in (each for each in aliases if each.kind == kind and each.is_written()):
                del self.held[storage]
                raise RuntimeError(_LOST[kind].format(alias.weight.name))
