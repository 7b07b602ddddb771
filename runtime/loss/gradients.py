"""The autograd nodes of lazy logits, and of a loss that runs in chunks.

Neither saves a tensor through autograd. Each holds the head until its backward has run, so no
backward gathers the weight, whichever rank reads the logits.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from fsdpc.runtime import compat
from fsdpc.runtime.loss import kernel, products
from fsdpc.runtime.loss.formulas import Chunks
from fsdpc.runtime.loss.head import Buffer, Head, exact_dtype
from fsdpc.runtime.loss.rowwise import chunks_of, is_rowwise


class _Ports(torch.autograd.Function):
    """For each tensor, zeros that take no memory and pass their gradient on to it."""

    @staticmethod
    def forward(ctx: Any, *tensors: Tensor | None) -> tuple[Tensor | None, ...]:
        ctx.set_materialize_grads(False)
        ports = [
            None if t is None else torch.zeros((), dtype=t.dtype, device=t.device).expand(t.shape)
            for t in tensors
        ]
        pairs = zip(ports, ctx.needs_input_grad, strict=True)
        ctx.mark_non_differentiable(*(p for p, needs in pairs if p is not None and not needs))
        return tuple(ports)

    @staticmethod
    @compat.untraced
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        return grads


def _take_state(ctx: Any) -> Any:
    """Returns `ctx.state`, and frees it unless the graph is retained, as for saved tensors."""
    state = ctx.state
    if state is None:
        raise RuntimeError(
            "Trying to backward through the graph a second time, after the head's values were "
            "freed. Pass retain_graph=True to the first backward."
        )
    if not compat.keeps_graph():
        ctx.state = None
    return state


def _in_chunks(head: Head, chunks: Chunks, needs: kernel.Needs) -> list[Tensor | None]:
    """The gradients of the head's inputs, from a formula for that of the logits."""
    of_hidden = torch.empty_like(head.hidden) if needs[0] else None
    of_weight = products.WeightGradient(head, len(chunks)) if needs[1] else None
    exact = exact_dtype(head.weight.dtype)
    of_bias = head.weight.new_zeros(head.classes, dtype=exact) if needs[2] else None
    head.watch(of_hidden)
    with head.computing():
        for rows, values in chunks:
            values = values.contiguous()
            if of_hidden is not None:
                of_hidden[rows] = products.hidden_gradient(head, values)
            if of_weight is not None:
                of_weight.add(values, head.hidden[rows])
            if of_bias is not None:
                of_bias += values.sum(0, dtype=exact)
            del values
    gradients = [of_hidden, None if of_weight is None else of_weight.finish()]
    if (profiler := head.profiler()) is not None:
        for each in gradients:
            profiler.forget(each)  # the plan counts gradients by itself
    return [*gradients, None if of_bias is None else of_bias.to(head.weight.dtype)]


class _Project(torch.autograd.Function):
    """The logits' autograd node. It gets a gradient only from uses of the dense logits."""

    @staticmethod
    def forward(ctx: Any, head: Head, make: Callable[[], Tensor], *ports: Tensor | None) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.state, ctx.ports = head, ports
        head.node = weakref.ref(ctx)
        return make()

    @staticmethod
    @compat.untraced
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        head, needs = _take_state(ctx), ctx.needs_input_grad[2:]
        if grad is None:
            return (None,) * 5
        head.check_unchanged()
        if is_rowwise(grad) and not torch.is_grad_enabled():
            return None, None, *_in_chunks(head, chunks_of(grad), needs)
        head.outcome.dense_gradient = True
        hidden, weight = head.hidden, head.weight
        if torch.is_grad_enabled():  # create_graph
            hidden, weight = hidden + ctx.ports[0], weight + ctx.ports[1]
        grad = grad.reshape(head.tokens, head.classes)
        head.watch(grad)
        with compat.no_autocast():
            of_hidden = grad @ weight if needs[0] else None
            if not needs[1]:
                of_weight = None
            elif weight.is_contiguous():
                of_weight = grad.t() @ hidden
            else:
                of_weight = (hidden.t() @ grad).t()
        if (profiler := head.profiler()) is not None:
            made = [each.nbytes for each in (of_hidden, of_weight) if each is not None]
            profiler.reach(profiler.live + sum(made))
        return None, None, of_hidden, of_weight, grad.sum(0) if needs[2] else None


def project(head: Head, make: Callable[[], Tensor], *inputs: Tensor | None) -> Tensor:
    """`make()`, as the product of `inputs`: the hidden states, the weight and the bias."""
    return _Project.apply(head, make, *_Ports.apply(*inputs))


def ports_behind(logits: Tensor, head: Head) -> tuple[Tensor | None, ...] | None:
    """Returns the `_Ports` outputs for the hidden states, weight and bias behind `logits`.

    Returns None unless only torch's own ops lie between `logits` and the head's live node.
    """
    if not (logits.requires_grad and torch.is_grad_enabled()):
        return (None,) * 3
    node: Any = logits.grad_fn
    while node is not None and node is not head.node():
        if isinstance(node, torch.autograd.function.BackwardCFunction) or not node.next_functions:
            return None
        node = node.next_functions[0][0]
    return None if node is None or node.state is None else node.ports


class Loss(NamedTuple):
    problem: kernel.Problem
    counted: Tensor  # the labels that are not ignored
    reduction: str
    dim: int  # of the classes, in the logits
    buffer: Buffer  # like that of the logits, but with no values that the script could write to
    normalises: bool  # the loss applies log_softmax itself, unlike nll_loss and gather

    def shares(self) -> Tensor:
        """Returns the weight of each label's loss in the reduced result."""
        shares = self.counted.to(exact_dtype(self.problem.head.weight.dtype))
        return shares / shares.sum().clamp(min=1) if self.reduction == "mean" else shares

    def reduce(self, losses: Tensor) -> Tensor:
        losses = torch.where(self.counted, losses, 0)
        if self.reduction == "none":
            return losses
        return losses.sum() / self.counted.sum() if self.reduction == "mean" else losses.sum()


class _Chunked(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, loss: Loss, port: Tensor | None, *ports: Tensor | None) -> Tensor:
        head, needs = loss.problem.head, ctx.needs_input_grad[2:]
        # A loss for each label has no gradient yet, and in fp16 an unscaled one would underflow.
        is_early = loss.reduction != "none" and head.weight.dtype != torch.float16
        with head.computing():
            losses, early = kernel.cross_entropy(
                loss.problem, loss.shares(), needs if is_early else (False,) * 3, loss.counted
            )
        ctx.set_materialize_grads(False)
        ctx.state, ctx.port, ctx.early = loss, port, early if is_early else None
        return loss.reduce(losses)

    @staticmethod
    @compat.untraced
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        loss, gradients, ctx.early = _take_state(ctx), ctx.early, None
        head = loss.problem.head
        if grad is None:
            return (None,) * 5
        if head.is_observed or torch.is_grad_enabled():
            del gradients
            return None, _dense_gradient(loss, ctx.port, grad), None, None, None
        # As in torch, an ignored label's gradient is not read. It may be infinite.
        if gradients is None:
            with head.computing():
                needs = ctx.needs_input_grad[2:]
                scales = torch.where(loss.counted, loss.shares() * grad, 0)
                _, gradients = kernel.cross_entropy(loss.problem, scales, needs, loss.counted)
        else:
            grad = torch.where(loss.counted.any(), grad, 0)
            # On a GPU a scalar would first be rounded to the gradient's dtype.
            factor = grad if grad.is_cpu else grad.reshape(1)
            gradients = [each if each is None else each.mul_(factor) for each in gradients]
        if (profiler := head.profiler()) is not None:
            for each in gradients[:2]:
                profiler.forget(each)  # the plan counts gradients by itself
        return None, None, *gradients


def _dense_gradient(loss: Loss, port: Tensor, grad: Tensor) -> Tensor:
    """Returns the gradient of the dense logits, for a hook on them or a second derivative."""
    _, rows, labels, _, smoothing = loss.problem
    create_graph = torch.is_grad_enabled()
    values = loss.buffer.compute(rows)
    with torch.enable_grad(), compat.no_autocast():
        moved = port.movedim(loss.dim, -1)
        logits = values.view(moved.shape) + moved
        flat = logits.reshape(values.shape).to(grad.dtype)
        if loss.normalises:
            losses = functional.cross_entropy(
                flat, labels, reduction="none", label_smoothing=smoothing
            )
        else:
            losses = functional.nll_loss(flat, labels, reduction="none")
        (found,) = torch.autograd.grad(loss.reduce(losses), logits, grad, create_graph=create_graph)
    return found.movedim(-1, loss.dim)


def chunked(loss: Loss, logits: Tensor, ports: tuple[Tensor | None, ...]) -> Tensor:
    head = loss.problem.head
    head.outcome.chunked = True
    if (profiler := head.profiler()) is not None:
        profiler.site.chunk = head.chunk
    return _Chunked.apply(loss, *_Ports.apply(logits), *ports)
