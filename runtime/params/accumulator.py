"""One weight's gradient, on its way from the layers' backward to `.grad`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from fsdpc.runtime import compat
from fsdpc.runtime.params.layouts.protocol import ShardLayout


def add_rows(total: Tensor, indices: Tensor, rows: Tensor) -> None:
    indices, rows = indices.reshape(-1), rows.reshape(-1, rows.shape[-1])
    if total.itemsize < 4:
        # Added one by one in 16 bits, a frequent token's later rows would be rounded away. So each
        # token's rows are first summed in 32 bits, at its first place, which leaves zeros behind.
        given, indices = indices.contiguous(), indices.sort().values
        sums = torch.zeros(rows.shape, dtype=torch.float32, device=rows.device)
        rows = sums.index_add_(0, torch.searchsorted(indices, given), rows.float())
    total.index_add_(0, indices, rows.to(total.dtype))


def add_product(total: Tensor, left: Tensor, right: Tensor, beta: int) -> None:
    if left.dtype == total.dtype:
        torch.addmm(total, left, right, beta=beta, out=total)
    elif _has_mixed_product(total.device):
        torch.addmm(total, left, right, out_dtype=total.dtype, beta=beta, out=total)
    else:
        torch.addmm(total, left.to(total.dtype), right.to(total.dtype), beta=beta, out=total)


def _has_mixed_product(device: torch.device) -> bool:
    """Only cuBLAS multiplies in 16 bits into 32, and for bfloat16 only from Ampere on."""
    # Before torch 2.14, `FlopCounterMode` raises for such a product.
    return is_from_ampere(device) and not compat.has_dispatch_modes()


@functools.cache
def is_from_ampere(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)


class Accumulator:
    """Methods that take the parameter need its `__torch_function__` turned off."""

    dtype: torch.dtype  # in which gradients are summed and reduced
    widens: bool  # the first matrix product is computed straight in that dtype; see Note [Products]

    def __init__(self, layout: ShardLayout) -> None:
        self.layout = layout
        self.local: Tensor | None = None  # unsharded, from this rank alone
        self.deferred: list[Callable[[], None]] = []  # each adds a product to `local`
        self.partial: Tensor | None = None  # a flat shard, not yet summed over replicas
        self.reduced: Tensor | None = None  # this rank's shard of the mean
        self.passed_over = False  # autograd last reached the parameter with no gradient
        self.node: Any = None  # autograd's own accumulator, once it has a hook of ours

    def add(self, gradient: Tensor) -> None:
        if compat.is_symbolic_zero(gradient):
            gradient = torch.zeros(self.layout.shape, dtype=gradient.dtype, device=gradient.device)
        # An alias, so that whoever else keeps the tensor shows as a user of its memory.
        self.local = gradient.data if self.local is None else self._sum().add_(gradient)

    def add_product(self, left: Tensor, right: Tensor, dtype: torch.dtype) -> None:
        """Adds `left @ right`, a gradient of the type `dtype`.

        See Note [Products] in runtime/calls/products.py.
        """
        is_mixed = (
            self.dtype == torch.float32 and left.itemsize == 2 and _has_mixed_product(left.device)
        )
        if self.local is None and is_mixed and self.widens:
            self.local = torch.mm(left, right, out_dtype=self.dtype)
        elif self.local is None:
            product, dtype = torch.mm(left, right), self.dtype if self.widens else dtype
            self.local = product if product.dtype == dtype else product.to(dtype)
        elif left.dtype == self.dtype:
            self.local = self._sum().addmm_(left, right)
        elif is_mixed:
            add_product(total := self._sum(), left, right, beta=1)
            self.local = total
        else:
            self.local = self._sum().add_(torch.mm(left, right))

    def add_lookups(self, indices: Tensor, rows: Tensor) -> None:
        add_rows(total := self._sum(), indices, rows)
        self.local = total

    def run_deferred(self) -> None:
        while self.deferred:
            self.deferred[0]()
            del self.deferred[0]

    def _sum(self) -> Tensor:
        """The local gradient, as a tensor that can be added to."""
        held = self.local
        assert held is not None
        if compat.owns_storage(held) and held.is_contiguous() and held.dtype == self.dtype:
            return held
        return held.to(self.dtype, copy=True, memory_format=torch.contiguous_format)

    def outgoing(self, device: torch.device, dtype: torch.dtype) -> Tensor:
        """The local gradient as a reduction takes it, or zeros of `dtype` if there is none."""
        self.run_deferred()
        if (gradient := self.local) is None:
            dtype = self.dtype if self.widens else dtype  # the plan may have no room for a cast
            gradient = torch.zeros(self.layout.shape, dtype=dtype, device=device)
        return self.layout.gradient_rows(gradient)

    def add_partial(self, flat: Tensor) -> None:
        self.partial = flat if self.partial is None else self.partial.add_(flat)

    def add_reduced(self, rows: Tensor, start: int, param: DTensor, into_grad: bool) -> None:
        shard, grad = self.layout.gradient_part(rows, start), compat.grad_of(param)
        if into_grad and grad is not None and not compat.has_gradient_hooks(param):
            # If no rank used the weight this adds zeros, so it need not wait to hear who did.
            compat.local(grad).detach().add_(shard)
        elif self.reduced is None:
            self.reduced = shard if shard.dtype == param.dtype else shard.to(param.dtype)
        else:
            self.reduced.add_(shard)

    def take_reduced(self, param: DTensor) -> DTensor | None:
        reduced, self.reduced = self.reduced, None
        self.passed_over = reduced is None
        return None if reduced is None else compat.dtensor_like(reduced, param)

    def clear(self) -> None:
        self.local = self.partial = self.reduced = None
        self.deferred.clear()
