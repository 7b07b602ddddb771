"""Remembers how a tensor was made from shards, so that it can be made again from whole tensors.

A read needs that when the tensor meets a plain one. A write needs it when the tensor is a view:
DTensor makes a slice across the shards by gathering, so the "view" is a copy.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from fsdpc.runtime import compat
from fsdpc.runtime.tensors.owners import owner_of, weight_of

Call = tuple[Callable[..., Any], Any, dict[str, Any]]


class Recipe:
    """The call that made a tensor, and its source tensors.

    `index` picks one of the call's results. A view is a view of the first source.
    """

    def __init__(
        self, call: Call, index: int | None, sources: list[Tensor], result: Tensor, is_view: bool
    ) -> None:
        self.call, self.index, self.sources, self.is_view = call, index, sources, is_view
        self.grad_enabled = torch.is_grad_enabled()
        self.memory = memory_of(sources[0])
        self.is_alias = is_view and memory_of(result) == self.memory
        self.versions = _versions([result, *sources])

    def __deepcopy__(self, memo: dict[int, Any]) -> None:
        """Returns None: a copy tracks no source, and `async_save` would stage the sources too."""

    def replay(self, change: Callable[[DTensor], Tensor]) -> Tensor:
        """The same call, with `change(source)` in place of each sharded source."""
        func, args, kwargs = self.call
        with torch.set_grad_enabled(self.grad_enabled and torch.is_grad_enabled()):
            args, kwargs = compat.tree_map_only(DTensor, change, (args, kwargs))
            result = func(*args, **kwargs)
        return result if self.index is None else result[self.index]


def memory_of(tensor: Tensor) -> int | None:
    part = compat.local(tensor) if isinstance(tensor, DTensor) else tensor
    return compat.storage_id(compat.plain_parts(part)[0])


def _versions(tensors: list[Tensor]) -> list[Any]:
    roots = map(root_of, tensors)
    return [
        compat.dtensor_version(t) if isinstance(t, DTensor) else compat.version(t) for t in roots
    ]


def recipe_of(tensor: Tensor) -> Recipe | None:
    """Returns the tensor's recipe. None if it has none, or if a view's source has new `.data`."""
    recipe = vars(tensor).get("recipe")
    if recipe is None or weight_of(tensor) is not None:  # `Module.to` swaps one into a parameter
        return None
    is_cut = recipe.is_view and recipe.memory != memory_of(recipe.sources[0])
    return None if is_cut else recipe


def view_recipe(tensor: Tensor) -> Recipe | None:
    recipe = recipe_of(tensor)
    return recipe if recipe and recipe.is_view else None


def root_of(tensor: Tensor) -> Any:
    """The tensor that this one is a view of, or itself."""
    while recipe := view_recipe(tensor):
        tensor = recipe.sources[0]
    return tensor


def is_direct(tensor: Tensor) -> bool:
    """Whether its shard is memory of its root's shard."""
    recipe = view_recipe(tensor)
    return recipe is None or (recipe.is_alias and is_direct(recipe.sources[0]))


def is_outdated(tensor: Tensor) -> bool:
    """Whether it is a gathered view of something that has changed since."""
    recipe = view_recipe(tensor)
    if recipe is None or is_direct(tensor):
        return False
    return recipe.versions[1] != _versions(recipe.sources[:1])[0]


def follows_weights(tensor: Tensor) -> bool:
    """True if the whole of `tensor` can be rebuilt by gathering weights and replaying recipes."""
    if not isinstance(tensor, DTensor):
        return True
    if (weight := weight_of(tensor)) is not None:
        return owner_of(weight) is not None
    if (recipe := recipe_of(tensor)) is None:
        return False
    # A view follows its source. A copy matches only while neither has been changed.
    unchanged = recipe.is_view or recipe.versions == _versions([tensor, *recipe.sources])
    return unchanged and all(map(follows_weights, recipe.sources))


def on_meta(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def would_view(call: Call, source: Tensor) -> bool | None:
    """Whether the call gives views of `source` where nothing is sharded. None if it fails."""
    func, args, kwargs = call
    stand_in = on_meta(source)
    args, kwargs = compat.tree_map_only(
        DTensor, lambda each: stand_in if each is source else on_meta(each), (args, kwargs)
    )
    try:
        results = compat.tree_leaves(func(*args, **kwargs))
    except (RuntimeError, TypeError, IndexError):  # it is wrong, or it needs values
        return None
    return all(memory_of(each) == memory_of(stand_in) for each in results)
