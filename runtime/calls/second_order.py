"""Gives a compiled region a backward that can be differentiated, as a gradient penalty needs.

Kernels have no second derivative. So under `create_graph=True` the region's graph runs again,
uncompiled, on the inputs that it had, and autograd differentiates that.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fsdpc.runtime import compat
from fsdpc.runtime.calls.inputs import own_copy
from fsdpc.runtime.calls.recompute import RandomState
from fsdpc.runtime.calls.saved import Note, SavedTensors, has_foreign_hooks
from fsdpc.runtime.calls.unit_call import MODIFIED, UnitCall
from fsdpc.runtime.calls.unreached import positions_of
from fsdpc.runtime.execution.iteration import Iteration
from fsdpc.runtime.params.weight import Weight

_CANNOT_RERUN = (
    "create_graph=True reached compiled code that cannot run again: {}. Leave this model's kernels "
    "uncompiled, with torch.compile(..., disable=True)."
)


@dataclass
class Graph:
    """A region's graph, and what running it again needs."""

    run: Callable[..., Sequence[Any]]
    autocast: Callable[[], contextlib.AbstractContextManager[Any]]
    device: torch.device
    unsaved: Collection[int]  # inputs that the script may overwrite; see Note [Exposed inputs]
    needed: Collection[int] = ()  # inputs whose values the gradients depend on
    written: Collection[int] = ()  # inputs that it changes
    obstacle: str = ""
    has_small_inputs: bool = False  # they take little memory beside what it saves
    was_needed: bool = False


class Rerun:
    """The inputs of one call of a region. It holds a weight by name, and no gathered copy."""

    def __init__(self, graph: Graph, iteration: Iteration | None, args: Sequence[Any]) -> None:
        self.graph, self.held = graph, list(args)
        self.weights: dict[int, tuple[UnitCall, Weight]] = {}
        self.versions: dict[int, int] = {}
        self.obstacle = graph.obstacle
        may_penalise = iteration is not None and iteration.calls.may_penalise
        is_first = iteration is None or iteration.program is None
        # A checkpoint or an offloading hook is there to free the inputs too.
        keeps = graph.was_needed or (may_penalise and is_first)
        keeps = keeps or (graph.has_small_inputs and not has_foreign_hooks())
        # A steady step makes no copy for a second derivative that nothing points to.
        copies = graph.was_needed or may_penalise or is_first
        owners = iteration.calls.open if iteration else {}
        parked = iteration.meter.activations.parked if iteration else {}
        for at, each in enumerate(args):
            if not isinstance(each, Tensor):
                continue
            call, weight = owners.get(compat.storage_id(each), (None, None))
            if isinstance(call, UnitCall) and weight and call.shown[weight] is each:
                self.weights[at], self.held[at] = (call, weight), None
            elif (
                call is not None or type(each) is not Tensor and hasattr(each, "__tensor_flatten__")
            ):
                self.obstacle, self.held[at] = "it takes a tensor subclass or a weight's view", None
            elif at not in graph.needed:
                self.held[at] = _Unread(each)
            elif not keeps:
                self.obstacle, self.held[at] = "its inputs were not kept", None
            elif at in graph.written:
                self.held[at] = each.clone()
            elif parked and (away := parked.get(compat.storage_id(each))):
                self.held[at] = _Away(away.note(each), each)
            elif copies and at in graph.unsaved and not (each.requires_grad or each.is_meta):
                self.held[at] = own_copy(iteration, each)
            else:
                self.versions[at] = compat.version(each)

    def release(self) -> None:
        self.held = []

    def gradients(self, tangents: Mapping[int, Tensor]) -> list[Tensor | None]:
        """Differentiable gradients of the inputs but the weights, given those of some outputs."""
        self.graph.was_needed = True
        if self.obstacle:
            raise RuntimeError(_CANNOT_RERUN.format(self.obstacle))
        args = [
            each.stand_in() if isinstance(each, _Unread | _Away) else each for each in self.held
        ]
        for at, version in self.versions.items():
            if compat.version(args[at]) != version:
                raise RuntimeError(MODIFIED.format(f"a tensor of shape {list(args[at].shape)}"))
        # Views, so that the gradient of one input leaves out what flows on to another through it.
        wanted = [at for at, each in enumerate(args) if getattr(each, "requires_grad", False)]
        inputs = [args[at].view_as(args[at]) for at in wanted]
        for at, each in zip(wanted, inputs, strict=True):
            args[at] = each
        for at in set(self.graph.written) - set(self.weights):
            args[at] = args[at].clone()
        with contextlib.ExitStack() as stack:
            self._attach_weights(args, stack)
            before = RandomState(self.graph.device)
            with self.graph.autocast():
                outputs = self.graph.run(*args)
        # A custom op or a checkpoint may hide its draws from the graph.
        if not all(map(torch.equal, before.states, RandomState(self.graph.device).states)):
            raise RuntimeError(_CANNOT_RERUN.format("it draws random numbers"))
        found: list[Tensor | None] = [None] * len(args)
        pairs = [(outputs[at], each) for at, each in tangents.items() if outputs[at].requires_grad]
        if inputs and pairs:
            ends, given = zip(*pairs, strict=True)
            grads = torch.autograd.grad(ends, inputs, given, create_graph=True, allow_unused=True)
            for at, grad in zip(wanted, grads, strict=True):
                found[at] = grad
        return found

    def _attach_weights(self, args: list[Any], stack: contextlib.ExitStack) -> None:
        """Puts the weights among `args`, as a second call of their units would have them."""
        for first in dict.fromkeys(call for call, _ in self.weights.values()):
            own = {at: weight for at, (call, weight) in self.weights.items() if call is first}
            call = stack.enter_context(contextlib.closing(first.again(list(own.values()))))
            if SavedTensors.push(call.iteration, call):
                stack.callback(compat.pop_saved_tensor_hooks)
            for at, weight in own.items():
                args[at] = call.shown[weight]

    def attach(self, node: Any, args: Sequence[Any], outputs: Sequence[Any]) -> None:
        """Hooks AOTAutograd's `node` behind `outputs`, to replace the gradients that it returns."""
        edges, places = positions_of(node, args, outputs)

        @compat.untraced
        def replace(grads: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, ...] | None:
            given = {number: each for number, each in enumerate(tangents) if each is not None}
            if not torch.is_grad_enabled():
                if not compat.keeps_graph():
                    self.release()
                return None
            if len(edges) != len(grads) or not given.keys() <= places.keys():
                return None  # AOTAutograd raises if these gradients are differentiated
            found = self.gradients({places[number]: each for number, each in given.items()})
            pairs = zip(edges, grads, strict=True)
            return tuple(g if g is None or at in self.weights else found[at] for at, g in pairs)

        node.register_hook(replace)


class _Unread:
    """An input that no gradient depends on, so any values may stand in for it."""

    __slots__ = ("shape", "dtype", "device", "requires_grad")

    def __init__(self, tensor: Tensor) -> None:
        self.shape, self.dtype, self.device = tensor.shape, tensor.dtype, tensor.device
        self.requires_grad = tensor.requires_grad

    def stand_in(self) -> Tensor:
        zeros = torch.zeros(self.shape, dtype=self.dtype, device=self.device)
        return zeros.requires_grad_(self.requires_grad)


class _Port(torch.autograd.Function):
    """Zeros that take no memory, and pass their gradient on to the input."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        return tensor.new_zeros(()).expand(tensor.shape)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad


class _Away:
    """An input that may be on the host, with its place in the graph. See Note [Parked inputs]."""

    def __init__(self, note: Note, tensor: Tensor) -> None:
        self.note, self.port = note, _Port.apply(tensor)

    def stand_in(self) -> Tensor:
        return self.note.rebuild() + self.port
