"""Finds the data-parallel mesh of a job that transformers or Accelerate has laid out."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy
from torch.distributed.tensor import DTensor

from fsdpc.integrations import internals
from fsdpc.pretrained import shards
from fsdpc.runtime import compat
from fsdpc.runtime.model.units import slots_of
from fsdpc.runtime.tensors.pieces import part_of
from fsdpc.runtime.tensors.unread import READER

_DATA_AXES = ("dp_replicate", "fsdp", "efsdp")  # of transformers' meshes
_REFUSED = {"cp_size": "context", "sp_size": "sequence", "pp_size": "pipeline"}


def check_layout(layout: Any) -> None:
    """`layout` is Accelerate's ParallelismConfig, or transformers' DistributedConfig, or None."""
    for name, kind in _REFUSED.items():
        if (size := getattr(layout, name, None) or 1) > 1:
            raise ValueError(
                f"This job has {name}={size}, and fsdpc does not combine with {kind} parallelism. "
                f"Remove {name}, and give its ranks to data parallelism."
            )


def ranks_with_one_batch(layout: Any) -> int:
    return getattr(layout, "tp_size", None) or 1


def _laid_out(model: nn.Module) -> Any:
    """The model itself, or the one inside its adapters, if it has a DistributedConfig."""
    return next((each for each in model.modules() if internals.meshes_of(each)), None)


def data_mesh(model: nn.Module, layout: Any, device_type: str) -> DeviceMesh | None:
    """None where that is simply all ranks."""
    if (inner := _laid_out(model)) is not None:
        check_layout(config := inner.config.distributed_config)
        axes = _DATA_AXES[getattr(config, "dp_replicate_size", 1) == 1 : 2]
        return internals.meshes_of(inner).get_mesh(axes)
    if layout is None or layout.dp_shard_size == layout.tp_size == 1:
        return None
    replicas, size = layout.dp_replicate_size, layout.dp_shard_size
    for param in model.parameters():
        if isinstance(param, DTensor):  # the script has split it, on Accelerate's mesh
            if layout.dp_dim_names:
                return layout.device_mesh[tuple(layout.dp_dim_names)]
            break
    # With no axis to shard along, the replicas are one.
    shape = (replicas, size) if size > 1 else (1, replicas)
    names = ("dp_replicate", "dp_shard", "tp")
    mesh = init_device_mesh(device_type, (*shape, layout.tp_size), mesh_dim_names=names)
    return mesh[names[shape[0] == 1 : 2]]


def take_from_fsdp2(model: nn.Module) -> dict[str, Any]:
    """Undoes the FSDP2 that transformers applies as it loads. Returns its settings, as options.

    Each parameter goes to `meta`, and reads the old shards when it is sharded again. So only one
    is ever whole.
    """
    inner = _laid_out(model)
    if inner is None or not any(map(_is_sharded, inner.parameters())):
        return {}
    for module in inner.modules():
        getattr(module, "reshard", lambda: None)()
    for module in inner.modules():
        compat.remove_fsdp2(module)
    internals.forget_fsdp2(inner)
    meshes, twins = internals.meshes_of(inner), dict[int, Tensor]()
    for table, name in list(slots_of(list(inner.modules()))):
        if id(old := table[name]) not in twins and _is_sharded(old):
            twins[id(old)] = _on_meta(old, meshes)
        table[name] = twins.get(id(old), old)
    config, options = inner.config.distributed_config, dict[str, Any]()
    if config.fsdp_cpu_offload:
        options["offload_policy"] = CPUOffloadPolicy()
    if config.fsdp_mixed_precision:
        options["mp_policy"] = MixedPrecisionPolicy(torch.bfloat16, reduce_dtype=torch.float32)
    return options


def _is_sharded(param: Tensor) -> bool:
    names = param.device_mesh.mesh_dim_names if isinstance(param, DTensor) else None
    return any(name in _DATA_AXES for name in names or ())


def _on_meta(old: Any, meshes: Any) -> Tensor:
    axes = zip(old.device_mesh.mesh_dim_names, old.placements, strict=True)
    kept = {name: placement for name, placement in axes if name not in _DATA_AXES}
    twin = torch.empty(old.shape, dtype=old.dtype, device="meta")
    if kept:
        mesh, placements = meshes.get_mesh(tuple(kept)), list(kept.values())
        twin = compat.make_dtensor(part_of(twin, mesh, placements), mesh, placements, old.shape)
    twin = nn.Parameter(twin, old.requires_grad)
    vars(twin)[READER] = functools.partial(_copy, old.detach())
    return twin


def _copy(source: Any, target: Tensor) -> None:
    shards.put(target, source.to(source.device_mesh.device_type).full_tensor())
