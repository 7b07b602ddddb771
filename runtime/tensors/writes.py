"""Makes an in-place op change the shards that hold the elements that it writes.

A pointwise op on the shards' own memory is DTensor's. Any other op runs on a whole tensor that has
this rank's part in its place, through the same views, and then that part is copied back.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from fsdpc.runtime import compat
from fsdpc.runtime.params.gradients import check_write
from fsdpc.runtime.params.weight import check_not_quantized
from fsdpc.runtime.tensors import exchange, meshes, reads
from fsdpc.runtime.tensors.ops import Op, op_of, tensors_among
from fsdpc.runtime.tensors.owners import describe, origin_of, owner_of, weight_of
from fsdpc.runtime.tensors.pieces import part_of, put_part
from fsdpc.runtime.tensors.recipes import (
    Call,
    is_direct,
    is_outdated,
    on_meta,
    root_of,
    view_recipe,
)
from fsdpc.runtime.tensors.stored import OneRanksShard, check_own


def targets_of(op: Op, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    if kwargs.get("max_norm") is not None and op.name.startswith("embedding"):
        raise RuntimeError(
            f"{op.name} with max_norm would change a sharded weight, but only has a gathered copy. "
            "Leave max_norm out, and call renorm_ on the weight after the optimizer's step."
        )
    if kwargs.get("out") is not None:
        return tensors_among([kwargs["out"]], {})
    if op.writes or kwargs.get("inplace"):
        # `torch.nn.init` passes its target by keyword.
        return tensors_among(args[:1], {}) or tensors_among((), kwargs)[:1]
    return []


def write(op: Op, call: Call, targets: list[Tensor], tensors: list[Tensor]) -> Any:
    """Runs an op that writes to `targets`. The caller has turned `__torch_function__` off."""
    func, args, kwargs = call
    for each in (each for each in tensors if type(each) is OneRanksShard):
        check_own(each, f"What was loaded for {describe(targets[0])}")
    if op.is_collective and any(isinstance(each, DTensor) for each in targets):
        return _write_collective(op, call, targets, tensors)
    if op.initialises and torch.is_grad_enabled():
        with torch.no_grad():  # as the function itself would, after it has passed the call on
            return write(op, call, targets, tensors)
    if compat.is_fused_step(op.name):
        _await_scalars(targets)
    if op.name.startswith("_amp_foreach"):
        return _unscale(op, call, targets)
    if not compat.is_fused_step(op.name) and meshes.are_mixed(tensors):
        if op.is_foreach and meshes.are_mixed(targets):
            for _, part in meshes.split_foreach(call):
                write(op, part, part[1][0], tensors_among(*part[1:]))
            return args[0]
        args = (args[0], *(meshes.scalar_for(each, targets[0]) for each in args[1:]))
        call, tensors = (func, args, kwargs), tensors_among(args, kwargs)
    plain = [each for each in tensors if _is_plain(each) and not compat.is_fused_step(op.name)]
    sharded = [target for target in targets if isinstance(target, DTensor)]
    on_shards = op.is_pointwise and len(sharded) == len(targets) and all(map(is_direct, targets))
    if op.is_foreach and op.name == "copy_" and sharded and _is_served(sharded):
        for pair in zip(*args[:2], strict=True):
            write(op_of(Tensor.copy_), (Tensor.copy_, pair, {}), [pair[0]], list(pair))
        return args[0]
    if op.is_foreach and len(targets) > 1 and (plain or not on_shards):
        for index, target in enumerate(targets):
            own = [each[index : index + 1] if _is_list(each) else each for each in args]
            write(op, (func, own, kwargs), [target], tensors_among(own, kwargs))
        return args[0]
    if not sharded:
        return _write_to_plain(call, targets[0])
    target, root = sharded[0], root_of(sharded[0])
    is_weight = weight_of(root) is not None
    if (plain or not on_shards) and reads.wants_gradient(targets if is_weight else tensors):
        fix = "Write it under torch.no_grad()" if root.is_leaf else "Write to its .full_tensor()"
        raise RuntimeError(
            f"{op.name} would change {describe(root)} in place, where a gradient is needed. {fix}."
        )
    if any(type(compat.local(each)) is not Tensor for each in sharded):
        _check_not_requantized(op, sharded, tensors)
    roots = [_prepare(op.name, each, bool(plain)) for each in sharded]
    has_values = not compat.local(root).is_meta
    for value in plain if has_values and not is_weight else ():
        if value.is_floating_point():
            exchange.check_same_on_all_ranks(value, root)
    copied = _copied_weight(op, target, root) if has_values else None
    if not on_shards:
        result = _write_to_whole(op, call, target, root)
    else:
        try:
            result = _write_to_shards(call, target, plain, tensors)
        except NotImplementedError:  # DTensor has no rule for it
            if not compat.is_fused_step(op.name):
                return write(op._replace(is_pointwise=False), call, targets, tensors)
            # It writes to many parameters and to their state, which are all sharded alike.
            args, kwargs = compat.tree_map_only(DTensor, compat.local, (args, kwargs))
            result = func(*args, **kwargs)
    is_lone = copied is not None and copied(plain[0] if plain else None)
    if has_values and not is_lone and (op.is_random or (plain and is_weight)):
        exchange.match_replicas(root)
    # `.data` and foreach ops would leave no mark, and gathered copies must see one.
    torch.autograd.graph.increment_version([compat.local(each) for each in roots])
    _after_write(roots)
    return result


def _await_scalars(targets: Sequence[Tensor]) -> None:
    """torch copies a loss scale to the host with no wait, and a CPU kernel reads it at once."""
    weights = (origin_of(each) for each in targets if isinstance(each, DTensor) and each.is_cpu)
    if (weight := next(filter(None, weights), None)) is not None:
        weight.comm.platform.finish_stream()


def _unscale(op: Op, call: Call, gradients: list[Tensor]) -> None:
    """Runs a loss scaler's kernel on the shards, and then tells every rank of any overflow."""
    func, (_, overflowed, *scale), kwargs = call
    sharded = [each for each in gradients if isinstance(each, DTensor)]
    roots = [_prepare(op.name, each, False) for each in sharded]
    shards = [compat.local(each) if isinstance(each, DTensor) else each for each in gradients]
    func(shards, overflowed, *scale, **kwargs)
    for like in {(each.device_mesh, each.placements): each for each in sharded}.values():
        exchange.combine(overflowed, like, dist.ReduceOp.MAX)
    torch.autograd.graph.increment_version([compat.local(each) for each in roots])


def _after_write(roots: Sequence[Tensor]) -> None:
    for weight in filter(None, map(weight_of, roots)):
        if (owner := owner_of(weight)) is not None:
            owner.after_write(weight)


def _write_collective(op: Op, call: Call, targets: list[Tensor], tensors: list[Tensor]) -> Any:
    """Each rank gives the whole tensor, as under DDP, and keeps its part of the result."""
    if op.name not in ("all_reduce", "broadcast"):
        raise RuntimeError(
            f"torch.distributed.{op.name} would give {describe(targets[0])} other values on each "
            "rank, and it has only one. Give it a plain tensor, such as .full_tensor()."
        )

    def finished(*args: Any, **kwargs: Any) -> Any:
        if (work := call[0](*args, **kwargs)) is not None:
            work.wait()
        return work

    with torch.no_grad():
        return write(op._replace(is_collective=False), (finished, *call[1:]), targets, tensors)


def _copied_weight(op: Op, target: Tensor, root: Tensor) -> Callable[[Tensor | None], bool] | None:
    """What to call after a copy over a whole weight, which one rank alone may be making."""
    weight = weight_of(root)
    if op.name != "copy_" or target.shape != root.shape or weight is None:
        return None
    if (owner := owner_of(weight)) is None or not owner.serves_lone_ranks():
        return None
    return functools.partial(owner.after_copy, weight, compat.local(root).detach().clone())


def _check_not_requantized(op: Op, targets: Sequence[Tensor], tensors: list[Tensor]) -> None:
    """Raises if `op` would quantise a weight anew. A copy between like tensors is allowed.

    Each shard would get scales of its own, but a gather assumes that all have the same.
    """
    kinds = {type(compat.local(each) if isinstance(each, DTensor) else each) for each in tensors}
    if op.name != "copy_" or len(kinds) > 1:
        check_not_quantized(map(origin_of, targets), f"be changed by {op.name}")


def _is_plain(tensor: Tensor) -> bool:
    """True for a non-DTensor, unless it is a constant scalar, which DTensor's ops accept."""
    return not isinstance(tensor, DTensor) and bool(tensor.dim() or reads.wants_gradient([tensor]))


def _is_served(targets: Sequence[Tensor]) -> bool:
    owner = owner_of(weight_of(root_of(targets[0])))
    return owner is not None and owner.serves_lone_ranks()


def _is_list(value: Any) -> bool:
    return isinstance(value, (list, tuple))


def _prepare(op: str, target: Tensor, from_plain: bool) -> Any:
    """Checks that `target` may be written to, and returns the tensor that it views, or itself.

    If the script holds the unsharded weight, that is resharded first.
    """
    root = root_of(target)
    if (weight := weight_of(root)) is None:
        check_write(root, op, covers_all=target.numel() == root.numel())
    elif (owner := owner_of(weight)) is not None:
        if from_plain:
            owner.before_write(weight)
        weight.finish_copies()
        if owner.serves_lone_ranks() and (op != "copy_" or target.shape != root.shape):
            owner.count_edit()
        if weight.copy is not None and weight.copy.exposed is not None:
            owner.reshard(weight.group)  # an edit of the unsharded weight came first
    return root


def _write_to_plain(call: Call, target: Tensor) -> Any:
    def read(source: DTensor) -> Tensor:
        # A copy in the weights' own dtype, such as an average of them, must not be rounded.
        weight = origin_of(source)
        rounds = weight is not None and target.dtype == weight.dtype != weight.compute_dtype
        if rounds and not (reads.can_request(source) or reads.wants_gradient([source])):
            return exchange.whole_of(reads.current(source))
        return reads.unsharded(source)

    return reads.on_unsharded(call, read)


def _write_to_shards(
    call: Call, target: DTensor, plain: list[Tensor], tensors: list[Tensor]
) -> Any:
    def as_dtensor(value: Tensor) -> Tensor:
        if isinstance(value, DTensor):
            return reads.current(value)
        if not any(value is each for each in plain):
            return value
        if value.shape == target.shape and not exchange.has_terms(target):
            return exchange.sharded_like(value, target)  # only this part goes to the device
        return exchange.replicated(value, target)

    func, args, kwargs = call
    if plain or any(map(is_outdated, tensors)):
        args, kwargs = compat.tree_map_only(Tensor, as_dtensor, (args, kwargs))
    return func(*args, **kwargs)


def _write_to_whole(op: Op, call: Call, target: DTensor, root: Any) -> Any:
    if exchange.has_terms(root):
        raise RuntimeError(
            f"{op.name} cannot change {describe(root)}, of which each rank has only a term. "
            "Write to its .full_tensor()."
        )
    part = compat.local(root).detach()
    if part.is_meta:
        return target

    def view(tensor: Tensor) -> Tensor:
        recipe = view_recipe(tensor)
        if recipe is None:
            return whole
        return recipe.replay(
            lambda each: view(each) if each is recipe.sources[0] else on_meta(each)
        )

    def argument(value: DTensor) -> Tensor:
        if value is target:
            return written
        return exchange.whole_of(reads.current(value)).to(part.device)

    with torch.no_grad():
        whole = part.new_empty_strided(root.shape, root.stride())
        if op.is_pointwise or op.is_random or op.is_positional:
            put_part(whole, part, root)
        else:
            whole.copy_(exchange.whole_of(root))
        written = view(target)
        func, args, kwargs = call
        # The target may also be a source, as in `w[order] = w`, and then all of it is read.
        if op.is_positional and sum(each is target for each in tensors_among(args, kwargs)) > 1:
            args = (args[0], *compat.tree_map_only(DTensor, exchange.whole_of, args[1:]))
        result = reads.on_unsharded((func, args, kwargs), argument)
        part.copy_(part_of(whole, root.device_mesh, root.placements))
    torch.autograd.graph.increment_version(target)
    return target if result is written else result


def replace_data(tensor: DTensor, value: Tensor) -> None:
    """Sets `.data`. DTensor's own setter would leave the old shard in place."""
    new = conform(value, tensor, "The .data")
    _prepare("Setting .data", tensor, not isinstance(value, DTensor))
    compat.replace_shard(tensor, new)
    vars(tensor).pop("recipe", None)
    _after_set(tensor, False, value, new)
    _after_write([tensor])


def replace_grad(tensor: DTensor, value: Tensor) -> None:
    if (old := compat.grad_of(tensor)) is not None and old is not value:
        check_write(old, "Setting .grad", covers_all=True)
    new = value if type(value) is DTensor else conform(value, tensor, "The gradient", True)
    compat.set_grad(tensor, new)
    _after_set(tensor, True, value, new)


def _after_set(tensor: DTensor, is_gradient: bool, value: Tensor, new: DTensor) -> None:
    weight = weight_of(tensor)
    if not isinstance(value, DTensor) and weight and (owner := owner_of(weight)) is not None:
        owner.after_set(weight, is_gradient, value, compat.local(new))


def conform(value: Tensor, like: DTensor, what: str, is_gradient: bool = False) -> DTensor:
    """`value`, sharded as `like` is, to take its place or to be its gradient."""
    if value.shape != like.shape:
        raise ValueError(
            f"{what} of {describe(like)}, of shape {list(like.shape)}, was set to a tensor of "
            f"shape {list(value.shape)}. Resize the model before you shard it."
        )
    if type(value) is OneRanksShard:
        check_own(value, f"What was loaded for {describe(like)}")
    if isinstance(value, DTensor):
        value = reads.current(value)
        same = value.placements == like.placements
        return value if same else DTensor.redistribute(value, like.device_mesh, like.placements)
    new = exchange.sharded_like(value, like)
    if compat.local(new).is_meta:
        return new
    if is_gradient or weight_of(like) is None:
        exchange.check_same_on_all_ranks(value, like)
    else:
        exchange.match_replicas(new)
    return new
