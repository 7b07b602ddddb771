"""Each distinct layer compiles once."""

import functools
import logging

import pytest
import torch

from tests.support import models
from tests.support.oracle import Pair
from tests.support.ranks import DEVICE


def counts(pair):
    regions = pair.model_state.compiler.capture.regions
    return regions.graphs, regions.compiled


def deep(block, depth):
    return models.Net(block, depth), models.square_loss


def count_for(build):
    return counts(Pair(build, lambda params: torch.optim.SGD(params, 1e-4)).train(steps=2))


@pytest.mark.parametrize("block", [models.Block, models.BrokenBlock])
def test_depth_adds_no_graph(ranks, block):
    shallow, deeper = (ranks(1).run(count_for, functools.partial(deep, block, n)) for n in (4, 32))
    assert shallow == deeper


class Indexed(models.Block):
    def forward(self, x, scales):
        return super().forward(x) * scales[self.index]


class Indexing(models.Net):
    """Each layer reads its own index, as one with a KV cache does."""

    def __init__(self):
        super().__init__(Indexed, depth=10)
        for index, block in enumerate(self.blocks):
            block.index = index

    def forward(self, x):
        scales = [torch.tensor(1 - index / 50, device=DEVICE) for index in range(10)]
        for block in self.blocks:
            x = block(x, scales)
        return self.head(x)


def vary_shapes():
    def loss(model, seed):
        return model(models.rows(seed, count=4 + seed // 100 + seed % 100)).square().mean()

    pair = Pair(lambda: (Indexing(), loss))
    pair.train(steps=1)
    static = counts(pair)
    pair.train(steps=1)
    symbolic = counts(pair)
    pair.train(steps=4, atol=1e-4)
    return static, symbolic, counts(pair)


@pytest.mark.sampled(0.2)
def test_layers_traced_apart_share_a_region_and_sizes_stay_symbolic(ranks):
    for static, symbolic, later in ranks(2).run(vary_shapes):
        assert static == (11, 3)  # the first layer's input needs no gradient
        assert symbolic == later == (22, 6)


class Scaled(models.Block):
    scale = 1.0

    def forward(self, x):
        return super().forward(x) * self.scale


def differ_in_one_layer():
    def build():
        model = models.Net(Scaled)
        model.blocks[1].scale = 0.5
        return model, models.square_loss

    pair = Pair(build).train()
    for model in (pair.model, pair.oracle):
        model.blocks[2].up.register_forward_hook(lambda module, args, output: output * 2)
    pair.train()


def test_a_constant_or_a_late_hook_in_one_layer_is_not_shared(ranks):
    ranks(2).run(differ_in_one_layer)


def whole_graphs():
    def compile(model):
        options = {"kernels": "eager"}
        return torch.compile(model.to(DEVICE), backend="fsdpc", fullgraph=True, options=options)

    Pair(models.mlp, compile=compile).train()
    with pytest.raises(torch._dynamo.exc.Unsupported, match="graph_break"):
        Pair(models.broken, compile=compile).backward()


def test_fullgraph_applies_to_each_layer(ranks):
    ranks(2).run(whole_graphs)


def log_breaks(build):
    messages, handler = [], logging.Handler()
    handler.emit = lambda record: messages.append(record.getMessage())
    logging.getLogger("fsdpc").addHandler(handler)
    Pair(build).train(steps=2)
    logging.getLogger("fsdpc").removeHandler(handler)
    return messages


@pytest.mark.sampled(0.2)
def test_a_break_is_reported_once(ranks):
    (message,), others = ranks(2).run(log_breaks, models.broken)
    assert "graph breaks at" in message and "tests/support/models.py:" in message and not others
    assert ranks(2).run(log_breaks, models.llama) == [[], []]


def collect_outputs():
    from benchmarks.architectures import ARCHITECTURES

    def build():
        model, _ = ARCHITECTURES["mixtral"]()
        model.config.use_cache = False
        model.set_experts_implementation("batched_mm")  # torch 2.11 cannot compile the default
        model.gradient_checkpointing_enable()
        return model.train(), loss

    def loss(model, seed):
        ids = models.tokens(seed)
        output = model(input_ids=ids, labels=ids, output_hidden_states=True)
        assert (len(output.router_logits), len(output.hidden_states)) == (4, 5)
        return output.loss + output.aux_loss + output.hidden_states[2].square().mean()

    pair = Pair(build).train(steps=2)
    sites = [
        site for site in pair.model_state.scheduler.latest.trace.sites if site.kind == "forward"
    ]
    return [len(site.regions) for site in sites if "layers" in site.label]


def test_collected_outputs_break_no_graph_and_survive_checkpointing(ranks):
    assert ranks(1).run(collect_outputs) == [[1, 1, 1, 1]]


def trace_with_cache(depth):
    def in_place(model):
        model.to(DEVICE).compile(backend="fsdpc", fullgraph=True, options={"kernels": "eager"})
        return model

    pair = Pair(lambda: models.llama(depth, use_cache=True), compile=in_place).train(steps=1)
    trained = counts(pair)
    for batch in (1, 3):
        ids, settings = models.tokens(batch, batch), dict(max_new_tokens=3, do_sample=False)
        assert torch.equal(*(m.generate(ids, **settings) for m in (pair.model, pair.oracle)))
    assert counts(pair) == trained
    caches = []
    for model in (pair.model, pair.oracle):
        cache = model(input_ids=models.tokens(0), labels=models.tokens(0)).past_key_values
        assert type(cache.layers) is list
        caches.append([(layer.keys, layer.values) for layer in cache.layers])
    torch.testing.assert_close(*caches)
    return trained


def test_depth_adds_no_graph_with_a_kv_cache_or_in_generate(ranks):
    assert ranks(1).run(trace_with_cache, 2) == ranks(1).run(trace_with_cache, 6)


class Caching(models.Block):
    """It reads the first layer's entry and the last one's, besides writing its own."""

    def forward(self, x, cache):
        cache.update(x, x, self.layer_idx)
        x = super().forward(x) + cache.layers[0].keys / 4
        return x * 2 if cache.layers[-1].is_initialized else x


class Naming(models.Block):
    def forward(self, x, cache):
        cache.update(x, x, self.layer_idx)
        return super().forward(x) * len(str(self.layer_idx) + "1" * self.layer_idx) / 3


class CachingNet(models.Net):
    def forward(self, x):
        from transformers.cache_utils import Cache, DynamicLayer

        cache = Cache([DynamicLayer() for _ in self.blocks])
        for block in self.blocks:
            x = block(x, cache)
        return self.head(x + sum(i * layer.values for i, layer in enumerate(cache.layers)) / 9)


def use_other_entries():
    def compile(model):
        options = {"kernels": "eager"}
        return torch.compile(model.to(DEVICE), backend="fsdpc", fullgraph=True, options=options)

    def build(block):
        model = CachingNet(block, depth=4)
        for index, each in enumerate(model.blocks):
            each.layer_idx = index
        return model, lambda model, seed: models.square_loss(model, seed) / 100

    for block in (Caching, Naming):
        Pair(functools.partial(build, block), compile=compile).train(steps=1)


def test_a_layer_may_use_other_cache_entries_and_compute_with_its_index(ranks):
    ranks(1).run(use_other_entries)
