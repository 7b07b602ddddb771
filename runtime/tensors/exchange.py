"""Moves values between whole tensors and DTensors, over the mesh's own process groups.

Unlike a gather of weights, no rank can request these collectives: all must come to them.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate

from fsdpc.runtime import compat
from fsdpc.runtime.comm.memory.bits import as_bytes, checksum
from fsdpc.runtime.tensors.owners import describe, meet, waiting
from fsdpc.runtime.tensors.pieces import part_of


def all_replicated(tensor: DTensor) -> list[Replicate]:
    return [Replicate()] * tensor.device_mesh.ndim


def has_terms(value: Any) -> bool:
    """True for a DTensor with a `Partial` placement: each rank has one term of a sum or norm."""
    return isinstance(value, DTensor) and any(each.is_partial() for each in value.placements)


def summed_placements(tensor: DTensor) -> list[Placement]:
    """Its placements once the ranks' terms are combined."""
    return [Replicate() if each.is_partial() else each for each in tensor.placements]


def completed(result: Any, sources: Sequence[Tensor]) -> Any:
    """Completes each sum or norm in an op's `result`, unless it has a graph.

    So no later use can take one rank's term for the number, and any rank may read it alone.
    """
    results = list(result) if isinstance(result, (list, tuple)) else [result]
    due = [at for at, each in enumerate(results) if has_terms(each) and not each.requires_grad]
    if not due:
        return result
    source = next(each for each in sources if isinstance(each, DTensor))
    alike: dict[object, list[int]] = {}
    for at in due:
        each = results[at]
        alike.setdefault((each.device_mesh, each.placements, each.shape, each.dtype), []).append(at)
    meet(source, "a sum or norm")
    with waiting(source):
        for places in alike.values():
            first = results[places[0]]
            for at, whole in zip(places, _sum_terms([results[at] for at in places]), strict=True):
                kept = summed_placements(first)
                results[at] = compat.make_dtensor(whole, first.device_mesh, kept, first.shape)
    return type(result)(results) if isinstance(result, (list, tuple)) else results[0]


def _sum_terms(tensors: list[DTensor]) -> Sequence[Tensor]:
    """The local tensors once their terms are combined. Scalars share one collective."""
    first = tensors[0]
    kept = summed_placements(first)
    if first.dim() or len(tensors) == 1:
        return [_combined(each, kept) for each in tensors]
    terms = torch.stack(list(map(compat.local, tensors)))
    stacked = compat.make_dtensor(terms, first.device_mesh, first.placements, terms.shape)
    return _combined(stacked, kept).unbind()


def _combined(tensor: DTensor, kept: Sequence[Placement]) -> Tensor:
    total = compat.arrived(compat.local(redistributed(tensor, kept)))
    ops = {getattr(each, "reduce_op", None) for each in tensor.placements}
    if ops.isdisjoint(("max", "min")) or not tensor.is_floating_point():
        return total
    # A backend's maximum drops a NaN that only some ranks have.
    sums = [Partial() if each.is_partial() else each for each in tensor.placements]
    flags = compat.local(tensor).isnan().float()
    count = _combined(compat.make_dtensor(flags, tensor.device_mesh, sums, tensor.shape), kept)
    return total.masked_fill(count > 0, torch.nan)


def _is_stranded(local: Tensor, mesh: DeviceMesh) -> bool:
    """True for an offloaded tensor that must travel on the device, as the mesh has only NCCL."""
    is_offloaded = local.is_cpu and mesh.device_type != "cpu"
    return is_offloaded and any(
        "cpu:" not in dist.get_backend_config(each) for each in mesh.get_all_groups()
    )


def _moved(tensor: DTensor, device: str) -> DTensor:
    """DTensor's own `to` would first combine the terms of a norm."""
    if tensor.requires_grad:
        return cast(DTensor, tensor.to(device))
    return compat.dtensor_like(compat.arrived(compat.local(tensor)).to(device), tensor)


def redistributed(tensor: DTensor, placements: Sequence[Placement]) -> DTensor:
    tensor, mesh = compat.with_readable_strides(tensor), tensor.device_mesh
    if _is_stranded(compat.local(tensor), mesh) and tuple(placements) != tensor.placements:
        return _moved(redistributed(_moved(tensor, mesh.device_type), placements), "cpu")
    return DTensor.redistribute(tensor, placements=placements)


def combine(terms: Tensor, like: DTensor, op: Any = dist.ReduceOp.SUM) -> None:
    """All-reduces `terms` in place, over the ranks that have different parts of `like`."""
    mesh = like.device_mesh
    sent = terms.to(mesh.device_type) if _is_stranded(terms, mesh) else terms
    with waiting(like):
        for axis, placement in enumerate(like.placements):
            if not placement.is_replicate():
                dist.all_reduce(sent, op, mesh.get_group(axis))
    if sent is not terms:
        terms.copy_(sent)


def replicated(whole: Tensor, like: DTensor) -> DTensor:
    """Presents `whole` as equal on all ranks, with no collective and no gradient."""
    whole = whole.detach().to(compat.local(like).device).contiguous()
    return compat.make_dtensor(whole, like.device_mesh, all_replicated(like), whole.shape)


def sharded_like(whole: Tensor, like: DTensor, device: torch.device | None = None) -> DTensor:
    """A copy of this rank's part of `whole`, with no collective."""
    part = part_of(whole.detach(), like.device_mesh, like.placements)
    part = part.to(device or compat.local(like).device)
    return compat.make_dtensor(part, like.device_mesh, like.placements, like.shape)


def gathered(tensor: DTensor) -> DTensor:
    with waiting(tensor):
        return redistributed(tensor, all_replicated(tensor))


def whole_of(tensor: DTensor) -> Tensor:
    return local_of(gathered(tensor))


def local_of(tensor: DTensor) -> Tensor:
    """Like `to_local`, but averages the gradient over the ranks that hold the same part.

    Each of them computes its own loss from it. DTensor would take this rank's gradient for all.
    """
    local = DTensor.to_local(tensor)
    groups = _replica_groups(tensor)
    if not (groups and local.requires_grad):
        return local
    return _MeanGradient.apply(local, tensor.device_mesh.device_type, groups)


class _MeanGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, local: Tensor, device: str, groups: list[dist.ProcessGroup]) -> Tensor:
        ctx.device, ctx.groups = device, groups
        return local.detach()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        mean = gradient.to(ctx.device, copy=True, memory_format=torch.contiguous_format)
        for group in ctx.groups:
            dist.all_reduce(mean.div_(group.size()), group=group)
        return mean.to(gradient.device), None, None


def _replica_groups(tensor: DTensor) -> list[dist.ProcessGroup]:
    mesh = tensor.device_mesh
    dims = [dim for dim, placement in enumerate(tensor.placements) if placement.is_replicate()]
    return [mesh.get_group(dim) for dim in dims if mesh.size(dim) > 1]


def match_replicas(tensor: DTensor) -> None:
    """Gives every rank that holds the same part the first one's values."""
    part = compat.local(tensor).detach()
    for group in _replica_groups(tensor) if part.numel() else ():
        sent = part.to(tensor.device_mesh.device_type).contiguous()
        with waiting(tensor):
            dist.broadcast(as_bytes(sent), group=group, group_src=0)
        part.copy_(sent)


def check_same_on_all_ranks(whole: Tensor, target: DTensor) -> None:
    """Raises if `whole` differs between the ranks.

    Each rank keeps only its own rows, so most of a rank-specific value would be lost.
    """
    mesh = target.device_mesh
    own = checksum(whole.clone() if whole.storage_offset() else whole)  # aligned as on all ranks
    extremes = torch.tensor([own, -own], device=mesh.device_type)
    with waiting(target):
        for dim in range(mesh.ndim):
            dist.all_reduce(extremes, dist.ReduceOp.MAX, mesh.get_group(dim))
    if extremes.tolist() != [own, -own]:
        raise RuntimeError(
            f"A plain tensor that differs between the ranks was written to {describe(target)}. "
            "Give every rank the same tensor. To add each rank's own gradient, return it from an "
            "autograd Function. To add noise, draw it with torch.randn_like(the sharded tensor)."
        )
