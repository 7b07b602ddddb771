"""Everything that fsdpc changes in torch and in the trainers, and why.

None of it acts on a model that is not ours. tests/integrations/test_patches.py trains under a
trainer, looks for our code in those libraries, and fails for a name that is missing here.

On import
    `torch._dynamo.optimize`, `_BACKENDS` and so `_COMPILER_FNS`: see `register_backend`.
    Both lists `_foreach_supported_types` gain our tensors, so that torch takes its fast paths.
    Dynamo's table of input types gains our tensors: see `trace_as_attribute`.
    `_marked_safe_globals_set` gains the class of a stored shard (tensors/stored.py).
From the first sharded model on, through torch's public hooks
    `_global_optimizer_pre_hooks` and `_global_optimizer_post_hooks`, because gathered copies must
    go before the shards change. Some optimizers' updates are replaced there by ones for shards
    (model/optimizers/view.py).
    `_global_parameter_registration_hooks` and `_global_module_registration_hooks`, because a late
    parameter would not be sharded, and DDP must not take a sharded model.
From then on, with no hook
    `_get_total_norm` and `_clip_grads_with_norm_`, the halves of `clip_grad_norm_`, to save host
    time (model/optimizers/clipping.py).
    `_save_state_dict`, `execute_save` and `_distribute_tensors`, of torch.distributed.checkpoint,
    which would save a mix of steps, hang, or load wrong rows (model/state_dicts/checkpoints.py).
    Its `stage`, whose copies would otherwise count as the script's hold on a shard.
    Its `_create_read_items`, which would pass over rows that a checkpoint lacks.
    Accelerate's `prepare_model`, if it is imported, to refuse DDP in our words
    (model/checks/wrappers.py).
    The `expandable_segments` of CUDA's allocator, if it is unset (comm/memory/fragmentation.py).
On a sharded model's own objects
    `_call_impl` and `_compiled_call_impl`, because a forward hook cannot choose compiled kernels or
    clean up after an error.
    `_apply`, because `to` and `to_empty` have no hook.
    `generate`, so that ranks may generate for different lengths (model/interceptor.py).
    A new `no_sync` and `set_requires_gradient_sync`, as DDP and FSDP2 have (compiler/backend.py).
    `__deepcopy__`, so that a copy is a sharded model (model/assembly.py).
    The class of each tensor in `_parameters`, in `.grad` and among the keys of an optimizer's
    `state` (tensors/), and of a module under `fully_shard`.
    The `forward` that a Hub kernel gave a norm or activation (compiler/capture/hub_kernels.py).
    The composable checkpoint's hooks, which move outside the boundary (model/hooks.py).
    `save_pretrained` and `save_torch_weights` of Hugging Face's classes, which cannot write shards,
    and a hook that keeps another rank's shards out of `load_state_dict`
    (model/state_dicts/guards.py).
    `_optimizer_state_dict_pre_hooks` and `_optimizer_state_dict_post_hooks` of its optimizers, so
    that unused weights have state to save (model/optimizers/saving.py).
    Their `_optimizer_load_state_dict_pre_hooks` and `_optimizer_load_state_dict_post_hooks`, so
    that state on the host is loaded there (model/optimizers/steps.py).
While a sharded model computes
    Dynamo's limits and guards (compiler/capture/frames.py), and the saved-tensor hooks.
    On a GPU, what Dynamo captures for `scaled_dot_product_attention` (compiler/capture/masks.py).
    A torch function mode around a module that may hold a head (loss/heads.py).
    transformers' collector of outputs (compiler/capture/collectors.py).
    The list of layers in transformers' KV cache (compiler/capture/caches.py).
On an accelerator that was given to `fsdpc.prepare` (fsdpc/integrations/accelerator.py)
    `prepare_model` and a new `sharder`, to shard a model where DDP would wrap it.
    `prepare_optimizer`, because offloaded state must stay on the host.
    `no_sync`, `backward` and `unscale_gradients`, so that the plan decides when to reduce.
    `get_state_dict`, `save_state` and `load_state`, because each rank has only its shards.
    `wait_for_everyone`, `end_training`, `gather`, `gather_for_metrics`, `pad_across_processes`,
    `reduce`, `main_process_first`, `local_main_process_first`, `prepare_data_loader`,
    `skip_first_batches` and the `__iter__` of Accelerate's loaders, so that a waiting rank serves
    one that works alone.
    safetensors' `_flatten_as_ptr`, so that such a rank writes whole tensors.
    `log`, to add the measurements.
On a trainer that was given to it (fsdpc/integrations/trainer.py and accumulation.py)
    `get_batch_samples` and `training_step`, to run a step's microbatches as one planned loop.
    `_move_model_to_device`, so that the model is never whole on a device.
    `save_model`, `_save`, `_save_optimizer_and_scheduler`, `_load_optimizer_and_scheduler`,
    `_load_from_checkpoint` and `_load_best_model`, because every rank must take part.
    `evaluate` and `evaluation_loop`, so that sentence-transformers evaluates on every rank.
    `create_optimizer`, so that the groups are the same in every layout. `log`, as above.
    `_maybe_log_save_evaluate`, `store_flos` and `get_resumed_dataloader`, so that a waiting rank
    serves a callback that works alone.
    `_has_mixed_mesh_grads`, because the clipping that it selects does not unscale fp16 gradients.
    `create_accelerator_and_postprocess`, so that each trial of a search is prepared too.
Under `fsdpc run`
    What `Launch.patches` lists, in fsdpc/integrations/launch.py.
    `torch.compile`, so that the flags reach a model that the script shards itself.
    `barrier` and `destroy_process_group`, so that a waiting rank serves one that works alone.
"""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from importlib.metadata import EntryPoint
from typing import Any

import torch
import torch._dynamo
from torch import nn
from torch.nn.utils import clip_grad
from torch.optim.optimizer import _foreach_supported_types as _optimizer_types
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.utils import _foreach_utils


def watch_optimizer_steps(before: Callable[..., Any], after: Callable[..., Any]) -> None:
    register_optimizer_step_pre_hook(before)
    register_optimizer_step_post_hook(after)


def allow_foreach(kind: type[torch.Tensor]) -> None:
    """torch picks its fast paths, for clipping and for optimizers, by a tensor's exact type."""
    _foreach_utils._foreach_supported_types.append(kind)
    _optimizer_types.append(kind)


def wrap_clipping(norm: Callable[..., Any], scale: Callable[..., Any]) -> None:
    """For the two halves of `clip_grad_norm_`. Each wrapper first takes torch's own function."""
    for name, wrapper in (("get_total_norm", norm), ("clip_grads_with_norm_", scale)):
        stock = getattr(clip_grad, f"_{name}")
        wrapped = functools.update_wrapper(functools.partial(wrapper, stock), stock)
        setattr(clip_grad, f"_{name}", wrapped)
        setattr(nn.utils, name, wrapped)  # Accelerate calls them by their public names


def wrap_checkpoints(
    save: Callable[..., Any],
    save_later: Callable[..., Any],
    stage: Callable[..., Any],
    distribute: Callable[..., Any],
    read_items: Callable[..., Any],
) -> None:
    """For five inner functions of torch.distributed.checkpoint, as in `wrap_clipping`."""
    from torch.distributed import _state_dict_utils
    from torch.distributed.checkpoint import (
        _async_thread_executor,
        _state_dict_stager,
        default_planner,
        state_dict_saver,
    )

    def wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        stock = getattr(owner, name)
        setattr(owner, name, functools.wraps(stock)(lambda *a, **k: wrapper(stock, *a, **k)))

    wrap(state_dict_saver, "_save_state_dict", save)
    wrap(_async_thread_executor._ThreadBasedAsyncCheckpointExecutor, "execute_save", save_later)
    wrap(_state_dict_stager.StateDictStager, "stage", stage)
    wrap(_state_dict_utils, "_distribute_tensors", distribute)
    wrap(default_planner, "_create_read_items", read_items)


def before_accelerate_prepares(check: Callable[[Any, nn.Module, bool], None]) -> None:
    """Calls `check(accelerator, model, evaluation_mode)` first. Accelerate has no hook there."""
    kind: Any = getattr(sys.modules.get("accelerate.accelerator"), "Accelerator", None)
    if kind is None or hasattr(stock := kind.prepare_model, "check"):
        return

    @functools.wraps(stock)
    def prepare_model(
        self: Any, model: nn.Module, device_placement: Any = None, evaluation_mode: bool = False
    ) -> Any:
        check(self, model, evaluation_mode)
        return stock(self, model, device_placement, evaluation_mode)

    vars(prepare_model)["check"], kind.prepare_model = check, prepare_model


def watch_registrations(parameter: Callable[..., Any], child: Callable[..., Any]) -> None:
    nn.modules.module.register_module_parameter_registration_hook(parameter)
    nn.modules.module.register_module_module_registration_hook(child)


def intercept_calls(module: nn.Module, call: Callable[..., Any]) -> Callable[..., Any] | None:
    """Routes `module(...)` to `call`. Returns what an earlier `module.compile()` installed."""
    vars(module)["_call_impl"] = call
    return vars(module).pop("_compiled_call_impl", None)


def compile_calls(module: nn.Module, call: Callable[..., Any]) -> None:
    """What `module.compile()` does with its result."""
    vars(module)["_compiled_call_impl"] = call


def intercept_conversions(module: nn.Module, convert: Callable[..., Any]) -> None:
    """`to`, `to_empty`, `cuda` and their like all go through one method."""
    vars(module)["_apply"] = convert


def register_backend(
    name: str, backend: Callable[..., Any], take_over: Callable[..., Callable[[Any], Any]]
) -> None:
    """Registers `backend`, and has `torch.compile` hand its target to `take_over(**settings)`.

    A backend itself is called too late to shard: with a graph break in the wrong place, or with
    Dynamo disabled, it is never called. `torch.compile` looks up `optimize` after it has loaded
    the backend's entry point, so this also works when nobody imported fsdpc.
    """
    from torch._dynamo.backends import registry

    # As an entry point, because torch refuses a second registration while it loads the real one.
    target = f"{backend.__module__}:{backend.__name__}"
    registry._BACKENDS[name] = EntryPoint(name, target, "torch_dynamo_backends")
    stock = torch._dynamo.optimize

    @functools.wraps(stock)
    def optimize(*args: Any, **kwargs: Any) -> Any:
        asked = kwargs.get("backend", args[0] if args else None)
        if asked != name and getattr(asked, "compiler_fn", asked) is not backend:
            return stock(*args, **kwargs)
        return take_over(
            fullgraph=kwargs.get("nopython", False),
            dynamic=kwargs.get("dynamic"),
            disable=kwargs.get("disable", False),
            **getattr(asked, "kwargs", {}),
        )

    torch._dynamo.optimize = optimize


@contextlib.contextmanager
def tracing_instead(function: Callable[..., Any], substitute: Callable[..., Any]) -> Iterator[None]:
    """In the block, Dynamo captures `substitute` where the code calls torch's `function`."""
    from torch._dynamo.variables.torch import TorchInGraphFunctionVariable

    def call(_: Any, translator: Any, *args: Any, **kwargs: Any) -> Any:
        return TorchInGraphFunctionVariable(substitute).call_function(
            translator, list(args), kwargs
        )

    handlers = TorchInGraphFunctionVariable._get_handlers()
    is_outermost = handlers.setdefault(function, call) is call
    try:
        yield
    finally:
        if is_outermost:
            del handlers[function]


def trace_as_attribute(kind: type, name: str, adapt: Callable[[Any], Any] | None = None) -> None:
    """Where a graph may not break, Dynamo takes this attribute in place of a `kind` of tensor.

    That graph is then compiled by `adapt(backend)`.
    """
    from torch._dynamo.guards import GuardBuilder
    from torch._dynamo.source import AttrSource
    from torch._dynamo.variables.builder import VariableBuilder

    def wrap(builder: Any, value: Any) -> Any:
        if not builder.tx.output.root_tx.one_graph:
            return builder.wrap_user_defined(value)
        builder.install_guards(GuardBuilder.TYPE_MATCH)
        if adapt and "is_adapted" not in vars(graph := builder.tx.output):
            graph.compiler_fn, graph.is_adapted = adapt(graph.compiler_fn), True
        return VariableBuilder(builder.tx, AttrSource(builder.source, name))(getattr(value, name))

    for traces_numpy in (False, True):
        VariableBuilder._type_dispatch_impl(traces_numpy)[kind] = wrap
