"""Runs a layer that is one graph as one autograd node, straight on its region's kernels.

Note [Layer nodes]
The node takes the layer's activations and a token, and no weight. It keeps what the forward kernels
save, less the weights and whatever the plan drops. Its backward fetches those weights, rebuilds the
dropped values, runs the kernels and hands over the weights' gradients. So it needs no saved-tensor
hooks, and none of AOTAutograd's wrappers.

Those remain for a region that writes to or returns a view of an input, or takes a tensor subclass.
They also serve a profiled step, and a call under the script's own checkpoint.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fsdpc.runtime import compat
from fsdpc.runtime.calls.products import Finder, running
from fsdpc.runtime.calls.saved import Note, has_foreign_hooks, place_of
from fsdpc.runtime.calls.second_order import Rerun
from fsdpc.runtime.calls.unit_call import MODIFIED, UnitCall
from fsdpc.runtime.calls.unreached import Sources, unreached
from fsdpc.runtime.params.weight import Weight


class _View(NamedTuple):
    """A saved value that is a view of the region's input at `position`."""

    position: int
    shape: Sequence[int]
    strides: Sequence[int]
    offset: int


class Binding:
    """What every call of one region has in common. Positions are among the region's inputs."""

    def __init__(
        self, halves: compat.Halves, weights: Collection[int], args: Sequence[Any], sources: Sources
    ) -> None:
        self.halves, self.weights, self.sources = halves, sorted(weights), sources
        self.tensors = [at for at, each in enumerate(args) if isinstance(each, Tensor)]
        self.others = [at for at in self.tensors if at not in weights]
        self.activations = [at for at in self.others if args[at].requires_grad]
        self.views: dict[int, _View] | None = None  # of weights, by their place among the saved

    def find_views(self, args: Sequence[Any], saved: Sequence[Any]) -> dict[int, _View]:
        positions, views = {compat.storage_id(args[at]): at for at in self.weights}, {}
        for place, each in enumerate(saved):
            at = positions.get(compat.storage_id(each)) if isinstance(each, Tensor) else None
            if at is not None and each.dtype == args[at].dtype:
                offset = int(each.storage_offset() - args[at].storage_offset())
                views[place] = _View(at, each.shape, each.stride(), offset)
        return views

    def weights_of(self, call: UnitCall, args: Sequence[Any]) -> dict[int, Weight] | None:
        """The call's weights by position, or None if a node cannot run it."""
        shown = {id(tensor): weight for weight, tensor in call.shown.items()}
        weights = {at: shown[id(args[at])] for at in self.weights if id(args[at]) in shown}
        elsewhere = call.iteration.calls.open
        if len(weights) < len(self.weights) or has_foreign_hooks() or compat.in_backward():
            return None
        return (
            None if any(compat.storage_id(args[at]) in elsewhere for at in self.others) else weights
        )


class LayerCall:
    """One call of a layer. Each method is a part that can be called by itself."""

    def __init__(
        self, binding: Binding, call: UnitCall, weights: dict[int, Weight], rerun: Rerun
    ) -> None:
        self.binding, self.call, self.weights, self.rerun = binding, call, weights, rerun
        # In the backward kernels' order: sizes, views of weights, notes, or tensors with versions.
        self.saved: list[Any] | None = None
        self.unreached: Collection[int] = ()  # inputs that get no gradient in this backward

    def forward(self, args: Sequence[Any]) -> list[Tensor]:
        binding, call, meter = self.binding, self.call, self.call.iteration.meter
        with compat.no_autocast():
            outputs = binding.halves.forward(list(args))
        count, dropping = len(binding.halves.differentiable), meter.activations.dropping
        parked = meter.activations.parked
        results = [compat.without_base(each) for each in outputs[:count]]
        if (views := binding.views) is None:
            views = binding.views = binding.find_views(args, outputs[count:])
        sizes, saved, total, returned = list[Any](), list[Any](), 0, set(map(id, results))
        for place, each in enumerate(outputs[count:]):
            if place in views:
                saved.append(views[place])
                call.saved[self.weights[views[place].position]] = None
            elif not isinstance(each, Tensor):
                sizes.append(each)
            else:
                total += each.nbytes
                note = dropping.get(place_of(each)) if dropping else None
                if note is None and parked and (away := parked.get(compat.storage_id(each))):
                    note = away.note(each)
                # A result that was saved as it is would form a reference cycle with the node.
                kept = each.detach() if id(each) in returned else compat.without_base(each)
                saved.append(note or (kept, compat.version(each)))
        meter.activations.saved += total
        meter.recorder.site.saved += total
        self.saved = sizes + saved
        return results

    def restore(self) -> list[Any]:
        """What the forward saved. This fetches the weights, and recomputes what was dropped."""
        if (saved := self.saved) is None:
            raise RuntimeError(
                f"Trying to backward through the graph a second time, after {self.call.label!r} "
                "freed what it saved. Pass retain_graph=True to the first backward."
            )
        copies, values = self.call.read_again() if self.binding.views else {}, []
        for each in saved:
            if type(each) is _View:
                at, shape, strides, offset = each
                each = compat.alias(copies[self.weights[at]].tensor, shape, strides, offset)
            elif type(each) is tuple:
                each, version = each
                if compat.version(each) != version:
                    raise RuntimeError(
                        MODIFIED.format(f"a saved tensor of shape {list(each.shape)}")
                    )
            elif isinstance(each, Note):
                each = each.rebuild()
            values.append(each)
        if not compat.keeps_graph():
            self.saved = None
            self.rerun.release()
        return values

    def gradients(self, tangents: Sequence[Tensor], finder: Finder | None) -> list[Any]:
        """Runs the backward kernels, and returns the gradient of each of the region's inputs.

        Products that `finder` claims go to their weights instead. See Note [Products].
        """
        values, backward = self.restore(), self.binding.halves.backward
        assert backward is not None
        values += [each.contiguous() for each in tangents]
        with running(finder), compat.no_autocast():
            return list(backward(values))

    def hand_over(self, gradients: list[Any], node: Any) -> None:
        """Deposits the weights' `gradients`, and starts the collectives that follow."""
        found = {}
        for at, weight in self.weights.items():
            found[weight], gradients[at] = gradients[at], None
        iteration = self.call.deposit(list(map(found.get, self.call.trainable)))
        found.clear()  # a gradient that was added to an earlier one is spent
        self.call.move_on(iteration, node)

    def find_weight(self, edge: int) -> tuple[UnitCall, Weight] | None:
        at = self.binding.tensors[edge]
        return None if at in self.unreached else (self.call, self.weights[at])


class _Layer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, layer: LayerCall, args: list[Any], *_: Tensor | None) -> tuple[Any, ...]:
        ctx.set_materialize_grads(False)
        ctx.layer, results = layer, layer.forward(args)
        ctx.kinds = [(each.shape, each.dtype, each.device) for each in results]
        flags = zip(results, layer.binding.halves.differentiable, strict=True)
        ctx.mark_non_differentiable(*(each for each, needs in flags if not needs))
        return tuple(results)

    @staticmethod
    @compat.untraced
    def backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        layer: LayerCall = ctx.layer
        binding, selective = layer.binding, compat.backward_is_selective()
        tangents = {
            at: grads[at] for at, needs in enumerate(binding.halves.differentiable) if needs
        }
        absent = [at for at, each in tangents.items() if each is None]
        for at in absent:
            shape, dtype, device = ctx.kinds[at]
            tangents[at] = torch.zeros(shape, dtype=dtype, device=device)
        layer.unreached = unreached(binding.sources, absent)
        trains = bool(layer.call.trainable) and compat.will_run(ctx.next_functions[0][0])
        if torch.is_grad_enabled():  # create_graph
            gradients = layer.rerun.gradients(tangents)
        else:
            gradients = layer.gradients(
                [*tangents.values()], None if selective else layer.find_weight
            )
        for at in layer.unreached:
            gradients[at] = None
        if trains:
            layer.hand_over(gradients, ctx)
        return None, None, None, *(gradients[at] for at in binding.activations)


def run(
    binding: Binding, call: UnitCall, args: Sequence[Any], rerun: Rerun
) -> Sequence[Any] | None:
    """Returns the layer's outputs, or None if this call cannot be a node."""
    if (weights := binding.weights_of(call, args)) is None:
        return None
    layer, activations = (
        LayerCall(binding, call, weights, rerun),
        (args[at] for at in binding.activations),
    )
    outputs = _Layer.apply(layer, list(args), call.token, *activations)
    for output, marks in zip(outputs, binding.halves.marks, strict=False):
        vars(output).update(marks)
    return outputs
