"""Runs the matrix products that are weights' gradients, in place of a region's backward kernels.

Note [Products]
No other kernel reads such a product. So it can add straight into the gradient that the rank holds
already, or wait until the program has a reduction to hide behind it. Autograd then gets None for
that weight. This is done only where the product would have gone to the layer's node unseen.

A GPU multiplies in 16 bits straight into fp32, where that is the dtype of the reduction. The result
is sent as it is. A cast would cost a pass over the gradient, in many small kernels that each wait
for a product to leave the GPU, and so hold up the reduction and every gather behind it.

An embedding's gradient is such a product too, with a matrix of ones that is given by its indices.
It adds only to the rows that were looked up, and never waits.
"""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fsdpc.runtime import compat
from fsdpc.runtime.calls.unit_call import UnitCall
from fsdpc.runtime.params.accumulator import add_rows
from fsdpc.runtime.params.weight import Weight
from fsdpc.runtime.profiling.recorder import Recorder
from fsdpc.runtime.profiling.trace import Site


class Product(NamedTuple):
    """The gradient `left @ right` of one input of a region."""

    edge: int  # among the tensors that the region takes
    operands: tuple[int, int]  # equal numbers mean the same values, perhaps transposed
    dtype: torch.dtype  # of the gradient
    rows: int = 0  # of an embedding, for which `left` has indices


# Gives the call and the weight behind a region's input tensor, if its gradient may skip autograd.
Finder = Callable[[int], tuple[UnitCall, Weight] | None]


def weight_at(edges: Sequence[tuple[Any, int]], edge: int) -> tuple[UnitCall, Weight] | None:
    """The weight that autograd would give this edge's gradient to, with nothing in between."""
    source, index = edges[edge]
    call = getattr(source, "unit_call", None)
    if isinstance(call, UnitCall) and (weight := call.trainable[index]) in call.unseen:
        return call, weight
    return None


class _Running(threading.local):
    finder: Finder | None = None  # of the layer's node whose backward is running
    products: Products | None = None


current = _Running()


@contextlib.contextmanager
def running(finder: Finder | None) -> Iterator[None]:
    current.finder = finder or (lambda _: None)
    try:
        yield
    finally:
        current.finder = None


class Products:
    """Computes or defers the weight-gradient products of one run of a region's backward."""

    def __init__(self, products: Sequence[Product], inputs: int) -> None:
        self.products, self.find = products, current.finder
        self.gradients: dict[int, Tensor | None] = {}  # for autograd, by the product's number
        self.copies: dict[int, Tensor] = {}  # of operands, whose memory the kernels will reuse
        if self.find is None:
            edges = list(getattr(node := compat.current_node(), "next_functions", ()))
            for edge in getattr(node, "unreached", ()):
                edges[edge] = None, 0
            if len(edges) == inputs and not compat.backward_is_selective():
                self.find = functools.partial(weight_at, edges)

    def run(self, number: int, left: Tensor, right: Tensor) -> None:
        product = self.products[number]
        found = self.find and self.find(product.edge)
        if found and self._take(*found, product, left, right):
            self.gradients[number] = None
        else:
            if product.rows:
                result = right.new_zeros(product.rows, right.shape[-1])
                add_rows(result, left, right)
            else:
                result = torch.mm(left, right)
            dtype = product.dtype
            self.gradients[number] = result if result.dtype == dtype else result.to(dtype)

    def _take(
        self, unit_call: UnitCall, weight: Weight, product: Product, left: Tensor, right: Tensor
    ) -> bool:
        iteration = unit_call.iteration.for_backward()
        cursor = iteration.cursor
        deferred = cursor.machine.program.deferred if cursor and not cursor.finished else ()
        defers = (unit_call.label, weight) in deferred and not product.rows
        is_narrow = min(left.itemsize, product.dtype.itemsize) == 2
        widens = weight.gradient.widens and is_narrow and not product.rows
        if weight.gradient.local is None and not (defers or widens):
            return False
        with compat.no_torch_function():
            if not iteration.coordinator.gradients.use(weight):
                return False
        if defers:
            left, right = map(self._copy, product.operands, (left, right))
            recorder = iteration.meter.recorder
            late = (
                recorder,
                recorder.site,
                weight.gradient.add_product,
                left,
                right,
                product.dtype,
            )
            weight.gradient.deferred.append(functools.partial(_run_late, *late))
        elif product.rows:
            weight.gradient.add_lookups(left, right)
        else:
            weight.gradient.add_product(left, right, product.dtype)
        return True

    def _copy(self, number: int, operand: Tensor) -> Tensor:
        """Copies an operand, once. An odd `number` is the transpose of the even one before it."""
        if (copy := self.copies.get(number // 2)) is None:
            copy = self.copies[number // 2] = (operand.t() if number % 2 else operand).clone()
        return copy.t() if number % 2 else copy


def _run_late(recorder: Recorder, site: Site, add: Any, *operands: Any) -> None:
    with recorder.counting_for(site), compat.no_autocast(), torch.no_grad():
        add(*operands)
