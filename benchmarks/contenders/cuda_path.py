"""Runs the code that fsdpc runs on a GPU, with CPU tensors, so that its host time can be measured.

The streams only keep the time. Each op runs where it is launched, as FSDP2's do on the CPU, so
neither pays for CUDA's own calls. The tests' simulator runs the same code, and checks its order.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import torch.distributed as dist

from fsdpc.runtime.comm.platform import PLATFORMS, Platform
from fsdpc.runtime.comm.streams import CudaStreams
from fsdpc.runtime.comm.transport import CoalescedTransport


def _nothing(*_: object) -> None:
    pass


class _Event:
    wait = synchronize = _nothing

    def __init__(self, enable_timing: bool = False) -> None:
        self.seconds = 0.0

    def record(self, stream: object = None) -> None:
        self.seconds = time.perf_counter()

    def query(self) -> bool:
        return True

    def elapsed_time(self, end: "_Event") -> float:
        return (end.seconds - self.seconds) * 1e3


class _Stream:
    wait_stream = wait_event = synchronize = _nothing

    def __init__(self, device: object = None, priority: int = 0) -> None:
        pass

    def record_event(self) -> _Event:
        return _Event()


class _CudaPath(Platform):
    reuses_buffers = False

    def new_streams(self, alone: bool = False) -> CudaStreams:
        compute = _Stream()
        cuda = SimpleNamespace(
            Event=_Event, Stream=_Stream, current_stream=lambda _: compute, set_stream=_nothing
        )
        return CudaStreams(self.device, cuda)

    def transport(self, group: dist.ProcessGroup) -> CoalescedTransport:
        return CoalescedTransport(group)


@contextmanager
def cuda_path() -> Iterator[None]:
    """A model that is sharded in the block stays on that path."""
    with mock.patch.dict(PLATFORMS, cpu=_CudaPath):
        yield
