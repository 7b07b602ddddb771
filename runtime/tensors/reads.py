"""Runs an op that reads sharded tensors: on the shards where it can, and else on whole tensors."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial

from fsdpc.runtime import compat
from fsdpc.runtime.params.gradients import check_read
from fsdpc.runtime.params.weight import Weight
from fsdpc.runtime.tensors import exchange, meshes
from fsdpc.runtime.tensors.ops import Op, tensors_among
from fsdpc.runtime.tensors.owners import meet, origin_of, owner_of, waiting, weight_of
from fsdpc.runtime.tensors.pieces import put_part, runs_of
from fsdpc.runtime.tensors.recipes import (
    Call,
    follows_weights,
    is_outdated,
    memory_of,
    recipe_of,
    root_of,
    would_view,
)

_OVER_RANKS = {"any": "max", "all": "min"}
_PRODUCTS = {"mm", "bmm", "addmm", "matmul", "__matmul__", "__rmatmul__", "einsum", "linear"}
_EXTREMES = {"max", "min", "amax", "amin", "aminmax", "argmax", "argmin"}


def is_computing(weight: Weight | None) -> bool:
    """Whether the caller expects this weight to be a plain tensor."""
    owner = owner_of(weight)
    return owner is not None and (owner.computing() or compat.in_function_forward())


def check_operands(op: Op, call: Call, tensors: list[Tensor], targets: list[Tensor]) -> None:
    """`check_reduced`, for each of the op's `tensors` whose values it reads."""
    for root in map(root_of, tensors if "out" in call[2] else tensors[len(targets) :]):
        if "held" in vars(root) and not _skips_values(op, call, tensors[0]):
            check_reduced(root, op.name)


def check_reduced(tensor: Tensor, op: str) -> None:
    """Raises if `op` would read a gradient that is not reduced yet, and cannot be now."""
    if "held" in vars(root := root_of(tensor)):
        if (owner := owner_of(origin_of(root))) is not None:
            owner.before_early_read()
        check_read(root, op)


def _skips_values(op: Op, call: Call, source: Tensor) -> bool:
    if op.name in ("to", "cpu", "cuda"):  # `meta` cannot tell whether these move anything
        return memory_of(call[0](*call[1], **call[2])) == memory_of(source)
    return op.is_factory or (op.may_view and bool(would_view(call, source)))


def needs_unsharded(op: Op, tensors: list[Tensor]) -> bool:
    # DTensor itself takes a constant scalar, such as a learning rate.
    if any(not isinstance(t, DTensor) and (t.dim() or t.requires_grad) for t in tensors):
        return True
    if op.is_random and not op.is_factory and wants_gradient(tensors):
        return True  # a recipe would draw other numbers at each use
    sharded = [tensor for tensor in tensors if isinstance(tensor, DTensor)]
    # An autograd Function's `zeros_like(weight)` is there to take this rank's whole gradient.
    # Under tensor parallelism an activation may be a DTensor too.
    sharded = [tensor for tensor in sharded if type(tensor) is not DTensor] or sharded
    expects_plain = is_computing(origin_of(sharded[0])) or (
        op.is_factory and compat.in_function_backward()
    )
    return expects_plain and all(map(follows_weights, sharded))


def wants_gradient(tensors: list[Tensor]) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


def can_request(tensor: DTensor) -> bool:
    """Whether to gather it as part of the step, so that the ranks need not all do so."""
    weight = origin_of(tensor)
    owner = owner_of(weight)
    in_loss = owner is not None and owner.in_step() and wants_gradient([tensor])
    is_served = owner is not None and owner.serves_lone_ranks() and not wants_gradient([tensor])
    return (in_loss or is_served or is_computing(weight)) and follows_weights(tensor)


def unsharded(tensor: DTensor, whole: bool = False, needs_graph: bool | None = None) -> Tensor:
    """Returns the unsharded tensor, with the gradient that one process would give.

    Weights are gathered as for a forward. Inside a forward, a tensor-parallel weight is returned as
    its module sees it, unless `whole` is set.
    """
    with compat.no_torch_function():
        if not follows_weights(tensor):
            return exchange.whole_of(current(tensor))
        needs_graph = wants_gradient([tensor]) if needs_graph is None else needs_graph
    if (weight := weight_of(tensor)) is not None:
        owner = owner_of(weight)
        assert owner is not None
        # A copy of the weights, such as an average or an export, must not be rounded.
        is_copy = not (needs_graph or owner.in_step() or is_computing(weight))
        is_rounded = weight.dtype != weight.compute_dtype or owner.serves_lone_ranks()
        if is_copy and is_rounded and not weight.layout.is_quantized:
            return owner.read_exact(weight)
        read = owner.read(weight)
        return read if is_computing(weight) and not whole else weight.layout.whole(read)
    recipe = recipe_of(tensor)
    assert recipe is not None
    return recipe.replay(lambda each: unsharded(each, whole, needs_graph))


def on_unsharded(call: Call, read: Callable[[DTensor], Tensor] = unsharded) -> Any:
    func, args, kwargs = call
    args, kwargs = compat.tree_map_only(DTensor, read, (args, kwargs))
    return func(*args, **kwargs)


def as_argument(tensor: DTensor) -> Tensor:
    """`unsharded`, but the DTensors of a layer's own tensor parallelism stay as they are."""
    return tensor if type(tensor) is DTensor else unsharded(tensor)


def current(tensor: DTensor) -> Any:
    """Returns `tensor`, or rebuilds it if it is a gathered view whose source has changed."""
    if not is_outdated(tensor):
        return tensor
    recipe = recipe_of(tensor)
    assert recipe is not None
    whole = recipe.replay(lambda each: DTensor.to_local(exchange.gathered(current(each))))
    return DTensor.from_local(whole, tensor.device_mesh).redistribute(placements=tensor.placements)


def on_shards(op: Op, call: Call, tensors: list[Tensor]) -> Any:
    func, args, kwargs = call
    if any(map(is_outdated, tensors)):
        args, kwargs = compat.tree_map_only(DTensor, current, (args, kwargs))
    if op.is_random:
        return _draw((func, args, kwargs), tensors)
    if _takes_extremes(op, call) and any(map(_has_empty_shards, tensors)):
        meet(tensors[0], op.name)  # no elements have no maximum, so one rank alone would raise
        args = compat.tree_map_only(
            DTensor, lambda each: exchange.gathered(each) if _has_empty_shards(each) else each, args
        )
    if meshes.are_mixed(tensors):
        return _across_meshes(op, (func, args, kwargs), tensors)
    if op.name in _OVER_RANKS and len(args) == 1 and not kwargs and not exchange.has_terms(args[0]):
        return _over_all_elements(func, args[0], _OVER_RANKS[op.name])
    if op.is_factory or op.is_foreach or (op.is_pointwise and tensors[0].dim()):
        return func(*args, **kwargs)
    if op.name in _PRODUCTS:  # DTensor would gather a factor with no agreement
        meet(tensors[0], "a matrix product")
    try:
        with waiting(tensors[0]):
            return func(*args, **kwargs)
    except RuntimeError as error:
        if not op.may_view or would_view(call, tensors[0]) is None:
            if not compat.lacks_rule(error):
                raise
            meet(tensors[0], op.name)
            return on_unsharded((func, args, kwargs), exchange.whole_of)
    # DTensor refuses some views, such as one that flattens uneven shards.
    views = on_unsharded((func, args, kwargs), lambda t: DTensor.to_local(exchange.gathered(t)))
    mesh = next(tensor.device_mesh for tensor in tensors if isinstance(tensor, DTensor))
    return compat.tree_map_only(Tensor, lambda view: DTensor.from_local(view, mesh), views)


def _takes_extremes(op: Op, call: Call) -> bool:
    values = (*call[1], *call[2].values()) if op.name.endswith("norm") else ()
    orders = {str(each) for each in values if isinstance(each, (float, str))}
    return op.name in _EXTREMES or bool(orders & {"inf", "-inf"})


def _has_empty_shards(tensor: Tensor) -> bool:
    """The same answer on every rank. The last rank's shard is the shortest."""
    if not isinstance(tensor, DTensor) or not tensor.numel():
        return False
    last = [size - 1 for size in tensor.device_mesh.shape]
    return not all(runs_of(tensor.shape, tensor.device_mesh, tensor.placements, last))


def _over_all_elements(func: Callable[..., Any], tensor: DTensor, over_ranks: str) -> DTensor:
    """`any` or `all`, as each rank's term. DTensor gathers the whole tensor from torch 2.14 on."""
    placements = [p if p.is_replicate() else Partial(over_ranks) for p in tensor.placements]
    term = func(compat.local(tensor).detach())
    return compat.make_dtensor(term, tensor.device_mesh, placements, term.shape)


def _across_meshes(op: Op, call: Call, tensors: list[Any]) -> Any:
    if op.is_foreach:
        results: dict[int, Any] = {}
        for indices, (func, args, kwargs) in meshes.split_foreach(call):
            results |= zip(indices, func(*args, **kwargs), strict=True)
        return [results[index] for index in sorted(results)]
    are_scalars = not any(each.dim() or not isinstance(each, DTensor) for each in tensors)
    if op.name == "stack" and are_scalars and not wants_gradient(tensors):
        return meshes.stack(tensors)
    func, args, kwargs = call
    first = max(tensors, key=Tensor.dim)
    args = tuple(meshes.scalar_for(each, first) for each in args)
    if meshes.are_mixed(tensors_among(args, kwargs)):
        return on_unsharded(call, exchange.whole_of)
    return func(*args, **kwargs)


def _draw(call: Call, tensors: list[Tensor]) -> Any:
    """Each rank draws the whole result, as one process would, and keeps its part."""
    like, *others = [tensor for tensor in tensors if isinstance(tensor, DTensor)]
    name = call[0].__name__
    is_elementwise = name.endswith("_like") or name in ("bernoulli", "normal", "poisson", "dropout")
    if others or not is_elementwise or exchange.has_terms(like):
        return on_unsharded(call, exchange.whole_of)
    part = compat.local(like).detach()
    padded = part.new_zeros(like.shape)
    put_part(padded, part, like)
    result = exchange.sharded_like(whole := on_unsharded(call, lambda _: padded), like)
    if not part.is_meta:
        exchange.match_replicas(result)
    return result.requires_grad_(whole.requires_grad)
