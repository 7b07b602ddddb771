"""A copy of a sharded model as it was before sharding, on `meta`.

transformers and PEFT are only ever shown this. They find the classes and whole shapes that they
expect, and can neither start a collective nor change a weight.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from fsdpc.pretrained import internals
from fsdpc.runtime import compat
from fsdpc.runtime.model.state_dicts.guards import unguard


class Skeleton:
    def __init__(self, model: nn.Module, without_adapters: bool = False) -> None:
        self._without_adapters = without_adapters
        self._copies: dict[int, Any] = {}
        self._followers: dict[int, list[Tensor]] = {}
        self.pairs: dict[int, tuple[Tensor, Tensor]] = {}  # a stand-in's id: it, and the real one
        self.root: Any = self._module(model)

    def real(self, stand_in: Tensor) -> Tensor:
        return self.pairs[id(stand_in)][1]

    def destinations(self, stand_in: Tensor) -> list[Tensor]:
        """The real tensor, and the trainable copies that PEFT made of it."""
        real = self.real(stand_in)
        return [real, *self._followers.get(id(real), ())]

    def state(self) -> dict[str, Tensor]:
        state = self.root.state_dict(keep_vars=True)
        tensors = {name: value for name, value in state.items() if isinstance(value, Tensor)}
        for name, tensor in tensors.items():
            if id(tensor) not in self.pairs:
                raise ValueError(
                    f"The state dict's {name} is neither a parameter nor a buffer. Register it as "
                    "one, or use torch.distributed.checkpoint."
                )
        return tensors

    def saved_state(self) -> dict[str, Tensor]:
        """A tie is stored once only if transformers knows to restore it."""
        state, skipped = self.state(), internals.never_saved(self.root)
        for name, value in self.root.state_dict().items():
            if not (name in state or name in skipped or value is None):
                raise ValueError(
                    f"The state dict's {name} is a {type(value).__name__}, and safetensors holds "
                    "only tensors. Make it a buffer, or use torch.distributed.checkpoint."
                )
        for name, source in (getattr(self.root, "all_tied_weights_keys", None) or {}).items():
            if name != source and name in state and state[name] is state.get(source):
                del state[name]
        return {name: tensor for name, tensor in state.items() if name not in skipped}

    def _module(self, module: nn.Module) -> nn.Module:
        module = compat.unwrap(module)
        if self._without_adapters and (inner := self._adapted(module)) is not None:
            return self._module(inner)
        if id(module) not in self._copies:
            copy = self._copies[id(module)] = compat.hollow_copy(module, _own_class(module))
            unguard(copy)
            for table in (compat.parameter_table, compat.buffer_table):
                for name, tensor in table(module).items():
                    table(copy)[name] = None if tensor is None else self._tensor(tensor)
            for name, child in compat.child_table(module).items():
                compat.child_table(copy)[name] = None if child is None else self._module(child)
        return self._copies[id(module)]

    def _tensor(self, real: Tensor) -> Tensor:
        if id(real) not in self._copies:
            stand_in = torch.empty(real.shape, dtype=real.dtype, device="meta")
            if isinstance(real, nn.Parameter):
                stand_in = nn.Parameter(stand_in, real.requires_grad)
            self._copies[id(real)], self.pairs[id(stand_in)] = stand_in, (stand_in, real)
        return self._copies[id(real)]

    def _adapted(self, module: Any) -> nn.Module | None:
        """What a PEFT wrapper wraps."""
        kind = _own_class(module)
        if not is_peft(kind):
            return None
        if hasattr(kind, "get_base_model"):
            return module.get_base_model()
        if hasattr(kind, "get_base_layer"):
            return module.get_base_layer()
        inner = getattr(module, "original_module", None)
        if inner is not None:
            for copy in compat.child_table(module).get("modules_to_save", {}).values():
                for original, follower in zip(tensors_of(inner), tensors_of(copy), strict=True):
                    self._followers.setdefault(id(original), []).append(follower)
        return inner


def is_peft(kind: type) -> bool:
    return any(each.__module__.startswith("peft.") for each in kind.__mro__)


def tensors_of(module: nn.Module) -> list[Tensor]:
    return [*module.parameters(), *module.buffers()]


def on_meta(model: nn.Module) -> dict[str, Tensor]:
    return {k: v for k, v in (*model.named_parameters(), *model.named_buffers()) if v.is_meta}


def _own_class(module: nn.Module) -> type[nn.Module]:
    """The class that the module had before `fully_shard`."""
    kind = type(module)
    return kind.__bases__[-1] if isinstance(module, FSDPModule) else kind
