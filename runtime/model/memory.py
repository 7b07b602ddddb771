"""Measures the memory that stays allocated between steps, and what the device has to give."""

from __future__ import annotations

import gc
from collections.abc import Mapping
from typing import Any, Protocol

from torch import nn

from fsdpc.runtime.comm.platform import Platform
from fsdpc.runtime.model.optimizers.footprint import footprint
from fsdpc.runtime.params.weight import Weight
from fsdpc.runtime.profiling.trace import Resident


class Sharded(Protocol):
    model: nn.Module
    weights: list[Weight]


def measure(own: Sharded, models: Mapping[int, Any], platform: Platform, planned: int) -> Resident:
    """Measures the memory that stays allocated between the steps of `own`.

    `models` are all the models on the device. `planned` is the live bytes that a plan counts.
    """
    shards = _model_bytes(own)
    state, step, existing = footprint(own.weights)
    other = 0
    if len(models) > 1:
        gc.collect()  # a model that was dropped lingers in reference cycles
    for each in list(models.values()):
        if each is not own:
            trainable = [weight for weight in each.weights if weight.trainable]
            other += _model_bytes(each) + sum(weight.shard_bytes for weight in trainable)
            other += footprint(trainable, assume_one=False)[0]
    accounted = shards + existing + planned + sum(w.gradient_bytes() for w in own.weights)
    other = max(other, platform.allocated_bytes() - accounted)
    usable = platform.usable_bytes(accounted + other)
    return Resident(usable, shards, state, step, other, total=platform.total_bytes())


def _model_bytes(sharded: Sharded) -> int:
    buffers = sum(buffer.nbytes for buffer in sharded.model.buffers() if not buffer.is_sparse)
    return buffers + sum(weight.shard_bytes for weight in sharded.weights)
