"""Measures memory from outside the product."""

import contextlib
import gc

import torch
from torch.profiler import ProfilerActivity, profile

from tests.support import sim
from tests.support.ranks import DEVICE, PLATFORM


@contextlib.contextmanager
def allocator_peak(found):
    """Appends the most bytes that torch's allocator held. On the CPU, only new ones count."""
    gc.collect()
    if DEVICE == "cuda":
        torch.cuda.reset_peak_memory_stats()
        yield
        found.append(torch.cuda.max_memory_allocated())
        return
    if PLATFORM == "sim":
        # torch's profiler would also count the simulator's own copies of each collective's tensors.
        before = sim.gpu.memory_allocated()
        sim.gpu.reset_peak_memory_stats()
        yield
        found.append(sim.gpu.max_memory_allocated() - before)
        return
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recorded:
        yield
    events = [e for e in recorded.profiler.kineto_results.events() if e.name() == "[memory]"]
    live = peak = 0
    for event in sorted(events, key=lambda each: each.start_ns()):
        live += event.nbytes()
        peak = max(peak, live)
    found.append(peak)
