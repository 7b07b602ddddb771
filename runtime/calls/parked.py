"""Keeps a layer's input on the host from its forward to its backward.

Note [Parked inputs]
The copy to the host runs beside the layer's own kernels, and the compute stream waits for it before
the script goes on. So no write of the script's can race it, and it holds no memory longer. The
program starts the copy back one site before the layer's backward.

Whatever would save the input saves a note instead. A profiled step does so even for an input that
stays on the device, to see whether anything else holds that memory.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from fsdpc.runtime import compat
from fsdpc.runtime.calls.saved import Note
from fsdpc.runtime.calls.unit_call import MODIFIED
from fsdpc.runtime.comm.streams import Event
from fsdpc.runtime.execution.iteration import Iteration

LEAST_BYTES = 1 << 16


def may_park(value: Any) -> bool:
    """True for an activation that fills its memory. A mask or a table would be every layer's."""
    if type(value) is not Tensor or value.grad_fn is None or value.nbytes < LEAST_BYTES:
        return False
    return compat.span(value) == value.numel() == value.untyped_storage().nbytes() // value.itemsize


def _piece_sizes(total: int) -> Iterator[int]:
    """torch's cache of pinned memory rounds each block up to a power of two."""
    left = total
    while left:
        size = left if 16 * left < total else 1 << (left.bit_length() - 1)
        left -= size
        yield size


class Parked:
    def __init__(self, iteration: Iteration, tensor: Tensor, to_host: bool) -> None:
        self.peers, self.profiler = iteration.coordinator.peers, iteration.meter.profiler
        self.size, self.dtype = tensor.numel(), tensor.dtype
        self.version: int | None = compat.version(tensor)
        self.nbytes, self.original = tensor.nbytes, weakref.ref(tensor.untyped_storage())
        self.flat: Tensor | None = tensor.detach()
        self.pieces: list[Tensor] = []
        self.event: Event | None = None
        self.counted: object = None
        if to_host:
            empty = self.peers.platform.empty_on_host
            self.pieces = [empty([size], self.dtype, True) for size in _piece_sizes(self.size)]
            self._copy("inputs-out", self.pieces, self._split(self.flat))

    def _split(self, flat: Tensor) -> list[Tensor]:
        return list(flat.as_strided((self.size,), (1,)).split([len(each) for each in self.pieces]))

    def _copy(self, stream: str, targets: list[Tensor], sources: list[Tensor]) -> None:
        def job(_: Any) -> None:
            for target, source in zip(targets, sources, strict=True):
                target.copy_(source, non_blocking=True)

        self.event = self.peers.streams.submit(stream, job, on_link=False)

    def _await(self) -> None:
        event, self.event = self.event, None
        if event is not None:
            event.wait()

    def leave(self) -> None:
        """The layer's kernels have been launched."""
        if self.pieces:
            self._await()
            if self.profiler is not None:  # a profile counts as if everything stayed
                self.profiler.forget(self.flat)
                self.counted = self.profiler.count_as_live(self.nbytes)
            self.flat = None

    def is_only_holder(self) -> bool:
        """Whether parking frees the input's memory. It is known at the loss."""
        return self.original() is None if self.flat is None else compat.owns_storage(self.flat)

    def reload(self) -> None:
        if self.flat is None:
            with compat.no_dispatch_modes():
                self.flat = torch.empty(self.size, dtype=self.dtype, device=self.peers.device)
                self._copy("inputs-in", self._split(self.flat), self.pieces)
            self.pieces, self.version = [], None

    def view(self, dtype: torch.dtype, geometry: tuple[Any, ...]) -> Tensor:
        self.reload()
        self._await()
        assert self.flat is not None
        if self.version not in (None, compat.version(self.flat)):
            raise RuntimeError(MODIFIED.format(f"a saved tensor of shape {list(geometry[0])}"))
        return self.flat.as_strided((self.size,), (1,)).view(dtype).as_strided(*geometry)

    def note(self, view: Tensor) -> Note:
        return _View(self, view)


class _View(Note):
    __slots__ = ("parked", "dtype", "geometry")

    def __init__(self, parked: Parked, view: Tensor) -> None:
        self.parked, self.dtype = parked, view.dtype
        self.geometry = view.shape, view.stride(), view.storage_offset()

    def rebuild(self) -> Tensor:
        return self.parked.view(self.dtype, self.geometry)
