"""Brings reduced gradients to `.grad`, for exactly the weights that some rank used."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, cast

import torch
from torch.distributed.tensor import DTensor

from fsdpc.runtime import private
from fsdpc.runtime.link import Reduce
from fsdpc.runtime.weight import Weight


class _HeldGradient(DTensor):
    """A `.grad` that still lacks what `no_sync` keeps local. It can be zeroed, but not scaled."""

    __slots__ = ()
    zeroed: bool

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = getattr(func, "__name__", "").removeprefix("_foreach_")
        targets = [each for each in private.tree_leaves(args[:1]) if isinstance(each, cls)]
        in_place = name in ("__imul__", "__itruediv__") or (name[-1:] == "_" and name[-2:] != "__")
        if name == "zero_":
            for target in targets:
                target.zeroed = True
        elif in_place and name not in _HARMLESS and not all(each.zeroed for each in targets):
            raise RuntimeError(
                f"{name} would change gradients that no_sync() has not reduced yet. "
                "Run the last forward and backward outside no_sync() first."
            )
        with private.no_torch_function():
            return func(*args, **(kwargs or {}))


_HARMLESS = ("add_", "sub_", "detach_", "requires_grad_")


class Gradients:
    def __init__(self) -> None:
        self.used: dict[Weight, None] = {}  # by this rank, since the last delivery
        self.arrived: dict[Weight, None] = {}
        self.held: dict[Weight, _HeldGradient] = {}  # under `no_sync`, by any rank
        self.syncing = False  # this backward is not under `no_sync`
        self.selective = False  # it is `autograd.grad`, or `backward(inputs=...)`

    def receive(self, reduce: Reduce) -> None:
        with private.no_torch_function(), torch.no_grad():
            reduce.finish(into_grad=not self.selective)
        self.arrived.update(dict.fromkeys(reduce.bucket))
        self.syncing = True

    def hold(self, weights: Iterable[Weight]) -> None:
        """Gives each a `.grad`, as DDP would, through which a later `zero_grad` shows."""
        with private.no_torch_function():
            for weight in weights:
                if weight not in self.held:
                    if weight.param.grad is None:
                        zeros = torch.zeros_like(private.local(weight.param))
                        weight.param.grad = private.dtensor_like(zeros, weight.param)
                    grad = self.held[weight] = cast(_HeldGradient, weight.param.grad)
                    grad.__class__, grad.zeroed = _HeldGradient, False

    def forget_zeroed(self) -> None:
        with private.no_torch_function():
            self.forget([w for w, g in self.held.items() if g.zeroed or w.param.grad is not g])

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
        self.forget([*self.used, *self.arrived, *self.held])
        for param, reduced in hooked:
            torch.autograd.backward([param], [reduced])

    def forget(self, weights: Iterable[Weight]) -> None:
        for weight in weights:
            weight.forget_gradients()
            self.used.pop(weight, None)
            self.arrived.pop(weight, None)
            if (grad := self.held.pop(weight, None)) is not None:
                cast(Any, grad).__class__ = DTensor
