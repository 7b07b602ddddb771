"""Makes FSDP2's column in a second process, while this one traces fsdpc's.

Its policy is not known until this one's trace ends, so it is guessed. A wrong guess costs time.
"""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import sys
from collections.abc import Iterator
from dataclasses import replace
from multiprocessing.connection import Connection

import torch

from fsdpc.compiler.offline.job import AUTO, POLICIES, Job
from fsdpc.compiler.offline.planning.fsdp2 import Started, fsdp2_of
from fsdpc.compiler.offline.planning.outcome import Outcome
from fsdpc.compiler.offline.planning.planner import Planner

# Roughly what each policy keeps of all products' inputs and results, in a Llama or a Qwen.
_KEPT = {"none": 0.9, "selective": 0.37}


@contextlib.contextmanager
def fsdp2_ahead(planner: Planner, job: Job) -> Iterator[Started]:
    """A `module:function` is left out, since its code may not bear a fork."""
    is_worth = job.checkpointing == AUTO and planner.source.is_config
    if not is_worth or sys.platform != "linux" or len(os.sched_getaffinity(0)) < 2:
        yield {}
        return
    policy, context = _likely_policy(planner, job), multiprocessing.get_context("fork")
    ours, theirs = context.Pipe(duplex=False)
    column = replace(job, checkpointing=policy)
    child = context.Process(target=_send, args=(planner, column, theirs), daemon=True)

    def wait() -> Outcome | None:
        with contextlib.suppress(EOFError):  # it failed, and this process will find out why
            return ours.recv()
        return None

    with ours, contextlib.ExitStack() as stack:
        # Without a child, the pipe is at its end. A daemon may have none.
        with theirs, contextlib.suppress(OSError, AssertionError):
            child.start()
            stack.callback(child.join)
            stack.callback(child.kill)
        yield {policy: wait}


def _send(planner: Planner, job: Job, pipe: Connection) -> None:
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
    with contextlib.suppress(Exception, KeyboardInterrupt):
        pipe.send(fsdp2_of(planner, job))


def _likely_policy(planner: Planner, job: Job) -> str:
    example = planner.source.prepare(job.batch, job.seq)
    params, size = list(example.model.parameters()), getattr(torch, job.param_dtype).itemsize
    each = size if job.lora else 12 + 4 * (job.microbatches > 1)  # as forward ends, with AdamW
    state = each * sum(param.numel() for param in params) // job.span * (not job.offload)
    widths = sum(sum(param.shape) for param in params if param.ndim == 2) // job.tensor_parallel
    room = (planner.limit(job) - state) / (example.tokens * widths * size or 1)
    return next((policy for policy, share in _KEPT.items() if share <= room), POLICIES[-1])
