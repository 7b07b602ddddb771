"""Switches CUDA's allocator to expandable segments, once split blocks threaten a job.

A small gradient in a large block keeps all of that block from the next large tensor, and emptying
the cache cannot free it. So a job whose tensors fit can still run out of memory. The switch is not
made at the start, because such segments are harder to share with an inference engine's process.
"""

from __future__ import annotations

import functools

import torch

from fsdpc.runtime import compat


class Fragmentation:
    def __init__(self, device: torch.device) -> None:
        self.device, self.is_watched, self.is_due = device, device.type == "cuda", False

    @functools.cached_property
    def capacity(self) -> float:
        total = torch.cuda.mem_get_info(self.device)[1]
        return total * torch.cuda.get_per_process_memory_fraction(self.device)

    def measure(self) -> None:
        """Called when a step's gradients are complete, and so pin the most."""
        if self.is_watched:
            stats = torch.cuda.memory_stats_as_nested_dict(self.device)
            spare = self.capacity - stats["allocated_bytes"]["all"]["peak"]
            self.is_due = 2 * stats["inactive_split_bytes"]["all"]["current"] > spare

    def relieve(self) -> None:
        """Called before a forward, when the gradients are gone and their blocks can be freed."""
        if self.is_due:
            self.is_due = self.is_watched = False
            compat.expand_segments()
            torch.cuda.empty_cache()
