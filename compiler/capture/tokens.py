"""Finds the nodes of a graph that treat each token by itself, from their ops and shapes alone."""

from __future__ import annotations

import math
import operator
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from fsdpc.runtime import compat

aten = torch.ops.aten
Shape = tuple[int, ...]

RESHAPES = {aten.view, aten.reshape, aten.unsqueeze, aten.squeeze}
RESHAPES |= {each.overloadpacket for each in compat.hidden_views}
SIZED = {aten.expand, aten.slice_backward}  # their second argument is the result's shape
_ELEMENTWISE = {aten.clone, aten.alias, aten.detach, aten.expand}
_ELEMENTWISE |= {each.overloadpacket for each in compat.casts}
# These work along `dim` alone. The first kind keeps every dimension.
_ALONG = {aten.slice, aten.slice_scatter, aten.slice_backward, aten.cat, aten.split}
_ALONG |= {aten.split_with_sizes, *compat.softmaxes}
_REDUCTIONS = {aten.sum, aten.mean, aten.amax, aten.var, aten.var_mean, aten.logsumexp, aten.select}


class Axis(NamedTuple):
    """The dimension `dim` holds `outer` runs of all tokens, one after another."""

    dim: int
    outer: int = 1


class Rule(NamedTuple):
    """A node can be computed a tile at a time, from these tiles of its operands."""

    result: Axis | None  # None if the tiles' results add up to it
    operands: Mapping[Node, Axis]  # the others are read whole


def packet(node: Node) -> Any:
    return getattr(node.target, "overloadpacket", node.target)


def rule_for(node: Node, source: Node, axis: Axis, shapes: Mapping[Node, Shape]) -> Rule | None:
    """`source` is an operand that is cut along `axis`. A tuple has the shape of its first item."""
    op, shape, result = packet(node), shapes[source], shapes[node]
    if op in (aten.mm, aten.addmm):
        return _product(node, source, axis)
    if op in RESHAPES or op is operator.getitem:
        moved = axis if op is operator.getitem else _reshaped(shape, result, axis)
        return moved and Rule(moved, {source: axis})
    if op in (aten.permute, aten.t, aten.transpose):
        return Rule(axis._replace(dim=_order(node, len(shape)).index(axis.dim)), {source: axis})
    from_end = axis.dim - len(shape)
    alike = {
        each: axis._replace(dim=len(shapes[each]) + from_end)
        for each in node.all_input_nodes
        if len(shapes.get(each, ())) >= -from_end and shapes[each][from_end] == shape[axis.dim]
    }
    takes_all = op in (aten.slice, aten.slice_backward) and result == shape
    if op in _ELEMENTWISE or takes_all or torch.Tag.pointwise in getattr(node.target, "tags", ()):
        return Rule(axis._replace(dim=len(result) + from_end), alike)
    if op is aten.native_layer_norm and source is node.args[0]:
        return Rule(axis, {source: axis}) if -from_end > len(node.args[1]) else None  # type: ignore[arg-type]
    if op not in _ALONG | _REDUCTIONS:
        return None
    given = compat.op_argument(node, "dim")
    dims = [each % len(shape) for each in ([given] if isinstance(given, int) else given or ())]
    if axis.dim in dims or not dims:
        return Rule(None, alike) if op is aten.sum else None
    removed = sum(each < axis.dim for each in dims) * (len(result) < len(shape))
    return Rule(axis._replace(dim=axis.dim - removed), alike)


def _product(node: Node, source: Node, axis: Axis) -> Rule | None:
    left, right = node.args[-2:]
    assert isinstance(left, Node) and isinstance(right, Node)
    if left is right or (len(node.args) == 3 and node.args[0].meta["val"].dim() > 1):  # type: ignore[union-attr]
        return None
    if (source, axis.dim) in ((left, 0), (right, 1)):
        return Rule(axis, {source: axis}) if source is left or len(node.args) == 2 else None
    inner = {left: axis._replace(dim=1), right: axis._replace(dim=0)}
    return Rule(None, inner) if source in inner and len(node.args) == 2 else None


def _reshaped(old: Shape, new: Shape, axis: Axis) -> Axis | None:
    tokens, after = old[axis.dim] // axis.outer, math.prod(old[axis.dim + 1 :])
    for dim, size in enumerate(new):
        if size % tokens == 0 and math.prod(new[dim + 1 :]) == after:
            return Axis(dim, size // tokens)
    return None


def _order(node: Node, rank: int) -> list[int]:
    args: Any = node.args
    if packet(node) is aten.permute:
        return [each % rank for each in args[1]]
    order, (first, second) = list(range(rank)), args[1:] or (0, -1)
    order[first], order[second] = order[second], order[first]
    return order
