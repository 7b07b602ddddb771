"""Tensors and DTensors."""

from __future__ import annotations

import contextlib
import dataclasses
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch._C._dynamo import guards
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta
from torch.utils import _pytree

from fsdpc.runtime.compat.dynamo import untraced

no_torch_function = torch._C.DisableTorchFunctionSubclass
tree_leaves = _pytree.tree_leaves
tree_map_only = _pytree.tree_map_only
is_symbolic_zero = Tensor._is_zerotensor  # it has no memory
copy_each = torch._foreach_copy_

# `alias(tensor, shape, strides, further_offset)` is `as_strided(...).data` at a tenth of the cost,
# as Inductor's code has it. It takes no subclass, checks no bounds, and no dispatch mode sees it.
alias: Callable[[Tensor, Sequence[int], Sequence[int], int], Tensor]
alias = guards._reinterpret_tensor  # type: ignore[attr-defined]


def flat(tensor: Tensor) -> Tensor:
    """As `reshape(-1)`, for a use that autograd and the version counter need not know of."""
    if type(tensor) is Tensor and tensor.is_contiguous():
        return alias(tensor, (tensor.numel(),), (1,), 0)
    return tensor.detach().reshape(-1)


def _device_modes() -> int:
    """1 if the outermost dispatch mode simulates the device, and so must see every op."""
    return int(getattr(torch._C._get_dispatch_stack_at(0), "is_device", False))


def has_dispatch_modes() -> bool:
    count = torch._C._len_torch_dispatch_stack()
    return count > 0 and count > _device_modes()


def no_dispatch_modes() -> contextlib.AbstractContextManager[Any]:
    if torch._C._len_torch_dispatch_stack() and _device_modes():
        return _only_the_device_mode()
    return torch._C._DisableTorchDispatch()


@contextlib.contextmanager
def _only_the_device_mode() -> Iterator[None]:
    from torch.utils._python_dispatch import _pop_mode_temporarily

    with contextlib.ExitStack() as stack:
        while has_dispatch_modes():
            stack.enter_context(_pop_mode_temporarily())
        yield


@contextlib.contextmanager
def as_subclass_code() -> Iterator[None]:
    """A subclass's own methods need its dispatch, which callers may have turned off."""
    keys = torch._C.DispatchKey
    with (
        torch._C._SetExcludeDispatchKeyGuard(keys.Python, False),
        torch._C._SetExcludeDispatchKeyGuard(keys.PythonTLSSnapshot, False),
        torch._C._EnableTorchFunction(),
        _only_the_device_mode(),
        torch.no_grad(),
    ):
        yield


no_dispatch_at_all = torch._C._DisableTorchDispatch  # not even a simulated device sees the ops
count_function_modes = torch._C._len_torch_function_stack
log_softmax = torch.ops.aten._log_softmax.default


@contextlib.contextmanager
def without_function_modes(kind: type) -> Iterator[None]:
    """Takes these off the stack of torch function modes, wherever they are in it."""
    stack = torch.overrides._get_current_function_mode_stack()

    def replace(modes: list[Any]) -> None:
        for _ in range(count_function_modes()):
            torch._C._pop_torch_function_stack()
        for each in modes:
            torch._C._push_on_torch_function_stack(each)

    replace([each for each in stack if not isinstance(each, kind)])
    try:
        yield
    finally:
        replace(stack)


def tensor_without_memory(kind: Any, like: Tensor, device: torch.device) -> Any:
    return Tensor._make_wrapper_subclass(
        kind, like.shape, like.stride(), like.storage_offset(), dtype=like.dtype, device=device
    )


def take_layout(wrapper: Tensor, like: Tensor) -> None:
    """For a tensor without memory, after an op such as `squeeze_` on its values."""
    layout = like.shape, like.stride(), like.storage_offset()
    if layout != (wrapper.shape, wrapper.stride(), wrapper.storage_offset()):
        with no_dispatch_at_all():
            wrapper.as_strided_(*layout)


def is_mutating(op: Any) -> bool:
    return op._schema.is_mutable


def interleave(tensors: Sequence[Tensor], parts: int, out: Tensor) -> None:
    """Cuts each tensor into padded parts, and writes every part r into row r of `out`."""
    torch._chunk_cat(list(tensors), dim=0, num_chunks=parts, out=out)


_PLAIN = {Tensor, nn.Parameter}
_storage_id = torch._C._storage_id  # type: ignore[attr-defined]


def storage_id(tensor: Tensor) -> int | None:
    """Identifies the memory behind a dense tensor while that memory lives."""
    try:
        return _storage_id(tensor) if type(tensor) in _PLAIN else None
    except RuntimeError:  # it is sparse, or has no memory for another reason
        return None


def count_as_dense(kind: type[Tensor]) -> None:
    """For a subclass that only adds attributes, so that `storage_id` knows its memory."""
    _PLAIN.add(kind)


def plain_parts(tensor: Tensor) -> list[Tensor]:
    """The tensors that hold the memory of a subclass, however deeply it is nested."""
    if not hasattr(tensor, "__tensor_flatten__"):
        return [tensor]
    inner = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
    return [part for each in inner if isinstance(each, Tensor) for part in plain_parts(each)]


def take_apart(tensor: Any) -> tuple[list[Tensor], Callable[[Sequence[Tensor]], Tensor]]:
    """A wrapper subclass's inner tensors, and what wraps others in their place."""
    names, context = tensor.__tensor_flatten__()
    values = {name: getattr(tensor, name) for name in names}
    inner = {name: each for name, each in values.items() if isinstance(each, Tensor)}
    fixed = {name: each for name, each in values.items() if name not in inner}
    kind, keys, shape, strides = type(tensor), list(inner), tensor.shape, tensor.stride()

    def wrap(parts: Sequence[Tensor]) -> Tensor:
        given = fixed | dict(zip(keys, parts, strict=True))
        return kind.__tensor_unflatten__(given, context, shape, strides)

    return list(inner.values()), wrap


def exact_copy(tensor: Tensor) -> Tensor:
    """A quantized subclass's own `clone` may round again."""
    if not hasattr(tensor, "__tensor_flatten__"):
        return tensor.clone()
    inner, wrap = take_apart(tensor)
    return wrap(list(map(exact_copy, inner)))


def id_of_storage(storage: torch.UntypedStorage) -> int:
    return storage._cdata


def owns_storage(tensor: Tensor) -> bool:
    """Whether it fills its memory, and no other tensor can see that."""
    if storage_id(tensor) is None:
        return False
    storage = tensor.untyped_storage()
    # One user is the tensor, and one is the storage's Python object.
    return storage.nbytes() == tensor.nbytes and torch._C._storage_Use_Count(storage._cdata) == 2


def version(tensor: Tensor) -> int:
    try:
        return tensor._version
    except RuntimeError:  # it was made in inference mode
        return 0


def view_base(tensor: Tensor) -> Tensor:
    return tensor if tensor._base is None else tensor._base


def pose_as_parameter(tensor: Tensor) -> Tensor:
    """Makes `isinstance(tensor, nn.Parameter)` hold for a tensor subclass."""
    tensor._is_param = True
    return tensor


def has_gradient_hooks(tensor: Tensor) -> bool:
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


def copy_gradient_hooks(source: Tensor, target: Tensor) -> None:
    for hook in (source._backward_hooks or {}).values():
        target.register_hook(hook)
    for hook in (source._post_accumulate_grad_hooks or {}).values():
        target.register_post_accumulate_grad_hook(hook)


_SHARD: Any = vars(DTensor)["_local_tensor"]
# A DTensor's shard, without the autograd node of `to_local`.
local: Callable[[Any], Tensor] = _SHARD.__get__


def on_taking_shard(kind: type[DTensor], notice: Callable[[Any], object]) -> None:
    """Calls `notice(tensor)` when code outside torch and fsdpc reads its private shard."""

    @untraced
    def get(tensor: Any) -> Tensor:
        is_inside = sys._getframe(1).f_globals.get("__name__", "").startswith(("torch.", "fsdpc."))
        # Dynamo's guards run under the script's frame, and with every torch function turned off.
        if not (is_inside or torch._C._is_torch_function_all_disabled()):
            notice(tensor)
        return local(tensor)

    kind._local_tensor = property(get, _SHARD.__set__)  # type: ignore[assignment]


def is_shard_shared(tensor: Any) -> bool:
    """Whether anything but the DTensor holds its shard, or can see that memory."""
    # One reference is the DTensor's, and one is the argument.
    return sys.getrefcount(local(tensor)) > 2 or not owns_storage(local(tensor))


def make_dtensor(
    shard: Tensor, mesh: DeviceMesh, placements: Sequence[Placement], shape: torch.Size
) -> DTensor:
    stride = torch.empty(shape, device="meta").stride()
    spec = DTensorSpec(mesh, tuple(placements), tensor_meta=TensorMeta(shape, stride, shard.dtype))
    return with_readable_strides(DTensor(shard, spec, requires_grad=False))


def with_readable_strides(tensor: Any) -> DTensor:
    """The same tensor, with a spec that DTensor can redistribute.

    A strided shard either says in which order mesh axes cut a dimension, or is that of a packed
    weight. torch 2.11 takes every one for the first kind, and raises if it cannot be.
    """
    spec = tensor._spec
    is_order = spec.use_strided_shard_as_shard_order
    if (
        is_order
        and spec._maybe_convert_StridedShard_to_shard_order(spec.placements, spec.mesh) is None
    ):
        tensor._spec = dataclasses.replace(spec, use_strided_shard_as_shard_order=False)
    return tensor


def replace_shard(tensor: Any, new: Any) -> None:
    tensor.data = dtensor_like(new._local_tensor, new)
    tensor._local_tensor, tensor._spec = new._local_tensor.detach(), new._spec
    torch.autograd.graph.increment_version(tensor)


def empty_shard(tensor: Any) -> None:
    tensor._local_tensor = tensor._local_tensor.new_empty(0)


def dtensor_like(shard: Tensor, like: Any) -> DTensor:
    # `__init__` does nothing, and costs more than `__new__`.
    return DTensor.__new__(DTensor, shard, like._spec, requires_grad=False)


def are_placed_alike(tensors: Sequence[Any]) -> bool:
    """Whether these DTensors have one mesh and one placement."""
    kinds = [(id(each._spec.mesh), each._spec.placements) for each in tensors]
    return kinds.count(kinds[0]) == len(kinds)


def dtensor_version(tensor: Any) -> tuple[int, int, int | None]:
    """Changes with a write to the DTensor, a write to its shard, or a new shard."""
    shard = local(tensor)
    try:
        return tensor._version, shard._version, storage_id(shard)
    except RuntimeError:
        return version(tensor), version(shard), storage_id(shard)


def _overloads(name: str) -> list[Any]:
    packet = getattr(torch.ops.aten, name, None)
    names = packet.overloads() if isinstance(packet, torch._ops.OpOverloadPacket) else []
    return [getattr(packet, each) for each in names]


def op_tags(name: str) -> set[torch.Tag]:
    return {tag for overload in _overloads(name) for tag in overload.tags}


def may_view(name: str) -> bool:
    return any(overload.is_view for overload in _overloads(name))


def is_fused_step(name: str) -> bool:
    return name.startswith(("_fused_", "_amp_"))
