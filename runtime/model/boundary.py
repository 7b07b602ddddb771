"""Stands in for a module's call: unsharded weights on the way in, shards again on the way out."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import nn

from fsdpc.runtime import compat
from fsdpc.runtime.calls.saved import SavedTensors, has_foreign_hooks
from fsdpc.runtime.calls.stashed import release_stashed
from fsdpc.runtime.calls.unit_call import UnitCall
from fsdpc.runtime.comm.tape import named
from fsdpc.runtime.compat.nested import map_tensors, tensors_in
from fsdpc.runtime.execution.iteration import Iteration
from fsdpc.runtime.loss.heads import Heads, may_be_head
from fsdpc.runtime.loss.lazy import with_dense_logits
from fsdpc.runtime.model.checks.data_writes import watching
from fsdpc.runtime.model.hooks import Hooks
from fsdpc.runtime.model.units import Unit
from fsdpc.runtime.params.group import Group
from fsdpc.runtime.params.param_set import ParamSet
from fsdpc.runtime.params.weight import Weight

Body = Callable[[nn.Module, tuple[Any, ...], dict[str, Any]], Any]
Method = Callable[..., Any] | None


class Boundary:
    name: str

    def __init__(
        self, unit: Unit, group: Group, slots: Sequence[tuple[dict[str, Any], str, Weight]]
    ) -> None:
        self.unit, self.group, self.slots = unit, group, slots
        self.weights = list(dict.fromkeys(weight for _, _, weight in slots))
        self.recurrent = [each for each in unit.owners if isinstance(each, nn.RNNBase)]
        for table, _, weight in slots:
            weight.is_recurrent |= any(table is compat.parameter_table(r) for r in self.recurrent)
        self.is_quantized = any(weight.layout.is_quantized for weight in self.weights)
        self.compiled: Body | None = None
        self.least_bytes = 0  # of inputs that are worth compiling it for
        self.hooks = Hooks(unit)
        # What an earlier `module.compile()` installed still does the computing.
        self.own_call: Method = None
        self.leaves_casts_to_autocast = False  # so that labels and timesteps are not rounded

    @property
    def unsharded_bytes(self) -> int:
        return sum(weight.unsharded_bytes for weight in self.weights)

    def call(
        self,
        iteration: Iteration,
        params: ParamSet,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        method: Method,
        compiled: bool,
        heads: Heads,
    ) -> Any:
        unit_call = UnitCall(iteration, params, self.name, self.weights)
        calls = iteration.calls
        outer = len(calls.swapped)
        for table, name, weight in self.slots:
            calls.swapped.append([table, name, table[name]])
            table[name] = compat.pose_as_parameter(unit_call.shown[weight])
        for rnn in self.recurrent:
            compat.relist_weights(rnn)
        iteration.calls.stack.append(unit_call)
        pushed = torch.is_grad_enabled() and SavedTensors.push(iteration, unit_call)
        first_node = compat.next_node_number()
        try:
            if (policy := self.group.policy).cast_forward_inputs and not self._autocast_casts():
                args, kwargs = _cast((args, kwargs), policy.param_dtype)
            with named("forward", self.name):
                output, suspects = self._compute(unit_call, args, kwargs, method, compiled, heads)
            unit_call.check_unchanged(suspects)
            for table, name, weight in self.slots:
                if compat.storage_id(table[name]) not in iteration.calls.open:
                    unit_call.check_replaced(weight, table[name])
            if self.is_quantized and not compat.in_backward():
                hooks = SavedTensors(iteration, unit_call, None)
                release_stashed(hooks, tensors_in(output), first_node)
            has_experts = params.is_partitioned and any(w.has_experts for w in self.weights)
            if has_experts and not compat.in_backward():
                unit_call.read_all_first(tensors_in(output))
        finally:
            if pushed:
                compat.pop_saved_tensor_hooks()
            iteration.calls.stack.pop()
            for table, name, shard in calls.swapped[outer:]:
                table[name] = shard
            del calls.swapped[outer:]
            for rnn in self.recurrent:
                compat.relist_weights(rnn)
            unit_call.close()
        # A policy given to `torch.compile` is about the model's output, not each layer's.
        if self.group.by_hand or not self.unit.name:
            output = _cast(output, policy.output_dtype)
        if (profiler := iteration.meter.profiler) is not None:
            for tensor in tensors_in(output):
                profiler.watch(tensor)
        return output

    def _autocast_casts(self) -> bool:
        """A trainer turns autocast on by replacing the model's `forward`."""
        if not self.leaves_casts_to_autocast:
            return False
        is_wrapped = not self.unit.name and "forward" in vars(self.unit.module)
        return is_wrapped or torch.is_autocast_enabled(self.group.mesh.device_type)

    def is_worth_compiling(self, args: tuple[Any, ...]) -> bool:
        least = self.least_bytes
        return not least or any(
            type(each) is torch.Tensor and each.nbytes >= least for each in args
        )

    def _compute(
        self,
        unit_call: UnitCall,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        method: Method,
        compiled: bool,
        heads: Heads,
    ) -> tuple[Any, Collection[Weight]]:
        """Returns the module's output, and the weights that it may have written to unseen.

        See Note [Writes through data].
        """
        module, may_run_head = self.unit.module, self._may_run_head(heads.suspects)
        if method is None and self.own_call is not None:
            args, kwargs = with_dense_logits((args, kwargs))
            return self.own_call(*args, **kwargs), self.weights
        is_eager = may_run_head or method or not compiled or self.hooks.checkpoints_inside
        if self.compiled is not None and not is_eager and self.is_worth_compiling(args):
            if heads.latest:  # Dynamo cannot trace lazy logits
                args, kwargs = with_dense_logits((args, kwargs))
            output = self.compiled(module, args, kwargs)
            return output, () if unit_call.is_one_graph else self.weights
        call = method or functools.partial(compat.call_module, module)
        with heads.watching(may_run_head), watching(unit_call.shown) as suspects:
            return call(*args, **kwargs), suspects

    def _may_run_head(self, suspects: Collection[Weight]) -> bool:
        """True if this module may run the output projection or the loss.

        `suspects` are the possible head weights. A module above the layers may use any of them.
        """
        if not suspects or type(self.unit.module).forward is nn.Embedding.forward:
            return False
        if has_foreign_hooks():  # a checkpoint must find the same kernels when it recomputes
            return False
        return self.unit.role in ("trunk", "shell") or any(w in self.weights for w in suspects)


def head_candidates(boundaries: Sequence[Boundary], weights: Sequence[Weight]) -> list[Weight]:
    """Returns the weights that are shaped like an output projection, and not only a layer's."""

    def kind(boundary: Boundary) -> object:
        return type(boundary.unit.module), *(weight.shape for weight in boundary.weights)

    alike, inside, outside = Counter(map(kind, boundaries)), set[Weight](), set[Weight]()
    for each in boundaries:
        # `fully_shard` makes a layer of any module, a head too.
        is_alone = each.group.by_hand and alike[kind(each)] == 1
        for weight in each.weights:
            is_most = is_alone and 2 * weight.unsharded_bytes > each.unsharded_bytes
            (inside if each.unit.role == "layer" and not is_most else outside).add(weight)
    return [w for w in weights if may_be_head(w) and (w in outside or w not in inside)]


def _cast(value: Any, dtype: torch.dtype | None) -> Any:
    if dtype is None:
        return value
    return map_tensors(value, lambda t: t.to(dtype) if t.is_floating_point() else t)
