"""Ends this rank's process groups at exit, without waiting for other ranks.

NCCL's destroy is collective, so a failed rank would wait in it for peers that wait for that rank.
An exit handler cannot tell `sys.exit(1)` from success. So NCCL is always aborted, which is local.
"""

from __future__ import annotations

import atexit
import contextlib
import faulthandler
import os
import queue
import sys
import threading
import time
from dataclasses import dataclass, field

import torch
import torch.distributed as dist

from fsdpc.runtime import compat

DRAIN_SECONDS = 30.0  # for the GPU to finish what is queued
FLUSH_SECONDS = 0.5  # NCCL's network thread may still be sending when its kernel has ended
EXIT_SECONDS = 60.0  # after which a failed rank that is stuck prints its stacks and exits with 1
_LATER_GROUPS = 8  # that the script may make after fsdpc's last


class _Aborters:
    """Threads that abort all process groups at the same time.

    An abort frees GPU memory, which waits for the stuck kernel of any other group. torch aborts the
    groups one after another, so it hangs unless the stuck one happens to come first. The threads
    start early, because Python 3.12 starts none in an exit handler.
    """

    def __init__(self) -> None:
        self._groups: queue.Queue[dist.ProcessGroup] = queue.Queue()
        self._threads = 0

    def prepare(self) -> None:
        while self._threads < len(compat.process_groups()) + _LATER_GROUPS:
            threading.Thread(target=self._serve, name="fsdpc-abort", daemon=True).start()
            self._threads += 1

    def abort_all(self) -> None:
        for group in compat.process_groups() if self._threads else ():
            self._groups.put(group)
        self._groups.join()
        compat.abort_all_groups()  # torch then forgets them

    def _serve(self) -> None:
        while True:
            with contextlib.suppress(RuntimeError):  # torch's own abort raises it again
                self._groups.get().abort()
            self._groups.task_done()


@dataclass
class _Watched:
    pid: int | None = None
    own_default: dist.ProcessGroup | None = None  # the default group, if fsdpc made it
    gpu: torch.device | None = None  # if fsdpc has an NCCL group
    aborters: _Aborters = field(default_factory=_Aborters)


_watched = _Watched()


def watch(own_default: dist.ProcessGroup | None = None) -> None:
    if _watched.pid is None:
        atexit.register(_at_exit)
    _watched.pid = os.getpid()
    if own_default is not None:
        _watched.own_default = own_default


def watch_gpu(device: torch.device) -> None:
    """Call it before each new NCCL group is made."""
    _watched.gpu = device
    _watched.aborters.prepare()


def _at_exit() -> None:
    if _watched.pid != os.getpid() or not dist.is_initialized():
        return
    ours, _watched.own_default = dist.group.WORLD is _watched.own_default, None
    nccl = _watched.gpu is not None or "nccl" in dist.get_backend_config()
    # Python sets `last_value` for an uncaught exception, KeyboardInterrupt included.
    if hasattr(sys, "last_value") or not _gpu_drains():
        _set_deadline()
        if nccl:
            # The script's groups too: freeing one waits for the stuck kernels of any other.
            _watched.aborters.abort_all()
    elif ours and nccl:
        time.sleep(FLUSH_SECONDS if dist.get_world_size() > 1 else 0)
        _set_deadline()
        _watched.aborters.abort_all()
        faulthandler.cancel_dump_traceback_later()
    elif ours:
        dist.destroy_process_group()  # gloo's is local


def _gpu_drains() -> bool:
    """Whether the queued work ends. It does not if it has a collective that no peer joins."""
    if _watched.gpu is None:
        return True
    deadline = time.monotonic() + DRAIN_SECONDS
    try:
        while not torch.cuda.current_stream(_watched.gpu).query():
            if time.monotonic() > deadline:
                return False
            time.sleep(0.01)
    except RuntimeError:  # an earlier CUDA error
        return False
    return True


def _set_deadline() -> None:
    """Makes the process print its stacks and exit if it still runs after `EXIT_SECONDS`.

    The deadline also covers the groups' destructors, which run after the exit handlers.
    """
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, OSError, ValueError):
            stream.flush()
    faulthandler.dump_traceback_later(EXIT_SECONDS, exit=True, file=2)
