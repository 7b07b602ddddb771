"""The one seam between the runtime and its device: streams, transport and memory."""

from __future__ import annotations

import contextlib
import functools
import resource
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fsdpc.runtime import compat
from fsdpc.runtime.comm.memory import headroom, host_memory
from fsdpc.runtime.comm.memory.buffers import Buffers
from fsdpc.runtime.comm.memory.fragmentation import Fragmentation
from fsdpc.runtime.comm.startup import world
from fsdpc.runtime.comm.streams import CpuStreams, CudaStreams, InlineCpuStreams, Streams
from fsdpc.runtime.comm.transport import (
    CoalescedTransport,
    DirectTransport,
    HostCoalescedTransport,
    PackedTransport,
    Transport,
)


class Platform:
    """The CPU. An accelerator overrides what differs."""

    is_accelerator = False
    reuses_buffers = True  # see Note [Buffer reuse]
    flops_per_byte = 4.0  # the arithmetic that takes as long as moving one byte
    launch_seconds = 0.0  # see Note [Launches]; the CPU counts the bytes that it moves instead
    largest_probe = 8 << 20  # bytes that a measurement of the link or the device may use

    def __init__(self, device: torch.device) -> None:
        self.device, self.buffers = device, Buffers(device)
        self.fragmentation = Fragmentation(device)

    def name(self) -> str:
        return "cpu"

    def new_streams(self, alone: bool = False) -> Streams:
        """`alone` says that no other process takes part in the collectives."""
        return InlineCpuStreams() if alone else CpuStreams()

    def transport(self, group: dist.ProcessGroup) -> Transport:
        if "gloo" in (backends := dist.get_backend_config(group)):
            return DirectTransport(group)
        # Of the others, only torch's stand-in for many ranks is known to coalesce.
        return HostCoalescedTransport(group) if "fake" in backends else PackedTransport(group)

    def empty_on_host(self, shape: Sequence[int], dtype: torch.dtype, pinned: bool) -> Tensor:
        """Host memory that the device copies to or from."""
        return torch.empty(shape, dtype=dtype, device="cpu")

    def pin(self, tensor: Tensor) -> Tensor:
        """`tensor` in page-locked memory, or itself where that gains nothing."""
        return tensor

    def to_device(self, tensor: Tensor) -> Tensor:
        """Moves an input of the script's, which may overwrite it as soon as this returns."""
        return tensor.to(self.device)

    def run_on(self, stream: Any, work: Callable[[], None]) -> None:
        """Runs `work` on one of the script's streams, in order with the current one."""
        work()

    def each_of(self, starts: range) -> Iterable[int]:
        """For a loop whose trips all run the same kernels. A forecast runs only the first."""
        return starts

    def current_stream(self) -> object:
        return None

    def this_stream(self) -> Callable[[], AbstractContextManager[Any]]:
        """Returns a factory of context managers that switch to the stream that is current now."""
        return contextlib.nullcontext

    def this_device(self) -> Callable[[], AbstractContextManager[Any]]:
        """Likewise for the device, which is current for each thread by itself."""
        is_gpu = self.device.type == "cuda"
        return (
            functools.partial(torch.cuda.device, self.device) if is_gpu else contextlib.nullcontext
        )

    @property
    def thread_bytes(self) -> int:
        """What another thread that computes takes of the budget."""
        return headroom.THREAD_BYTES * (self.device.type == "cuda")

    def pause_thread(self) -> None:
        """A thread that stops computing gives back what it can of its workspaces."""
        if self.device.type == "cpu":
            compat.release_blas_buffers()

    def lend_to_stream(self, tensor: Tensor) -> None:
        """Delays the reuse of `tensor`'s memory until the current stream has finished with it."""

    def finish_stream(self) -> None:
        """The host waits for what the current stream has been given."""

    def finish_all_streams(self) -> None:
        """The host waits for the whole device, the script's own streams included."""

    def queued_work(self) -> Callable[[], bool] | None:
        """Returns a function that tells whether the work queued so far has finished, or None if the
        device never lags behind the host.
        """
        return None

    def allocated_bytes(self) -> int:
        """The bytes of all tensors on the device, or 0 if its allocator does not report them."""
        return 0

    def peak_bytes(self) -> int:
        """The most so far. A CPU has no count of tensors, so there it is the resident set's."""
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024

    def allocator_retries(self) -> int:
        """How often so far the allocator had to empty its cache to find room."""
        return 0

    def usable_bytes(self, in_use: int) -> int:
        """What this rank may fill with tensors, less a margin. It holds `in_use` bytes already."""
        return in_use + int(0.8 * host_memory.available_bytes() / world.local_ranks())

    @functools.cached_property
    def host_bytes(self) -> int:
        """What a plan may pin by default. It is read once, before any is taken.

        The other half is for the data loaders, for checkpoints and for the rounding of blocks.
        """
        return host_memory.available_bytes() // 2 // world.local_ranks()

    def total_bytes(self) -> int:
        """The device's memory. The ranks of one host divide the host's among them."""
        return host_memory.total_bytes() // world.local_ranks()


class CudaPlatform(Platform):
    """`cuda` is `torch.cuda`, or a simulation of it."""

    is_accelerator = True
    reuses_buffers = False
    flops_per_byte = 200.0
    launch_seconds = 3e-4
    largest_probe = 256 << 20

    def __init__(self, device: torch.device, cuda: Any = torch.cuda) -> None:
        super().__init__(device)
        self.cuda = cuda

    def name(self) -> str:
        return self.cuda.get_device_name(self.device)

    def new_streams(self, alone: bool = False) -> Streams:
        return CudaStreams(self.device, self.cuda)

    def transport(self, group: dist.ProcessGroup) -> Transport:
        # Other backends on a GPU do not coalesce, nor does the wrapper that debugs collectives.
        backend = dict(each.split(":") for each in dist.get_backend_config(group).split(","))
        able = self.device.type != "cuda" or backend.get("cuda") in ("nccl", "fake")
        debugged = dist.get_debug_level() == dist.DebugLevel.DETAIL
        return CoalescedTransport(group) if able and not debugged else PackedTransport(group)

    def empty_on_host(self, shape: Sequence[int], dtype: torch.dtype, pinned: bool) -> Tensor:
        return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=pinned)

    def pin(self, tensor: Tensor) -> Tensor:
        return tensor.pin_memory()

    def to_device(self, tensor: Tensor) -> Tensor:
        # The driver stages pageable memory at once. It reads pinned memory only when the stream
        # gets there, and by then the script may have filled its buffer with the next batch.
        if tensor.is_cpu and self.device.type == "cuda" and tensor.is_pinned():
            tensor = torch.empty_like(tensor, pin_memory=True).copy_(tensor)
        return tensor.to(self.device, non_blocking=True)

    def run_on(self, stream: Any, work: Callable[[], None]) -> None:
        current = self.cuda.current_stream(self.device)
        stream.wait_stream(current)
        with self.cuda.stream(stream):
            work()
        current.wait_stream(stream)

    def current_stream(self) -> object:
        return self.cuda.current_stream(self.device)

    def this_stream(self) -> Callable[[], AbstractContextManager[Any]]:
        return functools.partial(self.cuda.stream, self.current_stream())

    def lend_to_stream(self, tensor: Tensor) -> None:
        tensor.record_stream(self.cuda.current_stream(self.device))

    def finish_stream(self) -> None:
        self.cuda.current_stream(self.device).synchronize()

    def finish_all_streams(self) -> None:
        self.cuda.synchronize(self.device)

    def queued_work(self) -> Callable[[], bool] | None:
        event, on_device = self.cuda.current_stream(self.device).record_event(), self.this_device()

        def has_finished() -> bool:
            with on_device():  # on a thread that has no device, CUDA may open a context on GPU 0
                return event.query()

        return has_finished

    def allocated_bytes(self) -> int:
        return self.cuda.memory_allocated(self.device)

    def peak_bytes(self) -> int:
        return self.cuda.memory_stats_as_nested_dict(self.device)["allocated_bytes"]["all"]["peak"]

    def allocator_retries(self) -> int:
        return self.cuda.memory_stats_as_nested_dict(self.device)["num_alloc_retries"]

    def usable_bytes(self, in_use: int) -> int:
        free, total = self.cuda.mem_get_info(self.device)
        allowed = total * self.cuda.get_per_process_memory_fraction(self.device)
        return headroom.usable_of_available(free + self.cuda.memory_reserved(self.device), allowed)

    def total_bytes(self) -> int:
        return self.cuda.mem_get_info(self.device)[1]


# By device type. The tests' simulated accelerator registers itself for "cpu".
PLATFORMS: dict[str, Callable[[torch.device], Platform]] = {"cpu": Platform, "cuda": CudaPlatform}
