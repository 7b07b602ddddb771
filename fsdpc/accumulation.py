"""Gradient accumulation as one compiled loop over any number of microbatches."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from typing import Any, cast

from torch import Tensor, nn

from fsdpc.microbatches import NumMicroBatchesCalculator
from fsdpc.runtime.compat.nested import map_tensors, tensors_in
from fsdpc.runtime.model.interceptor import require_model_state
from fsdpc.runtime.model.loop.accumulate import DataEnded, accumulate, refuse
from fsdpc.runtime.model.loop.balance import balance

# What `balance` gets from a rank that could not read its microbatches. The step then says why.
_FAILED = "a rank has no microbatches"


def forward_backward(
    model: nn.Module,
    loss_fn: Callable[[Any, Any], Tensor],
    *,
    calculator: NumMicroBatchesCalculator | None = None,
    balance: bool = False,
) -> AccumulationStep:
    """Returns `step`. `step(microbatches)` adds the mean loss's gradients to `.grad`.

    `loss_fn(model, microbatch)` returns that microbatch's mean loss. With a `calculator`, `step`
    takes an iterator, and draws as many microbatches as are due. With `balance`, the ranks swap
    microbatches so that each has about as much work.
    """
    return AccumulationStep(model, loss_fn, calculator, balance)


class AccumulationStep:
    def __init__(
        self,
        model: nn.Module,
        loss_fn: Callable[[Any, Any], Tensor],
        calculator: NumMicroBatchesCalculator | None,
        balance: bool,
    ) -> None:
        self._model_state = require_model_state(model, "fsdpc.forward_backward")
        if not callable(loss_fn):
            raise TypeError(f"loss_fn is {loss_fn!r}. Give a function of (model, microbatch).")
        if calculator is not None and not isinstance(calculator, NumMicroBatchesCalculator):
            raise TypeError(f"calculator is {calculator!r}. Give one from fsdpc.microbatches.")
        if not isinstance(balance, bool):
            raise TypeError(f"balance is {balance!r}. Give True or False.")
        self._balances = balance
        ranks = len(self._model_state.peers.ranks)
        if (assumed := getattr(calculator, "data_parallel_size", ranks)) != ranks:
            raise ValueError(
                f"The calculator has data_parallel_size={assumed}, but the model is sharded over "
                f"{ranks} rank(s). Build it with data_parallel_size={ranks}."
            )
        self._model, self._loss_fn, self._calculator = model, loss_fn, calculator
        # Its own code says which loss this is, so a script may build `step` anew at every step.
        code = getattr(getattr(loss_fn, "func", loss_fn), "__code__", type(loss_fn))
        self._name = f"accumulation step {self._model_state.number_loss(code)}"
        self._drawn: list[Any] = []
        self.consumed_samples = 0  # over all ranks; counted only with a calculator

    def __call__(
        self, microbatches: Any, weights: Iterable[Any] | Callable[[Any], Any] | None = None
    ) -> Tensor:
        """Returns the mean loss over all ranks' microbatches, as a detached scalar.

        `weights` has a number for each microbatch, such as its count of tokens, or is a function
        that gives one. The mean is then weighted, over all ranks together.
        """
        calculator = self._calculator
        try:
            batches = (
                _split(microbatches) if calculator is None else self._draw(microbatches, calculator)
            )
            due = 0 if calculator is None else calculator.get()
            numbers = _weigh(batches, weights if len(batches) >= due else None)
        except Exception as error:
            if self._balances:
                balance(self._model_state, (), (), _FAILED)
            refuse(self._model_state, self._name, error)
            raise
        count = len(batches)
        if self._balances:
            dealt = balance(self._model_state, batches, numbers, "")
            if isinstance(dealt, str) and dealt != _FAILED:
                raise ValueError(
                    f"balance=True cannot send microbatches between the ranks: {dealt}. Use "
                    "tensors, numbers, text, and lists or dicts of those, or remove balance=True."
                )
            batches, numbers = (batches, numbers) if isinstance(dealt, str) else dealt
        loss_of = functools.partial(self._loss_fn, self._model)
        try:
            loss = accumulate(
                self._model_state, self._name, loss_of, batches, numbers, due, [self._loss_fn]
            )
        except DataEnded as error:
            raise StopIteration(str(error)) from None
        if calculator is not None:
            del self._drawn[:count]
            self.consumed_samples += calculator.get_current_running_global_batch_size()
        return loss

    def _draw(self, data: Any, calculator: NumMicroBatchesCalculator) -> list[Any]:
        if not isinstance(data, Iterator):
            raise TypeError(
                f"With a calculator, step takes an iterator, but it got a {type(data).__name__}, "
                "which would start again at every step. Write data = iter(loader) once."
            )
        calculator.update(self.consumed_samples, consistency_check=True, verbose=True)
        count = calculator.get()
        # Whatever a step that raised had drawn is used first, so that no sample is lost.
        self._drawn.extend(itertools.islice(data, max(count - len(self._drawn), 0)))
        return self._drawn[:count]

    def state_dict(self) -> dict[str, int]:
        return {"consumed_samples": self.consumed_samples}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Resumes the calculator's schedule. Moving the data on as far is the caller's part."""
        consumed = state.get("consumed_samples") if isinstance(state, Mapping) else None
        if not isinstance(consumed, int) or consumed < 0:
            raise ValueError(f"The state is {state!r}. Give what step.state_dict() returned.")
        if self._calculator is not None:
            self._calculator.update(consumed, consistency_check=True)
        self.consumed_samples, self._drawn = consumed, []


def _split(microbatches: Any) -> list[Any]:
    if not isinstance(microbatches, (Tensor, Mapping)):
        if not isinstance(microbatches, Iterable) and not isinstance(microbatches, Sized):
            raise TypeError(
                f"step got a {type(microbatches).__name__}. Give an iterable of microbatches, or "
                "a tensor or dict of tensors whose first dimension counts them."
            )
        return list(cast(Iterable[Any], microbatches))
    shapes = [list(tensor.shape) for tensor in tensors_in(microbatches)]
    if not shapes or not all(shapes) or len({shape[0] for shape in shapes}) > 1:
        raise ValueError(
            "Every tensor's first dimension must count the microbatches, but the shapes are "
            f"{shapes}. Stack the microbatches alike, or pass a list of them."
        )
    return [
        map_tensors(microbatches, lambda tensor, index=index: tensor[index])  # type: ignore[misc]
        for index in range(shapes[0][0])
    ]


def _weigh(batches: list[Any], weights: Any) -> list[float]:
    if weights is None:
        return [1.0] * len(batches)
    numbers = [float(each) for each in (map(weights, batches) if callable(weights) else weights)]
    if len(numbers) != len(batches) or not all(0 <= each < math.inf for each in numbers):
        raise ValueError(
            f"weights is {numbers} for {len(batches)} microbatches. "
            "Give one finite number, zero or more, for each."
        )
    return numbers
