"""A lasting thread for each member of a group. One of them, or their caller, runs at a time."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import queue
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch

from fsdpc.runtime import compat
from fsdpc.runtime.comm.deadlocks import MEMBER_THREAD
from fsdpc.runtime.comm.platform import Platform


@functools.cache
def _jobs(number: int) -> queue.SimpleQueue[Callable[[], None]]:
    """The threads last, because each has its own workspaces in the BLAS libraries."""
    jobs: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()

    def serve() -> None:
        while True:
            jobs.get()()

    # A daemon, so that one that is stuck on a dead peer cannot keep the process alive.
    threading.Thread(None, serve, f"{MEMBER_THREAD}-{number}", daemon=True).start()
    return jobs


class Threads:
    """Runs jobs as if on the thread that made this object, with its modes, device and stream."""

    def __init__(self, platform: Platform) -> None:
        self.context, kind = contextvars.copy_context(), platform.device.type
        self.settings: list[Callable[[], AbstractContextManager[Any]]] = [
            platform.this_device(),
            platform.this_stream(),
            compat.these_modes(),
            # Backward then stays on the member's thread, which may wait in the middle of it.
            functools.partial(torch.autograd.set_multithreading_enabled, False),
            functools.partial(torch.set_grad_enabled, torch.is_grad_enabled()),
        ]
        for each in {kind, "cpu"}:
            if torch.is_autocast_enabled(each):
                dtype = torch.get_autocast_dtype(each)
                self.settings.append(functools.partial(torch.autocast, each, dtype))

    @contextlib.contextmanager
    def inherited(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for setting in self.settings:
                stack.enter_context(setting())
            yield

    def start(self, number: int, job: Callable[[], None]) -> None:
        _jobs(number).put(functools.partial(self.context.copy().run, job))
