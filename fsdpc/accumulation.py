"""Gradient accumulation as one compiled loop over any number of microbatches."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torch import Tensor, nn

from fsdpc.runtime.accumulate import accumulate
from fsdpc.runtime.engine import sharded_engine
from fsdpc.runtime.nested import map_tensors, tensors_in

Weights = Iterable[Any] | Callable[[Any], Any] | None


def forward_backward(model: nn.Module, loss_fn: Callable[[Any, Any], Tensor]) -> Step:
    return Step(model, loss_fn)


class Step:
    def __init__(self, model: nn.Module, loss_fn: Callable[[Any, Any], Tensor]) -> None:
        self._engine = sharded_engine(model, "fsdpc.forward_backward")
        self._model, self._loss_fn = model, loss_fn

    def __call__(self, microbatches: Any, weights: Weights = None) -> Tensor:
        batches = list(microbatches)
        return accumulate(
            self._engine,
            "an accumulation step",
            lambda b: self._loss_fn(self._model, b),
            batches,
            [1.0] * len(batches),
        )
