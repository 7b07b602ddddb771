"""Ends a wait that can never end, with an error that names the ranks.

Note [Deadlocks]
One rank may be blocked in a collective of the script's, while another waits for it in fsdpc and has
not begun that collective. Each process group counts the collectives that a rank has begun. So a
blocked rank publishes its counts, and a waiting rank looks for one that is ahead of its own.

gloo has no call that ends a wait. A receive that times out closes the group's connections, though,
and then every wait on them raises. Under NCCL the host never blocks in a collective, so nothing is
found there, and NCCL's own watchdog ends the job.
"""

from __future__ import annotations

import contextlib
import threading
import traceback
from datetime import timedelta
from types import FrameType

import torch
import torch.distributed as dist

from fsdpc.runtime import compat

_BLOCKING = ("torch.distributed", "torch._ops")
_UNUSED_TAG = 99
MEMBER_THREAD = "fsdpc-microbatch"  # such a thread runs the script's code too


def script_line(frame: FrameType | None = None) -> str:
    """For a message: the innermost line that is neither torch's nor fsdpc's."""
    for each, line in traceback.walk_stack(frame):
        if each.f_globals.get("__name__", "").partition(".")[0] not in ("torch", "fsdpc"):
            return f"{each.f_code.co_filename}:{line}"
    return "This line"


def places(ahead: int = 0) -> set[str]:
    """A name for the latest collective on each of the script's groups, or for a later one."""
    counts = compat.collectives_begun().items()
    return {f"collective/{name}/{count + ahead}" for name, count in counts}


def blocked_at() -> str | None:
    """The script's line, if it is inside a collective or another op of torch's."""
    members = (each for each in threading.enumerate() if each.name.startswith(MEMBER_THREAD))
    for frame in compat.innermost_frames([threading.main_thread(), *members]):
        if frame.f_globals.get("__name__", "").startswith(_BLOCKING):
            return script_line(frame)
    return None


def break_connections() -> None:
    for group in compat.process_groups():
        if group.size() > 1 and "gloo" in dist.get_backend_config(group):
            with contextlib.suppress(RuntimeError):
                peer, inbox = (group.rank() + 1) % group.size(), torch.empty(1, device="cpu")
                group.recv([inbox], peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))
