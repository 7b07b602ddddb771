"""One sharded model: its modules and boundaries, and where each call to it goes."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from fsdpc.runtime import compat
from fsdpc.runtime.calls.saved import SavedTensors, has_foreign_hooks
from fsdpc.runtime.calls.unit_call import read_unplanned
from fsdpc.runtime.compat.nested import map_tensors, tensors_in
from fsdpc.runtime.execution.coordinator import Coordinator
from fsdpc.runtime.execution.iteration import Iteration, at_loss, backward_iteration
from fsdpc.runtime.execution.orders import RETURN
from fsdpc.runtime.execution.phases import Phase
from fsdpc.runtime.execution.plan_cache import Compiler
from fsdpc.runtime.execution.scheduler import Microbatches, Scheduler
from fsdpc.runtime.loss.heads import Heads, not_watching
from fsdpc.runtime.model import lone, materialise, parameter, refresh
from fsdpc.runtime.model.boundary import Boundary, Method
from fsdpc.runtime.model.checks.aliases import Aliases
from fsdpc.runtime.model.checks.watch import registrations
from fsdpc.runtime.model.measurements import Measurements
from fsdpc.runtime.model.optimizers import early, hosting
from fsdpc.runtime.model.optimizers.footprint import movable_state, outgrew
from fsdpc.runtime.params.group import Group
from fsdpc.runtime.params.param_set import ParamSet
from fsdpc.runtime.params.weight import Weight
from fsdpc.runtime.profiling.recorder import Profiler
from fsdpc.runtime.profiling.reports import Report
from fsdpc.runtime.profiling.trace import Baseline, Size
from fsdpc.runtime.profiling.usage import Tally
from fsdpc.runtime.tensors.stock_graphs import stand_ins

_NOTHING = contextlib.nullcontext()


class ModelState:
    """All that fsdpc keeps for one sharded model.

    Lower packages see it only through the `Planner`, `Learner` and `Owner` protocols.
    """

    compiler: Compiler

    def __init__(
        self, model: nn.Module, coordinator: Coordinator[Iteration], inner: Sequence[ModelState]
    ) -> None:
        """Takes over the weights and boundaries of `inner`, the states of modules in `model`."""
        self.model, self.coordinator, self.peers = model, coordinator, coordinator.peers
        parts = [each.params for each in inner]
        self.params: ParamSet = ParamSet(coordinator.models_made, parts, coordinator.copies)
        self.id, self.weights = self.params.id, self.params.weights
        self.scheduler = Scheduler(self.params, coordinator, self)
        self.heads = Heads(coordinator)
        coordinator.copies.evict(coordinator.copies.held)  # their plans left no room for this model
        coordinator.peers.platform.buffers.set_room(0)
        weakref.finalize(self, coordinator.peers.platform.buffers.set_room, 0).atexit = False
        coordinator.models_made += 1
        coordinator.models[self.id] = self
        for each in inner:
            del each.coordinator.models[each.id]
        self.boundaries: list[Boundary] = [each for other in inner for each in other.boundaries]
        # Slots of parameters that are left alone, by the id of their table.
        self.ignored: set[tuple[int, str]] = {slot for each in inner for slot in each.ignored}
        self.aliases: Aliases = Aliases(each.aliases for each in inner)
        self.is_compiled = False
        self.compiling = False  # the script is calling the compiled module
        self.generating = False  # in a method such as `generate`, which the script has called
        self.maybe_empty: bool = any(each.maybe_empty for each in inner)
        self.losses: dict[object, int] = {}
        self.optimizer_event: Any = None
        self.refreshed_in: weakref.ref[Any] | None = None  # a scope
        self.registrations = -1
        self.hosted_bytes = 0  # of optimizer state
        self.measurements: Measurements = Measurements(self)

    def add_weight(self, weight: Weight, param: DTensor) -> None:
        self.coordinator.add_weight(weight)
        self.params.add(weight)
        with compat.no_torch_function():
            parameter.adopt(param, weight, self)
        refresh.pin(weight)
        weight.register(param)

    def take_names(self) -> None:
        """Names every weight and boundary by its path from this model, which now owns them."""
        paths = {module: path for path, module in self.model.named_modules()}
        names = {id(param): name for name, param in self.model.named_parameters()}
        for weight in self.weights:
            weight.model, weight.name = self.id, names[id(weight.param)]
            weight.layer = weight.name
            with compat.no_torch_function():
                parameter.adopt(weight.param, weight, self)
        for boundary in reversed(self.boundaries):
            module = boundary.unit.module
            boundary.group.name = boundary.name = paths.get(module) or type(module).__name__
            for weight in boundary.weights:
                weight.layer = boundary.name

    # Calls

    def call(
        self, boundary: Boundary, args: tuple[Any, ...], kwargs: dict[str, Any], method: Method
    ) -> Any:
        """Runs the boundary's module, or `method` in place of its forward."""
        if compat.in_function_transform():
            raise RuntimeError(
                f"{boundary.name!r} is sharded, and cannot be called inside a torch.func "
                "transform. Use torch.autograd.grad, or transform a function inside one layer."
            )
        iteration = self.coordinator.iteration
        if compat.in_backward():  # a checkpoint recomputes the module
            iteration = backward_iteration(self.params, self.coordinator)
            is_outermost = not iteration.calls.stack
        elif iteration is None or iteration.phase is not Phase.FORWARD:
            return self._forward(boundary, args, kwargs, method)
        elif is_outermost := not any(c.params is self.params for c in iteration.calls.stack):
            # The model is called by a loss function, or by another sharded model.
            args, kwargs = self.to_device((args, kwargs))
            if torch.is_grad_enabled():
                iteration.calls.note_inputs(tensors_in((args, kwargs)))
                if self.params.summarised[1][0]:  # a frozen model's step would never end
                    self.measurements.usage.count_call(args, kwargs)
        self._refresh_for_call()
        (hooks := boundary.hooks).refresh()
        heads, compiled = self.heads, self._uses_kernels(boundary)
        is_new = is_outermost and heads.candidates
        if is_new and iteration.params is not self.params:
            heads.review()
        with (
            not_watching(),
            heads.call(Size.of((args, kwargs)).elements, boundary.unit.module is self.model)
            if is_new
            else _NOTHING,
            self.compiler.capturing() if is_outermost else _NOTHING,
            hooks.checkpointing(args, kwargs) if hooks.checkpoint and not method else _NOTHING,
        ):
            output = boundary.call(iteration, self.params, args, kwargs, method, compiled, heads)
        if iteration.meter.on_site and not (iteration.calls.stack or compat.in_backward()):
            iteration.meter.on_site(RETURN)
        return output

    def _uses_kernels(self, boundary: Boundary) -> bool:
        """Code under a checkpoint is compiled, whichever module the script has called. Its
        recomputation does not say which forward it repeats, and must find the same kernels.
        """
        if self.compiling or not self.is_compiled:
            return self.compiling
        is_reentrant = compat.in_backward() or compat.in_function_forward()
        return is_reentrant or bool(boundary.hooks.checkpoint) or has_foreign_hooks()

    def _forward(
        self, boundary: Boundary, args: tuple[Any, ...], kwargs: dict[str, Any], method: Method
    ) -> Any:
        size = Size.of((args, kwargs))
        what = f"a {getattr(method, '__name__', 'forward')} of {boundary.name!r}"
        # DDP's flag, which scripts such as nanoGPT set by hand.
        sync = self.params.sync and vars(self.model).get("require_backward_grad_sync", True)
        with self.params.syncing(bool(sync)), self.iteration(what, size) as (iteration, profile):
            iteration.meter.start(size, profile)
            if iteration.cursor is not None:
                iteration.cursor.next_group()
            output = self.call(boundary, args, kwargs, method)
            iteration.reach_loss()
            with compat.no_torch_function():
                nodes = {tensor.grad_fn for tensor in tensors_in(output) if tensor.grad_fn}
            iteration.has_graph = bool(nodes) or bool(iteration.calls.tokens)
            for node in nodes:
                # Starts the prefetch early, and brings in a rank whose backward needs no weight.
                node.register_prehook(functools.partial(_reach_output, iteration))
        return output

    @contextlib.contextmanager
    def iteration(
        self,
        what: str,
        size: Size,
        microbatches: Microbatches | None = None,
        check: Callable[[Microbatches], None] | None = None,
    ) -> Iterator[tuple[Iteration, bool]]:
        """The scheduler's iteration, on a model that is up to date."""
        self._refresh_for_call()
        self.peers.platform.fragmentation.relieve()
        subject = {"what": what, "training": self.model.training, "compiled": self.compiling}
        with self.scheduler.iteration(subject, size, microbatches, check) as started:
            self.refreshed_in = weakref.ref(self.coordinator.scopes[-1])
            if (program := started[0].program) and program.host_state > self.hosted_bytes:
                for optimizer, weights in self.host(program.host_state).items():
                    hosting.evict(optimizer, weights)
            if self.maybe_empty:
                materialise.check_initialised(self.model)
                self.maybe_empty = False
            pushed = torch.is_grad_enabled() and SavedTensors.push(started[0], None)
            try:
                # A head that turns dense changes the step's memory.
                yield started[0], self.heads.review() or started[1]
            finally:
                if pushed:
                    compat.pop_saved_tensor_hooks()

    def number_loss(self, identity: object) -> int:
        """Numbers loss functions in the order of first use, so that ranks can compare them."""
        return self.losses.setdefault(identity, len(self.losses) + 1)

    def to_device(self, inputs: Any) -> Any:
        return map_tensors(inputs, self.peers.platform.to_device)

    def adopt_changes(self, *groups: Group) -> None:
        with compat.no_torch_function():
            for group in groups or self.params.groups:
                refresh.refresh_weights(self.params, group, self)

    def _refresh_for_call(self) -> None:
        """A mere read checks no `.data`, since it may come between a write and a new `.data`."""
        if self.refresh():
            self.aliases.check(".data")

    def refresh(self) -> bool:
        """Picks up the script's changes to the model. False if it has done so in this scope."""
        scopes = self.coordinator.scopes
        if scopes and self.refreshed_in is not None and self.refreshed_in() in scopes:
            return False
        self.refreshed_in = weakref.ref(scopes[-1]) if scopes else None
        stand_ins.clear()
        self.adopt_changes()
        if self.registrations != registrations().count:
            refresh.check_nothing_added(self.model, self.weights, self.ignored)
            self.registrations = registrations().watch(self.model)
        refresh.check_devices(self.weights)
        self.aliases.check("early")
        if self.optimizer_event is not None:
            self.optimizer_event.wait()
            self.optimizer_event = None
        return True

    # As a planner

    def calibrate(self) -> bool:
        return self.measurements.calibrate(self.compiler.gather_dtype, self.compiler.store)

    def baseline(self, profiler: Profiler | None = None) -> Baseline:
        return self.measurements.baseline(profiler)

    def early_obstacle(self) -> str:
        """Why the optimizer's step can gather nothing for the next call, if it cannot."""
        return early.obstacle(self.params) or self.scheduler.early_obstacle

    def hiding_seconds(self) -> float:
        return 0.0 if self.early_obstacle() else self.measurements.optimizer_seconds(only_last=True)

    def learn(self, kind: str, report: Report, failed: bool) -> None:
        self.scheduler.learn(kind, report, failed)

    def take_tally(self, merged: Tally) -> None:
        self.measurements.usage.take(merged)

    def measure_again(self) -> None:
        self.scheduler.measure_again()

    # As the owner of its parameters

    def computing(self) -> bool:
        if compat.in_backward():
            return torch.is_grad_enabled()
        iteration = self.coordinator.iteration
        return iteration is not None and bool(iteration.calls.stack)

    def in_step(self) -> bool:
        return self.coordinator.iteration is not None

    def meet(self, what: str) -> None:
        self.coordinator.share({"what": what, "may_precede_step": True})

    def read(self, weight: Weight) -> Tensor:
        self.refresh()
        self.heads.note_read(weight)
        return read_unplanned(self.params, self.coordinator, weight)

    def read_exact(self, weight: Weight) -> Tensor:
        return lone.read_exact(self.coordinator, weight)

    def serves_lone_ranks(self) -> bool:
        is_between_steps = not (self.coordinator.scopes or compat.in_backward())
        return self.params.serves_lone_ranks and is_between_steps and not lone.is_serving()

    def count_edit(self) -> None:
        self.coordinator.steps.edits += 1

    def after_copy(self, weight: Weight, before: Tensor, whole: Tensor | None) -> bool:
        return lone.after_copy(self.coordinator, weight, before, whole)

    def wrap(self, func: Callable[..., Any], weight: Weight) -> Callable[..., Any]:
        return functools.partial(self.heads.run, func, weight)

    def before_write(self, weight: Weight) -> None:
        """Notes a write to `weight` inside a step, and raises if that step's gathers are rounded.

        The written values may come from gathered copies, so rounding errors could reach the shard.
        """
        if (iteration := self.coordinator.iteration) is not None:
            iteration.params.is_written_in_steps = True
            if iteration.rounding or iteration.rounding_again:
                raise RuntimeError(
                    f"{weight.name} was written to inside a step whose gathers are rounded, so "
                    "rounded values could reach its shard. Write to it between steps, or remove "
                    "options['gather_dtype']."
                )

    def after_write(self, weight: Weight) -> None:
        """Gives the new values to each running layer that has `weight`, as one process would."""
        iteration = self.coordinator.iteration
        calls = (
            [each for each in iteration.calls.stack if weight in each.copies] if iteration else []
        )
        for call in calls:
            with torch.no_grad():
                call.renew(weight, read_unplanned(self.params, self.coordinator, weight))

    def after_set(self, weight: Weight, is_gradient: bool, value: Tensor, shard: Tensor) -> None:
        self.aliases.watch(weight, ".grad" if is_gradient else ".data", value, shard)

    def before_early_read(self) -> None:
        if self.params.reduce_on_demand is not None and not self.coordinator.scopes:
            self.params.reduce_on_demand()

    def before_loan(self, weight: Weight) -> None:
        """Waits for the gathers that are reading the shard, so that a write cannot tear them."""
        weight.finish_copies()
        iteration = self.coordinator.iteration
        for copy in (weight.copy, *(iteration.held_copies() if iteration else ())):
            if copy is not None and copy.weight is weight:
                copy.arrival.wait()

    def reshard(self, *groups: Group) -> None:
        for group in groups or self.params.groups:
            self.coordinator.copies.drop(self.params.groups[group])

    def drop_kept_weights(self) -> None:
        """Frees the weights kept for pending backwards, which will gather them again."""
        for iteration in at_loss(self.params, self.coordinator):
            iteration.drop_weights()

    def host(self, wanted: int | None = None) -> dict[Optimizer, set[Weight]]:
        """Each optimizer's weights whose state is to be on the host. See Note [Hosted state]."""
        if wanted is None and self.peers.platform.is_accelerator:
            wanted = self.scheduler.host_state()
            if wanted is None:
                wanted = self.hosted_bytes or self.compiler.unplanned_host_state(self.baseline())
        self.hosted_bytes = wanted = wanted or 0
        found = {}
        for optimizer, sizes in movable_state(self.weights).items() if wanted else ():
            found[optimizer] = hosting.chosen(sizes, wanted)
            wanted -= sum(sizes[weight] for weight in found[optimizer])
        return found

    def before_optimizer_step(self, weights: Sequence[Weight]) -> None:
        self.coordinator.end_suspended()
        self.scheduler.note_step()
        self.peers.platform.fragmentation.measure()
        lone.forget_copies()
        if tally := self.measurements.usage.end_step(self.scheduler.is_final()):
            self.coordinator.tallies[self.id] = tally
        self.drop_kept_weights()
        self.params.reshard()
        if (copies := self.coordinator.copies).held:
            copies.drop(weight for weight in weights if weight.trainable)
            if self.scheduler.training is not None:
                copies.make_room(*self.scheduler.training)
        self.peers.streams.synchronize("copy-in")  # it may be reading offloaded shards
        self.aliases.check(".grad")

    def after_optimizer_step(self, optimizer: object, start: Any) -> None:
        is_first = len(self.measurements.time_step(optimizer, start)) == 1
        cache = self.scheduler.latest
        if is_first and cache and outgrew(self.weights, cache.memory.optimizer):
            for model in list(self.coordinator.models.values()):
                model.measure_again()


@compat.untraced
def _reach_output(iteration: Iteration, _: Any) -> None:
    iteration.for_backward()
