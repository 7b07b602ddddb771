"""Gives the results of whole tensors to a stock `torch.compile(fullgraph=True)` function.

Such a graph may not break, so it takes stock DTensors in place of ours. Their sums and norms would
be one rank's terms, so the graph completes each one, and its results get our class back.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, fx
from torch.distributed.tensor import DTensor

from fsdpc.runtime import compat
from fsdpc.runtime.tensors.exchange import has_terms, summed_placements
from fsdpc.runtime.tensors.owners import meet

Backend = Callable[[fx.GraphModule, Sequence[Any]], Callable[..., Any]]

# The stand-ins that Dynamo has asked for, until their graph or the next forward runs. Its guard
# against aliases compares addresses, and a dead stand-in's address would be used again.
stand_ins: list[DTensor] = []


def completing_sums(backend: Backend, follow: Callable[[Any, Tensor], Any]) -> Backend:
    """Wraps a Dynamo backend. `follow(result, source)` gives a DTensor our class."""

    @functools.wraps(backend)
    def compile_graph(module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        ours = [at for at, each in enumerate(inputs) if "origin" in getattr(each, "__dict__", ())]
        if not ours:
            return backend(module, inputs)
        placeholders = module.graph.find_nodes(op="placeholder")
        derived = {placeholders[at] for at in ours}
        has_sums = _complete_sums(module, derived)
        is_derived = [each in derived for each in module.graph.output_node().args[0]]  # type: ignore[union-attr]
        # The cache's key omits a shard's own size, so a rank could load another's kernels.
        with compat.no_autograd_cache():
            compiled = backend(module, inputs)

        def run(*args: Any) -> Any:
            stand_ins.clear()
            source = args[ours[0]]
            if has_sums:
                meet(source, "a sum or norm")
            pairs = zip(compiled(*args), is_derived, strict=True)
            return [follow(result, source) if is_ours else result for result, is_ours in pairs]

        return run

    return compile_graph


def _complete_sums(module: fx.GraphModule, derived: set[fx.Node]) -> bool:
    """Also adds to `derived` every node that is computed from it. True if there is any sum."""
    graph, has_sums = module.graph, False
    for node in list(graph.nodes):
        if derived.isdisjoint(node.all_input_nodes):
            continue
        derived.add(node)
        if has_terms(node.meta.get("example_value")):
            users, has_sums = list(node.users), True
            with graph.inserting_after(node):
                derived.add(total := graph.call_function(_completed, (node,)))
            total.meta = dict(node.meta)
            for user in users:
                user.replace_input_with(node, total)
    module.recompile()
    return has_sums


def _completed(tensor: DTensor) -> DTensor:
    return tensor.redistribute(placements=summed_placements(tensor))
