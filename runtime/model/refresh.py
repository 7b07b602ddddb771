"""Notices what the script did to a model between calls: freezing, casting, loading, adding."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from fsdpc.runtime import compat
from fsdpc.runtime.model import parameter
from fsdpc.runtime.model.units import slots_of
from fsdpc.runtime.params import exposed
from fsdpc.runtime.params.group import Group
from fsdpc.runtime.params.param_set import ParamSet
from fsdpc.runtime.params.weight import Weight
from fsdpc.runtime.tensors.owners import Owner

_ADDED_LATE = (
    "The parameter {} was added or replaced after the model was sharded, so the ranks would train "
    "it apart. Finish building the model (adapters, resized embeddings, ties) before you shard it. "
    "torch.func.functional_call cannot swap in whole tensors either."
)
_TIE_CUT = (
    "The parameter {0} was tied to {1} when the model was sharded, and one of them was replaced, "
    "as load_state_dict(assign=True) does. Tie them again before you build the optimizer, with "
    "model.tie_weights() or model.{0} = model.{1}. To train them apart, untie them before sharding."
)


def refresh_weights(params: ParamSet, group: Group, owner: Owner) -> None:
    """Updates the group's weights for parameters that were replaced, cast, frozen or written to.

    The caller has turned `__torch_function__` off.
    """
    for weight in params.groups[group]:
        if weight.copy is not None:
            exposed.hide(weight.copy)
        table, name = weight.slots[0]
        param: Any = table.get(name)
        # `Module.to` keeps the object, and swaps in another tensor's class and attributes.
        if param is not weight.param or not parameter.is_adopted(param):
            if not isinstance(param, DTensor) or param.shape != weight.layout.param_shape:
                raise RuntimeError(_ADDED_LATE.format(weight.name))
            parameter.adopt(param, weight, owner)
            params.reshard(group)
            params.copies.drop([weight])
            pin(weight)
        elif param.requires_grad != weight.trainable or param.dtype != weight.dtype:
            weight.bind(param)
        if weight.copy is not None and weight.copy.is_pinned and not weight.copy.is_current():
            params.reshard(group)


def check_devices(weights: Sequence[Weight]) -> None:
    for weight in weights:
        if (device := compat.local(weight.param).device) != weight.home:
            raise RuntimeError(
                f"The parameter {weight.name} is on {device}, but its shard belongs on "
                f"{weight.home}. Move the model back with .to(). From 'meta', call "
                "fsdpc.load_pretrained, or .to_empty() and then initialise it."
            )


def pin(weight: Weight) -> None:
    shard = compat.local(weight.param)
    if weight.group.pins and shard.is_cpu:
        with torch.inference_mode(False):
            for part in compat.plain_parts(shard):
                part.data = weight.comm.platform.pin(part)


def check_nothing_added(
    model: nn.Module, weights: Sequence[Weight], ignored: Collection[tuple[int, str]]
) -> None:
    known = {(id(table), name): w for w in weights for table, name in w.slots}
    for path, module in model.named_modules():
        for table, name in slots_of([module]):
            if (id(table), name) in ignored:
                continue
            weight = known.get((id(table), name))
            full_name = f"{path}.{name}".lstrip(".")
            if weight is None:
                raise RuntimeError(_ADDED_LATE.format(full_name))
            # A tie that was cut would leave one end of it untrained.
            if table[name] is not weight.slots[0][0].get(weight.slots[0][1]):
                raise RuntimeError(_TIE_CUT.format(full_name, weight.name))
