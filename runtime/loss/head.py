"""One call of a head, and the tensors that can be computed from it row by row."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fsdpc.runtime import compat
from fsdpc.runtime.comm.deadlocks import script_line
from fsdpc.runtime.loss.formulas import Chunks, Formula, RowOp, Rows, Stack
from fsdpc.runtime.loss.ignored import Ignored
from fsdpc.runtime.profiling.recorder import Profiler

LEAST_ROWS, _MOST_ROWS, _MOST_CHUNKS = 128, 2048, 32


def chunk_rows(width: int, tokens: int = 0) -> int:
    """Returns the rows per chunk: about `width`, the hidden size.

    Each chunk adds to all of the weight's gradient, and `width` rows of logits are that large.
    """
    return max(min(max(width, LEAST_ROWS), _MOST_ROWS), -(-tokens // _MOST_CHUNKS))


def exact_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


@dataclass
class Outcome:
    """What the script did with one call's logits."""

    chunked: bool = False  # a loss ran in chunks
    materialised: bool = False
    dense_gradient: bool = False

    @property
    def wasted(self) -> bool:
        return self.dense_gradient or (self.materialised and not self.chunked)


class Head:
    """The values behind `hidden @ weight.T + bias`, as they were in the forward."""

    def __init__(
        self,
        name: str,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        profiler: Callable[[], Profiler | None],
        fused: Callable[..., Tensor] | None,
        ignored: Ignored,
    ) -> None:
        """`fused` is the compiled form of `kernel.fusible`, if there is one."""
        self.name, self.profiler, self.fused, self.ignored = name, profiler, fused, ignored
        self.hidden, self.weight = hidden.detach(), weight.detach()
        self.bias = None if bias is None else bias.detach()
        self.version = compat.version(weight)
        self.tokens, self.classes = len(hidden), len(weight)
        self.chunk = chunk_rows(weight.shape[1], self.tokens)
        self.outcome = Outcome()
        self.counted: object = None  # a profiler counts the weight while this lives
        self.node: Callable[[], Any] = lambda: None  # the logits' autograd node, while it lives
        self.is_observed = False  # the script wants the gradient of the logits themselves
        self.rows_to_spare = self.tokens // 4  # a budget for small reads, which are not cached
        self.is_tight = False  # dense logits would not fit the plan; see Note [Formulas]
        self.most_bytes = 1 << 62  # the most that dense logits could take under any plan

    def check_unchanged(self) -> None:
        if compat.version(self.weight) != self.version:
            raise RuntimeError(
                f"These logits are computed when they are read, but the unsharded {self.name} "
                "was written to since the forward. Read them before the write, or pass "
                "options={'recompute': False}."
            )

    def project(
        self, hidden: Tensor, out: Tensor | None = None, classes: slice = slice(None)
    ) -> Tensor:
        self.check_unchanged()
        if self.bias is None:
            return torch.mm(hidden, self.weight[classes].t(), out=out)
        return torch.addmm(self.bias[classes], hidden, self.weight[classes].t(), out=out)

    def kept_rows(self, counted: Tensor, chunk: int) -> Tensor | None:
        """The rows to compute, if not all. A profile must show the memory that all would take."""
        if counted.is_meta or len(counted) <= chunk or self.profiler() is not None:
            return None
        return self.ignored.kept_rows(counted, chunk, 6 * self.weight.numel())

    def watch(self, *tensors: Tensor | None) -> None:
        if (profiler := self.profiler()) is not None:
            for tensor in tensors:
                if tensor is not None:
                    profiler.watch(tensor)

    @contextlib.contextmanager
    def computing(self) -> Iterator[None]:
        profiler = self.profiler()
        with (
            profiler.timing() if profiler else contextlib.nullcontext(),
            torch.no_grad(),
            compat.no_autocast(),
        ):
            yield


class Buffer:
    """Stands for the memory of some lazy logits, and of their views.

    Its row `i` is row `rows[i]` of the head's output or of a formula, after `steps`. It depends on
    no other buffer, so a write to one changes no other.
    """

    def __init__(
        self,
        head: Head,
        rows: Tensor | None,
        steps: tuple[RowOp, ...],
        formula: Formula | None = None,
        count: int = 0,
    ) -> None:
        """`rows` is None for all of them, in order. A formula has `count` of them."""
        self.head: Head | None = head  # None once `values` is computed
        self.origin = weakref.ref(head)
        self.rows, self.steps, self.formula, self.count = rows, steps, formula, count or head.tokens
        self.key: tuple[Hashable, ...] = ()  # identifies the order of the rows, as `Rows.key` does
        self.values: Tensor | None = None
        self.peeks: list[Tensor] = []  # for each small read, the numbers of its rows

    def then(self, rows: Tensor, steps: tuple[RowOp, ...], is_view: bool) -> Buffer:
        """`rows` may have any shape. `is_view` says that they are a view of `all_rows`."""
        assert self.head is not None
        order = rows.clone(memory_format=torch.contiguous_format).flatten()
        made = Buffer(self.head, order, self.steps + steps, self.formula, self.count)
        made.key = self._key(rows) if is_view else (object(),)
        return made

    def _key(self, rows: Tensor) -> tuple[Hashable, ...]:
        total = self.count if self.rows is None else len(self.rows)
        if rows.is_contiguous() and rows.numel() == total:
            return self.key
        return (*self.key, (rows.shape, rows.stride(), rows.storage_offset()))

    def rows_for(self, view: Tensor, shape: Sequence[int] | None = None) -> Rows:
        """The rows behind `view`, whose last dimension is the classes, broadcast to `shape`."""
        assert self.head is not None
        rows = rows_of(view, self.all_rows(), view.dim() - 1)
        rows = rows if shape is None else rows.expand(shape)
        if isinstance(self.formula, Stack) and self.rows is None and rows.is_contiguous():
            number, offset = divmod(int(rows.storage_offset()), len(self.formula.parts[0].order))
            if not offset and rows.numel() == len(self.formula.parts[number].order):
                return self.formula.parts[number]
        return Rows(self.head, self.formula, rows.reshape(-1), self.steps, self._key(rows))

    def all_rows(self) -> Tensor:
        assert self.head is not None
        if self.rows is None:
            return torch.arange(self.count, device=self.head.hidden.device)
        return self.rows

    def compute(self, rows: Tensor | None) -> Tensor:
        """Computes `rows` of the head's output (all, if None), and applies this buffer's steps."""
        head = self.head
        assert head is not None
        if self.formula is not None:
            order = self.all_rows() if rows is None else rows
            return Chunks(Rows(head, self.formula, order, self.steps, (object(),))).whole()
        with head.computing():
            hidden = head.hidden if rows is None else head.hidden.index_select(0, rows)
            values = head.project(hidden)
            for kind, args in self.steps:
                head.watch(values)
                in_place = getattr(values, f"{kind}_", None)
                values = (in_place or getattr(values, kind))(*args)
            head.watch(values)
        return values

    def peek(self, view: Tensor, dim: int) -> Tensor:
        """Computes only the rows behind `view`, whose dimension `dim` is the classes."""
        rows = self.all_rows()
        numbers = rows_of(view, torch.arange(len(rows), device=rows.device), dim)
        self.peeks.append(numbers.flatten())
        values = self.compute(rows[self.peeks[-1]])
        return values.view(*numbers.shape, view.shape[dim]).movedim(-1, dim)

    def materialise(self) -> Tensor:
        if self.values is None:
            assert self.head is not None
            self._check_room(self.head)
            # A read in inference mode must not make later writes outside it fail.
            with torch.inference_mode(False):
                values = self.compute(self.rows)
                # A product of fewer rows may round differently, and a row must keep the values that
                # were read. The backward of `amax`, for one, looks for the value that it returned.
                for numbers in reversed(self.peeks):
                    values[numbers] = self.compute(self.all_rows()[numbers])
            self.values, self.peeks = values, []
            self.head.outcome.materialised |= len(self.values) > self.head.tokens // 4
            self.head = self.rows = self.formula = None
        return self.values

    def _check_room(self, head: Head) -> None:
        count = self.count if self.rows is None else len(self.rows)
        if (size := count * head.classes * head.weight.itemsize) > head.most_bytes:
            raise RuntimeError(
                f"{script_line()} needs all the logits of {head.name} at once. They take {size} "
                f"bytes, and memory_budget has at most {head.most_bytes} beside the model's state. "
                "Reduce over the classes first, read fewer tokens at a time, or raise the budget."
            )


def class_dim(tensor: Tensor, classes: int) -> int | None:
    """The dimension that runs over the classes, if this view of a buffer has only whole rows."""
    layout = list(zip(tensor.shape, tensor.stride(), strict=True))
    if (classes, 1) not in layout or tensor.storage_offset() % classes:
        return None
    dim = layout.index((classes, 1))
    del layout[dim]
    return dim if all(size == 1 or stride % classes == 0 for size, stride in layout) else None


def rows_of(tensor: Tensor, rows: Tensor, dim: int) -> Tensor:
    """For each position of the view but along `dim`, which of its buffer's `rows` lies there."""
    classes, others = tensor.shape[dim], [each for each in range(tensor.dim()) if each != dim]
    return rows.as_strided(
        [tensor.shape[each] for each in others],
        [tensor.stride(each) // classes for each in others],
        tensor.storage_offset() // classes,
    )
