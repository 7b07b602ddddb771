"""Tensors and DTensors."""

from __future__ import annotations

import contextlib
import ctypes
import dataclasses
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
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
def with_dispatch() -> Iterator[None]:
    keys, exclude = torch._C.DispatchKey, torch._C._SetExcludeDispatchKeyGuard
    with exclude(keys.Python, False), exclude(keys.PythonTLSSnapshot, False):
        yield


@contextlib.contextmanager
def as_subclass_code() -> Iterator[None]:
    """A subclass's own methods need its dispatch, which callers may have turned off."""
    with with_dispatch(), torch._C._EnableTorchFunction(), _only_the_device_mode(), torch.no_grad():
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
    if isinstance(tensor, DTensor):
        return plain_parts(local(tensor))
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


def span(tensor: Tensor) -> int:
    """The number of elements from the tensor's first to its last, counting a view's gaps."""
    return 1 + sum((n - 1) * s for n, s in zip(tensor.shape, tensor.stride(), strict=True))


def spanned(tensor: Tensor) -> Tensor:
    """A flat view from the tensor's first element to its last, with any gaps between them."""
    return tensor.as_strided((span(tensor),), (1,))


def strided_copy(tensor: Tensor) -> Tensor:
    """Copies a tensor with its strides, even an expanded one. Compiled kernels require those."""
    if not tensor.numel():
        return tensor
    return spanned(tensor.detach()).clone().as_strided(tensor.shape, tensor.stride())


def id_of_storage(storage: torch.UntypedStorage) -> int:
    return storage._cdata


def owns_storage(tensor: Tensor) -> bool:
    """Whether it fills its memory, and no other tensor can see that."""
    if storage_id(tensor) is None:
        return False
    return tensor.untyped_storage().nbytes() == tensor.nbytes and count_aliases(tensor) == 1


def count_aliases(tensor: Tensor) -> int:
    """The number of tensors that have its memory, itself included."""
    storage = tensor.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata) - 1  # one user is this Python object


def version(tensor: Tensor) -> int:
    try:
        return tensor._version
    except RuntimeError:  # it was made in inference mode
        return 0


def versions(tensors: Sequence[Tensor]) -> list[int]:
    try:
        return list(map(operator.attrgetter("_version"), tensors))
    except RuntimeError:
        return list(map(version, tensors))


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


_GRAD: Any = Tensor.grad
# These skip a subclass's own property. Its `__torch_function__` must be off.
grad_of: Callable[[Tensor], Any] = _GRAD.__get__
set_grad: Callable[[Tensor, Tensor | None], None] = _GRAD.__set__


def set_any_grad(tensor: Tensor, grad: Tensor) -> None:
    """Also a gradient whose dtype is not the tensor's."""
    if grad.dtype != tensor.dtype:
        tensor.grad_dtype = None
    tensor.grad = grad


def watch_shard(
    kind: type[DTensor], taken: Callable[[Any], object], replaced: Callable[[Any], object]
) -> None:
    """Calls `taken(tensor)` when its private shard is read, and `replaced(tensor)` when it is set.

    DTensor's dispatch and Dynamo's guards read it too, but with `__torch_function__` turned off.
    """

    @untraced
    def get(tensor: Any) -> Tensor:
        if torch._C._is_torch_function_enabled():
            taken(tensor)
        return local(tensor)

    @untraced
    def put(tensor: Any, shard: Tensor) -> None:
        _SHARD.__set__(tensor, shard)
        replaced(tensor)

    kind._local_tensor = property(get, put)  # type: ignore[assignment]


def give_own_storage(tensor: Tensor) -> torch.UntypedStorage:
    """Moves `tensor` to a new storage object over the same memory, and returns that.

    The storage lives for as long as any alias of `tensor` does.
    """
    storage = tensor.untyped_storage()[:]
    with no_dispatch_at_all(), torch.inference_mode(tensor.is_inference()):
        place = tensor.storage_offset(), tensor.shape, tensor.stride()
        tensor.data = torch.empty(0, dtype=tensor.dtype, device=tensor.device).set_(storage, *place)
    return storage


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
    tensor.data = dtensor_like(local(new), new)
    tensor._local_tensor, tensor._spec = local(new).detach(), new._spec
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


def are_placed_as(like: Any, values: Iterable[Any]) -> bool:
    """Whether each tensor among `values` is sharded as `like` is, or is a plain scalar."""
    spec = like._spec
    for each in values:
        if isinstance(each, DTensor):
            other = each._spec
            if other is not spec and (other.placements, other.mesh) != (spec.placements, spec.mesh):
                return False
        elif isinstance(each, Tensor) and each.dim():
            return False
    return True


def dtensor_version(tensor: Any) -> tuple[int, int]:
    """Changes with a write to the DTensor, or to its shard."""
    shard = local(tensor)
    try:
        return tensor._version, shard._version
    except RuntimeError:
        return version(tensor), version(shard)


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


assert_later = torch._assert_async  # a GPU raises at some later call, and the process cannot go on
# C++ code, such as `to_dlpack`, then raises where it would take a wrapper's null pointer.
forbid_pointer = torch._C._set_throw_on_mutable_data_ptr


def lacks_rule(error: RuntimeError) -> bool:
    """Whether DTensor raised because it cannot tell how an op's result is sharded."""
    return isinstance(error, NotImplementedError) or "Sharding propagation failed" in str(error)


def set_version(tensor: Tensor, number: int) -> None:
    torch._C._autograd._unsafe_set_version_counter((tensor,), (number,))


def host_bytes(tensor: Tensor) -> bytes:
    """The bytes of a contiguous tensor on the host, with no op run."""
    return ctypes.string_at(tensor.data_ptr(), tensor.nbytes)


def expand_segments() -> None:
    """Turns on that setting of CUDA's allocator, unless the script has set it either way.

    The others are repeated, since torch resets those that are left out.
    """
    own = torch.cuda.memory._snapshot()["allocator_settings"]["PYTORCH_CUDA_ALLOC_CONF"]
    if "expandable_segments" not in own:
        settings = filter(None, (own, "expandable_segments:True"))
        torch._C._accelerator_setAllocatorSettings(",".join(settings))
