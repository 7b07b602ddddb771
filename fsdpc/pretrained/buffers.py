"""Computes the buffers that no checkpoint holds, such as rotary frequencies."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from fsdpc.pretrained import internals
from fsdpc.pretrained.conversions import is_transformers
from fsdpc.pretrained.skeleton import Skeleton
from fsdpc.runtime import compat


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Random values that all ranks share, and that leave the script's generator as it was."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


def computed_buffers(model: nn.Module) -> list[tuple[Tensor, Tensor]]:
    """Each non-persistent buffer that transformers can initialise, with its value."""
    # Only a buffer that was really written ends the same from two different starts.
    pairs = zip(_initialised(model, 0), _initialised(model, 1), strict=True)
    return [
        (real, value)
        for (real, value), (_, again) in pairs
        if not value.is_meta and value.shape == real.shape and torch.equal(value, again)
    ]


def _initialised(model: nn.Module, start: int) -> list[tuple[Tensor, Tensor]]:
    skeleton = Skeleton(model, without_adapters=True)
    slots: list[tuple[Tensor, dict[str, Tensor], str]] = []

    def visit(module: nn.Module, owner: nn.Module | None) -> None:
        owner, before = module if is_transformers(module) else owner, len(slots)
        table = compat.buffer_table(module)
        for name in sorted(compat.transient_buffers(module)):
            # A module that two paths lead to has its buffers off meta at the second visit.
            if owner is not None and table.get(name) is not None and table[name].is_meta:
                slots.extend((real, table, name) for real in skeleton.destinations(table[name]))
                table[name] = torch.full_like(table[name], start, device="cpu")
        for child in module.children():
            visit(child, owner)
        # A module may initialise its descendants' buffers.
        if owner is not None and len(slots) > before:
            # It may read a weight, and these are on meta. The caller names what is then left.
            with contextlib.suppress(RuntimeError):
                internals.initialise(owner, module)

    with seeded(0), torch.device("cpu"):
        visit(skeleton.root, None)
    return [(real, table[name]) for real, table, name in slots]
