"""The three matrix products of a chunk: its logits, and the gradients of the head's two inputs.

Tensor cores run at full speed only where each row of a matrix starts and ends on 16 bytes. So a
chunk's logits have padded rows, and the last few classes of an odd vocabulary get small products
of their own.
"""

from __future__ import annotations

import itertools

import torch
from torch import Tensor

from fsdpc.runtime.loss.head import Head, exact_dtype
from fsdpc.runtime.params.accumulator import add_product

_ALIGNMENT_BYTES = 16


def _aligned_below(classes: int, like: Tensor) -> int:
    return classes - classes % (_ALIGNMENT_BYTES // like.itemsize)


def _parts(head: Head, start: int = 0) -> list[slice]:
    """The classes from `start` on: all that are aligned, and then any that are left."""
    ends = sorted({start, _aligned_below(head.classes, head.weight), head.classes})
    return [slice(*pair) for pair in itertools.pairwise(ends)]


def new_logits(head: Head, rows: int) -> Tensor:
    stride = -_aligned_below(-head.classes, head.weight)
    return head.weight.new_empty_strided((rows, head.classes), (stride, 1))


def project(head: Head, hidden: Tensor, logits: Tensor) -> None:
    for part in _parts(head):
        head.project(hidden, logits[:, part], part)


def hidden_gradient(head: Head, of_logits: Tensor) -> Tensor:
    """Returns the gradient of a chunk's hidden states.

    The few unaligned classes come first, so that the large product is rounded only once.
    """
    first, *others = reversed(_parts(head))
    gradient = of_logits[:, first] @ head.weight[first]
    for part in others:
        gradient.addmm_(of_logits[:, part], head.weight[part])
    return gradient


class WeightGradient:
    """Sums the chunks in fp32 and rounds once, as the one product of a dense loss does.

    The sums of half of the classes lie in the result's own memory, so all of them together take
    only twice the result's bytes.
    """

    def __init__(self, head: Head, chunks: int) -> None:
        self.head, self.is_empty = head, True
        self.result = result = torch.empty_like(head.weight)
        self.sums = [(part, result[part]) for part in _parts(head)]
        self.halves: list[Tensor] = []
        head.watch(result)
        if chunks == 1 or (exact := exact_dtype(result.dtype)) == result.dtype:
            return
        half, width = _aligned_below(head.classes // 2, result), result.shape[1]
        first = result.as_strided((2 * half * width,), (1,)).view(exact).view(half, width)
        second = result.new_empty(head.classes - half, width, dtype=exact)
        self.halves = [first, second]
        head.watch(second)
        # A forecast needs only the bytes and the flops, and torch 2.11 has no mixed meta product.
        if not result.is_meta:
            self.sums = [(slice(half), first)]
            self.sums += [(p, second[p.start - half : p.stop - half]) for p in _parts(head, half)]

    def add(self, of_logits: Tensor, hidden: Tensor) -> None:
        for part, total in self.sums:
            add_product(total, of_logits[:, part].t(), hidden, beta=int(not self.is_empty))
        self.is_empty = False

    def finish(self) -> Tensor:
        if self.halves:
            first, second = self.halves
            self.head.watch(rounded := first.to(self.result.dtype))
            self.result[: len(first)] = rounded
            self.result[len(first) :] = second
        return self.result
