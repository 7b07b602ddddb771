"""Brings reduced gradients to `.grad`, for exactly the weights that some rank used."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import cast

import torch
from torch import Tensor

from fsdpc.runtime import compat
from fsdpc.runtime.comm.channel import each_field
from fsdpc.runtime.params.collectives import Reduce, Reduction
from fsdpc.runtime.params.weight import Weight

_HELD, _ZEROED = "lacks what no_sync() keeps local", "was zeroed since"
_SYNC_FIRST = (
    "First run the last forward and backward outside no_sync(), and with "
    "set_requires_gradient_sync(True). To discard the gradients, call zero_grad()."
)


def check_write(grad: Tensor, op: str, covers_all: bool) -> None:
    """A `.grad` that still lacks what `no_sync` keeps local can be zeroed, but not scaled."""
    if vars(grad).get("held") != _HELD or op in ("add_", "sub_"):
        return
    if op != "zero_" or not covers_all:
        raise RuntimeError(
            f"{op} would change gradients that no_sync() has not reduced yet. {_SYNC_FIRST}"
        )
    vars(grad)["held"] = _ZEROED


def check_read(grad: Tensor, op: str) -> None:
    if vars(grad).get("held") == _HELD:
        raise RuntimeError(
            f"{op} would read gradients that no_sync() has not reduced yet. {_SYNC_FIRST}"
        )


def _check_dense(weight: Weight, gradient: Tensor) -> None:
    if gradient.is_sparse:
        raise RuntimeError(
            f"{weight.name} got a sparse gradient, which fsdpc cannot shard. "
            "Build its module with sparse=False."
        )


# An offloaded bucket may have this many results on the host before the oldest is added up.
_MOST_COPIES_OUT = 2

merge_flags = each_field(lambda a, b: f"{int(a, 16) | int(b, 16):x}")


@dataclass
class ScopeState:
    """The gradient state of one outermost scope. It is reset when that scope ends."""

    due: dict[Weight, None] = field(default_factory=dict)  # to reduce before the scope closes
    touched: bool = False  # the scope computes gradients
    no_sync: bool = False
    selective: bool = False  # the backward is `autograd.grad`, or `backward(inputs=...)`
    postpones: bool = False  # another backward follows, so one reduction may stay in flight
    used_anywhere: int = 0  # a bitmask of weights' ids, once the ranks have merged their flags
    reduces_at_close: bool = False  # reductions that no program offers wait for the scope's end


class Gradients:
    def __init__(self) -> None:
        self.used: dict[Weight, None] = {}  # by this rank, since their last delivery
        self.arrived: dict[Weight, None] = {}
        self.pending: dict[Weight, None] = {}  # some rank keeps a local gradient for later
        self.held: dict[Weight, Tensor] = {}  # the `.grad` of weights not yet fully reduced
        self.scope = ScopeState()
        self.in_flight: Reduction | None = None
        self.copying_out: deque[Reduction] = deque()  # offloaded, and on their way to the host
        self.copies_out: Counter[Weight] = Counter()  # by the bucket's first weight

    def begin(self, model: int, sync: bool, is_last: bool) -> None:
        """A backward of this model starts."""
        self.scope.touched, self.scope.postpones = True, not is_last
        self.scope.no_sync |= not sync
        if sync:
            self.scope.due.update((w, None) for w in self.used if w.model == model and w.group.sync)

    def add(self, weights: Sequence[Weight], grads: Sequence[Tensor | None], sync: bool) -> None:
        self.scope.touched = True
        with compat.no_torch_function():
            for weight, gradient in zip(weights, grads, strict=True):
                is_used = gradient is not None or weight.group.zeros_for_unused
                if is_used and self.use(weight) and gradient is not None:
                    _check_dense(weight, gradient)
                    weight.gradient.add(gradient)
                if sync and weight.group.sync:
                    self.scope.due[weight] = None

    def use(self, weight: Weight) -> bool:
        """Marks `weight` as used if it requires a gradient, and returns whether it does.

        As in autograd, a weight that was frozen after its forward gets no gradient. The caller
        has turned `__torch_function__` off.
        """
        if trains := weight.param.requires_grad:
            self.used[weight], self.scope.touched = None, True
        return trains

    def receive(self, reduction: Reduction | None) -> None:
        earlier, self.in_flight = self.in_flight, None
        if self.scope.postpones and isinstance(reduction, Reduce) and reduction.is_last:
            self.in_flight, reduction = reduction, None
        for each in filter(None, (earlier, reduction)):
            self.scope.touched = True
            self.arrived.update(dict.fromkeys(each.bucket))
            if each.copied_out is None:
                self._finish(each)
                continue
            # Only the device waits now, so the host goes on launching kernels.
            each.wait()
            self.copying_out.append(each)
            self.copies_out[each.bucket[0]] += 1
            while self.copies_out[each.bucket[0]] > _MOST_COPIES_OUT:
                self._land_oldest()

    def _finish(self, reduction: Reduction) -> None:
        with compat.no_torch_function(), torch.no_grad():
            reduction.finish(into_grad=not self.scope.selective)

    def _land_oldest(self) -> None:
        self.copies_out[self.copying_out[0].bucket[0]] -= 1
        self._finish(self.copying_out.popleft())

    def unreduced(self) -> list[list[Weight]]:
        """Weights whose local gradient is due, and that no collective has taken, by layer."""
        for weight in self.used:
            weight.gradient.run_deferred()  # if this rank has left the program that deferred them
        layers: dict[str, list[Weight]] = {}
        for weight in self.scope.due:
            if weight.gradient.local is not None:
                layers.setdefault(weight.layer, []).append(weight)
        return [sorted(weights, key=lambda weight: weight.id) for weights in layers.values()]

    def flags(self) -> list[str]:
        """Two hex bitmasks by weight id: the weights that this rank used, and those of them whose
        local gradient it has not sent.
        """
        unsent = [weight for weight in self.used if weight.gradient.local is not None]
        return [f"{sum(1 << weight.id for weight in each):x}" for each in (self.used, unsent)]

    def partial(self) -> list[Weight]:
        """The weights whose gradients are reduce-scattered, and await HSDP's all-reduce."""
        found = [w for w in self.arrived if w.gradient.partial is not None and w.group.all_reduce]
        return sorted(found, key=lambda weight: weight.id)

    def complete(self, flags: Sequence[str], everyone: Iterable[Weight]) -> list[Weight]:
        """Takes all ranks' merged `flags`, and drops the reduced gradients of unused weights.
        Returns the weights whose reduction is complete.
        """
        used, unsent = (int(each, 16) for each in flags)
        self.scope.used_anywhere = used
        while self.copying_out:
            self._land_oldest()
        self.copies_out.clear()
        self.pending = {w: None for w in everyone if unsent >> w.id & 1} if unsent else {}
        for weight in self.arrived:
            if not used >> weight.id & 1:
                weight.gradient.reduced = None
        later = {*self.pending, *(self.in_flight.bucket if self.in_flight else ())}
        return [w for w in self.arrived if w.gradient.partial is None and w not in later]

    def deliver(self, weights: list[Weight]) -> None:
        hooked = []
        with compat.no_torch_function(), torch.no_grad():
            for weight in weights:
                param, reduced = weight.param, weight.gradient.take_reduced(weight.param)
                if reduced is None or self.scope.selective:
                    continue
                if param.requires_grad and compat.has_gradient_hooks(param):
                    hooked.append((param, reduced))
                elif (grad := compat.grad_of(param)) is None:
                    compat.set_grad(param, reduced)
                else:
                    compat.local(grad).add_(compat.local(reduced))
            self.forget(weights)
            for weight in (*self.pending, *self._half_reduced()):
                if self.scope.used_anywhere >> weight.id & 1:
                    self._hold(weight)
        for param, reduced in hooked:
            torch.autograd.backward([param], [reduced])

    def hold_unsent(self) -> None:
        """Allocates what `deliver` will need, while the other ranks can still hear of a failure."""
        unsent = [weight for weight in self.used if weight.gradient.local is not None]
        with compat.no_torch_function(), torch.no_grad():
            for weight in (*unsent, *filter(self.used.__contains__, self._half_reduced())):
                self._hold(weight)

    def _half_reduced(self) -> list[Weight]:
        """The weights whose reduction or all-reduce the script leaves to a later backward."""
        partial = (weight for weight in self.arrived if weight.gradient.partial is not None)
        in_flight = self.in_flight.bucket if self.in_flight else ()
        return [*(weight for weight in partial if not weight.group.all_reduce), *in_flight]

    def _hold(self, weight: Weight) -> None:
        """Gives `weight` a `.grad`, as DDP would, and marks it to detect a later `zero_grad`."""
        if weight not in self.held:
            if weight.param.grad is None:
                zeros = torch.zeros_like(compat.local(weight.param))
                weight.param.grad = compat.dtensor_like(zeros, weight.param)
            grad = self.held[weight] = cast(Tensor, weight.param.grad)
            vars(grad)["held"] = _HELD

    def check_complete(self, weights: Sequence[Weight]) -> None:
        """Raises if an optimizer is about to read a `.grad` that is not fully reduced."""
        self.forget_zeroed()
        if self.in_flight is not None:
            raise RuntimeError(
                "optimizer.step() was called while a reduction is in flight. Call "
                "set_is_last_backward(True) before the step's last backward."
            )
        for held in self.held.keys() & weights:
            raise RuntimeError(
                f"optimizer.step() was called, but the gradient of {held.name} was made under "
                f"no_sync() and is not reduced yet. {_SYNC_FIRST}"
            )

    def forget_zeroed(self) -> None:
        with compat.no_torch_function():
            held = self.held.items()
            self.forget([w for w, g in held if vars(g)["held"] == _ZEROED or w.param.grad is not g])

    def forget_all(self) -> None:
        self.in_flight = None
        self.copying_out.clear()
        self.copies_out.clear()
        self.forget([*self.used, *self.arrived, *self.pending, *self.held])

    def forget(self, weights: Iterable[Weight]) -> None:
        for weight in weights:
            if self.in_flight is not None and weight in self.in_flight.bucket:
                # The bucket's other weights keep their part, which the next backward delivers.
                reduction, self.in_flight = self.in_flight, None
                self.arrived.update(dict.fromkeys(reduction.bucket))
                with compat.no_torch_function(), torch.no_grad():
                    reduction.finish(into_grad=False)
            weight.gradient.clear()
            for table in (self.used, self.scope.due, self.arrived, self.pending):
                table.pop(weight, None)
            if (grad := self.held.pop(weight, None)) is not None:
                del vars(grad)["held"]
