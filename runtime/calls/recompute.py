"""Drops values that a region saved for backward, and rebuilds them when backward first asks.

The model's Python code does not run again, so hooks, caches and buffers are touched once.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fsdpc.runtime import compat
from fsdpc.runtime.calls.inputs import MOST_UNSHARED_BYTES, copy_bytes, copy_key, own_copy
from fsdpc.runtime.calls.saved import Note, SavedTensors, SavedWeight, place_of
from fsdpc.runtime.execution.activations import RERUN
from fsdpc.runtime.execution.iteration import Iteration

Kernels = Callable[[list[Any]], Sequence[Any]]

_CHANGED = (
    "{} was modified by an inplace operation between forward and backward, and {!r} needs its old "
    "values to recompute activations. Change it after backward, or set "
    "options={{'recompute': False}}."
)


class Rebuild(NamedTuple):
    """`run` takes some inputs of a forward and some of its outputs, and gives other outputs."""

    run: Kernels
    inputs: Sequence[int]
    kept: Sequence[int]
    dropped: Sequence[int]
    written: Collection[int]  # inputs that the forward changes
    is_random: bool
    work: float


def obstacle(iteration: Iteration) -> str:
    """Why nothing may be dropped at this moment, if there is a reason."""
    hooks = SavedTensors.current()
    if hooks is None or hooks.outer is not None or hooks.iteration is not iteration:
        return "the script's own checkpoint or saved-tensor hooks govern it"
    weights = iteration.calls.stack[-1].copies if iteration.calls.stack else ()
    if not all(weight.group.unshard_in_backward for weight in weights):
        return "it has set_unshard_in_backward(False)"
    return ""


def is_in_layer(iteration: Iteration) -> bool:
    """Whether the running code is inside the layer of the current site.

    Code between two layers counts for the first one's site, but is not in that layer's backward.
    """
    calls = iteration.calls.stack
    return bool(calls) and calls[-1].label == iteration.meter.recorder.site.label


def run_forward(
    iteration: Iteration,
    kernels: Kernels,
    inputs: list[Any],
    results: int,
    recipes: Mapping[int, Rebuild],
    level: int,
) -> Sequence[Any]:
    """Runs a region's forward kernels, and marks the saved values that `level` drops.

    The outputs after the first `results` are the values that autograd is about to save.
    """
    recipe = recipes[level] if level and recipes[level].dropped else None
    given, random = list(inputs), None
    if recipe is not None:
        for at in set(recipe.inputs).intersection(recipe.written):
            given[at] = compat.strided_copy(given[at])
        random = RandomState(iteration.coordinator.peers.device) if recipe.is_random else None
    outputs = kernels(inputs)
    call = _Call(iteration, given, outputs, results)
    if iteration.meter.profiler is not None:
        call.profile([recipe for level, recipe in recipes.items() if level != RERUN])
    if recipe is not None:
        call.drop(recipe, random)
    return outputs


class _Call:
    """One run of a forward, while all of its values are at hand."""

    def __init__(
        self, iteration: Iteration, inputs: list[Any], outputs: Sequence[Any], results: int
    ) -> None:
        hooks = SavedTensors.current()
        assert hooks is not None
        self.iteration, self.hooks, self.inputs, self.outputs = iteration, hooks, inputs, outputs
        self.saved = _storages(outputs[results:])

    def freed(self, recipe: Rebuild) -> dict[int, int]:
        """The bytes of each storage that nothing else of this call holds."""
        dropped = set(recipe.dropped)
        rest = (each for at, each in enumerate(self.outputs) if at not in dropped)
        held = _storages((*self.inputs, *rest))
        found = _storages(self.outputs[at] for at in dropped)
        return {storage: size for storage, size in found.items() if storage not in held}

    def needs_copy(self, value: Any) -> bool:
        """Whether recomputation needs its own copy of the input `value`.

        See Note [Exposed inputs].
        """
        if not isinstance(value, Tensor) or isinstance(value, nn.Parameter):
            return False
        return compat.storage_id(value) not in self.saved and self.hooks.owner(value) is None

    def profile(self, recipes: Sequence[Rebuild]) -> None:
        profiler, frees = self.iteration.meter.profiler, []
        assert profiler is not None
        copied: dict[Any, Tensor] = {}
        for recipe in recipes:
            read = [self.inputs[at] for at in recipe.inputs] if recipe.dropped else []
            # Of the layers that share a copy, the first one pays for it.
            fresh = {
                key: each
                for each in filter(self.needs_copy, read)
                if (key := copy_key(each)) not in profiler.copied.get(each.untyped_storage(), ())
            }
            frees.append(sum(self.freed(recipe).values()) - sum(map(copy_bytes, fresh.values())))
            copied |= fresh
            for each in read:
                if isinstance(each, Tensor) and (owner := self.hooks.owner(each)) is not None:
                    profiler.read_in_backward(owner[0].label, owner[1])
        for key, each in copied.items():
            if copy_bytes(each) > MOST_UNSHARED_BYTES:
                profiler.copied.setdefault(each.untyped_storage(), set()).add(key)
        profiler.could_drop(frees, [recipe.work for recipe in recipes])

    def drop(self, recipe: Rebuild, random: RandomState | None) -> None:
        if not (freed := self.freed(recipe)):
            return
        held = [self._hold(self.inputs[at], at in recipe.written) for at in recipe.inputs]
        held += [self._hold(self.outputs[at], False) for at in recipe.kept]
        replay = _Replay(self.iteration, recipe, held, random, sum(freed.values()))
        for index, at in enumerate(recipe.dropped):
            if compat.storage_id(tensor := self.outputs[at]) in freed:
                note = _Dropped(replay, index, tensor)
                self.iteration.meter.activations.dropping[place_of(tensor)] = note

    def _hold(self, value: Any, is_own_copy: bool) -> Any:
        if not isinstance(value, Tensor) or is_own_copy:
            return value
        if (owner := self.hooks.owner(value)) is not None:
            return SavedWeight(*owner, value)
        parked = self.iteration.meter.activations.parked.get(compat.storage_id(value))
        if not self.needs_copy(value) or (parked and parked.pieces):
            return parked.note(value) if parked else _Checked(value)
        return own_copy(self.iteration, value)


class _Checked:
    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self.version = tensor.detach(), compat.version(tensor)


class _Dropped(Note):
    def __init__(self, replay: _Replay, index: int, tensor: Tensor) -> None:
        self.replay, self.index = replay, index
        self.shape, self.strides = tensor.shape, tensor.stride()

    def rebuild(self) -> Tensor:
        tensor = self.replay.take(self.index)
        if tensor.stride() == self.strides or not all(self.strides):
            return tensor
        # The backward kernels were compiled for the layout that the forward chose.
        return tensor.new_empty_strided(self.shape, self.strides).copy_(tensor)


class _Replay:
    """Rebuilds the values that one run of a region dropped.

    Autograd owns this object through the notes, so what it holds is freed after their backward.
    """

    def __init__(
        self,
        iteration: Iteration,
        recipe: Rebuild,
        held: list[Any],
        random: RandomState | None,
        freed: int,
    ) -> None:
        self.iteration, self.recipe, self.held, self.random = iteration, recipe, held, random
        self.label, self.profiler = iteration.meter.recorder.site.label, iteration.meter.profiler
        self.counted = self.profiler and self.profiler.count_as_live(freed)
        self.rebuilt: Sequence[Tensor] = ()

    def take(self, index: int) -> Tensor:
        # A backward that keeps its graph keeps this too, and drops it with the graph.
        if not self.rebuilt:
            self.rebuilt = self._run()
        return self.rebuilt[index]

    def _run(self) -> Sequence[Tensor]:
        inputs = list(map(self._restore, self.held))
        with (
            self.iteration.for_backward().meter.recorder.recomputing(self.label),
            self.random.restored() if self.random else contextlib.nullcontext(),
            compat.no_autocast(),
            torch.no_grad(),
        ):
            for index, at in enumerate(self.recipe.inputs):
                if at in self.recipe.written:  # a failed run may be tried again
                    inputs[index] = compat.strided_copy(inputs[index])
            rebuilt = self.recipe.run(inputs)
        self.held, self.counted = [], None
        if self.profiler is not None:
            for tensor in rebuilt:
                self.profiler.watch(tensor)
        return rebuilt

    def _restore(self, held: Any) -> Any:
        if isinstance(held, SavedWeight):
            tensor = held.rebuild()
            if held.unit_call.has_changed(held.weight):
                raise RuntimeError(_CHANGED.format(f"The parameter {held.weight.name}", self.label))
            return tensor
        if not isinstance(held, _Checked):
            return held.rebuild() if isinstance(held, Note) else held
        if compat.version(held.tensor) != held.version:
            what = f"A tensor of shape {list(held.tensor.shape)}"
            raise RuntimeError(_CHANGED.format(what, self.label))
        return held.tensor


class RandomState:
    def __init__(self, device: torch.device) -> None:
        self.generators = [torch.default_generator]
        if device.type == "cuda":
            self.generators.append(torch.cuda.default_generators[device.index])
        self.states = [each.get_state() for each in self.generators]

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        present = [each.get_state() for each in self.generators]
        try:
            for generator, state in zip(self.generators, self.states, strict=True):
                generator.set_state(state)
            yield
        finally:
            for generator, state in zip(self.generators, present, strict=True):
                generator.set_state(state)


def _storages(values: Iterable[Any]) -> dict[int, int]:
    return {
        storage: each.untyped_storage().nbytes()
        for each in values
        if isinstance(each, Tensor) and (storage := compat.storage_id(each))
    }
