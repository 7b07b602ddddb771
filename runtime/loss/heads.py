"""Finds a model's heads by what it computes, and decides when their logits are lazy.

A head is a product of many rows with a weight that has far more outputs than inputs. A module that
may hold one runs uncompiled, under a mode that sees its products. Each rank decides alone: lazy
logits need no collective, and dense ones ask for theirs as any other new use of a weight does.
"""

from __future__ import annotations

import contextlib
import functools
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from fsdpc.runtime import compat
from fsdpc.runtime.calls.saved import has_foreign_hooks
from fsdpc.runtime.execution.coordinator import Coordinator
from fsdpc.runtime.execution.iteration import Iteration
from fsdpc.runtime.loss import gradients
from fsdpc.runtime.loss.head import LEAST_ROWS, Buffer, Head, Outcome, chunk_rows
from fsdpc.runtime.loss.ignored import Ignored
from fsdpc.runtime.loss.lazy import LazyLogits
from fsdpc.runtime.params.weight import Weight
from fsdpc.runtime.profiling.recorder import Profiler

_LEAST_CLASSES = 256
# After this many calls in a row with nothing gained, a weight is no longer taken for a head's.
_PATIENCE = 2
_DENSE_BYTES = 16  # that a dense loss holds for each logit: four tensors in fp32
_NOTHING = contextlib.nullcontext()

Operands = tuple[Any, Any, Any]  # the hidden states, the weight as `linear` takes it, and the bias


def _linear(input: Any, weight: Any, bias: Any = None) -> Operands:
    return input, weight, bias


def _matmul(input: Any, other: Any) -> Operands:
    return input, other.t() if compat.storage_id(other) and other.dim() == 2 else None, None


def _addmm(input: Any, mat1: Any, mat2: Any) -> Operands:
    return *_matmul(mat1, mat2)[:2], input


_PRODUCTS: dict[Any, Callable[..., Operands]] = {
    functional.linear: _linear,
    torch.addmm: _addmm,
    torch.matmul: _matmul,
    Tensor.matmul: _matmul,
    Tensor.__matmul__: _matmul,
}


def is_wide(classes: int, width: int) -> bool:
    return classes >= max(2 * width, _LEAST_CLASSES)


def may_be_head(weight: Weight) -> bool:
    is_matrix = weight.layout.is_plain and len(weight.shape) == 2
    return is_matrix and is_wide(max(weight.shape), min(weight.shape))


class Heads:
    """Tracks one model's output projections, and decides which calls get lazy logits."""

    def __init__(self, coordinator: Coordinator[Iteration]) -> None:
        self.coordinator = coordinator
        self.candidates: list[Weight] = []
        self.fused: Callable[..., Tensor] | None = None  # see `Head`
        self.ignored = Ignored(coordinator.peers)
        self.mode = _Products(self)
        self.suspects: Collection[Weight] = ()  # the candidates that this call watches
        self.multiplied: set[Weight] = set()  # in this call
        # By the weight and the grad mode: calls in a row that did not multiply by it, and steps in
        # a row whose lazy logits were dense in the end.
        self.idle: Counter[tuple[Weight, bool]] = Counter()
        self.wasted: Counter[tuple[Weight, bool]] = Counter()
        self.chunked: set[tuple[Weight, bool]] = set()  # has ever had a chunked loss
        self.recent: deque[tuple[tuple[Weight, bool], Outcome]] = deque(maxlen=64)
        self.latest: dict[bool, tuple[str, int, Outcome]] = {}  # with its rows to a chunk

    def review(self) -> bool:
        """Learns from the calls since the last review. True if some head turns dense."""
        used = [(key, each) for key, each in self.recent if each.chunked or each.wasted]
        self.recent.clear()
        gained = {key for key, each in used if not each.wasted}
        self.chunked |= gained
        for key in (keys := {key for key, _ in used}):
            self.wasted[key] = 0 if key in gained else self.wasted[key] + 1
        return any(self.wasted[key] == _PATIENCE for key in keys)

    @contextlib.contextmanager
    def call(self, elements: int, is_whole: bool) -> Iterator[None]:
        """Goes around a call of the model, or of a part of it, whose inputs have `elements`."""
        grad = torch.is_grad_enabled()
        self.multiplied = set()
        self.suspects = [
            weight
            for weight in (self.candidates if self._allows_lazy() else ())
            if elements > self._most_dense(weight, grad)
            and self.wasted[weight, grad] < _PATIENCE
            and not (is_whole and self.idle[weight, grad] >= _PATIENCE)
        ]
        try:
            yield
            for weight in self.suspects if is_whole else ():
                key = weight, grad
                self.idle[key] = 0 if weight in self.multiplied else self.idle[key] + 1
        finally:
            self.suspects = ()

    def _most_dense(self, weight: Weight, grad: bool) -> int:
        """Returns the largest input size at which a call is not watched for this head.

        The limit drops once the loss has been chunked, because a plan for a chunked loss has no
        room for the dense loss of a whole chunk.
        """
        return LEAST_ROWS if (weight, grad) in self.chunked else chunk_rows(min(weight.shape))

    def may_chunk(self) -> bool:
        """Whether a large enough call would get lazy logits."""
        keys = ((weight, torch.is_grad_enabled()) for weight in self.candidates)
        return any(max(self.wasted[key], self.idle[key]) < _PATIENCE for key in keys)

    def note_read(self, weight: Weight) -> None:
        """Counts a direct read of `weight` as a use of the head, so that calls stay watched.

        A model that reads its head's weight has a loss of its own, as under TRL, and its code stays
        uncompiled. Dynamo would break the graph at that read, and would compile the rest only from
        the third step on, when the other ranks have long finished compiling.
        """
        self.multiplied.add(weight)

    def watching(self, may_run_head: bool) -> AbstractContextManager[Any]:
        return self.mode if may_run_head else _NOTHING

    def _allows_lazy(self) -> bool:
        # `generate` is a scope around its forwards, and reads all that they return.
        generating = len(self.coordinator.scopes) > 1
        return not (
            generating
            or compat.in_backward()
            or compat.in_function_forward()
            or compat.in_function_transform()
            or has_foreign_hooks()
        )

    def run(self, func: Callable[..., Any], weight: Weight | None, /, *args: Any, **kw: Any) -> Any:
        """Calls `func`, lazily if it is a head's product. With no `weight`, it looks for one."""
        if func in _PRODUCTS and not kw.keys() & {"out", "alpha", "beta"} and self._allows_lazy():
            with compat.no_torch_function():
                hidden, matrix, bias = _PRODUCTS[func](*args, **kw)
                if _is_head(hidden, matrix, bias) and (weight := self._suspect(weight, matrix)):
                    self.multiplied.add(weight)
                    if (logits := self._project(weight, hidden, matrix, bias)) is not None:
                        return logits
        return func(*args, **kw)

    def _suspect(self, weight: Weight | None, matrix: Tensor) -> Weight | None:
        iteration = self.coordinator.iteration
        if weight is None and iteration is not None:
            _, weight = iteration.calls.open.get(compat.storage_id(matrix), (None, None))
        if weight is None or (iteration is not None and iteration.calls.stack):
            return weight if weight in self.suspects else None
        is_wasted = self.wasted[weight, torch.is_grad_enabled()] >= _PATIENCE
        return weight if weight in self.candidates and not is_wasted else None

    def _project(
        self, weight: Weight, hidden: Tensor, matrix: Tensor, bias: Tensor | None
    ) -> Tensor | None:
        if hidden.shape[:-1].numel() <= LEAST_ROWS:
            return None
        given, device = [hidden, matrix] if bias is None else [hidden, matrix, bias], hidden.device
        dtypes = {each.dtype for each in given}
        if not hidden.is_meta and torch.is_autocast_enabled(device.type):
            low = torch.get_autocast_dtype(device.type)
            dtypes = {each if each == torch.float64 else low for each in dtypes}
        dtype = dtypes.pop()
        if dtypes or not all(each.is_floating_point() and each.device == device for each in given):
            return None
        with compat.no_dispatch_at_all():
            like = torch.empty(*hidden.shape[:-1], len(matrix), dtype=dtype, device="meta")
        # Copies, because the script may write to the originals before it reads the logits.
        hidden = hidden.to(dtype, copy=True, memory_format=torch.contiguous_format).flatten(0, -2)
        matrix, bias = matrix.to(dtype), None if bias is None else bias.to(dtype, copy=True)
        find_profiler = functools.partial(_profiler, self.coordinator)
        head = Head(weight.name, hidden, matrix, bias, find_profiler, self.fused, self.ignored)
        head.is_tight = True
        if (iteration := _iteration(self.coordinator)) and iteration.program:
            head.chunk = iteration.program.chunk or head.chunk
            head.is_tight = _DENSE_BYTES * like.numel() > iteration.choice.spare
            head.most_bytes = iteration.choice.most
        if (profiler := head.profiler()) is not None:
            profiler.watch(hidden)
            head.counted = profiler.outlives_site(matrix)
        grad = torch.is_grad_enabled()
        self.recent.append(((weight, grad), head.outcome))
        self.latest[grad] = weight.name, head.chunk, head.outcome
        make = functools.partial(LazyLogits, Buffer(head, None, ()), like, device)
        return gradients.project(head, make, hidden, matrix, bias)

    def gained(self) -> bool:
        """Whether the latest lazy logits, of training if there was any, went to a chunked loss."""
        outcome = self.latest[max(self.latest)][2] if self.latest else Outcome()
        return outcome.chunked and not outcome.wasted

    def describe(self) -> str | None:
        """How the latest loss ran, or None if the model has shown no head."""
        if not self.latest:
            return None
        name, rows, outcome = self.latest[max(self.latest)]
        if not self.gained():
            return f"not chunked, because the script needs all the logits of {name}"
        read = ", and the script reads the logits too" if outcome.materialised else ""
        return f"chunked with {name}, {rows} tokens at a time{read}"


def not_watching() -> AbstractContextManager[None]:
    """Suspends the `_Products` mode while a nested unit runs, because Dynamo would trace it."""
    return compat.without_function_modes(_Products) if compat.count_function_modes() else _NOTHING


def _is_head(hidden: Any, matrix: Any, bias: Any) -> bool:
    given = (hidden, matrix) if bias is None else (hidden, matrix, bias)
    return (
        all(compat.storage_id(each) and not each.is_nested for each in given)
        and matrix.dim() == 2
        and is_wide(*matrix.shape)
        and hidden.shape[-1:] == matrix.shape[1:]
        and (bias is None or bias.shape == matrix.shape[:1])
    )


def _iteration(coordinator: Coordinator[Iteration]) -> Iteration | None:
    """The iteration that is running, or else the latest that waits for the script's loss."""
    return coordinator.iteration or next(reversed(list(coordinator.at_loss)), None)


def _profiler(coordinator: Coordinator[Iteration]) -> Profiler | None:
    return iteration.meter.profiler if (iteration := _iteration(coordinator)) else None


class _Products(TorchFunctionMode):
    def __init__(self, heads: Heads) -> None:
        super().__init__()
        self.heads = heads

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if torch.compiler.is_compiling() or func not in _PRODUCTS:
            return func(*args, **kwargs or {})
        return self.heads.run(func, None, *args, **kwargs or {})
