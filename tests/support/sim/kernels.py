"""Sees each op, and says where a GPU would run it and which memory it would touch.

Every tensor is really on the CPU, so its kind is inferred. Host memory is what the platform
gives as such, what the control plane makes, `torch.tensor(data)`, and whatever is computed from
those alone. All else is device memory.
"""

import functools
from typing import NamedTuple

import torch
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode

from fsdpc.runtime.loss.lazy import LazyLogits
from tests.support.places import here
from tests.support.sim.collectives import SYMMETRIC, Collectives
from tests.support.sim.memory import Kind

_COPIES = {"aten::copy_", "aten::_foreach_copy_"}
_READ_NOTHING = (
    "empty",
    "zeros_like",
    "ones_like",
    "full_like",
    "new_zeros",
    "new_ones",
    "new_full",
)
# The host needs the result, or the result's size.
_SYNCHRONISING = {
    f"aten::{name}"
    for name in (
        *("_local_scalar_dense", "item", "is_nonzero", "equal", "allclose", "nonzero"),
        *("masked_select", "bincount", "_unique2", "unique_dim", "unique_consecutive"),
    )
}


class Traits(NamedTuple):
    name: str
    arguments: list[str]
    written: set[str]
    reads: bool


@functools.cache
def _traits(op):
    name, declared = op._schema.name, op._schema.arguments
    written = {a.name for a in declared if a.alias_info and a.alias_info.is_write}
    if name in SYMMETRIC:
        written.add(declared[0].name)
    reads = not any(word in name for word in _READ_NOTHING)
    return Traits(name, [a.name for a in declared], written, reads)


def _is_host_code(line):
    """The control plane asks for the CPU."""
    return line.file.endswith("runtime/comm/channel.py")


def dense(value):
    """The tensors in `value` that have real memory."""
    if isinstance(value, list | tuple):
        return [tensor for each in value for tensor in dense(each)]
    is_plain = type(value) in (torch.Tensor, torch.nn.Parameter)
    if is_plain and value.is_cpu and torch._C._has_storage(value) and not value.is_nested:
        return [value] if value.numel() and not value._is_zerotensor() else []
    return []


class Kernels(TorchDispatchMode):
    is_device = True  # fsdpc does not hide its own ops from this mode
    supports_higher_order_operators = True

    def __init__(self, gpu):
        super().__init__()
        self.gpu, self.memory, self.collectives = gpu, gpu.memory, Collectives(gpu.hazards)

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if any(issubclass(each, (DTensor, LazyLogits)) for each in types):
            return NotImplemented  # it comes back as ops on the shards
        if not isinstance(op, torch._ops.OpOverload):
            return op(*args, **kwargs)
        if op.is_view:
            return self._view(op, args, kwargs)
        traits, place = _traits(op), here()
        if place and _is_host_code(place[0]):
            return op(*args, **kwargs)
        given = dict(zip(traits.arguments, args, strict=False)) | kwargs
        with torch._C.DisableTorchFunction():
            used = [(t, name in traits.written) for name, v in given.items() for t in dense(v)]
            kinds = {self._block(tensor, place).kind for tensor, _ in used}
            if traits.name in _COPIES and len(kinds) > 1 and Kind.DEVICE in kinds:
                self._transfer(used, given.get("non_blocking"), place)
                return op(*args, **kwargs)
            moves = traits.name == "aten::_to_copy" or not traits.reads
            moves &= given.get("device") is not None and not self._means_host(traits, used)
            on_host = not moves and (Kind.PINNED in kinds or kinds == {Kind.PAGEABLE})
            stream = None if on_host else self.gpu.current_stream()
            if traits.reads:
                self.launch(used, stream, place)
            if traits.name in SYMMETRIC:
                return self.collectives.run(op, args, kwargs, self._ticked(), place)
            result = op(*args, **kwargs)
            self.produce(result, stream, place, written="empty" not in traits.name)
            if traits.name in _SYNCHRONISING and used and stream is not None:
                self.gpu.host.wait(stream.clock, traits.name)
            return result

    def _means_host(self, traits, used):
        """A device that is named beside a pageable tensor is most often that tensor's own."""
        return traits.reads and any(self.memory.find(t).kind is Kind.PAGEABLE for t, _ in used)

    def _view(self, op, args, kwargs):
        result = op(*args, **kwargs)
        with torch._C.DisableTorchFunction():
            sources = dense(args[0])
            if op is torch.ops.aten.lift_fresh.default:
                for tensor in sources:
                    self._block(tensor, here(), Kind.PAGEABLE)
            # In inference mode `to` and `reshape` arrive whole, and may copy.
            elif sources and (copies := [t for t in dense(result) if not _shares(t, sources[0])]):
                place = here()
                on_device = self._block(sources[0], place).kind is Kind.DEVICE
                stream = self.gpu.current_stream() if on_device else None
                self.launch([(sources[0], False)], stream, place)
                self.produce(copies, stream, place)
        return result

    def _block(self, tensor, place, kind=Kind.DEVICE):
        found = self.memory.find(tensor)
        return found or self.memory.adopt(tensor, kind, self.gpu.current_stream(), place)

    def _ticked(self):
        stream = self.gpu.current_stream()
        stream.tick()
        return stream

    def launch(self, used, stream, place):
        """`used` pairs each tensor with whether it is written. No stream means the host."""
        blocks = [self._block(tensor, place) for tensor, _ in used]
        if stream is not None:
            stream.tick()
        for block, (tensor, writes) in zip(blocks, used, strict=True):
            if block.kind is Kind.PAGEABLE:
                continue  # only the host touches it, in program order
            if stream is not None or block.kind is Kind.PINNED:
                self.memory.touch(block, tensor, writes, stream, place)

    def produce(self, result, stream, place, written=True):
        kind = getattr(self.gpu.thread, "kind", None) or (Kind.DEVICE if stream else Kind.PAGEABLE)
        for tensor in dense(result):
            if self.memory.find(tensor) is None:
                block = self.memory.allocate(tensor, kind, self.gpu.current_stream(), place)
                if written and kind is Kind.DEVICE:
                    self.memory.touch(block, tensor, True, stream, place)

    def _transfer(self, used, non_blocking, place):
        stream = self.gpu.current_stream()
        self.launch(used, stream, place)
        kinds = [(self.memory.find(tensor).kind, writes) for tensor, writes in used]
        if not non_blocking or (Kind.PAGEABLE, True) in kinds:
            self.gpu.host.wait(stream.clock, "a blocking copy between the host and the device")

    def read_on_host(self, tensor, what):
        """For `tolist` and its like, which are no ops on a CPU tensor."""
        with torch._C.DisableTorchFunction():
            for each in dense(tensor):
                block = self.memory.find(each)
                if block is not None and block.kind is not Kind.PAGEABLE:
                    stream = self.gpu.current_stream() if block.kind is Kind.DEVICE else None
                    self.launch([(each, False)], stream, here())
                    if stream is not None:
                        self.gpu.host.wait(stream.clock, what)


def _shares(one, other):
    return one.untyped_storage()._cdata == other.untyped_storage()._cdata
