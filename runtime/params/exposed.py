"""The parameter that a module shows between `unshard()` and the reshard."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from fsdpc.runtime import compat
from fsdpc.runtime.params.hooked_weight import HookedWeight
from fsdpc.runtime.params.layouts.protocol import ShardLayout
from fsdpc.runtime.params.weight import Copy

_REQUIRES_GRAD: Any = Tensor.requires_grad


class ExposedParameter(nn.Parameter):
    """An unsharded parameter that owns only its values.

    Its gradient, hooks and `requires_grad` are the sharded parameter's, so that `zero_grad`,
    clipping and freezing reach the parameter that the optimizer steps.
    """

    sharded: Tensor

    @classmethod
    def of(cls, sharded: Tensor, values: Tensor, deposit: Callable[[Tensor], None]) -> Tensor:
        """`deposit` takes each unsharded gradient that autograd brings."""

        def hand_over(exposed: Tensor) -> None:
            gradient = compat.grad_of(exposed)
            compat.set_grad(exposed, None)
            deposit(gradient)

        # A frozen weight gets the hook too, because the script may unfreeze it.
        exposed = cls(values, values.is_floating_point() or values.is_complex())
        if exposed.requires_grad:
            Tensor.register_post_accumulate_grad_hook(exposed, hand_over)
        _REQUIRES_GRAD.__set__(exposed, sharded.requires_grad)
        exposed.sharded = sharded
        return exposed

    @property
    def grad(self) -> Tensor | None:
        return self.sharded.grad

    @grad.setter
    def grad(self, value: Tensor | None) -> None:
        self.sharded.grad = value

    @grad.deleter
    def grad(self) -> None:
        self.sharded.grad = None

    @property
    def requires_grad(self) -> bool:
        return _REQUIRES_GRAD.__get__(self)

    @requires_grad.setter
    def requires_grad(self, value: bool) -> None:
        _REQUIRES_GRAD.__set__(self, value)
        self.sharded.requires_grad_(value)

    def requires_grad_(self, requires_grad: bool = True) -> Tensor:
        self.requires_grad = requires_grad
        return self

    def register_hook(self, hook: Callable[..., Any]) -> Any:
        return self.sharded.register_hook(hook)

    def register_post_accumulate_grad_hook(self, hook: Callable[..., Any]) -> Any:
        return self.sharded.register_post_accumulate_grad_hook(hook)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return copy.deepcopy(self._plain(), memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Pickles as a plain `nn.Parameter`, so that saved files do not name an fsdpc class."""
        return self._plain().__reduce_ex__(protocol)

    def _plain(self) -> Tensor:
        return nn.Parameter(self.data, self.requires_grad)


def expose(unsharded: Copy, deposit: Callable[[Tensor], None]) -> None:
    """Puts a copy on its modules, until `hide`. `deposit` takes its gradients."""
    unsharded.arrival.wait()
    weight = unsharded.weight
    values = shaped = unsharded.tensor.data
    if isinstance(weight, HookedWeight):  # its bytes can take no gradient
        shaped = values.new_zeros((), dtype=weight.compute_dtype).expand(weight.shape)
    shown = unsharded.exposed = ExposedParameter.of(weight.param, shaped, deposit)
    if not weight.layout.is_plain:
        with torch.enable_grad():
            shown = compat.pose_as_parameter(_Present.apply(shown, values, weight.layout))
        if type(shown) is DTensor:
            shown.__class__, vars(shown)["sharded"] = _ExposedDTensor, weight.param
    weight.register(shown)


def hide(unsharded: Copy) -> None:
    """Puts the shard back on the modules, with whatever the script wrote to the copy."""
    weight, edited, unsharded.exposed = unsharded.weight, unsharded.exposed, None
    if edited is None:
        return
    for table, name in weight.slots:
        # A parameter that the script has put there stays, and the next forward reports it.
        if (now := table.get(name)) is edited or not issubclass(type(now), nn.Parameter):
            table[name] = weight.param
    if isinstance(weight, HookedWeight):
        edited = unsharded.tensor
    with compat.no_torch_function():
        if unsharded.stamp != weight.stamp():
            if compat.version(edited):
                raise RuntimeError(
                    f"{weight.name} was changed both while unsharded and through its shard, so "
                    "one edit is lost. Call reshard() between the two."
                )
        elif compat.version(edited) or any(weight.differences(edited)):
            weight.take_edits(edited)


class _ExposedDTensor(DTensor):
    __slots__ = ()
    grad = vars(ExposedParameter)["grad"]
    register_hook = vars(ExposedParameter)["register_hook"]


class _Present(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, _: Tensor, unsharded: Tensor, layout: ShardLayout) -> Tensor:
        ctx.layout = layout
        return layout.present(unsharded.detach())

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.layout.plain_gradient(gradient), None, None
