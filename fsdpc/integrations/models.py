"""Shards the models of one job in place, with one set of options."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.distributed.tensor import DTensor

from fsdpc.compiler.backend import compile_in_place, shared_options
from fsdpc.integrations import parallel
from fsdpc.runtime import compat
from fsdpc.runtime.comm.startup import world
from fsdpc.runtime.model.assembly import inner_model_states, set_precision
from fsdpc.runtime.model.interceptor import model_state_for

OF_ONE_MODEL = ("layers", "dump")
_OTHER_DATA = (
    "The mesh {} has {} rank(s), but Accelerate gives different data to {}. Give a mesh of those "
    "ranks, or none. For tensor parallelism, give Accelerate a ParallelismConfig with its tp_size."
)


class Sharder:
    def __init__(
        self, options: dict[str, Any], device: torch.device, dtype: torch.dtype | None, layout: Any
    ) -> None:
        """`dtype` is that of the job's mixed precision, and `layout` its ParallelismConfig."""
        self.options, self.device, self.layout = options, device, layout
        self.upcasts = False  # what trains to float32, as Accelerate does for FSDP
        self.policy = dtype and MixedPrecisionPolicy(dtype, reduce_dtype=torch.float32)
        self.first: type | None = None
        self.shared: dict[str, Any] = {}  # the first model's options, which later models inherit

    def add_options(self, options: dict[str, Any]) -> None:
        """A script that `fsdpc run` has prepared may still give options of its own."""
        merged = options | self.options
        if merged != self.options | options or (self.first is not None and merged != self.options):
            raise ValueError(
                f"fsdpc.prepare was called before with options={self.options}, and now with "
                f"{options}. Call it once."
            )
        self.options = merged

    def shard(self, given: nn.Module, trains: bool = True) -> nn.Module:
        """Returns the model itself, also for `torch.compile`'s wrapper, which trainers mistreat."""
        model = compat.unwrap(given)
        if next(model.parameters(), None) is None:
            return given
        inner = inner_model_states(model)
        if any(each.is_compiled and each.model is not model for each in inner):
            raise ValueError(
                f"This {type(model).__name__} was built around a model that is sharded already, as "
                "with peft_config=. Call get_peft_model first, and torch.compile on its result."
            )
        options = dict(self.options)
        if self.first not in (None, type(model)):
            options = {name: each for name, each in options.items() if name not in OF_ONE_MODEL}
        if not inner:
            options = self.shared | parallel.take_from_fsdp2(model) | options
            if (own := parallel.data_mesh(model, self.layout, self.device.type)) is not None:
                options["mesh"] = self.options.get("mesh", own)
            if "mesh" not in options:
                options["mesh"] = world.mesh_of_all_ranks(self.device.type)
            for param in model.parameters() if self.upcasts and self.policy and trains else ():
                if param.requires_grad and type(param) is not DTensor:
                    param.data = param.data.float()
        distinct = dist.get_world_size() // parallel.ranks_with_one_batch(self.layout)
        meshes = [(mesh, mesh.size())] if (mesh := options.get("mesh")) is not None else []
        groups = (group for each in inner for group in each.params.groups)
        meshes += [(group.mesh, comms.divisor) for group in groups for comms in group.meshes]
        for mesh, size in meshes:
            if size != distinct:
                raise ValueError(_OTHER_DATA.format(mesh, size, distinct))
        compile_in_place(model, options)
        state = model_state_for(model)
        assert state is not None
        state.params.serves_lone_ranks = True
        if self.policy and "mp_policy" not in options:
            set_precision(state, self.policy)
        if self.first is None:
            self.first, self.shared = type(model), shared_options(state)
        return model
