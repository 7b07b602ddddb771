"""The class of a sharded parameter, of its gradient, and of what is computed from them."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy
import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement

from fsdpc.runtime import compat
from fsdpc.runtime.params.weight import Weight
from fsdpc.runtime.tensors import chunks, exchange, reads, writes
from fsdpc.runtime.tensors.exchange import has_terms
from fsdpc.runtime.tensors.loans import lend, pointer, shard_replaced, shard_taken, without_loans
from fsdpc.runtime.tensors.ops import Op, op_of, tensors_among
from fsdpc.runtime.tensors.owners import meet, origin_of, owner_of, waiting, weight_of
from fsdpc.runtime.tensors.recipes import (
    Call,
    Recipe,
    follows_weights,
    is_outdated,
    memory_of,
    root_of,
    would_view,
)
from fsdpc.runtime.tensors.stock_graphs import completing_sums, stand_ins
from fsdpc.runtime.tensors.stored import OneRanksShard
from fsdpc.runtime.tensors.unread import Unread

Placements = Sequence[Placement] | None

# What a forward, or its recomputation, must see of a weight that it has not gathered.
_AS_GATHERED: dict[str, Callable[[Weight], Any]] = {
    "dtype": lambda weight: weight.compute_dtype,
    "device": lambda weight: weight.comm.device,
    "is_cuda": lambda weight: weight.comm.device.type == "cuda",
}


def _as_value(name: str) -> Callable[..., Any]:
    """Builds a method, such as `item` or `numpy`, that gives the whole tensor's values."""

    @torch.compiler.disable
    def convert(tensor: ShardedTensor, *args: Any, **kwargs: Any) -> Any:
        # `torch.tensor` calls these with dispatch off. The tensor's gather may still be running.
        with compat.with_dispatch(), waiting(tensor):
            value = getattr(_whole_values(tensor), name)(*args, **kwargs)
        if isinstance(value, numpy.ndarray):
            value.flags.writeable = False  # a write would not reach the shards
        return value

    return convert


def _whole_values(tensor: ShardedTensor) -> Tensor:
    with torch.no_grad(), compat.no_torch_function():
        reads.check_reduced(tensor, "This conversion")
        if all(each.is_replicate() for each in tensor.placements) and not is_outdated(tensor):
            return compat.arrived(compat.local(tensor)).detach()
        if not reads.can_request(tensor):
            meet(tensor, "the values")
            return compat.arrived(exchange.whole_of(reads.current(tensor).detach()))
    return reads.unsharded(tensor, whole=True).detach()


def _augmented(name: str) -> Callable[[ShardedTensor, Any], Any]:
    """Builds an in-place operator, such as `+=`, that may return a new plain tensor instead.

    It does so for `penalty += loss`, because each rank's loss is its own.
    """

    def operator(tensor: ShardedTensor, other: Any) -> Any:
        with compat.no_torch_function():
            is_term = root_of(tensor) is tensor and not isinstance(tensor, nn.Parameter)
            is_new = is_term and type(other) is Tensor and reads.wants_gradient([tensor, other])
        return getattr(DTensor, f"__{name}__" if is_new else f"__i{name}__")(tensor, other)

    return operator


_TEMPLATED: dict[str, Any] = {"view_as": Tensor.view, "reshape_as": Tensor.reshape}
_TEMPLATED |= {"expand_as": Tensor.expand, "type_as": Tensor.to, "to": Tensor.to}


class ShardedTensor(DTensor):
    """A DTensor that gives the results of one unsharded tensor.

    An op runs on the shards, as DTensor's do, until it meets a plain tensor or is inside a forward.
    Then it runs on whole tensors, gathered for the purpose. See `reads.py` and `writes.py`.
    """

    __slots__ = ()

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return _apply(func, args, kwargs or {})

    # `zero_grad` reads and sets it for every parameter, and `__torch_function__` is slow.
    @property
    @compat.untraced
    def grad(self) -> Tensor | None:
        with compat.no_torch_function():
            grad = compat.grad_of(self)
        return follow(grad, self) if type(grad) is DTensor else grad

    @grad.setter
    @compat.untraced
    def grad(self, value: Tensor | None) -> None:
        with compat.no_torch_function():
            if value is None:
                compat.set_grad(self, None)
            else:
                writes.replace_grad(self, value)

    @grad.deleter
    def grad(self) -> None:
        self.grad = None

    item, tolist, numpy = _as_value("item"), _as_value("tolist"), _as_value("numpy")
    __bool__, __int__ = _as_value("__bool__"), _as_value("__int__")
    __float__, __complex__ = _as_value("__float__"), _as_value("__complex__")
    __index__, __array__ = _as_value("__index__"), _as_value("__array__")
    is_nonzero = _as_value("is_nonzero")

    def __repr__(self) -> str:  # type: ignore[override]
        with without_loans():
            return super().__repr__()

    def __format__(self, spec: str) -> str:
        return super().__format__(spec) if self.dim() or self.is_meta else format(self.item(), spec)

    def __dlpack__(self, *_: Any, **__: Any) -> Any:
        raise RuntimeError(
            "A sharded tensor has no memory of its own to share. Use .full_tensor(), on all ranks."
        )

    share_memory_ = __dlpack__

    @property
    @compat.untraced
    def as_dtensor(self) -> DTensor:
        """What a graph that may not break takes in its place. A write to it counts as a loan's."""
        with compat.no_torch_function():
            layout: Any = {"shape": self.shape, "stride": self.stride()}
            twin = DTensor.from_local(self.to_local(), self.device_mesh, self.placements, **layout)
        vars(twin)["origin"] = vars(self).get("origin")
        stand_ins.append(twin)
        return twin

    __iadd__, __isub__ = _augmented("add"), _augmented("sub")
    __imul__, __itruediv__ = _augmented("mul"), _augmented("truediv")

    __create_chunk_list__, __create_write_items__ = chunks.chunk_list, chunks.write_items
    __get_tensor_shard__ = chunks.tensor_shard

    @torch.compiler.disable
    def full_tensor(self, *, grad_placements: Placements = None) -> Tensor:
        with compat.no_torch_function():
            reads.check_reduced(self, "full_tensor")
            if grad_placements is not None:
                whole = exchange.gathered(reads.current(self))
                return DTensor.to_local(whole, grad_placements=grad_placements)
            if not reads.can_request(self):
                return exchange.whole_of(reads.current(self))
        return reads.unsharded(self, whole=True)

    @torch.compiler.disable
    def redistribute(
        self, device_mesh: DeviceMesh | None = None, placements: Placements = None, **options: Any
    ) -> DTensor:
        with compat.no_torch_function():
            to_whole = list(placements or ()) == exchange.all_replicated(self)
            if to_whole and not any(options.values()) and reads.can_request(self):
                result = DTensor.from_local(reads.unsharded(self, whole=True), self.device_mesh)
                call: Call = (Tensor.contiguous, (self,), {})
                vars(result)["recipe"] = Recipe(call, None, [self], result, is_view=False)
            else:
                with waiting(self):
                    tensor = compat.with_readable_strides(reads.current(self))
                    result = DTensor.redistribute(tensor, device_mesh, placements, **options)
            return follow(result, self)

    @torch.compiler.disable
    def to_local(self, *, grad_placements: Placements = None) -> Tensor:
        with compat.no_torch_function():
            reads.check_reduced(self, "to_local")
            tensor = reads.current(self)
            if grad_placements is not None:
                local = DTensor.to_local(tensor, grad_placements=grad_placements)
            elif list(self.placements) == exchange.all_replicated(self) and reads.can_request(self):
                return reads.unsharded(self, whole=True)
            else:
                local = exchange.local_of(tensor)
            weight = weight_of(root_of(self))
            return local if weight is None else lend(weight, local)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        with compat.no_torch_function():
            return follow(self._plain_copy(), self)

    def __reduce_ex__(self, protocol: Any) -> Any:
        with torch.no_grad(), compat.no_torch_function():
            if threading.current_thread() is threading.main_thread() and _is_served(self):
                return (
                    reads.unsharded(self, whole=True).to("cpu", copy=True).__reduce_ex__(protocol)
                )
            twin = self._plain_copy()
            if not all(each.is_replicate() for each in twin.placements):
                twin.__class__ = OneRanksShard
            return twin.__reduce_ex__(protocol)

    def _plain_copy(self) -> DTensor:
        part = compat.local(reads.current(self)).detach()
        twin = compat.dtensor_like(compat.exact_copy(part), self)
        if isinstance(self, nn.Parameter):
            compat.pose_as_parameter(twin).requires_grad_(self.requires_grad)
        return twin


def _is_served(tensor: ShardedTensor) -> bool:
    owner = owner_of(origin_of(tensor))
    return owner is not None and owner.serves_lone_ranks() and follows_weights(tensor)


# `async_save` copies only the slots that a tensor's `__slots__` lists, so DTensor's must show.
del ShardedTensor.__slots__
compat.allow_foreach(ShardedTensor)
compat.watch_shard(ShardedTensor, shard_taken, shard_replaced)


def follow(result: Any, source: Tensor) -> Any:
    """Gives a plain DTensor our class, and the weight that `source` came from."""
    if type(result) is DTensor:
        result.__class__ = ShardedTensor
        vars(result)["origin"] = vars(source).get("origin")
        compat.forbid_pointer(result)
    return result


def allow_in_stock_graphs(kind: type) -> None:
    compat.trace_as_attribute(kind, "as_dtensor", functools.partial(completing_sums, follow=follow))


allow_in_stock_graphs(ShardedTensor)


@torch.compiler.disable
def _apply(func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    op, call = op_of(func), (func, args, kwargs)
    with compat.no_torch_function():
        if op.is_metadata:
            return _metadata(op, func, args, kwargs)
        tensors = tensors_among(args, kwargs)
        if any(isinstance(each, Unread) for each in tensors):
            call = _with_values(op, call, tensors)
            tensors = tensors_among(args := call[1], kwargs)
        if op.name in _TEMPLATED and (shaped := _without_template(op, args)) is not None:
            return _apply(*shaped, kwargs)
        targets = writes.targets_of(op, args, kwargs)
        reads.check_operands(op, call, tensors, targets)
        if targets:
            return writes.write(op, call, targets, tensors)
        if not reads.needs_unsharded(op, tensors):
            result = exchange.completed(reads.on_shards(op, call, tensors), tensors)
            return _remember(op, call, tensors, result)
        origins = [origin_of(each) for each in tensors if isinstance(each, ShardedTensor)]
        weight = next((each for each in origins if each and len(each.shape) == 2), None)
    if weight is not None and (owner := owner_of(weight)) is not None:
        call = (owner.wrap(func, weight), args, kwargs)
    in_parts = any(w and not w.layout.is_plain and reads.is_computing(w) for w in origins)
    return reads.on_unsharded(call, reads.as_argument if in_parts else reads.unsharded)


def _without_template(op: Op, args: Any) -> tuple[Callable[..., Any], Any] | None:
    """The same op with a shape or a dtype in place of a plain tensor, so that it stays a view."""
    if len(args) != 2 or not isinstance(args[1], Tensor) or isinstance(args[1], DTensor):
        return None
    if reads.wants_gradient(args[:1]):  # then autograd allows no write to a weight's view
        return None
    if op.name in ("type_as", "to"):
        return (Tensor.to, (args[0], args[1].dtype)) if args[0].device == args[1].device else None
    if _is_served(args[0]) and args[0].shape != args[1].shape:
        return None  # it may move rows between the ranks, and one rank may be here alone
    return _TEMPLATED[op.name], (args[0], args[1].shape)


def _with_values(op: Op, call: Call, tensors: list[Tensor]) -> Call:
    """Reads the op's `Unread` arguments. Loading a state dict keeps none of them in memory."""
    func, args, kwargs = call
    if op.name == "copy_" and isinstance(args[1], Unread):
        return func, (args[0], args[1].read_once(), *args[2:]), kwargs
    for each in tensors:
        if isinstance(each, Unread):
            each.read_whole()
    return call


def _metadata(op: Op, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    if op.name == "data" and len(args) > 1:
        return writes.replace_data(
            args[0], args[1].read_once() if isinstance(args[1], Unread) else args[1]
        )
    if op.name == "data":
        if has_terms(args[0]):
            return _apply(Tensor.detach, args, kwargs)
        result, call = follow(func(*args), args[0]), (Tensor.detach, args, kwargs)
        vars(result)["recipe"] = Recipe(call, None, [args[0]], result, is_view=True)
        return result
    if op.name in _AS_GATHERED and reads.is_computing(weight := weight_of(args[0])):
        assert weight is not None
        # Dynamo would reject a fake that differs from its shard, or bake in the shard's answer.
        if (answer := _AS_GATHERED[op.name](weight)) != func(*args, **kwargs):
            compat.break_graph_if_tracing(f"{weight.name} is sharded, and has another {op.name}")
        return answer
    if op.name == "data_ptr":
        return pointer(args[0])
    if op.name in _HOOK_GUARDS:
        args = (args[0], _HOOK_GUARDS[op.name](args[1], args[0]))
    result = func(*args, **kwargs)
    if func is torch.autograd.grad:
        return tuple(map(follow, result, args[1]))
    return result


def _remember(op: Op, call: Call, tensors: list[Tensor], result: Any) -> Any:
    """Makes each DTensor result a `ShardedTensor`, and records its recipe where one is needed.

    A result that is no view and has no graph gets no recipe, which would keep its sources alive.
    """
    source = next(tensor for tensor in tensors if isinstance(tensor, ShardedTensor))
    several = isinstance(result, (list, tuple))
    for index, each in enumerate(result) if several else [(None, result)]:
        if type(each) is not DTensor or any(each is tensor for tensor in tensors[:2]):
            continue
        follow(each, source)
        is_view = (op.may_view and source is tensors[0]) and (
            memory_of(each) == memory_of(source) or bool(would_view(call, source))
        )
        is_derived = (op.may_view or each.grad_fn is not None) and not op.is_random
        if is_view or (is_derived and all(map(follows_weights, tensors))):
            vars(each)["recipe"] = Recipe(call, index, tensors, each, is_view)
    return result


def _gradient_hook(hook: Callable[[Tensor], Any], tensor: Tensor) -> Callable[[Any], Any]:
    """Wraps a gradient hook to skip None, pass it a `ShardedTensor`, and shard its result.

    A parameter is in the graph even when it gets no gradient, and autograd still calls its hooks.
    """
    origin = vars(tensor).get("origin")  # not the tensor, which would then own itself

    def guarded(grad: Any) -> Any:
        if not isinstance(grad, DTensor):
            return None if grad is None else hook(grad)
        grad.__class__, vars(grad)["origin"] = ShardedTensor, origin
        if (new := hook(grad)) is None:
            return None
        with compat.no_torch_function():
            return writes.conform(new, grad, "A hook's result in place", is_gradient=True)

    return guarded


def _accumulation_hook(hook: Callable[[Tensor], Any], _: Tensor) -> Callable[[Tensor], Any]:
    def guarded(param: Tensor) -> Any:
        weight = weight_of(param)
        return None if weight is not None and weight.gradient.passed_over else hook(param)

    return guarded


_HOOK_GUARDS: dict[str, Any] = {
    "register_hook": _gradient_hook,
    "register_post_accumulate_grad_hook": _accumulation_hook,
}
