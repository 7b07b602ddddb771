"""Takes unsharded weights off the `ctx` of autograd Functions, where no hook sees them.

bitsandbytes keeps its weight there, which would hold every layer's copy until its backward.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from fsdpc.runtime import compat
from fsdpc.runtime.calls.saved import SavedTensors, SavedWeight


def release_stashed(hooks: SavedTensors, outputs: Sequence[Tensor], first_node: int) -> None:
    """Replaces the unsharded weights on each Function's `ctx` by notes, until its backward.

    Covers the Functions behind `outputs` whose sequence number is at least `first_node`.
    """

    def noted(value: Any) -> Any:
        owner = hooks.owner(value) if isinstance(value, Tensor) else None
        return value if owner is None else SavedWeight(*owner, value)

    for node in compat.function_nodes(outputs, first_node):
        notes = {}
        for name, value in vars(node).items():
            found = compat.tree_map_only(Tensor, noted, value) if _holds_tensor(value) else None
            if any(isinstance(each, SavedWeight) for each in compat.tree_leaves(found)):
                notes[name] = found
        if notes:
            _lend_for_backward(node, notes)


def _holds_tensor(value: Any) -> bool:
    items = value if type(value) in (tuple, list) else [value]
    return any(isinstance(each, Tensor) for each in items)


def _lend_for_backward(node: Any, notes: dict[str, Any]) -> None:
    attributes = vars(node)  # hooks that held the node would keep it alive

    @compat.untraced
    def lend(_: Any) -> None:
        attributes.update(compat.tree_map_only(SavedWeight, SavedWeight.rebuild, notes))

    attributes.update(notes)
    node.register_prehook(lend)
    node.register_hook(compat.untraced(lambda *_: attributes.update(notes)))
