"""What the runtime needs to know of a kind of parameter."""

from __future__ import annotations

from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor


class ShardLayout(Protocol):
    """On the wire a parameter is one row of `width` elements for each rank that shards it.

    "Unsharded" is the plain tensor that a gather gives. Under tensor parallelism that is still one
    part of the parameter.
    """

    shape: torch.Size  # unsharded
    param_shape: torch.Size  # as the script sees it
    width: int
    widest: int  # the largest `width` of any rank. Plans use it, so that all ranks plan alike.
    is_plain: bool  # `present` changes nothing, and `shape` is all of the parameter
    is_quantized: bool  # a shard holds codes, which mean nothing alone and must not be cast
    copies_gather: bool  # `rebuild` makes a second tensor
    copies_gradient: bool  # a gradient must be padded or transposed before it is sent

    def cut(self, unsharded: Tensor) -> Tensor:
        """This rank's part, as a view."""

    def wrap(self, part: Tensor) -> DTensor:
        """What the script sees of such a part."""

    def row(self, part: Tensor) -> Tensor:
        """What this rank sends for its part. It is flat, detached and at most `width` long."""

    def rebuild(self, rows: Tensor) -> tuple[Tensor, Callable[[], object] | None]:
        """The unsharded tensor, and any work that it needs once `rows` have arrived.

        The tensor has a version counter of its own, so that the gather's writes do not count as
        edits. It also has no base, on which Dynamo would guard.
        """

    def present(self, unsharded: Tensor) -> Tensor:
        """What a module computes with, on the same memory. It has no autograd node."""

    def plain_gradient(self, gradient: Tensor) -> Tensor:
        """Converts the gradient of `present`'s result into that of the unsharded tensor."""

    def whole(self, presented: Tensor) -> Tensor:
        """The full parameter, differentiable. Ranks that hold its other parts must call too."""

    def gradient_rows(self, gradient: Tensor) -> Tensor:
        """An unsharded gradient with the dimension to scatter first. The transport pads it."""

    def gradient_part(self, rows: Tensor, start: int) -> Tensor:
        """This rank's part of a gradient, whose reduced row begins at `start` in flat `rows`."""
