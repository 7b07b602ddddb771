"""One sharded parameter: its layout, its dtypes, and its gradient on the way to `.grad`.

Note [Stale copies]
A gather stamps its copy with the shard's version, and every use of the copy checks the stamp. Each
write through the parameter or a view of it changes the version. `to_local()` lends the script a
plain tensor, through whose `.data` a write leaves no mark. So after a loan, and while the script
holds one, the copy's values are compared with the shard's. A stale copy is gathered again.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from fsdpc.runtime import compat
from fsdpc.runtime.params.codes import round_rows
from fsdpc.runtime.params.group import Group
from fsdpc.runtime.params.layouts.protocol import ShardLayout
from fsdpc.runtime.params.meshes import MeshComms

# A module's table of parameters, and a name in it.
Slot = tuple[dict[str, Any], str]


# The shard's version when it was gathered, and its number of loans unless one was still out.
Stamp = tuple[object, int | None]


class Copies(Protocol):
    """A gather, as the holder of unsharded weights."""

    tensors: dict[Weight, Tensor]
    stamps: dict[Weight, Stamp]

    def wait(self) -> None: ...


class Weight:
    """The runtime's state for one sharded parameter.

    `param` has a `__torch_function__` that is slow and may gather, so turn that off to use `param`.
    """

    id: int  # the same on every rank
    model: int  # the id of its `ParamSet`
    name: str
    layer: str
    param: DTensor
    owner: weakref.ref[Any]  # what `param` asks for the unsharded weight

    def __init__(
        self,
        layout: ShardLayout,
        slots: list[Slot],
        group: Group,
        comms: MeshComms,
        is_cast: bool = True,
    ) -> None:
        """`is_cast` says whether the group's precision policy applies to it."""
        self.layout, self.slots, self.group, self.is_cast = layout, slots, group, is_cast
        self.shape, self.width, self.comms, self.comm = (
            layout.shape,
            layout.width,
            comms,
            comms.comm,
        )
        self.home = torch.device("cpu") if group.offloads else self.comm.device
        self.gradient: Tensor | None = None  # unsharded, from this rank alone
        self.deferred: list[Callable[[], None]] = []  # each adds a product to `gradient`
        self.partial: Tensor | None = None  # flat shard, not yet summed over replicas
        self.reduced: Tensor | None = None  # this rank's shard of the mean
        self.passed_over = False  # autograd last reached `param` with no gradient
        self.accumulator: Any = None  # autograd's node for `param`, once it has a hook of ours
        self.retained: Copies | None = None  # kept unsharded at the script's request
        self.resident: Copies | None = None  # see Note [Residents] in residents.py
        self.loans = self.returned = 0  # see Note [Stale copies]
        self.exposed: Tensor | None = None  # unsharded, and on the modules in place of `param`
        # The codes' dtype, by a copy's storage. See Note [Rounded gathers] in rounded.py.
        self.rounded_copies = weakref.WeakKeyDictionary[torch.UntypedStorage, torch.dtype]()

    def bind(self, param: DTensor) -> None:
        self.param, self.dtype, self.trainable = param, param.dtype, param.requires_grad
        castable, policy = self.dtype.is_floating_point, self.group.policy
        self.compute_dtype = (castable and self.is_cast and policy.param_dtype) or self.dtype
        self.reduce_dtype = (castable and policy.reduce_dtype) or self.compute_dtype

    @property
    def gather_dtype(self) -> torch.dtype:
        return self.compute_dtype

    def register(self, tensor: Tensor) -> None:
        """Puts `tensor` on every module that has this weight."""
        for table, name in self.slots:
            table[name] = tensor

    @property
    def shard_bytes(self) -> int:
        """The shard's bytes on the compute device, which is 0 if it is offloaded from there."""
        return self.layout.widest * self.dtype.itemsize if self.home == self.comm.device else 0

    @property
    def unsharded_bytes(self) -> int:
        return self.layout.widest * self.comm.size * self.compute_dtype.itemsize

    @property
    def new_gradient_bytes(self) -> int:
        """The bytes of the unsharded gradient from autograd. A quantized weight is smaller."""
        return self.reduced_bytes // self.reduce_dtype.itemsize * self.compute_dtype.itemsize

    @property
    def reduced_bytes(self) -> int:
        """The bytes of the unsharded gradient in the reduce dtype."""
        return self.layout.widest * self.comm.size * self.reduce_dtype.itemsize

    @property
    def is_gathered_in_place(self) -> bool:
        """Whether the rows that a gather fills are all the memory that it ever takes unsharded."""
        is_simple = not (self.layout.copies_gather or self.group.offloads)
        return is_simple and self.comms.inner_comm is None

    @property
    def has_experts(self) -> bool:
        """Whether expert parallelism splits this weight, so that other ranks send it tokens."""
        return bool(getattr(self.layout, "expert_axes", ()))

    @property
    def may_be_resident(self) -> bool:
        """Whether the weight may stay unsharded between calls as a resident. It may not if the
        script has set when to reshard it.
        """
        group = self.group
        return not group.reshard_after_forward and group.reshard_after_backward

    def gradient_bytes(self) -> int:
        """What its gradients occupy right now."""
        with compat.no_torch_function():
            shards = sum(each is not None for each in (self.param.grad, self.partial, self.reduced))
        return shards * self.shard_bytes + (0 if self.gradient is None else self.gradient.nbytes)

    def lend(self) -> None:
        self.loans += 1

    def stamp(self) -> Stamp:
        """Returns the stamp for a copy that is gathered now; see Note [Stale copies].

        The caller must turn `__torch_function__` off, here and for `is_current`.
        """
        if self.returned != self.loans and not compat.is_shard_shared(self.param):
            self.returned = self.loans
        return compat.dtensor_version(
            self.param
        ), self.loans if self.returned == self.loans else None

    def is_current(self, unsharded: Tensor, stamp: Stamp) -> bool:
        """Whether this rank's shard is still what went into the copy."""
        unchanged = stamp[0] == compat.dtensor_version(self.param)
        return unchanged and (stamp[1] == self.loans or self.matches(unsharded))

    def take_edits(self, unsharded: Tensor) -> None:
        """Writes to the shard the elements that differ. The others keep their precision."""
        assert self.code_of(unsharded) is None, "the verifier lets no rounded copy be retained"
        shard = compat.local(self.param).detach()
        mine = self.layout.cut(unsharded.detach()).to(shard.device)
        shard.copy_(torch.where(mine == shard.to(mine.dtype), shard, mine))

    def shard(self) -> Tensor:
        return self.layout.row(compat.local(self.param))

    def code_of(self, unsharded: Tensor) -> torch.dtype | None:
        """The dtype that a copy was rounded to, or None if it is exact."""
        return self.rounded_copies.get(unsharded.untyped_storage())

    def can_compare(self, unsharded: Tensor) -> bool:
        """Whether `matches` can detect a difference between this copy and the shard."""
        return True

    def matches(self, unsharded: Tensor) -> bool:
        """Whether this rank's part of a copy has the shard's values. The host waits."""
        return not any(self.differences(unsharded))

    def differences(self, unsharded: Tensor) -> list[Tensor]:
        """Flags on the device, of which one is set if the copy does not match."""
        with torch.no_grad(), compat.no_dispatch_modes():
            mine = self.layout.row(self.layout.cut(unsharded))
            if mine.is_meta or not mine.numel():
                return []
            shard = self.shard().to(mine, non_blocking=True)
            if (code := self.code_of(unsharded)) is not None:
                expected = round_rows(shard[None], code)[0]
                return [~torch.isclose(mine, expected, rtol=0, atol=0, equal_nan=True).all()]
            return [bytes_differ(mine, shard)]

    def add_gradient(self, gradient: Tensor) -> None:
        if gradient.is_sparse:
            raise RuntimeError(
                f"{self.name} got a sparse gradient, which fsdpc cannot shard. "
                "Build its module with sparse=False."
            )
        if compat.is_symbolic_zero(gradient):
            gradient = torch.zeros(self.shape, dtype=gradient.dtype, device=gradient.device)
        # An alias, so that whoever else keeps the tensor shows as a user of its memory.
        self.gradient = gradient.data if self.gradient is None else self._sum().add_(gradient)

    def add_product(self, left: Tensor, right: Tensor, dtype: torch.dtype) -> None:
        """Adds `left @ right` to the local gradient, whose own dtype is `dtype`.

        See Note [Products] in runtime/execution/products.py.
        """
        if self.gradient is None:
            self.gradient = torch.mm(left, right).to(dtype)
        elif left.dtype == self.reduce_dtype:
            self.gradient = self._sum().addmm_(left, right)
        else:
            self.gradient = self._sum().add_(torch.mm(left, right))

    def catch_up(self) -> None:
        """Computes the products that were deferred."""
        while self.deferred:
            self.deferred[0]()
            del self.deferred[0]

    def _sum(self) -> Tensor:
        """The local gradient, as a tensor that can be added to."""
        held, dtype = self.gradient, self.reduce_dtype
        assert held is not None
        if compat.owns_storage(held) and held.is_contiguous() and held.dtype == dtype:
            return held
        return held.to(dtype, copy=True, memory_format=torch.contiguous_format)

    def outgoing(self, zeros: bool) -> Tensor:
        """The local gradient as a reduction takes it."""
        self.catch_up()
        gradient = self.gradient
        if gradient is None or zeros:
            gradient = torch.zeros(self.shape, dtype=self.compute_dtype, device=self.comm.device)
        return self.layout.gradient_rows(gradient)

    def add_partial(self, flat: Tensor) -> None:
        self.partial = flat if self.partial is None else self.partial.add_(flat)

    def add_reduced(self, rows: Tensor, start: int, into_grad: bool) -> None:
        shard = self.layout.gradient_part(rows, start)
        grad = self.param.grad
        if into_grad and grad is not None and not compat.has_gradient_hooks(self.param):
            # If no rank used the weight this adds zeros, so it need not wait to hear who did.
            compat.local(grad).detach().add_(shard)
        elif self.reduced is None:
            self.reduced = shard if shard.dtype == self.dtype else shard.to(self.dtype)
        else:
            self.reduced.add_(shard)

    def take_reduced(self) -> DTensor | None:
        reduced, self.reduced = self.reduced, None
        self.passed_over = reduced is None
        return None if reduced is None else compat.dtensor_like(reduced, self.param)

    def forget_gradients(self) -> None:
        self.gradient = self.partial = self.reduced = None
        self.deferred.clear()


def bytes_differ(one: Tensor, other: Tensor) -> Tensor:
    """A flag that is set if the tensors' bytes differ. By value, NaN would differ from itself."""
    return (one.contiguous().view(torch.uint8) != other.contiguous().view(torch.uint8)).any()


def check_not_quantized(weights: Iterable[Weight | None], action: str) -> None:
    for weight in filter(None, weights):
        if weight.layout.is_quantized:
            raise ValueError(
                f"The parameter {weight.name} is quantized, so it cannot {action}. Load and "
                "quantize a base model before you shard it, and save or send only its adapters."
            )
