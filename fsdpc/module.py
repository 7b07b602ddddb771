"""The methods that `fully_shard` adds to a module. They are FSDP2's, by name and by meaning."""

from __future__ import annotations

import dataclasses
import functools
import math
import weakref
from collections.abc import Callable, Iterable
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.distributed import fsdp

from fsdpc.runtime import compat
from fsdpc.runtime.calls.unit_call import deposit_unplanned
from fsdpc.runtime.comm.communicator import Communicator
from fsdpc.runtime.comm.transport import CustomTransport
from fsdpc.runtime.model.boundary import Boundary
from fsdpc.runtime.model.interceptor import boundary_of, require_model_state
from fsdpc.runtime.model.state import ModelState
from fsdpc.runtime.params.collectives import Gather
from fsdpc.runtime.params.exposed import expose
from fsdpc.runtime.params.group import Group
from fsdpc.runtime.params.weight import Weight


class UnshardHandle(fsdp.UnshardHandle):
    def __init__(self, group: Group, model_state: ModelState) -> None:
        self._group, self._model_state = group, model_state

    def wait(self) -> None:
        """Registers the unsharded weights on the module, unless it has been resharded since."""
        for weight in self._model_state.params.groups[self._group]:
            is_hidden = weight.is_pinned and weight.copy and weight.copy.exposed is None
            if is_hidden and weight.copy and not self._model_state.computing():
                expose(weight.copy, functools.partial(_deposit, weakref.ref(weight)))


def _deposit(reference: weakref.ref[Weight], gradient: Tensor) -> None:
    """The collector cannot see into autograd's hooks, so this one must not hold the model."""
    if (weight := reference()) is not None and (model_state := weight.owner()) is not None:
        deposit_unplanned(model_state.params, model_state.coordinator, weight, gradient)


class FSDPModule(fsdp.FSDPModule):
    """It derives from torch's only so that other libraries recognise it. Changing a setting makes
    a new plan for the next call, and compiles no kernel.
    """

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """A container builds its slices from its own class. They are not sharded modules."""
        plain = cls.__mro__[cls.__mro__.index(fsdp.FSDPModule) + 1]
        module: Any = object.__new__(plain)
        if args or kwargs:
            module.__init__(*args, **kwargs)
        return module

    def unshard(self, async_op: bool = False) -> UnshardHandle | None:
        """Gathers this module's group. The next forward uses it, and gathers nothing again."""
        group, model_state = _boundary(self).group, _state(self)
        weights = model_state.params.groups[group]
        # Inside a forward the plan does the gathering, and any weight that is read is whole.
        if not model_state.computing():
            model_state.adopt_changes(group)
            if not all(weight.is_pinned for weight in weights):
                for gather in model_state.coordinator.request(Gather.kind, weights):
                    model_state.coordinator.copies.keep(gather.copies.values(), pinned=True)
        handle = UnshardHandle(group, model_state)
        if async_op:
            return handle
        handle.wait()
        return None

    def reshard(self) -> None:
        """Frees this group's unsharded weights, and registers the shards again."""
        group, model_state = _boundary(self).group, _state(self)
        model_state.reshard(group)
        if group.reshard_after_forward is not True:
            model_state.drop_kept_weights()

    def reset_iter_state(self) -> None:
        """Drops unreduced gradients and unsharded weights. After an error fsdpc has done so
        already.
        """
        model_state = _state(self)
        model_state.coordinator.gradients.forget(model_state.weights)
        model_state.reshard()
        model_state.drop_kept_weights()

    def set_is_last_backward(self, is_last_backward: bool) -> None:
        """When False, a backward returns without waiting for its last reduction."""
        _state(self).params.is_last_backward = _flag("is_last_backward", is_last_backward)

    def set_requires_gradient_sync(
        self, requires_gradient_sync: bool, *, recurse: bool = True
    ) -> None:
        """When False, unsharded gradients accumulate locally until a backward that syncs."""
        for group in _groups(self, recurse):
            group.sync = group.all_reduce = _flag("requires_gradient_sync", requires_gradient_sync)

    def set_requires_all_reduce(self, requires_all_reduce: bool, *, recurse: bool = True) -> None:
        """When False under HSDP, gradients are reduce-scattered but not yet all-reduced."""
        for group in _groups(self, recurse):
            group.all_reduce = _flag("requires_all_reduce", requires_all_reduce)

    def set_reshard_after_forward(self, reshard_after_forward: bool, recurse: bool = True) -> None:
        for group in _groups(self, recurse):
            group.reshard_after_forward = _flag("reshard_after_forward", reshard_after_forward)

    def set_reshard_after_backward(
        self, reshard_after_backward: bool, *, recurse: bool = True
    ) -> None:
        """When False, the weights stay whole for the next forward, or until they are updated."""
        for group in _groups(self, recurse):
            group.reshard_after_backward = _flag("reshard_after_backward", reshard_after_backward)

    def set_modules_to_forward_prefetch(self, modules: Iterable[Any]) -> None:
        """These modules' gathers start when this one's forward does."""
        _boundary(self).group.forward_prefetch = _targets(modules)

    def set_modules_to_backward_prefetch(self, modules: Iterable[Any]) -> None:
        """These modules' gathers start when this one's backward does."""
        _boundary(self).group.backward_prefetch = _targets(modules)

    def set_unshard_in_backward(self, unshard_in_backward: bool) -> None:
        """When False, a backward that needs these weights raises rather than gathers."""
        _boundary(self).group.unshard_in_backward = _flag(
            "unshard_in_backward", unshard_in_backward
        )

    def set_custom_all_gather(self, comm: Any) -> None:
        for comms in _boundary(self).group.meshes:
            comms.gather_comm = _custom(comms.gather_comm, comm)

    def set_custom_reduce_scatter(self, comm: Any) -> None:
        for comms in _boundary(self).group.meshes:
            comms.reduce_comm = _custom(comms.reduce_comm, comm)

    def set_separate_reduce_scatter_group(
        self, enable: bool = True, *, recurse: bool = True
    ) -> None:
        """Reductions get a process group of their own, and no longer queue with the gathers."""
        coordinator = _state(self).coordinator
        for comms in (each for group in _groups(self, recurse) for each in group.meshes):
            comm = getattr(comms.reduce_comm.transport, "comm", None)
            own = coordinator.peers.comm_over(comms.table, own_queue=_flag("enable", enable))
            comms.reduce_comm = own if comm is None else _custom(own, comm)

    def set_all_reduce_hook(
        self, hook: Callable[[Tensor], None], *, stream: torch.cuda.Stream | None = None
    ) -> None:
        """`hook` may change in place the flat gradient shard that the last collective gives."""
        group = _boundary(self).group
        if not callable(hook):
            raise TypeError(f"hook is {hook!r}. Give a function of the reduced gradient.")
        if stream is not None and any(comms.replica_comm for comms in group.meshes):
            raise ValueError(
                f"Under HSDP the hook runs on the all-reduce stream. Remove {stream=}."
            )
        group.hook, group.hook_stream = hook, stream

    def set_post_optim_event(self, event: Any) -> None:
        """The next forward's gathers wait for `event`, as well as for the compute stream."""
        if not hasattr(event, "wait"):
            raise TypeError(f"event is {event!r}. Give an event recorded after optimizer.step().")
        _state(self).optimizer_event = event

    def set_gradient_divide_factor(self, factor: float) -> None:
        """The sum over ranks is divided by `factor`, rather than by their number."""
        if not isinstance(factor, (int, float)) or not 0 < factor < math.inf:
            raise ValueError(f"factor is {factor!r}. Give a positive number.")
        _boundary(self).group.divide_factor = factor

    set_reduce_scatter_divide_factor = set_gradient_divide_factor

    def set_force_sum_reduction_for_comms(self, enable: bool) -> None:
        """fsdpc's collectives always sum, and it scales beside them, so both values are met."""
        _flag("enable", enable)

    def set_reduce_scatter_unused_params(
        self, reduce_scatter_unused_params: bool, *, recurse: bool = True
    ) -> None:
        """When True, a weight that no rank used gets zeros for `.grad`, rather than None."""
        for group in _groups(self, recurse):
            group.zeros_for_unused = _flag(
                "reduce_scatter_unused_params", reduce_scatter_unused_params
            )

    def set_reduce_scatter_max_input_buffers(
        self, max_input_buffers: int, *, recurse: bool = True
    ) -> None:
        """At most this many reduce-scatters stay in flight beside a layer's backward."""
        if type(max_input_buffers) is not int or max_input_buffers < 1:
            raise ValueError(f"max_input_buffers is {max_input_buffers!r}. Give 1 or more.")
        for group in _groups(self, recurse):
            group.most_in_flight = max_input_buffers

    def set_allocate_memory_from_process_group_for_comm(self, enable: bool) -> None:
        if enable:
            raise NotImplementedError(
                _OWN_MEMORY.format("set_allocate_memory_from_process_group_for_comm")
            )

    def set_symm_mem_for_comm(self, backend: str = "NCCL") -> None:
        raise NotImplementedError(_OWN_MEMORY.format("set_symm_mem_for_comm"))


_OWN_MEMORY = (
    "fsdpc refuses {}: memory outside torch's allocator is outside the budget that it plans for. "
    "Remove the call, or allocate in set_custom_all_gather and set_custom_reduce_scatter."
)


@functools.cache
def sharded_class(plain: type) -> type:
    """It keeps the name, by which transformers knows a causal language model."""
    return type(
        plain.__name__,
        (FSDPModule, plain),
        {"__module__": plain.__module__, **compat.conversion_of(plain)},
    )


def _boundary(module: Any) -> Boundary:
    if (boundary := boundary_of(module)) is None or not boundary.group.by_hand:
        raise ValueError(
            f"This {type(module).__name__} has no group. Call fsdpc.fully_shard on it first."
        )
    return boundary


def _state(module: Any) -> ModelState:
    return require_model_state(_boundary(module).unit.module, "FSDPModule")


def _groups(module: FSDPModule, recurse: bool) -> list[Group]:
    members = cast(nn.Module, module).modules() if recurse else [module]
    return [_boundary(each).group for each in members if isinstance(each, FSDPModule)]


def _targets(modules: Iterable[Any]) -> list[Group]:
    return list(dict.fromkeys(_boundary(each).group for each in modules))


def _flag(name: str, value: Any) -> bool:
    if value not in (True, False):
        raise ValueError(f"{name} is {value!r}. Give True or False.")
    return bool(value)


def _custom(communicator: Communicator, comm: Any) -> Communicator:
    if not callable(comm) or not hasattr(comm, "allocate"):
        raise TypeError(f"comm is {comm!r}. Give an object with FSDP2's `allocate` and `__call__`.")
    transport = CustomTransport(communicator.transport.group, comm)
    return dataclasses.replace(communicator, transport=transport)
