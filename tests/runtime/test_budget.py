"""Memory budgets on running models, measured from outside the product."""

import gc
import logging.handlers
import re
from unittest import mock

import pytest
import torch
from torch import nn

import fsdpc
from fsdpc.compiler.capture import tiles
from fsdpc.passes.planner.forecast import MemoryBudgetError
from tests.runtime.test_runtime import small_sgd, wide
from tests.support import models
from tests.support.memory import allocator_peak
from tests.support.oracle import Pair, shard, traffic
from tests.support.ranks import PLATFORM, Ranks


@pytest.fixture(scope="module")
def ranks():
    """Fresh processes, so that no model of an earlier test counts against a budget."""
    pool = Ranks(2, freeze=False)
    yield lambda _: pool
    pool.stop()


def measured(budget, microbatches, rows=(64,) * 5, kernels="eager", optimizer=None):
    """The peak from the first step on, and the forecast."""
    torch.manual_seed(0)
    model = shard(models.Net(depth=6, width=256, hidden=1024), kernels, memory_budget=budget)
    # Sharding stays outside, because the profiler misses what gloo's own threads free.
    shards = sum(param.to_local().nbytes for param in model.parameters() if param.is_cpu)
    found = []
    with allocator_peak(found):
        optimizer = (optimizer or torch.optim.AdamW)(model.parameters(), foreach=True)
        step = fsdpc.forward_backward(model, lambda model, x: model(x).square().mean())
        for count in rows:
            batch = models.rows(0, count, 256)
            if microbatches:
                step([batch] * microbatches)
            else:
                model(batch).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
    return shards + found[0], fsdpc.explain(model).peak_bytes


def least_budget(microbatches):
    # An accelerator moves the optimizer's state to the host.
    part = "optimizer state" if PLATFORM == "cpu" else "largest parts are: .*shards"
    with pytest.raises(MemoryBudgetError, match=part) as info:
        measured("1KiB", microbatches)
    return int(re.search(r"least that would do is (\d+) bytes", str(info.value))[1])


@pytest.mark.sampled(1)
@pytest.mark.parametrize("microbatches", [0, 3])
def test_budgets_hold_and_the_forecast_is_close(ranks, microbatches):
    pool = ranks(2)
    # First, because on a GPU a jammed job leaves its threads' workspaces behind.
    most = pool.run(measured, "auto", microbatches)[0][1]
    least = max(pool.run(least_budget, microbatches))
    for budget in (least, (least + most) // 2):
        for peak, forecast in pool.run(measured, budget, microbatches):
            assert peak <= budget and forecast <= budget
            assert forecast == pytest.approx(peak, rel=0.1)


@pytest.mark.sampled(0.2)
def test_the_peak_does_not_grow_with_the_count(ranks):
    few, many = (ranks(2).run(measured, "auto", count, (64,) * 3)[0][0] for count in (3, 12))
    assert many <= 1.1 * few  # the two plans may differ by a layer in flight


class Hoarder(torch.optim.Optimizer):
    """It keeps four tensors for each weight, and counts its steps in its group, as timm's do."""

    calls = 0

    def __init__(self, params, foreach=False):
        super().__init__(params, {"lr": 0.01, "count": torch.zeros(())})

    @torch.no_grad()
    def step(self):
        Hoarder.calls += 1
        for group in self.param_groups:
            group["count"] += 1
            for param in group["params"]:
                if not (state := self.state[param]):
                    state.update({name: torch.zeros_like(param) for name in "abcd"})
                param.add_(param.grad, alpha=-group["lr"] / int(group["count"]))


def hoard():
    Hoarder.calls = 0
    Pair(models.mlp, Hoarder).train(steps=5)
    assert Hoarder.calls == 10  # with the oracle's
    _, lean = measured("min", 0, optimizer=Hoarder)
    _, roomy = measured("auto", 0, optimizer=Hoarder)
    peak, forecast = measured(budget := int(1.04 * lean), 0, optimizer=Hoarder)
    assert max(peak, forecast) <= budget < roomy, (peak, forecast, lean, roomy)


def test_planning_never_steps_an_optimizer_and_still_counts_its_state(ranks):
    ranks(2).run(hoard)


def outgrow():
    """Rank 1 alone gets a batch that the plan has no room for."""
    rank = torch.distributed.get_rank()
    lengths = (60, 64, 64 + 400 * rank, 64, 64 + 400 * rank, 64)
    _, roomy = measured("auto", 0, lengths[:2])
    _, lean = measured("min", 0, lengths)
    budget = int(1.04 * max(roomy, lean))
    _, unbounded = measured("auto", 0, lengths)
    peak, forecast = measured(budget, 0, lengths)
    assert max(peak, forecast) <= budget < unbounded, (peak, forecast, roomy, lean, unbounded)


@pytest.mark.sampled(0.2)
def test_a_longer_batch_on_one_rank_moves_all_to_a_leaner_plan(ranks):
    ranks(2).run(outgrow)


def replan_without_compiling():
    def body(model, seed):
        count = {0: 5, 1: 6, 4: 6 + 50 * (seed % 100)}.get(seed // 100, 6)
        model(models.rows(seed, count)).square().mean().backward()

    pair = Pair(wide, small_sgd, memory_budget="min").train(body, steps=4)
    regions = pair.model_state.compiler.capture.regions
    before = regions.graphs, fsdpc.explain(pair.model).peak_bytes
    pair.train(body, steps=3)
    assert regions.graphs == before[0] and fsdpc.explain(pair.model).peak_bytes > before[1]


def test_a_new_plan_compiles_no_kernel(ranks):
    ranks(2).run(replan_without_compiling)


def gathers_of_the_embedding():
    pair = Pair(
        lambda: models.llama(tie_word_embeddings=False, vocab_size=500),
        kernels=None,
        memory_budget="min",
    )
    pair.train()
    with traffic() as seen:
        pair.train(steps=1)
    assert re.search("embed_tokens .* backward never reads it", str(fsdpc.explain(pair.model)))
    return sum("model.embed_tokens.weight" in names for names in seen.gathers)


def test_backward_does_not_gather_an_embedding(ranks):
    assert ranks(2).run(gathers_of_the_embedding) == [1, 1]


def run_short_of_memory(budget):
    """Rank 1 alone runs out of memory in a planned step."""
    pair = Pair(wide, small_sgd, kernels=None, memory_budget=budget).train(steps=9)
    before, lines = fsdpc.explain(pair.model).peak_bytes, logging.handlers.BufferingHandler(9)

    def run_out(*_):
        if pair.rank == 1:
            raise torch.OutOfMemoryError("no room")

    logging.getLogger("fsdpc").addHandler(lines)
    with (
        pair.model.blocks[3].register_forward_hook(run_out),
        pytest.raises(RuntimeError, match="no room"),
    ):
        pair.backward()
    with traffic() as seen:
        pair.train()
    logging.getLogger("fsdpc").removeHandler(lines)
    assert not seen.requests
    return fsdpc.explain(pair.model).peak_bytes < before, [r.getMessage() for r in lines.buffer]


def test_auto_gets_leaner_after_a_rank_ran_out_of_memory(ranks):
    (leaner, (line,)), other = ranks(2).run(run_short_of_memory, "auto")
    assert leaner and "leaner plan" in line and other == (True, [])


def test_a_named_budget_stays_as_it_is(ranks):
    assert ranks(2).run(run_short_of_memory, "1GiB") == [(False, [])] * 2


class Repeats(models.Block):
    """Its work depends on a setting, and not on its input."""

    copies = 1

    def forward(self, x):
        return super().forward(x.expand(self.copies, *x.shape)).mean(0)


def peaks_of(model, steps):
    """The peak from the first step on. Each of `steps` takes the model, and gives a loss."""
    shards = sum(param.to_local().nbytes for param in model.parameters() if param.is_cpu)
    with allocator_peak(found := []):
        for loss in steps:
            loss(model).backward()
            model.zero_grad()
    return shards + found[0]


def deep(budget, block=models.Block):
    torch.manual_seed(0)
    model = shard(models.Net(block, depth=12, width=32, hidden=256), memory_budget=budget)
    model.optimizer = torch.optim.SGD(model.parameters(), 0.1)
    return model


def loss_of(count):
    return lambda model: model(models.rows(0, count, 32)).square().mean()


def unlimited(loss, block=models.Block):
    model = deep("auto", block)
    loss(model).backward()
    return fsdpc.explain(model).peak_bytes


@mock.patch.object(tiles, "LEAST_TOKENS", 1 << 20)  # tiles would take less than "min" does
def sweep_budgets():
    steps = [loss_of(512)] * 3
    with pytest.raises(MemoryBudgetError) as info:
        peaks_of(deep(1), steps)
    least, most = info.value.least, unlimited(steps[0])
    del info  # its traceback holds a model, which would count against the budgets
    assert most > 2 * least and peaks_of(deep("min"), steps) <= least
    for budget in (least, (least + most) // 2):
        assert 0.85 * budget < peaks_of(deep(budget), steps) <= budget
    return least


def test_recomputation_meets_budgets_far_below_the_activations(ranks):
    ranks(2).run(sweep_budgets)


class Conditioned(models.Block):
    def forward(self, x, shift):
        return x + self.down((self.up(x) + shift).tanh().sin())


class SlicesItsCondition(models.Net):
    """A copy of one layer's slice spans nearly all of the tensor."""

    def forward(self, x):
        shifts = x.new_ones(len(x), len(self.blocks), 256)
        for block, shift in zip(self.blocks, shifts.unbind(1), strict=True):
            x = block(x, shift)
        return self.head(x)


def slice_a_condition():
    model = shard(SlicesItsCondition(Conditioned, 8, 32, 256), memory_budget="min")
    model.optimizer = torch.optim.SGD(model.parameters(), 0.1)
    peaks_of(model, [loss_of(512)] * 2)
    return peaks_of(model, [loss_of(512)]), fsdpc.explain(model).peak_bytes


def test_each_layer_pays_for_the_copy_of_its_own_slice(ranks):
    for peak, forecast in ranks(2).run(slice_a_condition):
        assert peak <= 1.05 * forecast


def grow_the_work():
    def with_copies(copies):
        def loss(model):
            for block in model.blocks:
                block.copies = copies
            return loss_of(256)(model)

        return loss

    budget = int(1.3 * unlimited(with_copies(1), Repeats))
    model = deep(budget, Repeats)
    assert peaks_of(model, list(map(with_copies, (1, 1, 1, 2, 1, 2, 2)))) <= budget
    assert fsdpc.explain(model).peak_bytes > 0.85 * budget


def test_work_that_grows_with_the_same_input_stays_inside_the_budget(ranks):
    ranks(2).run(grow_the_work)


def two_forwards():
    budget = int(1.2 * unlimited(loss_of(512)))
    steps = [lambda model: loss_of(512)(model) + loss_of(512)(model)] * 3
    assert peaks_of(deep(budget), steps) <= budget


def test_the_first_of_two_forwards_leaves_room_for_the_second(ranks):
    ranks(2).run(two_forwards)


def one_batch_is_too_large(first):
    pair = Pair(
        lambda: (models.Net(width=12, hidden=256), models.square_loss),
        kernels=None,
        memory_budget="1MiB",
    )
    calls = []
    pair.model.blocks[0].register_forward_hook(lambda *_: calls.append(1))
    pair.train(steps=0 if first else 3)
    for known in (not first, True):
        calls.clear()
        with pytest.raises(MemoryBudgetError, match=r"about (\d+) of these 4000 rows") as info:
            pair.model(models.rows(0, 4000)).square().mean().backward()
        assert bool(calls) != known
    pair.zero_grad().train(steps=4)
    rows = int(re.search(r"about (\d+)", str(info.value))[1])
    pair.train(lambda model, seed: model(models.rows(seed, rows)).square().mean().backward())


@pytest.mark.parametrize("first", [True, False])
def test_a_batch_that_is_too_large_is_refused_and_small_ones_train(ranks, first):
    ranks(2).run(one_batch_is_too_large, first)


def whole_weights_left(kernels):
    def alive():
        gc.collect()
        return sum(
            type(each) is torch.Tensor and each.shape == (88, 24) for each in gc.get_objects()
        )

    before, model = (
        alive(),
        shard(models.Net(models.Block, 2, 24, 88), kernels, memory_budget="min"),
    )
    for seed in range(3):
        model(models.rows(seed, 4, 24)).sum().backward()
    model.zero_grad()
    return alive() - before


@pytest.mark.parametrize("kernels", ["eager", "inductor"])
def test_compiling_keeps_none_of_its_example_inputs(ranks, kernels):
    assert set(ranks(2).run(whole_weights_left, kernels)) == {0}


class Convolves(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = (nn.Conv2d(16, 16, 3, padding=1) for _ in range(2))

    def forward(self, x):
        return x + self.second(self.first(x).relu())


def convolve():
    model = nn.Sequential(nn.Conv2d(3, 16, 1), *(Convolves() for _ in range(3)))
    model, found = shard(model, memory_budget="min", layers=Convolves), []
    with allocator_peak(found):
        for _ in range(3):
            model(torch.ones(4, 3, 128, 128)).mean().backward()
    return fsdpc.explain(model).peak_bytes / found[0]


def test_a_convolutions_copies_are_forecast(ranks):
    assert all(0.97 < each < 1.3 for each in ranks(2).run(convolve))


def lengthen():
    model, _ = models.llama(2, max_position_embeddings=1024, attn_implementation="eager")
    model, found = shard(model, memory_budget=(budget := 35 << 20)), []

    def step(rows, length):
        ids = models.tokens(0, rows, length)
        model(input_ids=ids, labels=ids).loss.backward()

    for _ in range(3):
        step(8, 256)
    with allocator_peak(found), pytest.raises(MemoryBudgetError, match="model.layers.0"):
        step(2, 1024)
    step(8, 256)
    return found[0] <= budget


@pytest.mark.sampled(0.5)
def test_longer_rows_are_refused_before_they_take_the_memory(ranks):
    assert all(ranks(2).run(lengthen))
