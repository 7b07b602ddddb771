"""FX graphs, and the ops in them."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection
from types import CodeType
from typing import Any

import torch
import torch._dynamo
from torch import Tensor
from torch._dynamo import eval_frame
from torch.fx import GraphModule
from torch.utils._pytree import tree_leaves

to_copy = torch.ops.aten._to_copy.default
softmaxes = tuple(
    getattr(torch.ops.aten, f"_{kind}softmax{half}")
    for kind in ("", "log_")
    for half in ("", "_backward_data")
)
hidden_views = (torch.ops.aten._unsafe_view.default,)
matrix_products = tuple(
    getattr(torch.ops.aten, name).default
    for name in ("mm", "addmm", "bmm", "baddbmm", "convolution", "convolution_backward")
)
# Inductor gives the result of each a buffer, since it cannot fuse one into its reader.
scatters = (
    torch.ops.aten.index_put.default,
    torch.ops.aten._unsafe_index_put.default,
    torch.ops.aten._unsafe_masked_index_put_accumulate.default,
    torch.ops.aten.scatter.src,
    torch.ops.aten.scatter_add.default,
)


_STOCK_MODULES = ("torch", "_operator", "builtins", "math", "", "None")


def is_plain_fake(tensor: Tensor) -> bool:
    return type(tensor) is torch._subclasses.FakeTensor and tensor.layout == torch.strided


def example_values(graph: GraphModule) -> list[Any]:
    return [node.meta.get("example_value") for node in graph.graph.find_nodes(op="placeholder")]


def global_state() -> str:
    """Grad mode, autocast, determinism and whatever else kernels are specialised on."""
    return str(torch._C._dynamo.guards.GlobalStateGuard().__getstate__())


def input_position(placeholder: torch.fx.Node) -> int | None:
    """Which input of Dynamo's graph a placeholder of AOTAutograd's stands for."""
    from torch._functorch._aot_autograd.descriptors import PlainAOTInput

    description = placeholder.meta.get("desc")
    return description.idx if isinstance(description, PlainAOTInput) else None


def wrapper_position(placeholder: torch.fx.Node) -> int | None:
    """Likewise for one that is an inner tensor of that input."""
    from torch._functorch._aot_autograd.descriptors import PlainAOTInput, SubclassGetAttrAOTInput

    description = placeholder.meta.get("desc")
    base = description.base if isinstance(description, SubclassGetAttrAOTInput) else None
    return base.idx if isinstance(base, PlainAOTInput) else None


def gradient_sources(joint: torch.fx.Graph) -> dict[int, frozenset[int]]:
    """For inputs of Dynamo's graph, the results from whose gradients theirs is computed.

    An input is left out if a subclass, an alias or a write lies on the way.
    """
    from torch._functorch._aot_autograd import descriptors as kinds

    reached: dict[Any, frozenset[int]] = {}
    for node in joint.nodes:
        reached[node] = frozenset().union(*map(reached.__getitem__, node.all_input_nodes))
        if node.op == "placeholder" and "tangents" in node.name:
            result: Any = getattr(node.meta.get("desc"), "output", None)
            reached[node] = frozenset([result.idx if type(result) is kinds.PlainAOTOutput else -1])
    end = joint.output_node()
    return {
        about.grad_of.idx: results
        for node, about in zip(tree_leaves(end.args), end.meta.get("desc", ()), strict=False)
        if type(about) is kinds.GradAOTOutput and type(about.grad_of) is kinds.PlainAOTInput
        if (results := reached.get(node)) and -1 not in results
    }


def shape_environment() -> Any:
    return torch._guards.TracingContext.get().fake_mode.shape_env  # type: ignore[union-attr]


def traced_code() -> CodeType:
    """Of the frame whose graph Dynamo is handing to its backend."""
    return torch._dynamo.symbolic_convert.InstructionTranslator.current_tx().f_code


def no_new_guards(graph: GraphModule) -> contextlib.AbstractContextManager[Any]:
    values = [node.meta.get("val") for node in graph.graph.nodes]
    shapes = getattr(torch._guards.detect_fake_mode(values), "shape_env", None)
    return shapes.suppress_guards() if shapes else contextlib.nullcontext()


def failed_guards() -> list[str]:
    """Why Dynamo is tracing this frame again: a reason for each graph that it has of it."""
    code = torch._guards.TracingContext.get().traced_code[0]
    earlier = len(eval_frame._debug_get_cache_entry_list(code))
    return torch._dynamo.utils.guard_failures.get(code, [])[-earlier:] if earlier else []


def is_fusible(target: Any) -> bool:
    """Whether Inductor generates the op's code, rather than calling a library for it."""
    from torch._inductor import lowering

    packet = getattr(target, "overloadpacket", None)
    external = target in lowering.fallbacks or packet in lowering.fallbacks
    return not external and (target in lowering.lowerings or packet in lowering.lowerings)


def inductor_modes() -> dict[str, dict[str, Any]]:
    import torch._inductor

    return torch._inductor.list_mode_options()


def has_checkpoint(graph: GraphModule) -> bool:
    """Whether Dynamo's graph has a `torch.utils.checkpoint` in it."""
    return _calls(graph, "activation_checkpoint")


def has_custom_backward(graph: GraphModule, known: Callable[..., Any]) -> bool:
    """Whether Dynamo's graph calls an autograd Function, a custom op or an untraced function.

    `known` is an untraced function that only calls torch's own ops.
    """
    return _calls(graph, "autograd") or any(
        str(getattr(node.target, "__module__", "")).partition(".")[0] not in _STOCK_MODULES
        or _is_custom_op(node.target)
        for node in _all_nodes(graph)
        if node.op == "call_function" and node.target is not known
    )


def _is_custom_op(target: Any) -> bool:
    is_op = isinstance(target, torch._ops.OpOverload | torch._ops.OpOverloadPacket)
    return is_op and not str(target).startswith("aten.")


def has_triton_kernel(graph: GraphModule) -> bool:
    """One of the script's own. Its writes change no version."""
    return _calls(graph, "triton_kernel_wrapper")


def _calls(graph: GraphModule, name: str) -> bool:
    return any(name in str(node.target) for node in _all_nodes(graph))


def _all_nodes(graph: GraphModule) -> list[torch.fx.Node]:
    modules = (each for each in graph.modules() if isinstance(each, GraphModule))
    return [node for each in modules for node in each.graph.nodes]


def may_write_inputs(forward: GraphModule, positions: Collection[int]) -> bool:
    """Whether the forward that AOTAutograd is compiling may change these inputs of Dynamo's graph.

    AOTAutograd has found what each op and each Triton kernel writes. It copies the new values to an
    input at the end of the graph, or else after it.
    """
    about = torch._guards.TracingContext.get().fw_metadata
    written = [node.args[0] for node in forward.graph.nodes if op_writes(node.target)]
    places = [input_position(each) if isinstance(each, torch.fx.Node) else None for each in written]
    is_known = about is not None and not about.num_mutated_inp_runtime_indices
    return not is_known or any(place is None or place in positions for place in places)


def op_writes(target: Any) -> bool:
    return isinstance(target, torch._ops.OpOverload) and target._schema.is_mutable


def op_argument(node: torch.fx.Node, name: str) -> Any:
    """None if the op has no such argument."""
    has_schema = hasattr(node.target, "_schema")
    return bound_arguments(node.target, node.args, node.kwargs).get(name) if has_schema else None


def bound_arguments(op: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """An op's arguments by name, in their order, with the defaults of those that are left out."""
    found = {}
    for index, argument in enumerate(op._schema.arguments):
        given = args[index : index + 1] or [kwargs.get(argument.name, argument.default_value)]
        found[argument.name] = given[0]
    return found


def has_data_dependent_size(node: torch.fx.Node) -> bool:
    from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

    value = node.meta.get("val")
    is_sized = isinstance(value, (Tensor, torch.SymInt, torch.SymFloat, torch.SymBool))
    return "unbacked_bindings" in node.meta or (is_sized and has_free_unbacked_symbols(value))


def size_hint(size: int | torch.SymInt) -> int:
    """The size in the call that was traced. Reading it adds no guard."""
    return (size.node.hint or 1) if isinstance(size, torch.SymInt) else int(size)


casts = (torch.ops.prims.convert_element_type.default, to_copy)
