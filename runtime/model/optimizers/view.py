"""One optimizer as fsdpc sees it: its sharded weights, and the update that runs on their shards.

Note [Optimizer views]
torch calls no hook after a step that raises, so a hook must leave nothing to undo. Where fsdpc has
an update for the optimizer, the hook gives `step` a twin that lacks the sharded parameters, and a
closure. That runs the script's own closure, and then the update. So the script's hooks and closure
run as ever, and all of fsdpc's work is in one call. Any other optimizer runs its own code on the
sharded parameters.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol, cast

import torch
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from fsdpc.runtime import compat
from fsdpc.runtime.execution.coordinator import Coordinator
from fsdpc.runtime.execution.scheduler import Scheduler
from fsdpc.runtime.model.optimizers import algorithms, early, elementwise, hosting
from fsdpc.runtime.model.optimizers.shards import Place, hollow_twin, places_of
from fsdpc.runtime.params.param_set import ParamSet
from fsdpc.runtime.params.weight import Weight
from fsdpc.runtime.tensors.owners import owner_of
from fsdpc.runtime.tensors.sharded import follow
from fsdpc.runtime.tensors.stored import OneRanksShard, check_own


class _Model(Protocol):
    coordinator: Coordinator[Any]
    params: ParamSet
    scheduler: Scheduler

    def host(self) -> dict[Optimizer, set[Weight]]: ...

    def before_optimizer_step(self, weights: Sequence[Weight]) -> None: ...

    def after_optimizer_step(self, optimizer: object, start: Any) -> None: ...


class View:
    """It lasts until the optimizer's parameters change, and does not keep the optimizer alive."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.places = places_of(optimizer)
        self.weights = list(self.places)
        self.start: Any = None  # the stream's mark, while the optimizer's own code steps

    def is_current(self, optimizer: Optimizer) -> bool:
        """False after the script has changed the groups, or a weight has got a new parameter."""
        groups = optimizer.param_groups
        return self.places == places_of(optimizer) and all(
            groups[at[0]]["params"][at[1]] is weight.param for weight, at in self.places.items()
        )

    def models(self) -> list[_Model]:
        owners = map(owner_of, {weight.model: weight for weight in self.weights}.values())
        return cast(list[_Model], list(filter(None, owners)))

    def adopt_state(self, optimizer: Optimizer) -> None:
        """Gives state that is new or was loaded our class, whose numbers are the whole tensor's."""
        with compat.no_torch_function():
            for weight in self.weights:
                for name, value in optimizer.state.get(weight.param, {}).items():
                    if type(value) in (DTensor, OneRanksShard):
                        check_own(value, f"The optimizer's {name} of {weight.name}")
                        value.__class__ = DTensor
                        follow(value, weight.param)

    def check_reduced(self) -> None:
        for model in self.models():
            model.coordinator.gradients.check_complete(self.weights)

    def begin(self, awaits_closure: bool = False) -> None:
        """A closure that has yet to run may hold the backward that reduces the gradients."""
        for model in self.models():
            model.before_optimizer_step(self.weights)
        if not awaits_closure:
            self.check_reduced()
        self.start = self.weights[0].comm.streams.mark()

    def end(self, optimizer: Optimizer) -> None:
        """Counts and times a step that has updated the shards. See Note [Optimizer steps]."""
        models, start, self.start = self.models(), self.start, None
        stepped = self.with_gradients()
        self.adopt_state(optimizer)
        # An optimizer's models may be sharded over different ranks.
        for coordinator in () if _changes_nothing(optimizer) else {m.coordinator for m in models}:
            own = {model.params for model in models if model.coordinator is coordinator}
            coordinator.steps.note(set(stepped).intersection(w for e in own for w in e.weights))
        for model in models[:1]:
            model.after_optimizer_step(optimizer, start)

    def with_gradients(self) -> dict[Weight, Place]:
        with compat.no_torch_function():
            return {w: at for w, at in self.places.items() if compat.grad_of(w.param) is not None}

    def stand_in(
        self, optimizer: Optimizer, closure: Callable[[], Any] | None
    ) -> tuple[Optimizer, Callable[[], Any]]:
        """The arguments for `step`. See Note [Optimizer views]."""
        twin = hollow_twin(optimizer)

        @torch.compiler.disable
        def update() -> None:
            twin.param_groups = self._without_weights(optimizer)
            self.begin()
            with torch.no_grad(), compat.no_torch_function():
                self._update(optimizer)
            self.end(optimizer)

        def step() -> Any:
            loss = None if closure is None else closure()
            update()
            return loss

        return twin, step

    def _without_weights(self, optimizer: Optimizer) -> list[dict[str, Any]]:
        """The optimizer's groups, for the parameters that fsdpc has not sharded."""
        groups: list[Any] = [{**g, "params": list(g["params"])} for g in optimizer.param_groups]
        absent = torch.empty(0, device="cpu")  # bitsandbytes knows a parameter by its index
        for number, index in self.places.values():
            groups[number]["params"][index] = absent
        return groups

    def _update(self, optimizer: Optimizer) -> None:
        due, is_divisible = self.with_gradients(), elementwise.is_elementwise(optimizer)
        hosted = self.hosted(optimizer)
        is_hosting = is_divisible and bool(hosted or hosting.is_in_use(optimizer))
        sizes = hosting.movable(optimizer, self.places) if is_hosting else {}

        def update(weights: Sequence[Weight] | None) -> None:
            part = due if weights is None else {w: due.pop(w) for w in weights if w in due}
            try:
                if is_hosting:
                    hosting.step(optimizer, part, sizes, hosted)
                else:
                    (elementwise.step if is_divisible else algorithms.step)(optimizer, part)
            finally:
                mark_written(part)

        try:
            if models := self.models():
                early.step(models[0].scheduler, optimizer, self.weights, update)
            else:
                update(None)
        finally:
            if is_hosting:
                hosting.finish(self.weights[0])

    def hosted(self, optimizer: Optimizer) -> set[Weight]:
        return {weight for model in self.models() for weight in model.host().get(optimizer, ())}


def mark_written(weights: Iterable[Weight]) -> None:
    """foreach kernels, and kernels of an optimizer's own, leave a tensor's version as it was."""
    torch.autograd.graph.increment_version([weight.param for weight in weights])


def _changes_nothing(optimizer: Optimizer) -> bool:
    """True if the optimizer has no state and every learning rate is zero.

    `get_state_dict` takes such a dummy step on plain SGD, possibly on one rank alone.
    """
    rates = (group.get("lr") for group in optimizer.param_groups)
    # Reading a rate that is on the device would make the host wait.
    return not optimizer.state and all(getattr(lr, "is_cpu", True) and lr == 0 for lr in rates)
