"""Sorts optimizers into those that fsdpc steps itself, those it refuses, and the rest."""

from __future__ import annotations

import functools
from typing import Any, cast

from torch import optim

from fsdpc.runtime import compat
from fsdpc.runtime.model.optimizers.adafactor import TorchAdafactor, TransformersAdafactor
from fsdpc.runtime.model.optimizers.blockwise import Blockwise, config_of, has_even_parts
from fsdpc.runtime.model.optimizers.muon import Muon
from fsdpc.runtime.model.optimizers.shards import Algorithm, Entry, Place, by_mesh, entries_of
from fsdpc.runtime.params.weight import Weight

# By package and class, so that no library is imported for the question.
_ALGORITHMS: dict[tuple[str, str], Algorithm] = {
    ("torch", "Adafactor"): TorchAdafactor(),
    ("torch", "Muon"): Muon(),
    ("transformers", "Adafactor"): TransformersAdafactor(),
    ("bitsandbytes", "Optimizer8bit"): Blockwise(),
}
_NO_PART_OF_THE_UPDATE = {"state_dict", "load_state_dict"}
_REFUSED = {
    optim.LBFGS: "it flattens all weights into one vector, and decides from the closure's loss, "
    "which differs between the ranks, how often to call the model",
    optim.SparseAdam: "it needs sparse gradients, and a sharded weight's gradient is dense",
}


def _package(kind: type) -> str:
    return kind.__module__.partition(".")[0]


@functools.cache
def _lookup(kind: type) -> tuple[Algorithm | None, list[str]]:
    """Returns the algorithm for `kind` or a base class, and the methods that `kind` overrides."""
    for index, base in enumerate(kind.__mro__):
        if (algorithm := _ALGORITHMS.get((_package(base), base.__name__))) is not None:
            changed = {
                name
                for each in kind.__mro__[:index]
                for name, value in vars(each).items()
                if _package(each) != _package(base) and name in vars(base) and name[:2] != "__"
                if compat.without_step_hooks(value)
                is not compat.without_step_hooks(vars(base)[name])
            }
            return algorithm, sorted(changed - _NO_PART_OF_THE_UPDATE)
    return None, []


def algorithm_of(optimizer: optim.Optimizer) -> Algorithm | None:
    algorithm, changed = _lookup(cast(Any, type(optimizer)))
    return None if changed else algorithm


def check_possible(optimizer: optim.Optimizer) -> None:
    """Raises if `optimizer` cannot step sharded parameters. All ranks reach the same verdict."""
    if (reason := _objection(optimizer)) is not None:
        raise RuntimeError(
            f"{type(optimizer).__name__} cannot step sharded parameters: {reason}. Nothing was "
            "changed. Use another optimizer, such as AdamW, Adafactor or Muon."
        )


def _objection(optimizer: optim.Optimizer) -> str | None:
    for kind, reason in _REFUSED.items():
        if isinstance(optimizer, kind):
            return reason
    algorithm, changed = _lookup(cast(Any, type(optimizer)))
    if changed and isinstance(algorithm, (TorchAdafactor, TransformersAdafactor)):
        return (
            f"it overrides {', '.join(changed)} of Adafactor, whose own code fails on shards, so "
            "fsdpc's version would skip yours. A step hook can run code around the update"
        )
    if not isinstance(algorithm, Blockwise):
        return None
    if changed:
        return (
            f"it overrides {', '.join(changed)} of bitsandbytes, whose kernels take plain tensors, "
            "so its own code would see one shard in place of each weight"
        )
    for entry in entries_of(optimizer):
        if (limit := config_of(entry)["max_unorm"]) > 0:
            return (
                f"max_unorm={limit} scales the update of {entry.weight.name} by norms that "
                "bitsandbytes' kernels would take over one shard"
            )
        if entry.weight.trainable and not has_even_parts(entry):
            return (
                f"tensor or expert parallelism has cut {entry.weight.name}, of shape "
                f"{list(entry.shape)}, into unequal parts, whose 8-bit state could not be saved"
            )
    return None


def step(optimizer: optim.Optimizer, places: dict[Weight, Place]) -> None:
    """Updates these weights, which have gradients, by the optimizer's algorithm."""
    algorithm, entries = algorithm_of(optimizer), [Entry(optimizer, *e) for e in places.items()]
    assert algorithm is not None
    for entry in entries:
        if entry.shard.is_complex():
            raise RuntimeError(
                f"{type(optimizer).__name__} cannot step {entry.weight.name}, which is "
                "complex. Give it to another optimizer, such as AdamW."
            )
        if not entry.state:
            entry.state.update(algorithm.new_state(entry))
        algorithm.conform(entry, entry.state)
    for part in by_mesh(entries):
        algorithm.step(part)
    if isinstance(algorithm, Blockwise):
        vars(optimizer)["initialized"] = True
