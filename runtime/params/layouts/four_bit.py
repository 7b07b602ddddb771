"""bitsandbytes' `Params4bit`, which is known here by its name, so that nothing imports it."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from fsdpc.runtime import compat
from fsdpc.runtime.comm.communicator import Communicator
from fsdpc.runtime.params.layouts.plain import PlainLayout


def is_four_bit(param: Tensor) -> bool:
    kind = type(param)
    return kind.__name__ == "Params4bit" and kind.__module__.startswith("bitsandbytes.")


def four_bit_problem(param: Any) -> str | None:
    if param.quant_state is None:
        return (
            "is a Params4bit that is not quantized yet. Give it values, and call "
            "model.to(device), which quantizes it"
        )
    if param.requires_grad:
        return "is a Params4bit that requires a gradient, which it cannot have. Freeze it"
    if getattr(param.quant_state, "packing_format_for_cpu", False):
        return (
            "is a Params4bit that an evaluation has repacked for the CPU, where it passes no "
            "gradient. Shard the model before its first forward"
        )
    return None


def scales_of(state: Any) -> list[Tensor]:
    """The tensors of a `QuantState`."""
    found = [state.absmax, state.code]
    return [*found, state.offset, *scales_of(state.state2)] if state.nested else found


class FourBitLayout(PlainLayout):
    """The packed codes are sharded as a plain tensor is. Every rank keeps all of their scales."""

    is_plain, is_quantized = False, True

    def __init__(self, param: Tensor, dim: int, mesh: DeviceMesh, comm: Communicator) -> None:
        super().__init__(param.shape, dim, mesh, comm)
        self.kind: Any = type(param)
        self.attributes = vars(param) | {"module": None}
        compat.count_as_dense(self.kind)

    def present(self, unsharded: Tensor) -> Tensor:
        param = nn.Parameter.__new__(self.kind, unsharded, False)
        vars(param).update(self.attributes)
        return param


def prepare_module(module: Any, param: Any) -> None:
    """Prepares a `Linear4bit` or similar module for the sharding of its weight, `param`."""
    # bitsandbytes would repack a gathered copy of the codes, and the scales that all copies share.
    module.support_avx512bf16_for_cpu = False
    module.quant_state = param.quant_state
    module.register_state_dict_pre_hook(_show_scales)


def _show_scales(module: Any, *_: Any) -> None:
    """Puts the scales back on the weight, where `state_dict` reads them. `Module.to` drops them."""
    state = module.quant_state
    shown = {"quant_state": state, "absmax": state.absmax, "quant_map": state.code}
    if state.nested:
        shown |= {"nested_absmax": state.state2.absmax, "nested_quant_map": state.state2.code}
    vars(module.weight).update(shown)
