"""Reuses the CPU memory of unsharded weights, where the plan has room for it.

Note [Buffer reuse]
`malloc` hands large freed blocks back to the system, so each step would fault their pages in again.
Here a block is lent under a new storage each time, and comes back only when that storage dies. So
whoever still holds any view of it, be it the script, autograd or a job, keeps it from being reused.

The lent and the idle blocks together stay within `room`, which is what the plan's peak has beyond
everything that is not a gathered weight. Idle blocks therefore never raise that peak.
"""

from __future__ import annotations

import math
import threading
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fsdpc.runtime import compat

LEAST_BYTES = 256 << 10  # a smaller block's page faults cost less than using the pool


class Buffers:
    """A pool of CPU memory blocks. While `room` is 0, `empty` is just `torch.empty`. That is always
    so on an accelerator, whose allocator has its own cache.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.room = self.held = 0  # bytes; `held` counts both lent and idle blocks
        self.idle: dict[int, list[Any]] = {}  # by size, and the latest to come back is last
        self.lock = threading.RLock()  # a storage may die on any thread

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        if not self.room or (size := math.prod(shape) * dtype.itemsize) < LEAST_BYTES:
            return torch.empty(shape, dtype=dtype, device=self.device)
        with self.lock:
            if blocks := self.idle.get(size):
                block = blocks.pop()
            else:
                self._shrink(self.room - size)
                with compat.no_dispatch_at_all():
                    block = torch.empty(size, dtype=torch.uint8, device=self.device).numpy()
                self.held += size
        weakref.finalize(loan := memoryview(block), self._take_back, block).atexit = False
        strides = [math.prod(shape[dim + 1 :]) for dim in range(len(shape))]
        return compat.alias(torch.frombuffer(loan, dtype=dtype), shape, strides, 0)

    @compat.untraced
    def set_room(self, room: int) -> None:
        with self.lock:
            self.room = max(room, 0)
            self._shrink(self.room)

    @compat.untraced
    def _take_back(self, block: Any) -> None:
        with self.lock:
            if self.held > self.room:
                self.held -= block.nbytes
            else:
                self.idle.setdefault(block.nbytes, []).append(block)

    def _shrink(self, most: int) -> None:
        for blocks in list(self.idle.values()):
            while blocks and self.held > most:
                self.held -= blocks.pop(0).nbytes
