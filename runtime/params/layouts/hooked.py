"""A tensor subclass with FSDP2's `fsdp_pre_all_gather` and `fsdp_post_all_gather`.

Note [Gather hooks]
The first hook turns a shard into the tensors to send, and some metadata. They are gathered side by
side into one buffer of bytes, and that buffer is the weight's unsharded tensor. The second hook
wraps views of it, anew for each call of a module. So the buffer is freed, kept and gathered again
as any other is.

The first hook may run a collective, as float8's does for its scale. It is therefore called only
where all ranks call it: at sharding, and once in each gather. Its mesh has a process group of its
own, so its collectives pair with nothing else.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from fsdpc.runtime import compat
from fsdpc.runtime.comm.communicator import Communicator
from fsdpc.runtime.params.layouts.plain import PlainLayout

_ALIGNMENT = 16  # bytes, which kernels assume of their inputs


def has_hooks(tensor: Tensor) -> bool:
    needed = ("fsdp_pre_all_gather", "fsdp_post_all_gather", "__tensor_flatten__")
    return all(hasattr(type(tensor), name) for name in needed)


class Packing:
    """Where the tensors of one gather lie in its buffer, and what wraps them."""

    def __init__(
        self, shard: Tensor, sent: Sequence[Tensor], ranks: int, wrap: Callable[[Any], Tensor]
    ) -> None:
        self.ranks, self.wrap = ranks, wrap
        self.kinds = [(each.dtype, each.shape or (1,)) for each in sent]
        self.sizes = [each.nbytes * ranks for each in sent]
        padded = (-(-size // _ALIGNMENT) * _ALIGNMENT for size in self.sizes)
        *self.starts, self.bytes = itertools.accumulate(padded, initial=0)
        # Which of the shard's inner tensors each one is, unless the hook computed some.
        inner = {id(each): at for at, each in enumerate(compat.plain_parts(shard))}
        are_inner = all(id(each) in inner for each in sent)
        self.sources = [inner[id(each)] for each in sent] if are_inner else None

    def rows(self, buffer: Tensor) -> list[Tensor]:
        """Each tensor's bytes, with a row for each rank."""
        places = zip(self.starts, self.sizes, strict=True)
        return [buffer[at : at + size].view(self.ranks, size // self.ranks) for at, size in places]

    def gathered(self, buffer: Tensor) -> tuple[Tensor, ...]:
        """Views `buffer` as the gathered tensors. `.data` drops the base that Dynamo guards on."""
        return tuple(
            rows.view(-1).view(dtype).view(shape[0] * self.ranks, *shape[1:]).data
            for rows, (dtype, shape) in zip(self.rows(buffer), self.kinds, strict=True)
        )


class HookedLayout(PlainLayout):
    """A tensor with gather hooks, cut evenly along dimension 0. Its gradient is a plain tensor."""

    is_plain = False

    def __init__(
        self, param: Tensor, mesh: DeviceMesh, comm: Communicator, hook_mesh: DeviceMesh
    ) -> None:
        super().__init__(param.shape, 0, mesh, comm)
        self.kind, self.rank, self.hook_mesh = type(param), comm.rank, hook_mesh
        inner = compat.plain_parts(param)[0]
        self.is_quantized = (inner.shape, inner.dtype) != (param.shape, param.dtype)
        self.packings: weakref.WeakKeyDictionary[Any, Packing] = weakref.WeakKeyDictionary()

    def own_copy(self, unsharded: Tensor) -> Tensor:
        """Copies this rank's chunk, using only the ops that FSDP2 requires of a subclass. `clone`
        is avoided because NF4's would quantize again.
        """
        part = torch.chunk(unsharded, self.ranks)[self.rank]
        own = part.new_zeros(part.shape)
        own.copy_(part)
        return own

    def row(self, part: Tensor) -> Tensor:
        """The shard's first inner tensor, flat, which holds its values unless `is_quantized`. A
        gather for a module uses the hooks instead.
        """
        return compat.flat(compat.plain_parts(part)[0])

    def present(self, unsharded: Tensor) -> Tensor:
        packing = self.packings[unsharded.untyped_storage()]
        with compat.as_subclass_code():
            shown = packing.wrap(packing.gathered(unsharded))
            if shown.shape != self.shape:  # the hook has padded it
                shown = shown.as_strided(self.shape, self.strides, 0)
        return shown
