"""One sharded parameter, and an unsharded copy of it.

Note [Stamps]
A gather stamps its copy with the weight's stamp, and every use of the copy compares the two. Each
write through the parameter or a view of it changes the stamp. `to_local()` lends the script a plain
tensor, through whose `.data` a write leaves no mark. So after a loan, and while one is out, the
copy's values are compared with the shard's. A stale copy is gathered again.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from fsdpc.runtime import compat
from fsdpc.runtime.comm.memory.bits import bytes_differ
from fsdpc.runtime.params.accumulator import Accumulator, is_from_ampere
from fsdpc.runtime.params.codes import round_rows
from fsdpc.runtime.params.group import Group
from fsdpc.runtime.params.layouts.protocol import ShardLayout
from fsdpc.runtime.params.meshes import MeshComms

# A module's table of parameters, and a name in it.
Slot = tuple[dict[str, Any], str]

# The versions of the parameter and of its shard, and how often either has been replaced.
Stamp = tuple[int, int, int]


class Arrival(Protocol):
    def wait(self) -> None:
        """Makes the compute stream wait for a copy's values."""


@dataclass
class Loans:
    """Counts the plain aliases of a shard that the script has got. See Note [Stamps]."""

    begun: int = 0
    ended: int = 0

    @property
    def is_out(self) -> bool:
        return self.begun != self.ended

    @compat.untraced
    def end(self) -> None:
        self.ended += 1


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
    is_recurrent = False  # it belongs to one of torch's RNNs
    handovers: ClassVar[int] = 0  # the loans and replacements of all weights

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
        self.gradient = Accumulator(layout)
        self.copy: Copy | None = None  # in the table; see Note [Copies] in copies.py
        self.replacements, self.loans = 0, Loans()

    def bind(self, param: DTensor) -> None:
        self.param, self.dtype, self.trainable = param, param.dtype, param.requires_grad
        castable, policy = self.dtype.is_floating_point, self.group.policy
        self.compute_dtype = (castable and self.is_cast and policy.param_dtype) or self.dtype
        self.gradient.dtype = (castable and policy.reduce_dtype) or self.compute_dtype
        self.gradient.widens = self.may_widen and is_from_ampere(self.comm.device)

    @property
    def may_widen(self) -> bool:
        """Whether a gradient that was made in fp32 could be sent with no copy."""
        is_sent_as_is = self.layout.is_plain and not self.layout.copies_gradient
        return is_sent_as_is and self.reduce_dtype == torch.float32

    @property
    def reduce_dtype(self) -> torch.dtype:
        return self.gradient.dtype

    @property
    def is_pinned(self) -> bool:
        """Whether it stays unsharded at the script's request."""
        return self.copy is not None and self.copy.is_pinned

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
        own = self.gradient
        shards = sum(each is not None for each in (self.param.grad, own.partial, own.reduced))
        return shards * self.shard_bytes + (0 if own.local is None else own.local.nbytes)

    def count_loan(self) -> None:
        self.loans.begun += 1
        Weight.handovers += 1

    def count_replacement(self) -> None:
        self.replacements += 1
        Weight.handovers += 1

    def stamp(self) -> Stamp:
        return *compat.dtensor_version(self.param), self.replacements

    def shard(self) -> Tensor:
        return self.layout.row(compat.local(self.param))

    def shard_to_send(self) -> Tensor:
        """The script may write to a lent shard while it travels, so that one is copied first."""
        return self.shard().clone() if self.loans.is_out else self.shard()

    def finish_copies(self) -> None:
        """Lets the host write to an offloaded shard, which queued copies may have yet to read."""
        if self.group.offloads:
            self.comm.streams.synchronize("copy-in")

    def take_edits(self, unsharded: Tensor) -> None:
        """Writes to the shard the elements that differ. The others keep their precision."""
        shard = compat.local(self.param).detach()
        mine = self.layout.cut(unsharded.detach()).to(shard.device)
        shard.copy_(torch.where(mine == shard.to(mine.dtype), shard, mine))

    def can_compare(self, unsharded: Tensor) -> bool:
        """Whether `differences` can detect a difference between this copy and the shard."""
        return True

    def differences(self, unsharded: Tensor, code: torch.dtype | None = None) -> list[Tensor]:
        """Flags on the device, of which one is set if this rank's part is not the shard.

        `code` is the dtype that the copy was rounded to.
        """
        with torch.no_grad(), compat.no_dispatch_modes():
            mine = self.layout.row(self.layout.cut(unsharded))
            if mine.is_meta or not mine.numel():
                return []
            shard = self.shard().to(mine, non_blocking=True)
            if code is not None:
                expected = round_rows(shard[None], code)[0]
                return [~torch.isclose(mine, expected, rtol=0, atol=0, equal_nan=True).all()]
            return [bytes_differ(mine, shard)]


class Copy:
    """A weight's unsharded values, and its stamp at the time of the gather.

    The caller of a method turns `__torch_function__` off.
    """

    __slots__ = ("weight", "tensor", "arrival", "code", "stamp", "loans", "is_pinned", "exposed")

    def __init__(
        self, weight: Weight, tensor: Tensor, arrival: Arrival, source: Copy | None = None
    ) -> None:
        """`source` is the copy that this one is made from, if it is not made from the shards."""
        self.weight, self.tensor, self.arrival = weight, tensor, arrival
        self.stamp: Stamp = weight.stamp() if source is None else source.stamp
        self.loans: int = weight.loans.ended if source is None else source.loans
        self.code: torch.dtype | None = source.code if source else None  # Note [Rounded gathers]
        self.is_pinned = False
        self.exposed: Tensor | None = None  # on the modules, in place of the parameter

    def differences(self) -> list[Tensor]:
        return self.weight.differences(self.tensor, self.code)

    def is_current(self) -> bool:
        """Whether the shard is unchanged since the gather. After a loan the values decide."""
        weight = self.weight
        if self.stamp != weight.stamp():
            return False
        if self.loans != weight.loans.begun:
            self.arrival.wait()
            if any(self.differences()):
                return False
            if weight.can_compare(self.tensor):
                self.loans = weight.loans.ended
        return True

    def is_reusable(self) -> bool:
        """Whether it may serve a later call. A model may hand a copy to the script, to edit."""
        if not self.is_current():
            return False
        is_sure = self.loans == self.weight.loans.begun or self.weight.can_compare(self.tensor)
        return self.is_pinned or (is_sure and not compat.version(self.tensor))


class Writes:
    """Gives a value that changes with any of the weights' stamps, and with each loan of them."""

    def __init__(self, weights: Sequence[Weight]) -> None:
        self.weights, self.handovers = weights, -1
        self.tensors: list[Tensor] = []
        self.counts: list[tuple[int, int]] = []

    def __call__(self) -> object:
        if self.handovers != Weight.handovers:
            self.handovers = Weight.handovers
            self.tensors = [t for w in self.weights for t in (w.param, compat.local(w.param))]
            self.counts = [(w.replacements, w.loans.begun) for w in self.weights]
        with compat.no_torch_function():
            return compat.versions(self.tensors), self.counts


def check_not_quantized(weights: Iterable[Weight | None], action: str) -> None:
    for weight in filter(None, weights):
        if weight.layout.is_quantized:
            raise ValueError(
                f"The parameter {weight.name} is quantized, so it cannot {action}. Load and "
                "quantize a base model before you shard it, and save or send only its adapters."
            )
