"""Functions of logits that treat each token by itself, and their values a chunk at a time.

Note [Formulas]
Where dense logits would not fit, an elementwise op or a softmax on lazy ones gives lazy logits
too, whose buffer has a formula. A reduction over the classes then runs that formula in chunks.
Autograd's own backward formulas are such ops as well, so the logits' gradient reaches the head as
one more formula, and the head takes that in chunks too.

A formula never changes. It copies its small operands, and refers to no buffer.
"""

from __future__ import annotations

import contextlib
import functools
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

_LEAST_ROWS = 32
_LIVE = 4  # a formula has about so many values at once, so its chunks are that much smaller


class Source(Protocol):
    """The part of `Head` that formulas use."""

    hidden: Tensor
    chunk: int
    outcome: Any

    def project(self, hidden: Tensor) -> Tensor: ...

    def watch(self, *tensors: Tensor | None) -> None: ...

    def computing(self) -> contextlib.AbstractContextManager[None]: ...


class RowOp(NamedTuple):
    """An op that treats each row of logits by itself."""

    kind: str  # a method of Tensor: to, mul, div, tanh or log_softmax
    args: tuple[Any, ...] = ()

    def apply(self, values: Tensor) -> Tensor:
        return getattr(values, self.kind)(*self.args)


class Rows(NamedTuple):
    """Row `i` is row `order[i]` of the formula, or else of the head's output, after `steps`."""

    head: Source
    formula: Formula | None
    order: Tensor
    steps: tuple[RowOp, ...]
    key: tuple[Hashable, ...]  # equal for equal orders, and empty for all rows in order


class PerRow(NamedTuple):
    values: Tensor  # with a row for each of the formula's


class Formula:
    def __init__(self, function: Callable[..., Tensor], operands: Sequence[Rows | PerRow]) -> None:
        """`function` takes a chunk of each operand."""
        self.function, self.operands = function, operands


class Stack(Formula):
    """The rows of each of `parts`, one part after another.

    Any row costs that row of every part. So a view that is one whole part reads that part instead.
    """

    def __init__(self, parts: Sequence[Rows]) -> None:
        self.parts, count, order = parts, len(parts), parts[0].order
        numbers = torch.arange(count, device=order.device).repeat_interleave(len(order))
        repeated = (
            each._replace(order=each.order.repeat(count), key=(object(),)) for each in parts
        )
        super().__init__(_pick, [PerRow(numbers.unsqueeze(1)), *repeated])


def _pick(numbers: Tensor, picked: Tensor, *others: Tensor) -> Tensor:
    for number, other in enumerate(others, start=1):
        picked = torch.where(numbers == number, other, picked)
    return picked


class _Step(NamedTuple):
    function: Callable[..., Tensor]
    operands: list[Hashable]


class Chunks:
    """Computes some rows. A value that several operands share is computed once in each chunk."""

    def __init__(self, rows: Rows) -> None:
        self.head, self.count, self.device = rows.head, len(rows.order), rows.order.device
        self.size = max(rows.head.chunk // _LIVE, _LEAST_ROWS)
        self.steps: dict[Hashable, _Step] = {}
        self.heads: list[Source] = []
        self.result = self._add(rows, ())
        self.uses = Counter(key for step in self.steps.values() for key in step.operands)

    def _add(self, rows: Rows, path: tuple[Hashable, ...]) -> Hashable:
        """`path` is the key of the step that gives the indices at which `rows` is read."""
        if rows.key:
            self.steps.setdefault((*path, *rows.key), _Step(rows.order.__getitem__, [path]))
            path = (*path, *rows.key)
        key: Hashable = (id(rows.formula or rows.head), path)
        if key not in self.steps and rows.formula is None:
            self.heads.append(rows.head)
            self.steps[key] = _Step(functools.partial(_project, rows.head), [path])
        elif key not in self.steps and rows.formula is not None:
            operands = [self._operand(each, path) for each in rows.formula.operands]
            self.steps[key] = _Step(rows.formula.function, operands)
        for step in rows.steps:
            self.steps.setdefault((key, step), _Step(step.apply, [key]))
            key = key, step
        return key

    def _operand(self, operand: Rows | PerRow, path: tuple[Hashable, ...]) -> Hashable:
        if isinstance(operand, Rows):
            return self._add(operand, path)
        self.steps[id(operand), path] = _Step(operand.values.__getitem__, [path])
        return id(operand), path

    def __len__(self) -> int:
        return -(-self.count // self.size)

    def __iter__(self) -> Iterator[tuple[slice, Tensor]]:
        """The caller is inside the head's `computing`."""
        for start in range(0, max(self.count, 1), self.size):
            stop = min(start + self.size, self.count)
            yield slice(start, stop), self._run(torch.arange(start, stop, device=self.device))

    def _run(self, index: Tensor) -> Tensor:
        values: dict[Hashable, Tensor] = {(): index}
        left = self.uses.copy()
        for key, (function, operands) in self.steps.items():
            values[key] = function(*map(values.__getitem__, operands))
            self.head.watch(values[key])
            left.subtract(operands)
            values = {k: each for k, each in values.items() if left[k] or k == self.result}
        return values[self.result]

    def map(self, function: Callable[[Tensor], Any]) -> list[Any]:
        """Applies `function` to each chunk, and tells each head that its logits ran in chunks."""
        for head in self.heads:
            head.outcome.chunked = True
        with self.head.computing():
            return [function(values) for values in (each for _, each in self)]

    def whole(self) -> Tensor:
        made: Tensor | None = None
        with self.head.computing():
            for rows, values in self:
                made = values.new_empty(self.count, values.shape[1]) if made is None else made
                made[rows] = values
        assert made is not None
        self.head.watch(made)
        return made


def _project(head: Source, index: Tensor) -> Tensor:
    return head.project(head.hidden.index_select(0, index))
