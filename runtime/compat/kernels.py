"""AOTAutograd and Inductor."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, GraphModule, Node

from fsdpc.runtime.compat.autograd import keeps_graph
from fsdpc.runtime.compat.graphs import input_position, size_hint
from fsdpc.runtime.compat.tensors import strided_copy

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
    written_after: Collection[int]  # inputs that AOTAutograd overwrites once the kernels have run


@dataclass
class Halves:
    """A graph's forward and backward kernels, for a caller that runs them without AOTAutograd.

    `forward` takes the graph's inputs. It gives the results, the saved tensors and the saved sizes.
    `backward` takes those sizes, those tensors, and a contiguous gradient for each differentiable
    result. It gives a gradient for each input.
    """

    forward: Boxed
    differentiable: list[bool]  # for each result
    backward: Boxed | None = None  # it compiles at AOTAutograd's first run of it
    marks: Sequence[dict[str, Any]] = ()  # what AOTAutograd sets on each result, for Dynamo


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
    on_halves: Callable[[Halves], None],
) -> Callable[..., Any]:
    """Runs AOTAutograd, then Inductor with the settings `inductor` unless that is None.

    `before_split` may edit the joint graph. `on_graph(graph, is_backward)` sees each half.
    `stand_in(half)` gives a function to run in place of the code that Inductor would generate.
    `around_forward` gives a function to run in place of a training forward's kernels.
    `around_backward(half, the forward's inputs, compile)` may also edit the half first. Python
    must then run at each call, so CUDA graphs rule it out, and so does tuning the products.
    `on_halves` is called if AOTAutograd's wrappers have nothing to add to the kernels.
    """
    from torch._dynamo.backends.common import aot_autograd
    from torch._functorch import partitioners
    from torch._functorch.aot_autograd import make_boxed_func

    def split(joint: GraphModule, *args: Any, **kwargs: Any) -> Any:
        before_split(joint.graph)
        return partitioners.min_cut_rematerialization_partition(joint, *args, **kwargs)

    def eager(half: GraphModule) -> Boxed:
        return make_boxed_func(half.forward)

    primals: list[Node] = []
    made: list[tuple[Any, Halves]] = []  # with AOTAutograd's metadata
    count = len(inputs)  # the functions below last, and must not keep unsharded weights alive

    def around(forward: TrainingForward) -> Boxed:
        primals[:] = forward.module.graph.find_nodes(op="placeholder")
        about = torch._guards.TracingContext.get().fw_metadata
        assert about is not None
        halves = Halves(around_forward(forward), [e.requires_grad for e in about.output_info])
        made.append((about, halves))
        if _needs_no_wrappers(about, primals, count):
            on_halves(halves)
        return halves.forward

    def finish_backward(half: GraphModule, kernels: Boxed) -> Boxed:
        about, halves = made[-1]
        kernels = _keeping_donated(kernels, about)
        tangents = [n for n in half.graph.find_nodes(op="placeholder") if "tangents" in n.name]
        if len(tangents) == sum(halves.differentiable) and all(map(_is_contiguous, tangents)):
            halves.backward = kernels
        return _boxed(kernels)

    def run_eagerly(half: GraphModule, _: Any) -> Any:
        on_graph(half, False)
        return eager(half)

    def forward_eagerly(half: GraphModule, _: Any) -> Any:
        return _wrapped(half, lambda: run_eagerly(half, _), eager, False, around)

    def backward_eagerly(half: GraphModule, _: Any) -> Any:
        on_graph(half, True)
        return finish_backward(half, around_backward(half, primals, lambda: eager(half)))

    # A hit in AOTAutograd's cache would hide the halves. Inductor's own cache still applies.
    with no_autograd_cache(), _only_the_default_generator():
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
                return finish_backward(half, around_backward(half, primals, edited_kernels))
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
    positions = map(input_position, graph.find_nodes(op="placeholder"))
    late = [at for at, each in enumerate(positions) if each in about.mutated_inp_runtime_indices]
    rest = about.num_forward, fused, restrided, compile_slice, obstacle, late
    return _boxed(around(TrainingForward(kernels, module, *rest)))


def _needs_no_wrappers(about: Any, placeholders: Sequence[Node], inputs: int) -> bool:
    extras = (
        *(about.tokens, about.num_intermediate_bases, about.num_graphsafe_rng_states),
        *(about.is_rng_op_functionalized, about.num_opaque_objects_saved_for_bw),
        *(about.num_tensors_saved_with_no_vc_check, about.grad_enabled_mutation is not None),
        *(each.mutates_data or each.mutates_metadata for each in about.input_info),
        *(each.mutates_storage_metadata for each in about.input_info),
    )
    are_new = all(
        issubclass(each.raw_type, torch.Tensor)
        and each.output_type.name in ("non_alias", "unsafe_view_alias")
        for each in about.output_info
    )
    are_plain = all(
        type(each).__name__ == "PlainTensorMeta" for each in about.subclass_fw_graph_out_meta
    )
    is_in_order = list(map(input_position, placeholders)) == list(range(inputs))
    return are_new and are_plain and is_in_order and not any(extras)


def _is_contiguous(node: Node) -> bool:
    value, expected = node.meta["val"], 1
    for size, stride in zip(value.shape[::-1], value.stride()[::-1], strict=True):
        if size_hint(size) != 1 and size_hint(stride) != expected:
            return False
        expected *= size_hint(size)
    return True


def _keeping_donated(kernels: Boxed, about: Any) -> Boxed:
    """Gives the kernels copies of the saved tensors that they overwrite, if the graph is retained.

    AOTAutograd would refuse to retain it.
    """
    donated, about.bw_donated_idxs = about.bw_donated_idxs, []
    if not donated:
        return kernels

    def run(inputs: list[Any]) -> Sequence[Any]:
        for at in donated if keeps_graph() else ():
            inputs[at] = strided_copy(inputs[at])
        return kernels(inputs)

    return run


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


def no_autograd_cache() -> Any:
    from torch._functorch import config

    return config.patch(enable_autograd_cache=False)


def _only_the_default_generator() -> Any:
    """Makes a random op that is checkpointed inside a graph draw from the device's generator.

    On a GPU it would get a generator of its own, which nothing seeds or restores. A layer that ran
    again for backward would then draw another dropout mask, and give a wrong gradient.
    """
    from torch._functorch import config

    return config.patch(graphsafe_rng_functionalization=False)
