"""Ops on tensors of several meshes, which DTensor refuses. Clipping by the global norm has them."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from fsdpc.runtime import compat
from fsdpc.runtime.tensors import exchange
from fsdpc.runtime.tensors.recipes import Call


def are_mixed(tensors: list[Tensor]) -> bool:
    if len(tensors) < 2:
        return False
    meshes = (each.device_mesh for each in tensors if isinstance(each, DTensor))
    first = next(meshes, None)
    return any(mesh is not first and mesh != first for mesh in meshes)


def _places(tensors: list[DTensor]) -> list[list[int]]:
    """The indices of tensors that are placed alike."""
    places: dict[object, list[int]] = {}
    for index, each in enumerate(tensors):
        places.setdefault((each.device_mesh, each.placements), []).append(index)
    return list(places.values())


def split_foreach(call: Call) -> list[tuple[list[int], Call]]:
    """One call for each mesh, and the indices that it takes of each list."""
    func, args, kwargs = call

    def part(value: Any, indices: list[int]) -> Any:
        if isinstance(value, (list, tuple)):
            return [value[index] for index in indices]
        return scalar_for(value, args[0][indices[0]])

    return [
        (indices, (func, tuple(part(each, indices) for each in args), kwargs))
        for indices in _places(args[0])
    ]


def scalar_for(value: Any, target: Tensor) -> Any:
    """A constant scalar from another mesh becomes a plain one, which any mesh takes."""
    is_scalar = isinstance(value, DTensor) and not value.dim() and not value.requires_grad
    return exchange.whole_of(value) if is_scalar and are_mixed([target, value]) else value


def stack(tensors: list[DTensor]) -> DTensor:
    """Stacks scalars, with one collective per mesh. The result is replicated on the largest."""
    places = _places(tensors)
    stacks: list[Any] = [torch.stack([tensors[index] for index in each]) for each in places]
    order = torch.tensor([index for each in places for index in each]).argsort()
    whole = torch.cat([compat.arrived(exchange.whole_of(each)) for each in stacks])
    widest = max(tensors, key=lambda each: each.device_mesh.size())
    return exchange.replicated(whole[order.to(whole.device)], widest)
