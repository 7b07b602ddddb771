"""Logits that are computed only if something other than a loss reads them.

Note [Lazy logits]
A head returns a tensor with a shape and strides, but with a `Buffer` in place of memory. Below
autograd, a view of it shares that buffer, and a cast, a scaling, a tanh, a log_softmax or a choice
of rows gets a new one. Any other op fills the buffer and runs on its values, unless those would
not fit; see Note [Formulas]. So autograd builds the graph that it would for dense logits, and every
use of them has the right gradient. Cross-entropy is caught above autograd. It reads the head chunk
by chunk, and its gradients bypass that graph.
"""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fsdpc.runtime import compat
from fsdpc.runtime.compat.nested import map_tensors, tensors_in
from fsdpc.runtime.loss import rowwise
from fsdpc.runtime.loss.formulas import RowOp
from fsdpc.runtime.loss.head import LEAST_ROWS, class_dim, rows_of
from fsdpc.runtime.loss.losses import LOSSES
from fsdpc.runtime.loss.reductions import REDUCTIONS

aten = torch.ops.aten

# These ask for the gradient of the logits themselves.
_GET_NODE = vars(Tensor.__base__)["grad_fn"].__get__
_OBSERVERS = (Tensor.register_hook, Tensor.retain_grad, torch.autograd.grad, _GET_NODE)
_SET_DATA = vars(Tensor.__base__)["data"].__set__
# These reach a tensor's memory without running an op.
_DIRECT = (
    *("numpy", "tolist", "data_ptr", "untyped_storage", "storage", "share_memory_", "is_shared"),
    *("__array__", "__dlpack__", "__reduce_ex__", "__repr__", "__format__", "apply_"),
)


class LazyLogits(rowwise.Lazy):
    @classmethod
    @torch.compiler.disable
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _OBSERVERS:
            _observe(args[1] if func is torch.autograd.grad else args[0])
        elif func is torch.autograd.backward or func is Tensor.backward:
            _observe(kwargs.get("inputs"))
        elif func == _SET_DATA:
            return _set_data(*args)
        if not all(issubclass(cls, each) for each in types):
            return _with_other_subclass(func, args, kwargs)
        with compat.no_torch_function():
            logits = args[0] if args else kwargs.get("input")
            if func in LOSSES and isinstance(logits, LazyLogits):
                loss = LOSSES[func](logits.buffer, *args, **kwargs)
                if loss is not None:
                    return loss
        is_known = func in REDUCTIONS and isinstance(logits, LazyLogits)
        if is_known and not compat.in_function_transform():
            result = REDUCTIONS[func](*args, **kwargs)
            if result is not None:
                return result
        with compat.no_torch_function():
            return func(*args, **kwargs)

    @classmethod
    @compat.untraced
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        with compat.no_torch_function():
            # Inference mode leaves ops such as `reshape` whole.
            result = op.decompose(*args, **kwargs)
            if result is NotImplemented and args and isinstance(args[0], LazyLogits):
                result = _defer(op, args[0], args[1:], kwargs)
            if result is NotImplemented:
                result = rowwise.run(op, args, kwargs)
            return _run_dense(op, args, kwargs) if result is NotImplemented else result

    @property
    @compat.untraced
    def as_dense(self) -> Tensor:
        return dense(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return copy.deepcopy(dense(self), memo)


def _on_dense(name: str) -> Callable[..., Any]:
    @torch.compiler.disable
    def method(logits: LazyLogits, *args: Any, **kwargs: Any) -> Any:
        plain = _values(logits).data.requires_grad_(logits.requires_grad)
        return getattr(plain, name)(*args, **kwargs)

    return method


for _name in _DIRECT:
    setattr(LazyLogits, _name, _on_dense(_name))
compat.trace_as_attribute(LazyLogits, "as_dense")


class _Dense(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: LazyLogits) -> Tensor:
        ctx.set_materialize_grads(False)
        return _values(logits).data

    @staticmethod
    @compat.untraced
    def backward(ctx: Any, grad: Tensor | None) -> Tensor | None:
        return grad


def dense(tensor: Tensor) -> Tensor:
    """A plain tensor with the same values and gradient."""
    return _Dense.apply(tensor) if isinstance(tensor, LazyLogits) else tensor


def with_dense_logits(value: Any) -> Any:
    return map_tensors(value, dense)


def _with_other_subclass(func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """Another subclass has its own way with the op, and takes plain tensors."""
    given = [each for each in tensors_in((args, kwargs)) if isinstance(each, LazyLogits)]
    plain = {id(each): dense(each) for each in given}
    args, kwargs = map_tensors((args, kwargs), lambda each: plain.get(id(each), each))
    result = func(*args, **kwargs)
    for logits in given:
        # An in-place op has reached the memory of the logits, but not yet their graph.
        if compat.version(alias := plain[id(logits)]):
            logits.copy_(alias)
        result = logits if result is alias else result
    return result


def _observe(tensors: Any) -> None:
    for each in tensors_in(tensors):
        if isinstance(each, LazyLogits) and (head := each.buffer.origin()) is not None:
            head.is_observed = True


def _set_data(target: Tensor, source: Tensor) -> None:
    """Sets `target.data = source`. torch's own setter would take the layout but not the buffer."""
    with compat.no_torch_function():
        values = _values(source) if isinstance(source, LazyLogits) else source.data
        if not isinstance(target, LazyLogits):
            target.data = values
            return
        buffer = copy.copy(target.buffer)  # earlier views keep the old values
        buffer.values, buffer.head, buffer.rows, buffer.formula = values, None, None, None
        target.data = LazyLogits(buffer, values, values.device)
        target.buffer = buffer


def _values(logits: LazyLogits) -> Tensor:
    values = logits.buffer.materialise()
    return values.as_strided(logits.shape, logits.stride(), logits.storage_offset())


def _layout(logits: Tensor) -> Tensor:
    """A meta tensor that is laid out alike. The caller has turned dispatch modes off."""
    endless = torch.empty(1 << 56, dtype=logits.dtype, device="meta")
    return endless.as_strided(logits.shape, logits.stride(), logits.storage_offset())


def _defer(op: Any, logits: LazyLogits, args: Any, kwargs: dict[str, Any]) -> Any:
    """The op's result without the values of `logits`, or NotImplemented."""
    buffer, name = logits.buffer, op.overloadpacket.__name__
    is_gradient = name == "new_zeros" and compat.in_backward() and rowwise.is_rowwise(logits)
    is_alike = is_gradient and kwargs.get("dtype") in (None, logits.dtype) and all(args[0])
    if is_alike and len(args[0]) > 1 and args[0][-1] == logits.shape[-1]:
        return rowwise.new_zeros(logits, args[0])
    if name.startswith("new_") or name.endswith("_like"):
        blank = torch.empty((), dtype=logits.dtype, device=logits.device)
        return op(blank.expand(logits.shape), *args, **kwargs)
    if (op.is_view or op in compat.hidden_views) and not tensors_in((args, kwargs)):
        with compat.no_dispatch_at_all():
            views = op(_layout(logits), *args, **kwargs)
        if all(view.dtype == logits.dtype for view in tensors_in(views)):
            with torch.inference_mode(logits.is_inference()):
                return map_tensors(views, lambda view: LazyLogits(buffer, view, logits.device))
    if buffer.head is None or (dim := class_dim(logits, buffer.head.classes)) is None:
        return NotImplemented
    if op is aten.index.Tensor:
        return _choose_rows(logits, dim, args[0])
    steps = _steps(op, logits, dim, args, kwargs) if logits.is_floating_point() else None
    if steps is None:
        return NotImplemented
    # A log_softmax gives a contiguous result. The other ops keep the order of the dimensions.
    order = torch.contiguous_format if op is compat.log_softmax else kwargs.get("memory_format")
    with compat.no_dispatch_at_all():
        dtype = next((step.args[0] for step in steps if step.kind == "to"), logits.dtype)
        like = torch.empty_like(_layout(logits), dtype=dtype, memory_format=order)
    if like.stride(dim) != 1:
        return NotImplemented
    others = [stride for each, stride in enumerate(like.stride()) if each != dim]
    outermost_first = sorted(range(len(others)), key=lambda each: -others[each])
    rows = rows_of(logits, buffer.all_rows(), dim).permute(outermost_first)
    return LazyLogits(buffer.then(rows, steps, True), like, logits.device)


def _steps(
    op: Any, logits: LazyLogits, dim: int, args: Any, kwargs: dict[str, Any]
) -> tuple[RowOp, ...] | None:
    if op is aten.clone.default:
        return ()
    if op is aten.tanh.default:
        return (RowOp("tanh"),)
    if op in (aten.mul.Tensor, aten.div.Tensor) and type(args[0]) in (int, float) and args[0]:
        return (RowOp(op.overloadpacket.__name__, (args[0],)),)
    if op is compat.log_softmax and args[0] in (dim, dim - logits.dim()):
        return (*[RowOp("to", (torch.float32,))] * args[1], RowOp("log_softmax", (1,)))
    if op is compat.to_copy and kwargs.get("device", logits.device) == logits.device:
        dtype = kwargs.get("dtype") or logits.dtype
        return (RowOp("to", (dtype,)),) if dtype.is_floating_point else None
    return None


def _choose_rows(logits: LazyLogits, dim: int, indices: list[Tensor | None]) -> Any:
    """Selects rows lazily, as for `logits[mask]`. Returns NotImplemented for other indexing."""
    indexed = sum(1 if index is None else _dims_indexed(index) for index in indices)
    if dim != logits.dim() - 1 or indexed > dim:
        return NotImplemented
    rows = aten.index.Tensor(rows_of(logits, logits.buffer.all_rows(), dim), indices)
    with compat.no_dispatch_at_all():
        like = torch.empty(*rows.shape, logits.shape[dim], dtype=logits.dtype, device="meta")
    return LazyLogits(logits.buffer.then(rows, (), False), like, logits.device)


def _dims_indexed(index: Tensor) -> int:
    return index.dim() if index.dtype in (torch.bool, torch.uint8) else 1


def _run_dense(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    # Ops from elsewhere, such as collectives, may write without saying so.
    only_reads = op.namespace == "aten" and not (op.is_view or compat.op_writes(op))
    sources: list[tuple[Tensor, LazyLogits]] = []

    def read(logits: LazyLogits) -> Tensor:
        values = _few_rows(logits) if only_reads else None
        sources.append((_values(logits) if values is None else values, logits))
        return sources[-1][0]

    def restore(result: Tensor) -> Tensor:
        """Maps an in-place op's result back to the lazy logits that the op wrote to."""
        for values, logits in sources:
            if result is values:
                compat.take_layout(logits, values)
                return logits
        return result

    args, kwargs = compat.tree_map_only(LazyLogits, read, (args, kwargs))
    result = op(*args, **kwargs)
    return result if only_reads else map_tensors(result, restore)


def _few_rows(logits: LazyLogits) -> Tensor | None:
    """Computes only the rows of a small read, such as `logits[:, -1]`.

    Returns None if the read needs the whole buffer, or would exceed `head.rows_to_spare`.
    """
    buffer, head = logits.buffer, logits.buffer.head
    if head is None or (dim := class_dim(logits, head.classes)) is None:
        return None
    # However few the rows, all of the weight is read.
    cost = max(logits.numel() // head.classes, LEAST_ROWS // 4)
    if cost > head.rows_to_spare:
        return None
    head.rows_to_spare -= cost
    return buffer.peek(logits, dim)
