"""Every level of recomputation against one unsharded process."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import fsdpc
from benchmarks.zoo import at_levels
from fsdpc.runtime.calls import recompute
from tests.support import models
from tests.support.oracle import Pair, shard
from tests.support.ranks import DEVICE


@contextlib.contextmanager
def replays():
    """Lists the layer of each recomputation that runs."""
    seen, run = [], recompute._Replay._run

    def counted(replay):
        seen.append(replay.label)
        return run(replay)

    recompute._Replay._run = counted
    try:
        yield seen
    finally:
        recompute._Replay._run = run


class Attention(nn.Module):
    def __init__(self, width=12, hidden=17):
        super().__init__()
        self.norm, self.qkv = nn.LayerNorm(width), nn.Linear(width, 3 * width)
        self.up, self.down = nn.Linear(width, hidden), nn.Linear(hidden, width)

    def mix(self, x):
        q, k, v = self.qkv(self.norm(x)).view(1, len(x), 3, 2, -1).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return x + mixed.transpose(1, 2).reshape(x.shape)

    def forward(self, x):
        x = self.mix(x)
        return x + self.down(F.silu(self.up(x)))


class Dropout(Attention):
    def forward(self, x):
        x = self.mix(x)
        return x + self.down(F.dropout(F.silu(self.up(x)), 0.4))


class Normed(Attention):
    def __init__(self, width, hidden):
        super().__init__(width, hidden)
        self.batch = nn.BatchNorm1d(hidden)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        return self.mix(x) + self.down(F.relu(self.batch(self.up(x))))


class Broken(Attention):
    def forward(self, x):
        x = self.mix(x)
        torch._dynamo.graph_break()
        return x + self.down(F.silu(self.up(x)))


class Routed(Attention):
    def forward(self, x):
        hidden = self.up(self.mix(x))
        top, where = hidden.topk(5)
        return x + self.down(torch.zeros_like(hidden).scatter(1, where, top.softmax(1)))


class Frozen(Attention):
    def __init__(self, width, hidden):
        super().__init__(width, hidden)
        self.qkv.requires_grad_(False)
        self.up.requires_grad_(False)


class Unsaved(Attention):
    """Its backward does not need its input, so the caller may overwrite that."""

    def forward(self, x):
        return self.down(F.silu(self.up((x + 1).tanh())))


class InPlace(models.Net):
    def forward(self, x):
        x = x.clone()
        for block in self.blocks:
            x += block(x)
        return self.head(x)


class Shifted(models.Block):
    def forward(self, x, shift):
        return x + self.down((self.up(x) + shift).tanh())


class Counts(models.Net):
    def forward(self, x):
        shift = x.new_zeros(17)
        for block in self.blocks:
            shift.data += 1  # leaves no mark
            x = block(x, shift)
        return self.head(x)


def seeded_loss(model, seed):
    torch.manual_seed(seed)
    return models.square_loss(model, seed)


def autocast_loss(model, seed):
    with torch.autocast(DEVICE, torch.bfloat16):
        return models.square_loss(model, seed).float()


def ragged_loss(model, seed):
    return model(models.rows(seed, 9 - seed // 100 - seed % 100)).square().mean()


def two_forwards(model, seed):
    return models.square_loss(model, seed) + models.square_loss(model, seed + 50)


CASES = {
    "attention": (models.Net, Attention, models.square_loss),
    "dropout": (models.Net, Dropout, seeded_loss),
    "batch norm": (models.Net, Normed, models.square_loss),
    "graph break": (models.Net, Broken, models.square_loss),
    "routing": (models.Net, Routed, models.square_loss),
    "frozen": (models.Net, Frozen, models.square_loss),
    "overwritten input": (InPlace, Unsaved, models.square_loss),
    "input changed through .data": (Counts, Shifted, models.square_loss),
    "autocast": (models.Net, Attention, autocast_loss),
    "changing shapes": (models.Net, Attention, ragged_loss),
    "two forwards": (models.Net, Attention, two_forwards),
}


def pair_of(case, **options):
    net, block, loss = CASES[case]
    return Pair(lambda: (net(block), loss), **{"memory_budget": "1TB", **options})


def train_at_each_level(case, kernels="eager"):
    """The first step has no plan, and reruns each layer. Then the layers take levels 1, 2 and 3."""
    pair = pair_of(case, kernels=kernels, **at_levels(1, 2, 3))
    tolerance = {"atol": 5e-3, "rtol": 5e-2} if case == "autocast" else {}
    pair.train(steps=3, **tolerance)
    with replays() as seen:
        pair.train(steps=1, **tolerance)
    assert {"blocks.1", "blocks.2"} <= set(seen), seen
    if case == "batch norm":
        assert [b.calls.item() for b in pair.model.blocks] == [4] * 3
        assert [b.batch.num_batches_tracked.item() for b in pair.model.blocks] == [4] * 3


@pytest.mark.sampled(2)
@pytest.mark.parametrize("case", CASES)
def test_each_level(ranks, case):
    ranks(2).run(train_at_each_level, case)


@pytest.mark.sampled(1)
@pytest.mark.parametrize("case", ["attention", "dropout"])
def test_each_level_on_the_simulated_accelerator(ranks, case):
    ranks(2, "sim").run(train_at_each_level, case)


@pytest.mark.sampled(0.2)
def test_each_level_with_inductor_and_changing_shapes(ranks):
    ranks(2).run(train_at_each_level, "changing shapes", "inductor", timeout=400)


def train_a_llama_by_default():
    def build():
        def loss(model, seed):
            ids = models.tokens(seed, 3, 100, 301)
            return model(input_ids=ids, labels=ids).loss

        return models.llama(vocab_size=301)[0], loss

    pair = Pair(build, kernels="inductor", **at_levels(1, 2, 3)).train()
    with replays() as seen:
        pair.train(steps=1)
    assert set(seen) == {f"model.layers.{index}" for index in range(3)}
    assert "chunked with" in str(fsdpc.explain(pair.model))


def test_a_llama_under_inductor_with_each_level_and_the_chunked_loss(ranks):
    """The defaults, so every run of CI has it."""
    ranks(2).run(train_a_llama_by_default, timeout=400)


def inductor_dropout():
    """Inductor draws its own random numbers, so the oracle is the same model at level 0."""
    found = []
    for options in ({"recompute": False}, at_levels(1, 2, 3)):
        torch.manual_seed(0)
        model = shard(models.Net(Dropout), "inductor", **options)
        for seed in range(2):
            seeded_loss(model, seed).backward()
        found.append([torch.rand(1), *(param.grad.to_local() for param in model.parameters())])
    torch.testing.assert_close(*found)


@pytest.mark.sampled(0.2)
def test_inductors_dropout_is_replayed(ranks):
    ranks(1).run(inductor_dropout, timeout=400)


def accumulate():
    options = at_levels(3, 0, 1)
    options["passes"].append("-jam")  # on a busy machine the link is slow enough for it
    pair = pair_of("attention", **options)
    step = fsdpc.forward_backward(pair.model, models.square_loss)

    def body(model, seed):
        seeds = [seed, seed + 10, seed + 20]
        if model is pair.model:
            return step(seeds)
        (sum(models.square_loss(model, each) for each in seeds) / 3).backward()

    pair.train(body)
    with replays() as seen:
        pair.train(body, steps=1)
    assert [each for each in seen if each != "Net"] == ["blocks.2", "blocks.0"] * 3, seen


def test_the_microbatch_loop_recomputes_what_the_program_says(ranks):
    ranks(2).run(accumulate)


def backward_twice():
    def body(model, seed):
        loss = seeded_loss(model, seed)
        loss.backward(retain_graph=True)
        loss.backward()

    pair_of("dropout").train(body, planned=False)


def test_a_graph_that_is_kept_runs_backward_again(ranks):
    ranks(2).run(backward_twice)


class Checkpointed(Attention):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


class CheckpointsItsLayers(models.Net):
    def forward(self, x):
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False)
        return self.head(x)


class Overwrites(Attention):
    def forward(self, x):
        x *= 0.5
        return super().forward(x)


OBSTACLES = {
    "the script checkpoints it": (models.Net, Checkpointed, {}),
    "the script's own checkpoint": (CheckpointsItsLayers, Attention, {}),
    "options['recompute'] is False": (models.Net, Attention, {"recompute": False}),
    "its code is not compiled": (models.Net, Attention, {"kernels": None}),
    "it overwrites one of its inputs": (models.Net, Overwrites, {}),
}


def left_alone(reason):
    net, block, options = OBSTACLES[reason]
    pair = Pair(lambda: (net(block), models.square_loss), memory_budget="min", **options)
    with replays() as seen:
        pair.train()
    assert "blocks.1" not in seen
    assert reason in str(fsdpc.explain(pair.model))


@pytest.mark.sampled(2)
@pytest.mark.parametrize("reason", OBSTACLES)
def test_explain_says_why_a_layer_is_not_recomputed(ranks, reason):
    ranks(2).run(left_alone, reason)


def change_a_bias():
    model = pair_of("attention").model
    loss = models.square_loss(model, 0)
    model.blocks[2].up.bias.data.add_(1)
    with pytest.raises(RuntimeError, match=r"blocks.2.up.bias .*between forward and backward"):
        loss.backward()


def test_a_weight_that_changed_since_forward_is_not_recomputed_from(ranks):
    ranks(2).run(change_a_bias)


def compile_each_slice_once():
    from fsdpc.compiler.capture.slices import ForwardGraph

    made, extract = [], ForwardGraph.extract
    ForwardGraph.extract = lambda *args: made.append(args[1]) or extract(*args)
    try:
        pair = Pair(
            lambda: (models.Net(Attention, depth=7), models.square_loss),
            **at_levels(2, 3),
        )
        pair.train(steps=1)
        assert not made, "a first step runs the forward's own kernels again"
        pair.train()
    finally:
        ForwardGraph.extract = extract
    assert len(made) == 3  # the first layer is of its own kind, as its input needs no gradient


def test_like_layers_share_their_slices(ranks):
    ranks(2).run(compile_each_slice_once)
