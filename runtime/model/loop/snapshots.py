"""Takes snapshots of the state that microbatches share, compares them, and puts one back."""

from __future__ import annotations

import operator
import random
import sys
from collections.abc import Collection, Iterable, Sequence
from itertools import chain, starmap
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor

from fsdpc.runtime import compat
from fsdpc.runtime.comm.memory.bits import as_bytes, checksum
from fsdpc.runtime.model.loop.generators import Generators
from fsdpc.runtime.model.loop.reach import ABSENT, Reach, read, write
from fsdpc.runtime.model.loop.settings import NAMES, SETTINGS
from fsdpc.runtime.params.weight import Weight, Writes

# The kinds of thing that may change. FIXED ones cannot be put back.
ITEM, SEQUENCE, TENSOR, RANDOM, FIXED = "item", "sequence", "tensor", "random", "fixed"
INPUT = "input"  # a microbatch's small tensor, which is compared by its version alone
_LOG = "log"  # the item of a FIXED key for a long container that only the loss function holds
TRAINABLE = "trainable_flags"  # the item for all weights' `requires_grad`
_MOST_COPIED_BYTES = 1 << 16


class Key(NamedTuple):
    kind: str
    owner: int  # an id
    item: Any = None

    @property
    def ends_jamming(self) -> bool:
        """Whether a backward may read it, and cannot be shown it as its own forward left it."""
        return self.kind == FIXED and self.item != _LOG


Snapshot = dict[Key, Any]


class _Tables:
    """Lists the values of many dicts. The list is the same object until a dict is written to.

    A model has thousands of them, and every site of a jammed step asks.
    """

    def __init__(self, tables: Sequence[dict[Any, Any]]) -> None:
        self.tables = tables
        self.empty = [each for each in tables if not each]  # most are tables of hooks
        self.filled = [each for each in tables if each]
        self.versions: list[int] | None = None
        self.listed: list[Any] = []

    def values(self) -> list[Any]:
        is_sure = compat.DICTS_HAVE_VERSIONS and not any(self.empty) and all(self.filled)
        versions = list(map(compat.dict_version, self.filled)) if is_sure else None
        if versions is None or versions != self.versions:
            self.listed = [*chain.from_iterable(map(dict.values, self.tables))]
        self.versions = versions
        return self.listed


class _Trainable:
    """Shows the weights' `requires_grad` as one attribute, which a snapshot can put back."""

    __slots__ = ("params",)

    def __init__(self, weights: Sequence[Weight]) -> None:
        self.params = [weight.param for weight in weights]

    @property
    def trainable_flags(self) -> str:
        with compat.no_torch_function():
            flags = bytes(map(operator.attrgetter("requires_grad"), self.params))
        return sys.intern(flags.hex())  # snapshots compare by identity

    @trainable_flags.setter
    def trainable_flags(self, value: str) -> None:
        with compat.no_torch_function():
            for param, flag in zip(self.params, bytes.fromhex(value), strict=True):
                param.requires_grad = bool(flag)


class SharedState:
    """`look` returns the same snapshot until something changes, which it checks quickly."""

    def __init__(
        self,
        reach: Reach,
        weights: Sequence[Weight],
        inputs: Iterable[Tensor],
        device: torch.device,
        by_value: bool,
    ) -> None:
        """Only `by_value` finds a write through `.data`, and it makes the host wait for a GPU."""
        self.reach, self.writes, self.by_value = reach, Writes(weights), by_value
        self.objects = {**reach.dicts, **reach.sequences, **reach.tensors, **reach.opaque}
        given = {id(each): each for each in inputs if id(each) not in reach.tensors}
        self.objects |= {key: (each, "a microbatch's tensor") for key, each in given.items()}
        self.inputs = [t for t in given.values() if compat.storage_id(t) and _is_small(t)]
        defaults: list[Any] = [torch.default_generator, random, numpy.random]
        if device.type == "cuda":
            defaults.append(torch.cuda.default_generators[device.index])
        self.objects |= reach.generators | {id(each): (each, "") for each in defaults}
        self.generators = Generators([*defaults, *(each for each, _ in reach.generators.values())])
        tensors = [each for each, _ in self.objects.values() if isinstance(each, Tensor)]
        self.small = [each for each, _ in reach.tensors.values() if _is_small(each)]
        copied = set(map(id, (*self.small, *self.inputs)))
        self.large = [each for each in tensors if id(each) not in copied]
        self.tables = _Tables([each for each, _ in reach.dicts.values()])
        self.sequences = [each for each, _ in reach.sequences.values()]
        reach.attributes |= {(id(SETTINGS), name): (SETTINGS, name) for name in NAMES}
        trainable = _Trainable(weights)
        reach.attributes[id(trainable), TRAINABLE] = trainable, "a parameter's requires_grad"
        self.attributes = [(owner, key[1]) for key, (owner, _) in reach.attributes.items()]
        self.marks, self.snapshot = self._marks(), self._take()

    def _marks(self) -> tuple[list[Any], list[Any], list[Any]]:
        """Two lists of objects to compare by identity, and one of plain values."""
        objects = [*chain.from_iterable(self.sequences), *starmap(read, self.attributes)]
        values = [*map(self._mark, self.small), *self._fixed().values()]
        values += map(compat.version, self.inputs)
        return self.tables.values(), objects, values + self.generators.states()

    def _mark(self, tensor: Tensor) -> Any:
        if not (self.by_value or tensor.is_cpu):
            return compat.version(tensor), None
        return compat.version(tensor), as_bytes(tensor).cpu().numpy().tobytes()

    def _fixed(self) -> Snapshot:
        found = {Key(FIXED, id(each)): compat.version(each) for each in self.large}
        for number, (each, _) in self.reach.opaque.items():
            is_array = isinstance(each, numpy.ndarray)
            is_small = is_array and each.nbytes <= _MOST_COPIED_BYTES
            key = Key(FIXED, number, _LOG if number in self.reach.logs else None)
            found[key] = each.tobytes() if is_small else is_array or len(each)
        return found | {Key(FIXED, 0): self.writes()}

    def checksums(self) -> dict[str, int]:
        """Of the tensors that are too large to copy, by name. The host waits for them."""
        tensors = self.reach.tensors.values()
        return {name: checksum(compat.spanned(t)) for t, name in tensors if not _is_small(t)}

    def _take(self) -> Snapshot:
        found = self._fixed()
        for number, (table, _) in self.reach.dicts.items():
            found.update((Key(ITEM, number, key), value) for key, value in dict.items(table))
        found |= {Key(ITEM, id(owner), key): read(owner, key) for owner, key in self.attributes}
        found |= {Key(SEQUENCE, n): list(each) for n, (each, _) in self.reach.sequences.items()}
        found |= {Key(TENSOR, id(t)): (self._mark(t), t.detach().clone()) for t in self.small}
        found |= {
            Key(INPUT, id(t)): ((compat.version(t),), t.detach().clone()) for t in self.inputs
        }
        states = zip(self.generators.watched, self.generators.states(), strict=True)
        return found | {Key(RANDOM, id(each)): state for each, state in states}

    def look(self, anew: bool = False) -> Snapshot:
        old, self.marks = self.marks, self._marks()
        is_same = all(map(_are_identical, old[:2], self.marks)) and old[2] == self.marks[2]
        if anew or not is_same:
            self.snapshot = self._take()
        return self.snapshot

    def changes(self, old: Snapshot, new: Snapshot) -> list[Key]:
        if old is new:
            return []
        keys = [*old, *(key for key in new if key not in old)]
        return [k for k in keys if not _is_same(k.kind, old.get(k, ABSENT), new.get(k, ABSENT))]

    def to_restore(self, old: Snapshot, new: Snapshot) -> list[Key]:
        """What `put` must write to turn `new` into `old`. Random generators are left as they are.

        Where values are not compared, any small tensor may differ: BatchNorm's kernel, for one,
        moves no version.
        """
        keys = self.changes(old, new)
        if not self.by_value:
            keys += [k for k in old if k.kind == TENSOR and old[k] is not new[k]]
        return [key for key in dict.fromkeys(keys) if key.kind not in (RANDOM, FIXED)]

    def put(self, snapshot: Snapshot, keys: Collection[Key]) -> None:
        """Gives these things the values that they had in `snapshot`."""
        for key in keys:
            owner, value = self._named(key)[0], snapshot.get(key, ABSENT)
            if key.kind == ITEM:
                write(owner, key.item, value)
            elif key.kind == SEQUENCE:
                owner.clear()
                (owner.update if isinstance(owner, set) else owner.extend)(value)
            elif key.kind in (TENSOR, INPUT) and owner.is_inference():  # it has no version
                with torch.inference_mode():
                    owner.copy_(value[1])
            elif key.kind in (TENSOR, INPUT):
                owner.data.copy_(value[1])
                compat.set_version(owner, value[0][0])
            elif key.kind == RANDOM:
                self.generators.restore(owner, value)
        if keys:
            self.marks = self._marks()
            self.snapshot = self.snapshot | {key: snapshot.get(key, ABSENT) for key in keys}

    def _named(self, key: Key) -> tuple[Any, str]:
        if (found := self.reach.attributes.get((key.owner, key.item))) is not None:
            return found
        owner, name = self.objects.get(key.owner, (None, "a parameter"))
        return owner, f"{name}.{key.item}" if key.kind == ITEM else name

    def describe(self, key: Key) -> str:
        return "draws random numbers" if key.kind == RANDOM else f"changes {self._named(key)[1]}"


def _is_small(tensor: Tensor) -> bool:
    return tensor.nbytes <= _MOST_COPIED_BYTES and tensor.is_contiguous()


def _are_identical(old: Sequence[Any], new: Sequence[Any]) -> bool:
    return old is new or len(old) == len(new) and all(map(operator.is_, old, new))


def _is_same(kind: str, old: Any, new: Any) -> bool:
    if old is new or kind == ITEM:
        return old is new or type(old) is type(new) in (int, float, str) and old == new
    if kind == SEQUENCE:
        return _are_identical(old, new)
    return old[0] == new[0] if kind in (TENSOR, INPUT) else old == new
