"""Fully sharded data parallelism in one line: `torch.compile(model, backend="fsdpc")`."""

import fsdpc.runtime  # first, because it explains what an unsupported torch lacks

# isort: split
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy

import fsdpc.compiler.backend  # noqa: F401  (registers the backend)
from fsdpc import microbatches
from fsdpc.accumulation import forward_backward
from fsdpc.compiler.inspect.explain import explain
from fsdpc.compiler.inspect.record import record
from fsdpc.compiler.inspect.stats import stats
from fsdpc.integrations.prepare import prepare
from fsdpc.module import FSDPModule, UnshardHandle
from fsdpc.pretrained.load import load_pretrained
from fsdpc.pretrained.save import save_pretrained
from fsdpc.sharding import fully_shard, register_fsdp_forward_method
from fsdpc.streaming.stream import stream_weights

__all__ = [
    "CPUOffloadPolicy",
    "FSDPModule",
    "MixedPrecisionPolicy",
    "OffloadPolicy",
    "UnshardHandle",
    "explain",
    "forward_backward",
    "fully_shard",
    "load_pretrained",
    "microbatches",
    "prepare",
    "record",
    "register_fsdp_forward_method",
    "save_pretrained",
    "stats",
    "stream_weights",
]
