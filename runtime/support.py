"""Checks that this torch has the private APIs that `compat` uses, before it is imported."""

from __future__ import annotations

import pkgutil

import torch

SUPPORTED = "2.11 to 2.14"

_NEEDED = """
    torch._C:DisableTorchFunctionSubclass torch._C:_DisableTorchDispatch torch._C:_has_storage
    torch._C:_is_torch_function_enabled torch._C:_accelerator_setAllocatorSettings
    torch._C:_storage_Use_Count torch._C:_len_torch_dispatch_stack torch:Tensor._is_zerotensor
    torch.optim.optimizer:_foreach_supported_types
    torch.optim._muon:_zeropower_via_newtonschulz torch.optim._muon:_adjust_lr
    torch.utils._foreach_utils:_foreach_supported_types
    torch.utils._python_dispatch:TorchDispatchMode
    torch._C:_will_engine_execute_node torch:_assert_async torch._C:_set_throw_on_mutable_data_ptr
    torch._C:_storage_id torch._C:_current_graph_task_id torch:_chunk_cat torch:_foreach_copy_
    torch.nn.utils.clip_grad:_get_total_norm torch.nn.utils.clip_grad:_clip_grads_with_norm_
    torch._C:_autograd._top_saved_tensors_default_hooks
    torch._C:_autograd._push_saved_tensors_default_hooks
    torch._C:_dynamo.guards.GlobalStateGuard torch._C:_dynamo.guards.dict_version
    torch.autograd.profiler:_is_profiler_enabled
    torch.autograd:_is_checkpoint_valid torch.autograd:Variable._execution_engine.queue_callback
    torch.nn:Module._call_impl torch.nn:Module._apply torch.utils._pytree:tree_map_only
    torch.distributed.tensor:DTensor._local_tensor torch.distributed.tensor._dtensor_spec:TensorMeta
    torch._dynamo:optimize torch._dynamo.types:FrameExecStrategy
    torch._dynamo.eval_frame:set_code_exec_strategy
    torch._dynamo.eval_frame:OptimizedModule._initialize
    torch._dynamo.backends.registry:_BACKENDS torch._dynamo.backends.common:aot_autograd
    torch._dynamo.variables.torch:TorchInGraphFunctionVariable._get_handlers
    torch._dynamo.convert_frame:FRAME_COMPILE_COUNTER
    torch._dynamo.symbolic_convert:InstructionTranslator.current_tx
    torch._dynamo:config.skip_nnmodule_hook_guards torch._dynamo:config.recompile_limit
    torch._dynamo:config.skip_fwd_side_effects_in_bwd_under_checkpoint torch._dynamo:config.patch
    torch._functorch.partitioners:min_cut_rematerialization_partition
    torch._functorch._aot_autograd.descriptors:PlainAOTInput
    torch._C:_are_functorch_transforms_active torch._C:_autograd._pop_saved_tensors_default_hooks
    torch.utils._pytree:tree_leaves torch.utils._pytree:tree_map torch._dynamo.types:FrameAction
    torch.distributed.tensor._dtensor_spec:DTensorSpec
    torch:ops.aten._to_copy.default torch:ops.aten._unsafe_view.default
    torch:ops.aten._unsafe_index_put.default
    torch:ops.aten._unsafe_masked_index_put_accumulate.default
    torch._C:_DisableAutocast torch._C:_len_torch_function_stack torch.autograd:_get_sequence_nr
    torch:ops.aten._log_softmax.default torch.distributed.tensor.placement_types:_StridedShard
    torch.distributed._functional_collectives:AsyncCollectiveTensor
    torch._C._distributed_c10d:AllgatherOptions torch._C:_current_autograd_node
    torch._C:_dynamo.guards._reinterpret_tensor
    torch.distributed.distributed_c10d:_abort_process_group
    torch.distributed.distributed_c10d:_get_default_store
    torch.distributed.distributed_c10d:_new_process_group_helper
    torch.distributed.distributed_c10d:_world.pg_group_ranks
    torch.distributed.distributed_c10d:GroupName
    torch.distributed.distributed_c10d:_use_torchcomms_enabled
""".split()  # noqa: SIM905


def check_torch() -> None:
    for path in _NEEDED:
        try:
            pkgutil.resolve_name(path)
        except (AttributeError, ImportError):
            raise RuntimeError(
                f"fsdpc needs {path.replace(':', '.')}, which torch {torch.__version__} lacks. "
                f"It supports torch {SUPPORTED}: install one of those. Nothing was sharded."
            ) from None
