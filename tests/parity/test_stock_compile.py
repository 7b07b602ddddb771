"""Functions that stock `torch.compile` compiles take sharded parameters."""

import pytest
import torch

from tests.support import models
from tests.support.oracle import Pair


def use_stock_compile(fullgraph):
    pair = Pair(models.mlp).train(steps=9)
    compile = torch.compile(backend="aot_eager", fullgraph=fullgraph)
    decay, penalty = compile(lambda p: p.mul_(0.9)), compile(lambda p: p.square() * 0.1)

    def body(model, seed):
        (pair.loss(model, seed) + penalty(model.head.weight).sum()).backward()

    for _ in range(3):
        pair.backward(body)
        pair.step()
        for param in (*pair.model.parameters(), *pair.oracle.parameters()):
            decay(param.detach())
    pair.train()


@pytest.mark.sampled(1)
@pytest.mark.parametrize("fullgraph", [False, True])
def test_a_stock_compiled_function_takes_parameters(ranks, fullgraph):
    ranks(2).run(use_stock_compile, fullgraph)


def reduce_in_one_graph(backend):
    pair = Pair(models.mlp).train(steps=9)

    @torch.compile(backend=backend, fullgraph=True)
    def norm_of(grads):
        return torch.stack([each.norm() for each in grads]).norm()

    @torch.compile(backend=backend, fullgraph=True)
    def scale(grad):
        # DTensor itself cannot trace a product with the symbol that `item` gives.
        grad.mul_(0.1 / (total := grad.square().sum()) ** 0.5)
        return torch.ones(()) * total.item()

    size = torch.compile(lambda p: p.abs().mean(), backend=backend, fullgraph=True)
    for _ in range(2):
        pair.backward(lambda m, seed: (pair.loss(m, seed) + size(m.head.weight)).backward())
        norms = [
            norm_of([p.grad for p in m.parameters()]).item() for m in (pair.model, pair.oracle)
        ]
        assert norms[0] == pytest.approx(norms[1])
        with torch._dynamo.config.patch(capture_scalar_outputs=True):
            totals = [scale(model.head.weight.grad) for model in (pair.model, pair.oracle)]
        torch.testing.assert_close(*totals)
        pair.step()
    pair.check()


@pytest.mark.sampled(1)
@pytest.mark.parametrize("backend", ["eager", "inductor"])
def test_a_stock_graph_that_may_not_break_gives_the_whole_norm(ranks, backend):
    ranks(2).run(reduce_in_one_graph, backend)
