"""AOTAutograd and Inductor."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, GraphModule, Node

from fsdpc.runtime.compat.graphs import size_hint

Boxed = Callable[[list[Any]], Sequence[Any]]  # it may empty the list


class TrainingForward(NamedTuple):
    """The forward half of a graph that has a backward."""

    kernels: Boxed
    module: GraphModule  # as it was before Inductor's passes
    results: int  # its outputs after these are saved for backward
    fused: bool
    restrided: Collection[int]  # outputs that the kernels lay out otherwise than the graph says
    compile: Callable[[GraphModule], Boxed]  # for a slice of it, at any later time
    obstacle: str  # why it cannot be run again, if it cannot


def compile_kernels(
    graph: GraphModule,
    inputs: Sequence[Any],
    *,
    inductor: dict[str, Any] | None,
    before_split: Callable[[torch.fx.Graph], None],
    on_graph: Callable[[GraphModule, bool], None],
    stand_in: Callable[[GraphModule], Callable[..., Any]] | None = None,
    around_forward: Callable[[TrainingForward], Boxed],
    around_backward: Callable[[GraphModule, Sequence[Node], Callable[[], Boxed]], Boxed],
) -> Callable[..., Any]:
    """Runs AOTAutograd, then Inductor with the settings `inductor` unless that is None.

    `before_split` may edit the joint graph. `on_graph(graph, is_backward)` sees each half.
    `stand_in(half)` gives a function to run in place of the code that Inductor would generate.
    `around_forward` gives a function to run in place of a training forward's kernels.
    `around_backward(half, the forward's inputs, compile)` may also edit the half first. Python
    must then run at each call, so CUDA graphs rule it out, and so does tuning the products.
    """
    from torch._dynamo.backends.common import aot_autograd
    from torch._functorch import config, partitioners
    from torch._functorch.aot_autograd import make_boxed_func

    def split(joint: GraphModule, *args: Any, **kwargs: Any) -> Any:
        before_split(joint.graph)
        return partitioners.min_cut_rematerialization_partition(joint, *args, **kwargs)

    def eager(half: GraphModule) -> Boxed:
        return make_boxed_func(half.forward)

    primals: list[Node] = []

    def around(forward: TrainingForward) -> Boxed:
        primals[:] = forward.module.graph.find_nodes(op="placeholder")
        return around_forward(forward)

    def run_eagerly(half: GraphModule, _: Any) -> Any:
        on_graph(half, False)
        return eager(half)

    def forward_eagerly(half: GraphModule, _: Any) -> Any:
        return _wrapped(half, lambda: run_eagerly(half, _), eager, False, around)

    def backward_eagerly(half: GraphModule, _: Any) -> Any:
        on_graph(half, True)
        return _boxed(around_backward(half, primals, lambda: eager(half)))

    # A hit in AOTAutograd's cache would hide the halves. Inductor's own cache still applies.
    with config.patch(enable_autograd_cache=False):
        if inductor is None:
            return aot_autograd(
                fw_compiler=forward_eagerly,
                inference_compiler=run_eagerly,
                bw_compiler=backward_eagerly,
                partition_fn=split,
                keep_inference_input_mutations=True,
            )(graph, inputs)

        from torch._inductor import compile_fx, custom_graph_pass

        class BeforeSplit(custom_graph_pass.CustomGraphPass):
            def __call__(self, graph: torch.fx.Graph) -> None:
                before_split(graph)

            def uuid(self) -> str:
                # The pass's effect is in the halves, which the cache key covers.
                return "fsdpc"

        def lower(half: GraphModule, *args: Any, **kwargs: Any) -> Any:
            on_graph(half, kwargs.get("is_backward", False))

            def kernels() -> Any:
                if stand_in is not None:
                    return make_boxed_func(stand_in(half))
                return compile_fx.compile_fx_inner(half, *args, **kwargs)

            def edited_kernels() -> Any:
                compile_fx.record_original_output_strides(half)
                return kernels()

            if kwargs.get("is_backward") and not _wants_whole_graphs(kwargs):
                return _boxed(around_backward(half, primals, edited_kernels))
            if kwargs.get("is_backward") or kwargs.get("is_inference"):
                return kernels()
            return _wrapped(half, kernels, _later(inductor, kwargs), True, around)

        settings = {**inductor, "joint_custom_post_pass": BeforeSplit()}
        return compile_fx.compile_fx(graph, inputs, lower, settings)  # type: ignore[return-value]


def _wrapped(
    half: GraphModule,
    lower: Callable[[], Boxed],
    compile_slice: Callable[[GraphModule], Boxed],
    fused: bool,
    around: Callable[[TrainingForward], Boxed],
) -> Boxed:
    context, graph = torch._guards.TracingContext.get(), Graph()
    graph.output(graph.graph_copy(half.graph, {}))
    module, kernels, about = GraphModule(half, graph), lower(), context.fw_metadata
    assert about is not None
    outputs: Any = graph.output_node().args[0]
    restrided = {
        at
        for at, strides in enumerate(context.output_strides or ())
        if strides is not None
        and list(map(size_hint, strides)) != list(map(size_hint, outputs[at].meta["val"].stride()))
    }
    obstacle = "it has an op with a side effect" if about.tokens else ""
    if about.num_mutated_inp_runtime_indices:
        obstacle = "it overwrites one of its inputs"
    results = about.num_forward
    forward = TrainingForward(kernels, module, results, fused, restrided, compile_slice, obstacle)
    return _boxed(around(forward))


def _wants_whole_graphs(kwargs: dict[str, Any]) -> bool:
    from torch._inductor import config

    tunes = config.max_autotune or config.max_autotune_gemm
    return bool(kwargs.get("cudagraphs") or config.triton.cudagraphs or config.cpp_wrapper or tunes)


def _boxed(run: Boxed) -> Boxed:
    def boxed(inputs: list[Any]) -> Sequence[Any]:
        return run(inputs)

    boxed._boxed_call = True  # type: ignore[attr-defined]
    return boxed


def _later(inductor: dict[str, Any], kwargs: dict[str, Any]) -> Callable[[GraphModule], Boxed]:
    """Compiles in today's context, as AOTAutograd does for a backward at its first run."""
    from torch._dynamo.callback import CallbackTrigger
    from torch._inductor import compile_fx, config

    tracing = torch._guards.TracingContext.get()
    settings: Any = kwargs | {"static_input_idxs": []}
    compiling = torch._guards.CompileContext.try_get()

    def compile_slice(module: GraphModule) -> Boxed:
        inputs = [node.meta["val"] for node in module.graph.find_nodes(op="placeholder")]
        output: Any = module.graph.output_node()
        output.meta["user_visible_output_idxs"] = list(range(len(output.args[0])))
        compile_fx.record_original_output_strides(module)
        with (
            torch._guards.tracing(tracing),
            torch._guards.compile_context(compiling),
            torch._dynamo.utils.get_metrics_context(),
            torch._dynamo.callback_handler.install_callbacks(CallbackTrigger.LAZY_BACKWARD, ""),
            config.patch(inductor),
        ):
            return compile_fx.compile_fx_inner(module, inputs, **settings)

    return compile_slice
