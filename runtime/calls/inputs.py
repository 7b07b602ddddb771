"""Gives backward its own copy of an input that the script may overwrite after the forward.

Note [Exposed inputs]
Autograd lets a script overwrite a tensor that no op has saved, such as a buffer that was only
added. Compiled kernels and recomputation may read such an input in backward all the same. So the
forward runs on a copy of it, or takes one first if it writes to the input itself.

Layers share one copy of a large input, such as a mask. A write through `.data` leaves no mark, so
each layer compares the values. A GPU does that by an assertion, because the host must not wait.

In 16 bits, uncompiled code saves only a cast of most layers' input, where compiled kernels save the
input itself. A copy would cost memory and time in every layer, so such an input gets a checksum,
which is compared when backward starts. A write without `.data` moves the version instead.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fsdpc.runtime import compat
from fsdpc.runtime.calls.saved import place_of
from fsdpc.runtime.comm.memory.bits import bytes_differ, digest
from fsdpc.runtime.execution.iteration import Iteration

MOST_UNSHARED_BYTES = 1 << 16
_WRITTEN = (
    "fsdpc: an input that several layers share was changed through .data between them. "
    "Change it without .data, or give the later layers a new tensor."
)


def copy_key(tensor: Tensor) -> tuple[Any, int]:
    return place_of(tensor), compat.version(tensor)


def copy_bytes(tensor: Tensor) -> int:
    return compat.span(tensor) * tensor.itemsize if tensor.numel() else 0


def own_copy(iteration: Iteration | None, value: Tensor) -> Tensor:
    """A copy of `value`, with its strides, that the script cannot reach."""
    if iteration is None or copy_bytes(value) <= MOST_UNSHARED_BYTES:
        return compat.strided_copy(value)
    shared = iteration.meter.activations.copies
    copies = shared.setdefault(value.untyped_storage(), weakref.WeakValueDictionary())
    # The table holds storages, since a layer may save only an alias of the tensor that it got.
    if (storage := copies.get(key := copy_key(value))) is not None:
        copy = value.detach().new_empty(0).set_(storage, 0, value.shape, value.stride())
        if not _differs(iteration, value, copy):
            return copy
    copies[key] = (copy := compat.strided_copy(value)).untyped_storage()
    return copy


def _differs(iteration: Iteration, value: Tensor, copy: Tensor) -> bool:
    if value.is_meta:
        return False
    flag = bytes_differ(compat.spanned(value), compat.spanned(copy))
    if not iteration.coordinator.peers.streams.runs_behind:
        return bool(flag)
    compat.assert_later(torch.logical_not(flag), _WRITTEN)
    return False


def protect(iteration: Iteration | None, inputs: list[Any], exposed: Collection[int]) -> None:
    """Replaces the inputs at the positions `exposed`, unless they are weights.

    A forecast makes no copies, because FSDP2's column comes from the same run.
    """
    weights = iteration.calls.open if iteration else ()
    for at in exposed:
        if not (inputs[at].is_meta or compat.storage_id(inputs[at]) in weights):
            inputs[at] = own_copy(iteration, inputs[at])


def saving_old_values(
    kernels: Callable[[list[Any]], Sequence[Any]], views: Mapping[int, int], inputs: list[Any]
) -> Sequence[Any]:
    """Runs forward kernels that overwrite an input which they also save.

    `views` has the position of that input for each such output.
    """
    starts = {at: inputs[at].storage_offset() for at in views.values()}
    old = {at: compat.strided_copy(inputs[at]) for at in starts}
    outputs = list(kernels(inputs))
    for place, at in views.items():
        view = outputs[place]
        offset = view.storage_offset() - starts[at]
        outputs[place] = compat.alias(old[at], view.shape, view.stride(), offset)
    return outputs


def sharing_versions(
    kernels: Callable[[list[Any]], Sequence[Any]],
    of_inputs: Mapping[int, int],
    of_results: Mapping[int, int],
    inputs: list[Any],
) -> Sequence[Any]:
    """Runs forward kernels, and makes each saved alias of an input or a result a true view of it.

    Inductor's aliases have versions of their own, so autograd would miss a write to their source.
    The mappings give the source's position for each such output.
    """
    sources = {place: inputs[at] for place, at in of_inputs.items()}
    outputs = list(kernels(inputs))
    sources |= {place: outputs[at] for place, at in of_results.items()}
    for place, source in sources.items():
        saved = outputs[place]
        is_alias = saved is not source and compat.storage_id(saved) == compat.storage_id(source)
        if is_alias and saved.dtype == source.dtype:
            outputs[place] = source.as_strided(saved.shape, saved.stride(), saved.storage_offset())
    return outputs


class Checksum:
    """Called when backward starts, it returns the tensor's checksums of then and now.

    It returns None if the tensor is gone, or if autograd will notice the write.
    """

    def __init__(self, tensor: Tensor) -> None:
        self.sum = None
        if type(tensor) is Tensor and not tensor.is_meta and tensor.numel():
            self.storage, self.place = weakref.ref(tensor.untyped_storage()), place_of(tensor)
            self.tensor, self.version = weakref.ref(tensor), compat.version(tensor)
            self.sum = digest(tensor)

    def __call__(self) -> tuple[Tensor, Tensor] | None:
        if self.sum is None or (storage := self.storage()) is None:
            return None
        if (tensor := self.tensor()) is not None and compat.version(tensor) != self.version:
            return None
        _, dtype, (shape, strides, offset) = self.place
        values = self.sum.new_empty(0, dtype=dtype).set_(storage, offset, shape, strides)
        return self.sum, digest(values)
