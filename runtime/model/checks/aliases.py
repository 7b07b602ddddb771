"""Tensors that share memory with a parameter before it is sharded, which its shard cannot."""

from __future__ import annotations

import itertools
from collections.abc import Iterable

from torch import Tensor, nn

from fsdpc.runtime import compat
from fsdpc.runtime.comm.memory.bits import checksum
from fsdpc.runtime.params.weight import Weight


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


class Aliases:
    """Watches the old memory of parameters while the script holds it, as in an early state dict.

    In one process a write to that memory would change the weight, so here it raises.
    """

    def __init__(self, inner: Iterable[Aliases]) -> None:
        # By storage: each weight that lay in it, with its old values and their checksum.
        self.held: dict[int, list[tuple[Weight, Tensor, int]]] = {
            storage: olds for each in inner for storage, olds in each.held.items()
        }

    def watch(self, weight: Weight, old: Tensor) -> None:
        """A parameter on another device is not watched, since one process would move it too."""
        storage = compat.storage_id(old)
        has_values = old.device == weight.comm.device and old.numel() and not old.is_meta
        if storage and has_values and compat.count_aliases(old) > 1:
            self.held.setdefault(storage, []).append((weight, old.data, checksum(old)))

    def release(self) -> None:
        """Frees the memory that the script no longer holds."""
        for storage, olds in list(self.held.items()):
            if compat.count_aliases(olds[0][1]) == len(olds):
                del self.held[storage]

    def check(self) -> None:
        for storage, olds in self.held.items():
            for weight, old, before in olds:
                if checksum(old) != before:
                    del self.held[storage]
                    raise RuntimeError(
                        f"A tensor that shared memory with {weight.name} before the model was "
                        "sharded has been written to, and that cannot reach the shards. Take the "
                        "view, .data or state dict after sharding, or .clone() it to keep a copy."
                    )
        self.release()
