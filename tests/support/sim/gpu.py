"""The part of `torch.cuda` that fsdpc uses, and the platform that stands on it."""

import contextlib
import threading

import torch

from fsdpc.runtime.comm.platform import CudaPlatform
from tests.support.places import here
from tests.support.sim import clocks
from tests.support.sim.hazards import Hazards
from tests.support.sim.host import Host
from tests.support.sim.memory import Kind, Memory


class Gpu:
    def __init__(self):
        self.hazards = Hazards()
        self.host = Host(self.hazards)
        self.memory = Memory(self.host, self.hazards)
        self.streams = [clocks.Stream(self, "the default stream")]
        self.thread = threading.local()

    def report(self, kind):
        self.hazards.add(kind, f"at {here()}")

    @contextlib.contextmanager
    def allocating(self, kind):
        self.thread.kind = kind
        try:
            yield
        finally:
            self.thread.kind = None

    def Stream(self, device=None, priority=0):
        self.streams.append(clocks.Stream(self, f"stream {len(self.streams)}"))
        return self.streams[-1]

    def Event(self, enable_timing=False):
        return clocks.Event(self, enable_timing)

    def current_stream(self, device=None):
        return getattr(self.thread, "stream", self.streams[0])

    def set_stream(self, stream):
        self.thread.stream = stream

    @contextlib.contextmanager
    def stream(self, stream):
        before = self.current_stream()
        self.set_stream(stream)
        try:
            yield
        finally:
            self.set_stream(before)

    def synchronize(self, device=None):
        everything = clocks.Clock()
        for stream in self.streams:
            everything.join(stream.clock)
        self.host.wait(everything, "synchronize() of the device")

    def get_device_name(self, device=None):
        return "simulated accelerator"

    def get_per_process_memory_fraction(self, device=None):
        return 1.0

    def memory_allocated(self, device=None):
        return self.memory.allocated

    def max_memory_allocated(self, device=None):
        return self.memory.peak

    def reset_peak_memory_stats(self, device=None):
        self.memory.peak = self.memory.allocated

    def memory_reserved(self, device=None):
        return self.memory.reserved

    def empty_cache(self):
        self.synchronize()
        self.memory.reserved = self.memory.allocated

    def mem_get_info(self, device=None):
        return self.memory.capacity - self.memory.reserved, self.memory.capacity

    def memory_stats_as_nested_dict(self, device=None):
        counts = {"num_alloc_retries": self.memory.retries, "num_ooms": self.memory.failures}
        return counts | {"allocated_bytes": {"all": {"peak": self.max_memory_allocated()}}}


class SimulatedPlatform(CudaPlatform):
    """torch pins memory only where it has a driver."""

    def empty_on_host(self, shape, dtype, pinned):
        with self.cuda.allocating(Kind.PINNED if pinned else Kind.PAGEABLE):
            return torch.empty(shape, dtype=dtype)

    def pin(self, tensor):
        block = self.cuda.memory.find(tensor)
        if block is not None and block.kind is Kind.PINNED:
            return tensor
        return self.empty_on_host(tensor.shape, tensor.dtype, pinned=True).copy_(tensor)
