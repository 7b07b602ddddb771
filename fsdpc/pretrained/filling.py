"""Checks a set of stored tensors against a model, then reads each rank's own rows of them."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence

import torch
from torch import Tensor

from fsdpc.pretrained import shards
from fsdpc.pretrained.conversions import Conversion, match
from fsdpc.pretrained.keys import without_wrappers
from fsdpc.pretrained.skeleton import Skeleton
from fsdpc.pretrained.storage.formats import Entry
from fsdpc.pretrained.together import listing
from fsdpc.runtime.comm.memory.bits import as_bytes


class Filling:
    """Building one changes nothing. `state` has the skeleton's tensors, by the keys they take."""

    def __init__(
        self,
        skeleton: Skeleton,
        state: Mapping[str, Tensor],
        stored: Mapping[str, Entry],
        pair: Callable[..., list[Conversion]] = match,
    ) -> None:
        self.skeleton, self.state = skeleton, state
        self.stored = {new: stored[key] for new, key in without_wrappers(stored, state).items()}
        self.recipes = pair(skeleton.root, state, list(self.stored))
        self.chosen: dict[int, tuple[Conversion, str]] = {}  # by the id of a tensor in `state`
        self.problems = list(self._choose_recipes())

    def _choose_recipes(self) -> Iterator[str]:
        for recipe in self.recipes:
            try:
                made = recipe.run(lambda key: self.stored[key].meta())
            except Exception as error:
                self.chosen.setdefault(id(self.state[recipe.name]), (recipe, recipe.name))
                yield f"{recipe.name} cannot be made from {self._describe(recipe)} ({error})"
                continue
            for name, found in made.items():
                if (wanted := self.state.get(name)) is None:
                    continue
                first = self.chosen.setdefault(id(wanted), (recipe, name))
                if found.shape != wanted.shape:
                    origin = "" if recipe.keys == [name] else f" (from {self._describe(recipe)})"
                    yield (
                        f"{name} is {list(wanted.shape)} in the model but "
                        f"{list(found.shape)} in the checkpoint{origin}"
                    )
                elif not _castable(found.dtype, wanted.dtype):
                    yield f"{name} is {wanted.dtype} in the model but quantised to {found.dtype}"
                elif first[0] is not recipe and self._differ(first[0], recipe, wanted):
                    yield f"{first[0].keys[0]} and {recipe.keys[0]} differ, but the model ties them"

    def _describe(self, recipe: Conversion) -> str:
        """Starts with the keys that are gone from a row of experts, and then the odd shapes."""
        shapes = {key: self.stored[key].shape for key in recipe.keys}
        every = list(shapes.values())
        keys = sorted(shapes, key=lambda key: every.count(shapes[key]))
        text = listing([f"{key} {list(shapes[key])}" for key in keys], most=4)
        if not keys or not _NUMBER.search(keys[0]) or recipe.converter is None:
            return text
        count = len(self.state[recipe.name]) if len(keys) > len(recipe.sources) else 0
        rows = [each[0] for each in recipe.sources.values()]
        expected = [_NUMBER.sub(f".{i}.", key) for key in rows for i in range(count)]
        absent = [key for key in expected if key not in shapes]
        return f"{text}, without {listing(absent)}" if absent else text

    def _differ(self, one: Conversion, other: Conversion, wanted: Tensor) -> bool:
        a, b = self.stored[one.keys[0]], self.stored[other.keys[0]]
        if one.converter or other.converter or a.shape != b.shape:
            return False
        return not all(
            torch.equal(*(as_bytes(each.read(rows).to(wanted.dtype)) for each in (a, b)))
            for rows in shards.own_slabs(self.skeleton.real(wanted))
        )

    def missing(self) -> list[str]:
        return [name for name, tensor in self.state.items() if id(tensor) not in self.chosen]

    def unused(self) -> list[str]:
        known = {key for recipe in self.recipes for key in recipe.keys}
        return [key for key in self.stored if key not in known]

    def destinations(self) -> list[Tensor]:
        wanted = (self.state[name] for _, name in self.chosen.values())
        return [real for each in wanted for real in self.skeleton.destinations(each)]

    def run(self) -> None:
        work: dict[int, tuple[Conversion, list[tuple[str, Tensor]]]] = {}
        for recipe, name in self.chosen.values():
            targets = [(name, t) for t in self.skeleton.destinations(self.state[name])]
            work.setdefault(id(recipe), (recipe, []))[1].extend(targets)
        for recipe, targets in work.values():
            follow(self.stored, recipe, targets)


def follow(
    stored: Mapping[str, Entry],
    recipe: Conversion,
    targets: Sequence[tuple[str, Tensor]],
    dtypes: Sequence[torch.dtype] = (),
) -> None:
    """Fills each target with the recipe's result of that name, cast to each of `dtypes` in turn."""

    def read(key: str) -> Tensor:
        return stored[key].read()

    def put(tensor: Tensor, values: Tensor, first_row: int = 0) -> None:
        shards.put(tensor, functools.reduce(Tensor.to, dtypes, values), first_row)

    if recipe.converter is not None and not recipe.stacks:
        made = recipe.run(read)
        for name, tensor in targets:
            put(tensor, made[name])
        return
    for name, tensor in targets:
        if recipe.stacks:
            for row in shards.own_rows(tensor):
                put(tensor, recipe.row(row).run(read)[name], row)
        else:
            for rows in shards.own_slabs(tensor):
                put(tensor, stored[recipe.keys[0]].read(rows), rows.start)
        # On a rank that holds no row of it too, so that the ranks agree on what has changed.
        torch.autograd.graph.increment_version(tensor)


_NUMBER = re.compile(r"\.\d+\.(?!.*\.\d+\.)")  # the last one in a key


def _castable(found: torch.dtype, wanted: torch.dtype) -> bool:
    """Quantised values mean nothing without their scales."""
    is_scale = found == torch.float8_e8m0fnu
    is_plain = found.is_floating_point and (found.itemsize > 1 or is_scale)
    return found == wanted or is_plain or not wanted.is_floating_point
