"""Replaces a model's parameters by shards of rank 0's, one tensor at a time."""

from __future__ import annotations

import functools
import hashlib
import re
import weakref
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from fsdpc.runtime import compat
from fsdpc.runtime.comm.channel import Ranks, if_equal
from fsdpc.runtime.comm.communicator import Peers
from fsdpc.runtime.comm.errors import RanksDisagree
from fsdpc.runtime.comm.memory.bits import as_bytes
from fsdpc.runtime.execution.coordinator import Coordinator
from fsdpc.runtime.model import parameter
from fsdpc.runtime.model.sharding.cuts import Cut
from fsdpc.runtime.model.sharding.layouts import Layouts
from fsdpc.runtime.model.state import ModelState
from fsdpc.runtime.model.units import slots_of
from fsdpc.runtime.params.group import Group
from fsdpc.runtime.params.hooked_weight import HookedWeight
from fsdpc.runtime.params.layouts.four_bit import (
    FourBitLayout,
    is_four_bit,
    prepare_module,
    scales_of,
)
from fsdpc.runtime.params.layouts.hooked import HookedLayout
from fsdpc.runtime.params.meshes import MeshComms
from fsdpc.runtime.params.weight import Slot, Weight
from fsdpc.runtime.tensors.owners import weight_of
from fsdpc.runtime.tensors.unread import READER, Reader, Unread


def check_same_on_all_ranks(
    coordinator: Coordinator[Any], model: nn.Module, settings: dict[str, Any]
) -> None:
    tensors = [*model.named_parameters(), *model.named_buffers()]
    layout = {
        name: f"{list(t.shape)} {t.dtype}{' on meta' * t.is_meta}{' trainable' * t.requires_grad}"
        + (f" {t.placements}" if type(t) is DTensor else "")
        for name, t in tensors
    }
    digest = hashlib.sha256(repr(layout).encode()).hexdigest()
    subject = {"what": "sharding a model", "models_so_far": coordinator.models_made, **settings}
    if coordinator.share(subject, digest, if_equal) is not None:
        return
    layouts = coordinator.peers.channel.tally(layout)
    for name in dict.fromkeys(name for each, _ in layouts for name in each):
        ranks: dict[str, list[Ranks]] = {}
        for each, who in layouts:
            ranks.setdefault(each.get(name, "missing"), []).append(who)
        if len(ranks) > 1:
            found = ", but ".join(
                f"{what} on {functools.reduce(Ranks.merge, who)}" for what, who in ranks.items()
            )
            raise RanksDisagree(f"The ranks built different models: {name} is {found}.")
    raise RanksDisagree("The ranks built models whose parameters are in a different order.")


def shard_parameters(
    model_state: ModelState, group: Group, cuts: dict[Tensor, Cut]
) -> list[weakref.ref[Tensor]]:
    """Shards the parameters in `cuts`, empties it, and returns weak references to the old ones."""
    slots: dict[int, list[Slot]] = {}
    for table, name in slots_of(list(model_state.model.modules())):
        slots.setdefault(id(table[name]), []).append((table, name))
    # A batch norm's kernel takes its weights in the dtype of its running statistics.
    with_statistics = {
        id(compat.parameter_table(module))
        for module in model_state.model.modules()
        if compat.buffer_table(module).get("running_mean") is not None
    }
    strict = _kept_in_fp32(model_state.model, group.policy.param_dtype)
    modules = {id(compat.parameter_table(each)): each for each in model_state.model.modules()}
    replaced, layouts = [], Layouts(group, model_state.peers)
    chosen = list(cuts.items())[::-1]
    cuts.clear()
    unread = _unread_everywhere(model_state.coordinator, [old for old, _ in chosen])
    while chosen:
        old, cut = chosen.pop()
        if isinstance(old, Unread) and len(chosen) in unread:
            old.leave_reader()
        read = vars(old).pop(READER, None)
        is_cast = id((places := slots.pop(id(old)))[0][0]) not in with_statistics
        is_cast &= id(old) not in strict
        layout, module = layouts.layout(cut, old), modules[id(places[0][0])]
        kind = HookedWeight if isinstance(layout, HookedLayout) else Weight
        weight = kind(layout, places, group, layouts.comms(cut), is_cast and not is_four_bit(old))
        if isinstance(weight, HookedWeight):
            weight.module = module
        for table, _ in places if is_four_bit(old) else ():
            prepare_module(modules[id(table)], old)
        model_state.add_weight(weight, _shard(old, weight, model_state.peers, read))
        model_state.aliases.watch(weight, "early", old, None)
        compat.copy_gradient_hooks(old, weight.param)
        own = vars(compat.local(weight.param))  # such as a subclass's inner tensors
        vars(weight.param).update(item for item in vars(old).items() if item[0] not in own)
        parameter.retire(old, weight.param)
        replaced.append(weakref.ref(old))
    model_state.aliases.release(list(model_state.aliases.held))
    for places in slots.values():
        param = parameter.successor(places[0][0][places[0][1]])
        known = weight_of(param)
        for table, name in places:
            if known is None:
                model_state.ignored.add((id(table), name))
            elif not any(table is t and name == n for t, n in known.slots):
                # It is tied to a weight that an earlier call has sharded.
                table[name] = param
                known.slots.append((table, name))
    return replaced


def _unread_everywhere(coordinator: Coordinator[Any], params: Sequence[Tensor]) -> set[int]:
    """Their places. Any other is read whole, since the first rank's values count for all."""
    own = [at for at, each in enumerate(params) if isinstance(each, Unread) and each.is_unread()]
    found = set(coordinator.share("sharding a model", own, lambda a, b: sorted({*a} & {*b})))
    for at, each in enumerate(params):
        if isinstance(each, Unread) and at not in found:
            each.read_whole()
    return found


def _kept_in_fp32(model: nn.Module, dtype: torch.dtype | None) -> set[int]:
    """The ids of the parameters that a transformers model says must never be rounded."""
    return {
        id(param)
        for module in model.modules()
        for pattern in compat.fp32_names(module, dtype)
        for name, param in module.named_parameters()
        if re.search(pattern.replace("*", ".*"), name)
    }


def _shard(old: Tensor, weight: Weight, peers: Peers, read: Reader | None) -> DTensor:
    values = compat.arrived(compat.local(old)) if isinstance(old, DTensor) else old
    layout, home = weight.layout, values.device if values.is_meta else weight.home
    if isinstance(layout, FourBitLayout):
        (state := vars(old)["quant_state"]).to(peers.device)
        _fill_from_first_rank(scales_of(state), weight.comms, peers)
    if isinstance(layout, HookedLayout):
        _fill_from_first_rank(compat.plain_parts(values), weight.comms, peers)
        with compat.as_subclass_code():
            shard = layout.own_copy(values.detach()).to(home)
    elif read is not None:
        shard = torch.empty(layout.cut(values.detach()).shape, dtype=old.dtype, device=weight.home)
        read(layout.wrap(shard))
    else:
        part = layout.cut(_from_first_rank(values, weight.comms, peers))
        shard = part.to(home, memory_format=torch.contiguous_format, copy=True)
    param = layout.wrap(shard)
    compat.pose_as_parameter(param).requires_grad_(old.requires_grad)
    return param


def move_buffers(
    model: nn.Module, comms: MeshComms, peers: Peers, done: Sequence[nn.Module]
) -> None:
    moved: dict[Tensor, Tensor] = {b: b for each in done for b in each.buffers()}
    for module in model.modules():
        table = compat.buffer_table(module)
        for name, buffer in table.items():
            if buffer is not None and not isinstance(buffer, DTensor):
                if buffer not in moved:
                    moved[buffer] = _from_first_rank(buffer, comms, peers)
                table[name] = moved[buffer]


def _fill_from_first_rank(tensors: Sequence[Tensor], comms: MeshComms, peers: Peers) -> None:
    for tensor in tensors:
        tensor.data.copy_(_from_first_rank(tensor, comms, peers))


def _from_first_rank(tensor: Tensor, comms: MeshComms, peers: Peers) -> Tensor:
    """Broadcasts `tensor` from the first rank of the data-parallel mesh.

    Ranks outside that mesh may hold other parts of the model.
    """
    if tensor.is_meta:
        return tensor.detach()
    tensor = tensor.detach().to(peers.device)
    if tensor.numel() and not tensor.is_sparse and not peers.alone:
        tensor = tensor.contiguous()
        for comm in filter(None, (comms.comm, comms.replica_comm)):
            dist.broadcast(as_bytes(tensor), group=comm.transport.group, group_src=0)
    return tensor
