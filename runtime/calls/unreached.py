"""Gives no gradient to a region's inputs that only feed results which the loss does not use.

Kernels take zeros for such a result's gradient, and so give zeros. Uncompiled code gives None, for
which an optimizer skips the weight: it neither decays it nor moves it by its momentum.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from torch import Tensor

from fsdpc.runtime import compat

# For the position of an input, the positions of the results that its gradient comes from.
Sources = Mapping[int, frozenset[int]]


def unreached(sources: Sources, absent: Collection[int]) -> set[int]:
    """The inputs that get no gradient if the results at the positions `absent` have none."""
    return {at for at, results in sources.items() if results.issubset(absent)} if absent else set()


def positions_of(
    node: Any, args: Sequence[Any], outputs: Sequence[Any]
) -> tuple[list[int], dict[int, int]]:
    """The position among `args` of each of the node's edges, and among `outputs` of its outputs."""
    edges = [at for at, each in enumerate(args) if isinstance(each, Tensor)]
    return edges, {
        each.output_nr: at
        for at, each in enumerate(outputs)
        if isinstance(each, Tensor) and each.grad_fn is node
    }


def drop_unreached(
    node: Any, sources: Sources, args: Sequence[Any], outputs: Sequence[Any]
) -> None:
    """Hooks the `node` between `args` and `outputs`.

    While the node runs, its `unreached` has the edges that are to get no gradient.
    """
    edges, results = positions_of(node, args, outputs)
    node.unreached = dropped = set[int]()

    @compat.untraced
    def find(tangents: Sequence[Any]) -> None:
        found = unreached(sources, [at for place, at in results.items() if tangents[place] is None])
        dropped.clear()
        dropped.update(edge for edge, at in enumerate(edges) if at in found)

    @compat.untraced
    def drop(grads: Sequence[Any], _: Any) -> tuple[Any, ...]:
        return tuple(None if edge in dropped else each for edge, each in enumerate(grads))

    if len(edges) == len(node.next_functions):
        node.register_prehook(find)
        node.register_hook(drop)
