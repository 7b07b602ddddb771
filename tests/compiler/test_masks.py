"""A GPU's attention gets a mask with padded rows, which must not change its result."""

import contextlib

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from fsdpc.compiler.capture import masks
from fsdpc.compiler.capture.masks import attention_with_aligned_mask
from fsdpc.runtime import compat
from tests.support.ranks import DEVICE

MASKS = {
    "boolean": lambda n: (torch.rand(2, 1, n, n) < 0.5) | torch.eye(n, dtype=torch.bool),
    "keys alone": lambda n: (torch.arange(n) < n - 2).expand(2, 1, 1, n),
    "expanded": lambda n: torch.randn(2, 1, 1, n).expand(2, 3, n, n),
    "matrix": lambda n: torch.randn(n, n),
    "learned": lambda n: torch.randn(1, 3, n, n, requires_grad=True),
    "an empty row": lambda n: torch.ones(n, n, dtype=torch.bool).tril(-1),
}


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("kind", MASKS)
def test_one_graph_gives_torchs_values_for_every_length(kind, autocast):
    def attend(query, mask):
        return functional.scaled_dot_product_attention(query, query, query, mask, scale=0.3)

    torch.compiler.reset()
    torch.manual_seed(0)
    backend = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(attend, backend=backend, dynamic=True, fullgraph=True)
    for length in (13, 16, 7):
        query, mask = torch.randn(2, 3, length, 8).to(DEVICE), MASKS[kind](length).to(DEVICE)
        query.requires_grad_()
        inputs = [query, mask] if mask.requires_grad else [query]
        with torch.autocast(DEVICE, torch.bfloat16, enabled=autocast):
            # Given a boolean mask, cuDNN lets an empty row see every key. Other kernels give 0.
            with sdpa_kernel(SDPBackend.MATH) if DEVICE == "cuda" else contextlib.nullcontext():
                expected = attend(query, mask)
            stock = functional.scaled_dot_product_attention
            with compat.tracing_instead(stock, attention_with_aligned_mask):
                found = compiled(query, mask)
        results = [(each, *torch.autograd.grad(each.sum(), inputs)) for each in (found, expected)]
        exact = dict(atol=1e-5, rtol=1e-5) if DEVICE == "cuda" else {}
        torch.testing.assert_close(*results, **dict(atol=0.05, rtol=0.05) if autocast else exact)
    # A GPU's kernel pads the mask's own gradient, and torch guards on whether it has to.
    assert len(backend.graphs) <= (2 if kind == "learned" and DEVICE == "cuda" else 1)
    assert attention_with_aligned_mask in [node.target for node in backend.graphs[0].graph.nodes]


def test_an_expanded_mask_is_not_written_out():
    padded = masks._aligned(torch.randn(2, 1, 1, 13).expand(2, 16, 13, 13), torch.float32)
    assert padded.shape == (2, 16, 13, 13) and padded.untyped_storage().nbytes() == 2 * 16 * 4
