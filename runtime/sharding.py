"""Replaces a model's parameters by shards of rank 0's, one tensor at a time."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Replicate, Shard

from fsdpc.runtime import optimizers, parameter, private
from fsdpc.runtime.coordinator import Coordinator
from fsdpc.runtime.errors import RanksDisagree
from fsdpc.runtime.layers import Cut
from fsdpc.runtime.meeting import OPEN, name_ranks
from fsdpc.runtime.weight import Slot, Weight

if TYPE_CHECKING:
    from fsdpc.runtime.engine import Engine


def slots_of(modules: Sequence[nn.Module]) -> Iterator[Slot]:
    for module in modules:
        table = private.parameter_table(module)
        yield from ((table, name) for name, param in table.items() if param is not None)


def check_shardable(model: nn.Module) -> None:
    """Runs before anything is changed."""
    for name, param in model.named_parameters():
        if isinstance(param, (parameter.ShardedTensor, parameter.ReplacedParameter)):
            problem = "is already sharded by fsdpc. Compile a model once, and at its root"
        elif isinstance(param, DTensor):
            problem = "is already a DTensor. Give fsdpc the model before any other sharding"
        elif isinstance(param, nn.UninitializedParameter):
            problem = "belongs to a lazy module. Run one forward first, to give it a shape"
        elif type(param) is not nn.Parameter:
            problem = (
                f"is a {type(param).__name__}, whose behaviour a shard would lose. "
                "Make it a plain nn.Parameter, or a buffer if it is frozen"
            )
        elif param.layout != torch.strided or param.is_quantized:
            problem = "is not a dense tensor. Make it dense, or a buffer if it is frozen"
        else:
            continue
        raise ValueError(f"The parameter {name} {problem}.")


def check_same_on_all_ranks(
    coordinator: Coordinator, model: nn.Module, settings: dict[str, Any]
) -> None:
    tensors = [*model.named_parameters(), *model.named_buffers()]
    layout = {
        name: f"{list(t.shape)} {t.dtype}{' on meta' * t.is_meta}{' trainable' * t.requires_grad}"
        for name, t in tensors
    }
    digest = hashlib.sha256(repr(layout).encode()).hexdigest()
    digests = coordinator.meet(OPEN, {"what": "sharding a model", **settings}, digest)
    if digests is None or len(set(digests)) == 1:
        return
    layouts = coordinator.channel.exchange(layout)
    names = dict.fromkeys(name for each in layouts for name in each)
    for name in names:
        ranks: dict[str, list[int]] = {}
        for rank, each in enumerate(layouts):
            ranks.setdefault(each.get(name, "missing"), []).append(rank)
        if len(ranks) > 1:
            found = ", but ".join(f"{what} on {name_ranks(who)}" for what, who in ranks.items())
            raise RanksDisagree(f"The ranks built different models: {name} is {found}.")
    raise RanksDisagree("The ranks built models whose parameters are in a different order.")


def shard_model(engine: Engine, cuts: Sequence[Cut]) -> list[Weight]:
    coordinator, model = engine.coordinator, engine.model
    slots: dict[Tensor, list[Slot]] = {}
    for table, name in slots_of(list(model.modules())):
        slots.setdefault(table[name], []).append((table, name))
    layers: dict[Tensor, str] = {}
    for cut in cuts:
        for table, name in slots_of(cut.owners):
            layers.setdefault(table[name], cut.name or type(model).__name__)
    weights = []
    for name, old in list(model.named_parameters()):
        weight = Weight(name, layers[old], old.shape, slots[old], coordinator.link, engine.policy)
        register(weight, _shard(old, weight, engine), engine)
        weights.append(weight)
        private.copy_gradient_hooks(old, weight.param)
        vars(weight.param).update(vars(old))
        parameter.retire(old, weight.param)
    _move_buffers(model, coordinator)
    for optimizer in optimizers.find_live():
        optimizers.rebind(optimizer)
    return weights


def register(weight: Weight, param: DTensor, engine: Engine) -> None:
    coordinator = engine.coordinator
    weight.id, weight.model = coordinator.weights_made, engine.id
    coordinator.weights_made += 1
    coordinator.weights[weight.id] = weight
    with private.no_torch_function():
        parameter.adopt(param, weight, engine)
    for table, name in weight.slots:
        table[name] = param


def _shard(old: Tensor, weight: Weight, engine: Engine) -> DTensor:
    whole = _from_first_rank(old, engine.coordinator)
    shard = weight.own_part(whole).clone(memory_format=torch.contiguous_format)
    placements = [Shard(0) if old.dim() else Replicate()]
    param = private.make_dtensor(shard, engine.mesh, placements, old.shape)
    private.pose_as_parameter(param).requires_grad_(old.requires_grad)
    return param


def _move_buffers(model: nn.Module, coordinator: Coordinator) -> None:
    moved: dict[Tensor, Tensor] = {}
    for module in model.modules():
        table = private.buffer_table(module)
        for name, buffer in table.items():
            if buffer is not None:
                if buffer not in moved:
                    moved[buffer] = _from_first_rank(buffer, coordinator)
                table[name] = moved[buffer]


def _from_first_rank(tensor: Tensor, coordinator: Coordinator) -> Tensor:
    if tensor.is_meta:
        return tensor.detach()
    tensor = tensor.detach().to(coordinator.device)
    if tensor.numel() and not tensor.is_sparse and coordinator.channel.group is not None:
        tensor = tensor.contiguous()
        raw = tensor.view(-1).view(torch.uint8)
        dist.broadcast(raw, group=coordinator.group, group_src=0)
    return tensor
