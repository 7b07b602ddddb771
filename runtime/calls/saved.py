"""Keeps unsharded weights out of what autograd saves.

Autograd never keeps an unsharded weight. When an op saves a weight, a view of one or its autocast
copy, a note is kept in its place, and backward rebuilds the tensor from a new gather. So a
reshard frees the memory, and whichever node runs first, the weights it reads are there.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor

from fsdpc.runtime import compat
from fsdpc.runtime.calls.unit_call import MODIFIED, UnitCall
from fsdpc.runtime.execution.iteration import Call, Iteration
from fsdpc.runtime.params.hooked_weight import HookedWeight
from fsdpc.runtime.params.weight import Weight


class Note:
    """What is saved in place of a tensor."""

    __slots__ = ()

    def rebuild(self) -> Tensor:
        raise NotImplementedError


def place_of(tensor: Tensor) -> tuple[Any, ...]:
    """Equal for tensors that are the same view of the same memory."""
    geometry = (tensor.shape, tensor.stride(), tensor.storage_offset())
    return compat.storage_id(tensor), tensor.dtype, geometry


class SavedWeight(Note):
    __slots__ = ("unit_call", "weight", "dtype", "geometry")

    def __init__(self, unit_call: Call, weight: Weight, tensor: Tensor) -> None:
        self.unit_call, self.weight, self.dtype = unit_call, weight, tensor.dtype
        self.geometry = (tensor.shape, tensor.stride(), tensor.storage_offset())
        unit_call.saved[weight] = None
        unit_call.rebuilds_from_weights |= tensor.dtype != weight.compute_dtype

    def rebuild(self) -> Tensor:
        unsharded = self.unit_call.read_again()[self.weight].tensor
        if isinstance(self.weight, HookedWeight):
            unsharded = unsharded.view(self.dtype)
        elif unsharded.dtype != self.dtype:
            unsharded = unsharded.to(self.dtype)
        elif self.weight.copy is None:
            # An alias has a version of its own, so a write to a copy in the table would not show.
            shape, strides, offset = self.geometry
            return compat.alias(unsharded, shape, strides, int(offset - unsharded.storage_offset()))
        return unsharded.as_strided(*self.geometry)


class SavedSubclass(Note):
    """A DTensor, or another wrapper, whose inner tensors are packed one by one."""

    __slots__ = ("inner", "wrap", "unpack")

    def __init__(self, tensor: Tensor, hooks: SavedTensors) -> None:
        inner, self.wrap = compat.take_apart(tensor)
        self.inner, self.unpack = list(map(hooks.pack, inner)), hooks.unpack

    def rebuild(self) -> Tensor:
        return self.wrap(list(map(self.unpack, self.inner)))


class SavedTensors:
    """Saved-tensor hooks that take the weights, and pass the rest to the hooks that were there.

    Below a checkpoint's hooks they take only the weights of `unit_call`, because recomputation has
    to pass on exactly the same tensors.
    """

    def __init__(
        self, iteration: Iteration, unit_call: Call | None, outer: compat.Hooks | None
    ) -> None:
        self.iteration, self.unit_call, self.outer = iteration, unit_call, outer

    @staticmethod
    def current() -> SavedTensors | None:
        """The hooks in force, if they are of this class."""
        hooks = compat.saved_tensor_hooks()
        current = getattr(hooks and hooks[0], "__self__", None)
        return current if isinstance(current, SavedTensors) else None

    @staticmethod
    def push(iteration: Iteration, unit_call: Call | None) -> bool:
        """Installs the hooks. Returns False if none were needed, so there is nothing to pop."""
        outer = compat.saved_tensor_hooks()
        if outer is not None and unit_call is None:
            return False
        current = SavedTensors.current()
        if current is not None and current.iteration is iteration:
            if current.unit_call is None:
                return False
            outer = current.outer
        hooks = SavedTensors(iteration, unit_call, outer)
        compat.push_saved_tensor_hooks(hooks.pack, hooks.unpack)
        return True

    def owner(self, tensor: Tensor) -> tuple[Call, Weight] | None:
        """The unsharded weight that `tensor` is, or is a view or a cast of."""
        return self._owner(tensor, compat.storage_id(tensor))

    def _owner(self, tensor: Tensor, storage: int | None) -> tuple[Call, Weight] | None:
        owner, call, dtype = self.iteration.calls.open.get(storage), self.unit_call, tensor.dtype
        if owner is None and storage and call and call.params.cacheable is not None:
            number = call.params.cacheable.get(tensor.untyped_storage())
            owner = next(((call, w) for w in call.copies if w.id == number), None)
        if owner is None:
            owner = _source_of_cast(tensor) if dtype.itemsize == 2 else None
        elif dtype != owner[1].compute_dtype or dtype.is_complex:
            # A hooked weight's buffer holds tensors of several dtypes.
            owner = owner if isinstance(owner[1], HookedWeight) else None
        return owner if owner is not None and (call is None or call is owner[0]) else None

    @compat.untraced
    def pack(self, tensor: Tensor) -> Any:
        activations, profiler = self.iteration.meter.activations, self.iteration.meter.profiler
        if type(tensor) is not Tensor and hasattr(tensor, "__tensor_flatten__"):
            if isinstance(tensor, DTensor) and type(tensor) is not DTensor:
                # A custom Function saves a parameter. Its backward expects what its forward saw.
                with compat.as_function_forward():
                    tensor = tensor.detach()
            parts = compat.plain_parts(tensor)
            if parts[0] is not tensor and any(map(self.owner, parts)):
                return SavedSubclass(tensor, self)
        storage = compat.storage_id(tensor)
        if (owner := self._owner(tensor, storage)) is not None:
            if profiler is not None:
                profiler.saved(None)
            return SavedWeight(*owner, tensor)
        if storage and not compat.in_backward():
            activations.saved += (size := tensor.nbytes)
            self.iteration.meter.recorder.site.saved += size
            if activations.dropping and (note := activations.dropping.get(place_of(tensor))):
                return note
            if activations.parked and (parked := activations.parked.get(storage)):
                return parked.note(tensor)
        if profiler is not None:
            profiler.saved(tensor)
        if self.outer is not None:
            return self.outer[0](tensor)
        # Detach, since a saved output would form a reference cycle with its node. Keep the version,
        # since hooks switch off autograd's own check for in-place changes.
        return tensor.detach() if tensor.requires_grad else tensor, compat.version(tensor)

    @compat.untraced
    def unpack(self, saved: Any) -> Tensor:
        if isinstance(saved, Note):
            return saved.rebuild()
        if self.outer is not None:
            return self.outer[1](saved)
        tensor, version = saved
        if compat.version(tensor) != version:
            raise RuntimeError(MODIFIED.format(f"a saved tensor of shape {list(tensor.shape)}"))
        return tensor


def has_foreign_hooks() -> bool:
    """Whether hooks other than ours, such as a checkpoint's, would get what autograd saves."""
    own = SavedTensors.current()
    return (compat.saved_tensor_hooks() if own is None else own.outer) is not None


_TRANSPOSES = ("TBackward0", "TransposeBackward0", "PermuteBackward0")


def _source_of_cast(tensor: Tensor) -> tuple[Call, Weight] | None:
    """The weight that `tensor` is a low-precision copy of, or a view of such a copy."""
    base = compat.view_base(tensor)
    node = base.grad_fn
    if node is None or node.name() != "ToCopyBackward0" or compat.version(base):
        return None
    if "is_exposed" in vars(base):  # see Note [Writes through data]
        return None
    source: Any
    source, index = node.next_functions[0]
    if source is not None and source.name() in _TRANSPOSES and base.dim() == 2:
        # The copy of a transposed weight has the same bytes in the same order.
        base, (source, index) = base.detach().t(), source.next_functions[0]
    unit_call = getattr(source, "unit_call", None)
    if not isinstance(unit_call, UnitCall) or not base.is_contiguous():
        return None
    weight = unit_call.trainable[index]
    is_whole = (base.device, base.shape) == (weight.comm.device, weight.shape)
    return (unit_call, weight) if is_whole and weight.layout.is_plain else None
