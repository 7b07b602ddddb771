"""Fully sharded data parallelism in one line: `torch.compile(model, backend="fsdpc")`."""

import fsdpc.compiler.backend  # noqa: F401  (registers the backend)
from fsdpc import microbatches
from fsdpc.accumulation import forward_backward
from fsdpc.compiler.explain import explain
from fsdpc.pretrained.load import load_pretrained
from fsdpc.pretrained.save import save_pretrained

__all__ = ["explain", "forward_backward", "load_pretrained", "microbatches", "save_pretrained"]
