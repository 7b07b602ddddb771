"""One sharded parameter: its layout, its dtypes, and its gradient on the way to `.grad`."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.distributed.tensor import DTensor

from fsdpc.runtime import private
from fsdpc.runtime.link import Link

# A module's table of parameters, and a name in it.
Slot = tuple[dict[str, Any], str]


class Weight:
    """Rank r holds row r of the padded weight. A 0-dim weight is the same row on every rank.

    `param` has a `__torch_function__`, which is slow and may gather. Turn it off to touch it.
    """

    id: int  # the same on every rank
    model: int  # its engine's id
    param: DTensor

    def __init__(
        self,
        name: str,
        layer: str,
        shape: torch.Size,
        slots: list[Slot],
        link: Link,
        policy: MixedPrecisionPolicy,
    ) -> None:
        self.name, self.layer, self.shape, self.slots = name, layer, shape, slots
        self.link, self.policy = link, policy
        rows, rest = (shape[0], shape[1:]) if shape else (link.size, ())
        chunk = -(-rows // link.size)
        self.padded_shape = torch.Size((chunk * link.size, *rest))
        self.width = chunk * math.prod(rest)
        self.first_row = min(chunk * link.rank, rows)
        own_rows = min(chunk, rows - self.first_row)
        self.shard_shape = torch.Size((own_rows, *rest) if shape else ())
        self.gradient: Tensor | None = None  # whole, from this rank alone
        self.owns_gradient = False
        self.passed_over = False  # autograd last reached `param` with no gradient
        self.reduced: Tensor | None = None  # this rank's shard of the mean

    def bind(self, param: DTensor) -> None:
        self.param, self.dtype, self.trainable = param, param.dtype, param.requires_grad
        castable = self.dtype.is_floating_point
        self.compute_dtype = (castable and self.policy.param_dtype) or self.dtype
        self.reduce_dtype = (castable and self.policy.reduce_dtype) or self.compute_dtype

    @property
    def shard_bytes(self) -> int:
        return self.width * self.dtype.itemsize

    @property
    def whole_bytes(self) -> int:
        return self.width * self.link.size * self.compute_dtype.itemsize

    def gradient_bytes(self) -> int:
        """What its gradients occupy right now."""
        with private.no_torch_function():
            shards = (self.param.grad is not None) + (self.reduced is not None)
        return shards * self.shard_bytes + (0 if self.gradient is None else self.gradient.nbytes)

    def shard(self) -> Tensor:
        return private.local(self.param).detach().reshape(-1)

    def version(self) -> int:
        with private.no_torch_function():
            return private.version(self.param)

    def matches(self, whole: Tensor) -> bool:
        with torch.no_grad(), private.no_dispatch_modes():
            mine = self.own_part(whole).reshape(-1)
            return not mine.numel() or torch.equal(
                mine.view(torch.uint8), self.shard().to(mine).view(torch.uint8)
            )

    def own_part(self, whole: Tensor) -> Tensor:
        return whole.narrow(0, self.first_row, self.shard_shape[0]) if self.shape else whole

    def unpad(self, padded: Tensor) -> Tensor:
        if self.padded_shape == self.shape:
            return padded
        # Detached, so that Dynamo sees a tensor rather than a view with a base to guard.
        return (padded[: self.shape[0]] if self.shape else padded[0]).detach()

    def add_gradient(self, gradient: Tensor) -> None:
        if gradient.is_sparse:
            raise RuntimeError(
                f"{self.name} got a sparse gradient, which fsdpc cannot shard. "
                "Build its module with sparse=False."
            )
        if self.gradient is None:
            # Autograd may have handed the same tensor to others.
            self.gradient, self.owns_gradient = gradient, False
        else:
            if not self.owns_gradient:
                self.gradient = self.gradient.to(self.reduce_dtype, copy=True)
                self.owns_gradient = True
            self.gradient.add_(gradient)

    def take_gradient(self) -> Tensor:
        gradient, self.gradient = self.gradient, None
        if gradient is None:
            gradient = torch.zeros(self.shape, dtype=self.compute_dtype, device=self.link.device)
        return gradient if self.shape else gradient.expand(self.link.size)

    def add_reduced(self, flat: Tensor, into_grad: bool) -> None:
        size = self.shard_shape.numel()
        shard = (flat if size == self.width else flat[:size]).view(self.shard_shape)
        grad = self.param.grad
        if into_grad and grad is not None and not private.has_gradient_hooks(self.param):
            # If no rank used the weight this adds zeros, so it need not wait for the verdict.
            private.local(grad).detach().add_(shard)
        elif self.reduced is None:
            self.reduced = shard.to(self.dtype)
        else:
            self.reduced.add_(shard)

    def take_reduced(self) -> DTensor | None:
        reduced, self.reduced = self.reduced, None
        self.passed_over = reduced is None
        return None if reduced is None else private.dtensor_like(reduced, self.param)

    def forget_gradients(self) -> None:
        self.gradient = self.reduced = None
