"""Streams and events behind one interface: CUDA streams on a GPU, threads on the CPU.

Note [Buffer lifetime]
The compute stream is the caller's: the current CUDA stream, or the calling thread.

1. A job starts after everything that the compute stream was given before `submit`.
2. A job's buffers are allocated on the compute stream before `submit`, and the job's closure keeps
   them alive until the compute stream has waited for the job's event. The allocator therefore
   never hands them to compute while the job may use them.

So nothing needs `record_stream`, all memory comes from one pool, and it is reused in stream order
however far the host is ahead. Jobs take turns on the link in the order of submission, which is the
same on every rank.
"""

from __future__ import annotations

import atexit
import contextlib
import functools
import queue
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

import torch

from fsdpc.runtime.comm.tape import Tape

# A job sends and receives inside `with turn:`, and does its local work outside.
Turn = AbstractContextManager[None]
Job = Callable[[Turn], None]
# Lists that get the marks around each of the compute stream's waits. See Note [Usage].
Stalls = weakref.WeakValueDictionary[int, deque[tuple[Any, Any]]]

# The host blocks rather than have more jobs than this unfinished.
MAX_JOBS_IN_FLIGHT = 32
_NO_TURN = contextlib.nullcontext()


class Event(Protocol):
    def wait(self) -> None:
        """Makes the compute stream wait for the job."""

    def synchronize(self) -> None:
        """Makes the host wait for it."""


class Streams(Protocol):
    tape: Tape | None
    stalls: Stalls
    runs_behind: bool  # the host queues work and goes on, so reading a result makes it wait
    is_modelled: bool  # no kernel runs; a model gives their times and reports their temporaries

    def submit(
        self, stream: str, job: Job, after: Sequence[Any] = (), on_link: bool = True
    ) -> Event: ...

    def synchronize(self, stream: str) -> None: ...

    def mark(self) -> Any:
        """A point in the compute stream's time."""

    def seconds(self, start: Any, end: Any) -> float: ...

    def seconds_if_passed(self, start: Any, end: Any) -> float | None:
        """None where `seconds` would make the host wait."""

    def launch_clock(self) -> float:
        """Seconds that pass only while starting or finishing a job keeps compute from running."""


def _note_stall(streams: Streams, start: Any) -> None:
    span = start, streams.mark()
    for spans in streams.stalls.values():
        spans.append(span)


class CudaEvent:
    def __init__(
        self, event: torch.cuda.Event, compute: torch.cuda.Stream, job: Job, streams: CudaStreams
    ) -> None:
        self.event, self.compute, self.streams = event, compute, streams
        self.job: Job | None = job

    def wait(self) -> None:
        if self.job is not None:
            start = self.streams.mark() if self.streams.stalls else None
            current = self.streams.current()
            self.event.wait(current)
            if current != self.compute:  # the buffers' stream
                self.event.wait(self.compute)
            self.job = None
            if start is not None:
                _note_stall(self.streams, start)

    def synchronize(self) -> None:
        self.event.synchronize()

    # A forward that no backward follows drops its prefetches. Rule 2 still has to hold.
    __del__ = wait


class CudaStreams:
    runs_behind, is_modelled = True, False

    def __init__(self, device: torch.device, cuda: Any) -> None:
        self.device, self.cuda = device, cuda
        # An index spares torch's search for the current device, which takes longer than a wait.
        self.current = functools.partial(cuda.current_stream, device.index)
        self.tape: Tape | None = None
        self.stalls = Stalls()
        self.streams: dict[str, torch.cuda.Stream] = {}
        self.link: torch.cuda.Event | None = None
        self.unfinished: deque[torch.cuda.Event] = deque()

    def submit(
        self, stream: str, job: Job, after: Sequence[Any] = (), on_link: bool = True
    ) -> Event:
        if stream not in self.streams:
            self.streams[stream] = self.cuda.Stream(self.device, priority=-1)
        side, compute = self.streams[stream], self.current()
        if len(self.unfinished) == MAX_JOBS_IN_FLIGHT:
            self.unfinished.popleft().synchronize()
        side.wait_stream(compute)
        for earlier in after:
            side.wait_event(earlier.event)
        self.cuda.set_stream(side)
        try:
            with torch.no_grad():
                job(self._turn(side) if on_link else _NO_TURN)
        finally:
            self.cuda.set_stream(compute)
            self.unfinished.append(side.record_event())
            done = CudaEvent(self.unfinished[-1], compute, job, self)
        return done

    def synchronize(self, stream: str) -> None:
        if stream in self.streams:
            self.streams[stream].synchronize()

    @contextlib.contextmanager
    def _turn(self, side: torch.cuda.Stream) -> Iterator[None]:
        if self.link is not None:
            side.wait_event(self.link)
        yield
        self.link = side.record_event()

    def mark(self) -> torch.cuda.Event:
        event = self.cuda.Event(enable_timing=True)
        event.record(self.current())
        return event

    def seconds(self, start: torch.cuda.Event, end: torch.cuda.Event) -> float:
        end.synchronize()
        return start.elapsed_time(end) / 1e3

    def seconds_if_passed(self, start: torch.cuda.Event, end: torch.cuda.Event) -> float | None:
        return start.elapsed_time(end) / 1e3 if end.query() and start.query() else None

    def launch_clock(self) -> float:
        return 0.0  # the host is normally ahead of the GPU


class _Flag:
    """A flag that is set once. It replaces `threading.Event`, which is slow Python code."""

    __slots__ = ("lock", "is_set")

    def __init__(self) -> None:
        self.lock, self.is_set = threading.Lock(), False
        self.lock.acquire()

    def set(self) -> None:
        if not self.is_set:
            self.is_set = True
            self.lock.release()

    def wait(self) -> None:
        if not self.is_set:
            with self.lock:
                pass


class _CpuTurn:
    __slots__ = ("previous", "off_link")

    def __init__(self, previous: _Flag | None, off_link: _Flag) -> None:
        self.previous, self.off_link = previous, off_link

    def __enter__(self) -> None:
        if self.previous is not None:
            self.previous.wait()

    def __exit__(self, *_: object) -> None:
        self.off_link.set()


class CpuEvent:
    def __init__(
        self, job: Job, previous: _Flag | None, after: list[_Flag], streams: Streams
    ) -> None:
        self.job: Job | None = job
        self.previous, self.after, self.streams = previous, after, streams
        self.off_link, self.done = _Flag(), _Flag()
        self.error: BaseException | None = None

    def run(self) -> None:
        try:
            assert self.job is not None
            for earlier in self.after:
                earlier.wait()
            self.job(_CpuTurn(self.previous, self.off_link))
        except BaseException as error:
            self.error = error
        self.off_link.set()
        self.done.set()

    def synchronize(self) -> None:
        self.done.wait()

    def wait(self) -> None:
        if not self.done.is_set:
            start = self.streams.mark()
            self.done.wait()
            _note_stall(self.streams, start)
        self.job = None
        if self.error is not None:
            raise self.error


class CpuStreams:
    runs_behind = is_modelled = False

    def __init__(self) -> None:
        self.tape: Tape | None = None
        self.stalls = Stalls()
        self.queues: dict[str, queue.SimpleQueue[CpuEvent | None]] = {}
        self.unfinished: deque[_Flag] = deque()
        self.link: _Flag | None = None

    def submit(
        self, stream: str, job: Job, after: Sequence[Any] = (), on_link: bool = True
    ) -> Event:
        if stream not in self.queues:
            jobs = self.queues[stream] = queue.SimpleQueue()
            # A daemon, so that a job stuck on a dead peer cannot keep the process alive.
            thread = threading.Thread(None, _serve, f"fsdpc-{stream}", (jobs,), daemon=True)
            thread.start()
            atexit.register(_stop, jobs, thread)
        if len(self.unfinished) == MAX_JOBS_IN_FLIGHT:
            self.unfinished.popleft().wait()
        flags = [earlier.done for earlier in after]
        event = CpuEvent(job, self.link if on_link else None, flags, self)
        if on_link:
            self.link = event.off_link
        self.unfinished.append(event.done)
        self.queues[stream].put(event)
        return event

    def synchronize(self, stream: str) -> None:
        if stream in self.queues:
            self.submit(stream, lambda _: None, on_link=False).wait()

    def mark(self) -> float:
        return time.perf_counter()

    def seconds(self, start: float, end: float) -> float:
        return end - start

    seconds_if_passed = seconds

    def launch_clock(self) -> float:
        return time.thread_time()


class InlineCpuStreams(CpuStreams):
    """Runs each job at once. With no peer to wait for, a thread would cost more than it hides."""

    def submit(
        self, stream: str, job: Job, after: Sequence[Any] = (), on_link: bool = True
    ) -> Event:
        with torch.no_grad():
            job(_NO_TURN)
        return _DONE


class _CpuDone:
    def wait(self) -> None: ...

    def synchronize(self) -> None: ...


_DONE = _CpuDone()


@torch.inference_mode()  # only this mode may write to buffers that were allocated in any mode
def _serve(jobs: queue.SimpleQueue[CpuEvent | None]) -> None:
    while (event := jobs.get()) is not None:
        event.run()
        del event  # it may be all that holds a dropped job's buffers


def _stop(jobs: queue.SimpleQueue[CpuEvent | None], thread: threading.Thread) -> None:
    jobs.put(None)
    thread.join(timeout=2)
