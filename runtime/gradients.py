"""Brings reduced gradients to `.grad`, for exactly the weights that some rank used."""

from __future__ import annotations

from collections.abc import Iterable

import torch

from fsdpc.runtime import private
from fsdpc.runtime.link import Reduce
from fsdpc.runtime.weight import Weight


class Gradients:
    def __init__(self) -> None:
        self.used: dict[Weight, None] = {}  # by this rank, since the last delivery
        self.arrived: dict[Weight, None] = {}
        self.syncing = False  # this backward is not under `no_sync`
        self.selective = False  # it is `autograd.grad`, or `backward(inputs=...)`

    def receive(self, reduce: Reduce) -> None:
        with private.no_torch_function(), torch.no_grad():
            reduce.finish(into_grad=not self.selective)
        self.arrived.update(dict.fromkeys(reduce.bucket))

    def unreduced(self) -> list[list[Weight]]:
        """Weights whose local gradient no collective has taken yet, by layer."""
        layers: dict[str, list[Weight]] = {}
        for weight in self.used:
            if weight.gradient is not None:
                layers.setdefault(weight.layer, []).append(weight)
        return [sorted(weights, key=lambda weight: weight.id) for weights in layers.values()]

    def used_flags(self) -> str:
        return f"{sum(1 << weight.id for weight in self.used):x}"

    def drop_unused(self, flags: int) -> None:
        for weight in self.arrived:
            if not flags >> weight.id & 1:
                weight.reduced = None

    def deliver(self) -> None:
        hooked = []
        with private.no_torch_function(), torch.no_grad():
            for weight in self.arrived:
                param, reduced = weight.param, weight.take_reduced()
                if reduced is None or self.selective or not param.requires_grad:
                    continue
                if private.has_gradient_hooks(param):
                    hooked.append((param, reduced))
                elif param.grad is None:
                    param.grad = reduced
                else:
                    private.local(param.grad).add_(private.local(reduced))
        self.forget([*self.used, *self.arrived])
        for param, reduced in hooked:
            torch.autograd.backward([param], [reduced])

    def forget(self, weights: Iterable[Weight]) -> None:
        for weight in weights:
            weight.forget_gradients()
            self.used.pop(weight, None)
            self.arrived.pop(weight, None)
