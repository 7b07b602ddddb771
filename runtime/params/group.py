"""The settings that the script gave to weights that were sharded together."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy

from fsdpc.runtime.params.meshes import MeshComms

# Attributes for the IR, as pairs so that they can key a plan.
Constraints = tuple[tuple[str, Any], ...]


Settings = tuple[tuple[str, Constraints], ...]  # by group, for those that have any


def with_retained(new: Settings, old: Settings) -> Settings:
    """The settings `new`, with each group's `retained` flag taken from `old`."""
    groups = {name: {k: v for k, v in items if k != "retained"} for name, items in new}
    for name, items in old:
        if "retained" in dict(items):
            groups.setdefault(name, {})["retained"] = True
    return tuple(
        sorted((name, tuple(sorted(each.items()))) for name, each in groups.items() if each)
    )


@dataclass(eq=False)
class Group:
    """One `fully_shard` call's weights, or all that `torch.compile` sharded by itself."""

    mesh: DeviceMesh
    policy: MixedPrecisionPolicy
    offload_policy: OffloadPolicy
    by_hand: bool = False
    reshard_after_forward: bool | int | None = None
    name: str = ""
    is_spilled: bool = False  # fsdpc has offloaded it, because the shards would not fit

    meshes: list[MeshComms] = field(default_factory=list)  # its own first

    sync: bool = True
    all_reduce: bool = True
    reshard_after_backward: bool = True
    unshard_in_backward: bool = True
    zeros_for_unused: bool = False
    divide_factor: float | None = None
    most_in_flight: int | None = None
    forward_prefetch: list[Group] = field(default_factory=list)
    backward_prefetch: list[Group] = field(default_factory=list)
    hook: Callable[[Tensor], None] | None = None
    hook_stream: torch.cuda.Stream | None = None

    @property
    def offloads(self) -> bool:
        return isinstance(self.offload_policy, CPUOffloadPolicy)

    @property
    def pins(self) -> bool:
        return self.offloads and getattr(self.offload_policy, "pin_memory", False)

    def constraints(self, retained: bool) -> Constraints:
        """What the planner must honour. Whatever is absent is the planner's to choose."""
        reshard = self.reshard_after_forward
        settings = {
            "keep": None if reshard is None else reshard is False,
            "reshard_to": None if isinstance(reshard, bool) else reshard,
            "sync": self.sync and None,
            "all_reduce": self.all_reduce and None,
            "retain": not self.reshard_after_backward or None,
            "retained": retained or None,
            "most_in_flight": self.most_in_flight,
            "forward_prefetch": tuple(group.name for group in self.forward_prefetch) or None,
            "backward_prefetch": tuple(group.name for group in self.backward_prefetch) or None,
        }
        return tuple(sorted(item for item in settings.items() if item[1] is not None))

    def run_hook(self, output: Tensor) -> None:
        if self.hook is None:
            return
        if self.hook_stream is None:
            self.hook(output)
        else:
            platform = self.meshes[0].comm.platform
            platform.run_on(self.hook_stream, functools.partial(self.hook, output))
