"""Ties one call of a layer into autograd: its weights' gradients and what backward reads."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from fsdpc.runtime import compat
from fsdpc.runtime.execution.coordinator import Coordinator
from fsdpc.runtime.execution.iteration import Iteration, backward_iteration
from fsdpc.runtime.execution.scopes import settle
from fsdpc.runtime.params.comparisons import lost_write
from fsdpc.runtime.params.param_set import ParamSet
from fsdpc.runtime.params.weight import Copy, Stamp, Weight

MODIFIED = (
    "one of the variables needed for gradient computation has been modified by an inplace "
    "operation: {} changed between forward and backward. Change it after backward, or on a clone."
)

Hook = Callable[[Tensor], None]


class UnitCall:
    def __init__(
        self,
        iteration: Iteration,
        params: ParamSet,
        name: str,
        weights: Sequence[Weight],
        first: UnitCall | None = None,
    ) -> None:
        """`first` is the call that this one repeats, in a backward that makes a graph."""
        self.iteration, self.params, self.name = iteration, params, name
        self.label = iteration.params.label(params.id, name)
        self.saved: dict[Weight, None] = {}
        self.copies: dict[Weight, Copy] = {}
        self.shown: dict[Weight, Tensor] = {}  # as the module computes with them
        self.hooks: dict[Weight, list[Hook]] = {}
        # The script cannot observe these weights' gradients, so products may bypass autograd.
        self.unseen: set[Weight] = set()
        self.is_one_graph = False  # it ran as one compiled graph, where each write moves a version
        # Backward makes again from its weights what uncompiled code would have saved, as a cast.
        self.rebuilds_from_weights = False
        self.token: Tensor | None = None  # an empty tensor that links its node to the parameters
        self.on_close: Callable[[bool], None] | None = None  # told whether all weights are unseen
        recomputing = compat.in_backward()
        # A selective checkpoint's dispatch mode demands the same ops when it recomputes.
        with compat.no_torch_function(), compat.no_dispatch_modes():
            if weights:
                source = iteration.for_backward() if first else iteration
                found = (source.read_again if recomputing else source.enter)(self.label, weights)
                self.copies = {weight: found[weight] for weight in weights}
            self.shown = {w: w.layout.present(copy.tensor) for w, copy in self.copies.items()}
            trains = torch.is_grad_enabled()
            self.trainable = [weight for weight in weights if trains and weight.param.requires_grad]
            if self.trainable:
                self._attach(first.token if first else None, recomputing)
        # For each weight: its stamp, the version of its copy, and that copy's storage. The storage
        # is held, since bitsandbytes sets the `.data` of a bias, and its id must not be used again.
        self.marks: dict[Weight, tuple[Stamp, int, Any]] = {
            weight: (copy.stamp, compat.version(copy.tensor), copy.tensor.untyped_storage())
            for weight, copy in self.copies.items()
        }
        for weight, (*_, storage) in self.marks.items():
            iteration.calls.open[compat.id_of_storage(storage)] = (self, weight)
        if compat.has_dispatch_modes():
            params.cacheable = params.cacheable or weakref.WeakKeyDictionary()
            params.cacheable.update((mark[2], weight.id) for weight, mark in self.marks.items())

    def _attach(self, token: Tensor | None, recomputing: bool) -> None:
        token = _token(self.iteration, self.params, recomputing) if token is None else token
        # The copy or view gives the layer a second node, for `_after_node`.
        device = self.iteration.coordinator.peers.device
        self.token = token.to(device, copy=True) if recomputing else token.view(0)
        self.shown.update(zip(self.trainable, _Attach.apply(self.token, self), strict=True))
        for weight in self.trainable if self.params.is_partitioned else ():
            take = functools.partial(_add_hook, self.hooks, weight)
            vars(self.shown[weight])["register_post_accumulate_grad_hook"] = take

    def again(self, weights: Sequence[Weight]) -> UnitCall:
        """Repeats this call for some of its weights, in a backward that makes a graph."""
        self.saved |= dict.fromkeys(weights)
        self.rebuilds_from_weights = True
        self._check_saved()
        return UnitCall(self.iteration, self.params, self.name, weights, self)

    def close(self) -> None:
        for weight, (stamp, _, storage) in self.marks.items():
            self.iteration.calls.open.pop(compat.id_of_storage(storage), None)
            self.marks[weight] = stamp, 0, None
        unhooked = [
            (weight, weakref.ref(self.shown[weight]))
            for weight in self.trainable
            if weight.layout.is_plain and not compat.has_tensor_hooks(self.shown[weight])
        ]
        self.copies, self.shown = {}, {}
        if not self.params.is_partitioned:
            self.unseen.update([weight for weight, shown in unhooked if shown() is None])
        if self.on_close is not None:
            self.on_close(len(self.unseen) == len(self.trainable))

    def deposit(self, gradients: list[Tensor | None]) -> Iteration:
        """Takes the gradients of `trainable`. Returns the iteration that is to reduce them."""
        iteration = self.iteration.for_backward()
        if torch.is_grad_enabled():
            raise RuntimeError(
                f"create_graph=True reached the sharded weights of {self.label!r}, whose gradients "
                "cannot be differentiated. Use torch.autograd.grad for the inputs alone."
            )
        held = iteration.coordinator.gradients
        is_accumulating = held.held or held.in_flight or not held.scope.selective
        if compat.backward_is_selective() and is_accumulating:
            raise RuntimeError(
                f"The gradients of {self.label!r} were asked for by name (autograd.grad, or "
                "inputs=) inside a forward, an accumulation step or a no_sync() accumulation. "
                "Ask for them outside it, or use a plain backward()."
            )
        iteration.deposit(self.label, self.trainable, gradients)
        return iteration

    def move_on(self, iteration: Iteration, node: Any, holds_spent: bool = False) -> None:
        """Starts the collectives that follow `deposit`, from inside the autograd `node`.

        Autograd keeps a node's incoming gradients until it returns. So this waits for that if they
        are spent, or if the microbatch will pause here for the others in its group.
        """
        move_on = functools.partial(iteration.move_on, self.label, self.trainable)
        if holds_spent or (iteration.cursor and iteration.cursor.turns):
            _after_node(node, move_on)
        else:
            move_on()

    def read_again(self) -> dict[Weight, Copy]:
        """Returns the unsharded weights that this call saved for backward, fetched again."""
        iteration = self.iteration.for_backward()
        # A forward that calls `autograd.grad` may save more weights later, so their count matters.
        if iteration.calls.fetched_for != (self, len(self.saved)):
            self._check_saved()
            iteration.read_again(self.label, self.saved)
            iteration.calls.fetched_for = (self, len(self.saved))
        return iteration.calls.fetched

    def read_all_first(self, outputs: Sequence[Tensor]) -> None:
        """Makes this call's backward fetch all of its weights before it computes.

        Which experts a rank reads, and when, depends on its tokens. A rank that asked for a weight
        later would deadlock with ranks that wait for it in the layer's all-to-all.
        """
        self.saved |= dict.fromkeys(self.copies)

        @compat.untraced
        def read(_: Any) -> None:
            self.read_again()

        with compat.no_torch_function():
            nodes = {each.grad_fn for each in outputs if each.grad_fn}
        for node in nodes:
            node.register_prehook(read)

    def _check_saved(self) -> None:
        with compat.no_torch_function():
            for weight in self.saved:
                # One process's backward sees a write through `.data`, unless it saved a cast.
                then, now = self.marks[weight][0], weight.stamp()
                if then[0] != now[0] or (self.rebuilds_from_weights and then != now):
                    raise RuntimeError(MODIFIED.format(f"the parameter {weight.name}"))
                group = weight.group
                if not group.unshard_in_backward and group.reshard_after_forward is not False:
                    raise RuntimeError(
                        f"Backward needs {weight.name}, but its module has "
                        "set_unshard_in_backward(False). Remove that call: fsdpc skips the gather "
                        "by itself where backward reads no weight."
                    )

    def check_unchanged(self, suspects: Collection[Weight] = ()) -> None:
        """Checks that the layer did not write to an unsharded weight. A reshard would lose that.

        The values of `suspects` are compared even if their versions have not moved.
        """
        if self.iteration.meter.profiler is not None and self.iteration.program is None:
            suspects = self.copies  # a first step also finds the writes of C++ code
        if compat.in_backward():
            suspects = ()
        for weight, copy in self.copies.items():
            # A parametrization that is put on and taken off moves the version, and no value.
            # A write to the shard is no write to the copy.
            is_suspect = weight in suspects or compat.version(copy.tensor) != self.marks[weight][1]
            if is_suspect and not self.has_changed(weight):
                self._compare(weight, copy.differences())

    def check_replaced(self, weight: Weight, now: Any) -> None:
        """Checks what the module holds in the weight's place, after setting it or its `.data`.

        A cast of the same values loses nothing, and bitsandbytes makes one of its bias.
        """
        if not weight.layout.is_plain or compat.in_backward() or self.has_changed(weight):
            return
        if compat.storage_id(now) is None or now.shape != weight.shape:
            raise lost_write(self.label, weight)
        narrower = min(weight.compute_dtype, now.dtype, key=lambda dtype: dtype.itemsize)
        copy = self.copies[weight]
        self._compare(weight, weight.differences(now.detach().to(narrower), copy.code))

    def _compare(self, weight: Weight, flags: list[Tensor]) -> None:
        coordinator = self.iteration.coordinator
        if coordinator.peers.streams.runs_behind and self.iteration.program is not None:
            coordinator.comparisons.start(self.label, weight, flags)
        elif any(flags):
            raise lost_write(self.label, weight)

    def renew(self, weight: Weight, values: Tensor) -> None:
        """Takes the values that the script wrote to the shard while this call ran."""
        self.shown[weight].data.copy_(values)
        with compat.no_torch_function():
            (before, version, storage), stamp = self.marks[weight], weight.stamp()
        if weight in self.saved:  # backward needs the old values, so the old version stays
            stamp = (before[0], *stamp[1:])
        self.marks[weight] = stamp, version, storage

    def holds(self, weight: Weight) -> bool:
        """Whether this call has an up-to-date unsharded copy of `weight`."""
        return weight in self.copies and not self.has_changed(weight)

    def has_changed(self, weight: Weight) -> bool:
        """Whether anything has written to the shard since this call began."""
        with compat.no_torch_function():
            return weight.stamp() != self.marks[weight][0]


def read_unplanned(params: ParamSet, coordinator: Coordinator[Iteration], weight: Weight) -> Tensor:
    """The unsharded weight, for a use outside the module that owns it."""
    iteration = coordinator.iteration
    if not torch.is_grad_enabled() and not torch.is_inference_mode_enabled():
        _catch_plain_gradients(params, coordinator, weight)
    if compat.in_backward():
        iteration = backward_iteration(params, coordinator)
    elif iteration is None:
        unit_call = UnitCall(Iteration(params, coordinator), params, weight.name, [weight])
        unsharded = unit_call.shown[weight]
        unit_call.close()
        unit_call.iteration.calls.tokens = {}
        return unsharded
    with compat.no_torch_function():
        needs_grad = weight.param.requires_grad and torch.is_grad_enabled()
    for earlier in (*iteration.calls.stack, iteration.calls.unplanned):
        found = earlier.shown[weight] if earlier and earlier.holds(weight) else None
        if found is not None and found.requires_grad == needs_grad:
            return found
    iteration.calls.end_unplanned()
    # A checkpoint inside a layer recomputes without entering it. That is still the layer's site.
    iteration.calls.unplanned = UnitCall(
        iteration, params, weight.layer if compat.in_backward() else weight.name, [weight]
    )
    return iteration.calls.unplanned.shown[weight]


def deposit_unplanned(
    params: ParamSet, coordinator: Coordinator[Iteration], weight: Weight, gradient: Tensor | None
) -> None:
    """Takes an unsharded gradient that did not come through a layer's node."""
    iteration = backward_iteration(params, coordinator)
    label = iteration.params.label(params.id, weight.layer)
    iteration.deposit(label, [weight], [gradient])
    iteration.move_on(label, [weight])


def _catch_plain_gradients(
    params: ParamSet, coordinator: Coordinator[Iteration], weight: Weight
) -> None:
    """Hooks the parameter, so that plain-tensor gradients that reach it are reduced.

    A custom autograd Function takes the sharded parameter as it is, computes on the unsharded
    weight under `no_grad`, and returns this rank's unsharded gradient straight to the parameter.
    """
    # The node is not ours to collect, so its hook must not keep the model alive.
    params_ref, weight_ref = weakref.ref(params), weakref.ref(weight)

    @compat.untraced
    def catch(grads: tuple[Tensor | None, ...]) -> tuple[None] | None:
        params, weight = params_ref(), weight_ref()
        if type(grads[0]) is not Tensor or params is None or weight is None:
            return None
        deposit_unplanned(params, coordinator, weight, grads[0])
        return (None,)

    with compat.no_torch_function():
        if weight.gradient.node is None and weight.param.requires_grad:
            with torch.enable_grad():
                weight.gradient.node = torch.autograd.graph.get_gradient_edge(weight.param).node
            weight.gradient.node.register_prehook(catch)


def _token(iteration: Iteration, params: ParamSet, recomputing: bool) -> Tensor:
    """What a layer's node takes as input, so that autograd will run it."""
    if recomputing or params not in iteration.calls.tokens:
        anchor = torch.empty(0, device="cpu", requires_grad=True)
        if recomputing:
            return anchor
        weights = [weight for weight in params.weights if weight.param.requires_grad]
        iteration.calls.tokens[params] = _Collect.apply(
            anchor, iteration, weights, *(w.param for w in weights)
        )
    return iteration.calls.tokens[params]


class _Collect(torch.autograd.Function):
    """Gives the parameters their edges in the graph, and runs after all layers.

    Gradients normally go straight to `.grad`. They come through here when autograd has more to
    do: run hooks, return them from `autograd.grad`, or keep only those of `inputs=`.
    """

    @staticmethod
    def forward(
        ctx: Any, anchor: Tensor, iteration: Iteration, weights: list[Weight], *_: Tensor
    ) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.iteration, ctx.weights = iteration, weights
        return torch.empty(0, device=iteration.coordinator.peers.device)

    @staticmethod
    @compat.untraced
    def backward(ctx: Any, _: None) -> tuple[Tensor | None, ...]:
        iteration, weights = ctx.iteration.for_backward(), ctx.weights
        with compat.no_torch_function():
            hooked = any(compat.has_gradient_hooks(weight.param) for weight in weights)
        if not (
            iteration.coordinator.gradients.scope.selective
            or hooked
            and iteration.sync
            and iteration.has_graph
        ):
            for weight in weights if hooked else ():
                weight.gradient.passed_over = True
            return (None,) * (3 + len(weights))
        settle(iteration.coordinator)
        return None, None, None, *(w.gradient.take_reduced(w.param) for w in weights)


class _Attach(torch.autograd.Function):
    """The autograd node that collects the gradients of one layer call's unsharded weights.

    The node is made just before the layer's own nodes, so autograd runs it just after them.
    """

    @staticmethod
    def forward(ctx: Any, token: Tensor, call: UnitCall) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.unit_call = call
        return tuple([w.layout.present(call.copies[w].tensor.detach()) for w in call.trainable])

    @staticmethod
    @compat.untraced
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[None, None]:
        call: UnitCall = ctx.unit_call
        adds = any(weight.gradient.local is not None for weight in call.trainable)
        local = functools.partial(_local_gradient, call.hooks)
        iteration = call.deposit(list(map(local, call.trainable, grads)))
        call.move_on(iteration, ctx, adds)
        return None, None


def _add_hook(hooks: dict[Weight, list[Hook]], weight: Weight, hook: Hook) -> None:
    """Records a hook on the gradient of an unsharded weight.

    Under tensor parallelism a forward may hook a replicated weight, to sum its gradient.
    """
    hooks.setdefault(weight, []).append(hook)


def _local_gradient(
    hooks: dict[Weight, list[Hook]], weight: Weight, gradient: Tensor | None
) -> Tensor | None:
    if gradient is None:
        return None
    for hook in hooks.get(weight, ()):
        holder = gradient.new_zeros(()).expand(gradient.shape)  # a write to it raises
        holder.grad = gradient.clone(memory_format=torch.contiguous_format)
        hook(holder)
        gradient = holder.grad
    return weight.layout.plain_gradient(gradient)


def _after_node(node: Any, action: Callable[[], None]) -> None:
    @compat.untraced
    def once(_: Any) -> None:
        handle.remove()
        action()

    handle = node.next_functions[0][0].register_prehook(once)
