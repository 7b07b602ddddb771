"""`forward_backward`, hand-written accumulation loops and `no_sync`."""

import contextlib
import itertools

import pytest
import torch

import fsdpc
from fsdpc.microbatches import RampupBatchsizeNumMicroBatchesCalculator
from fsdpc.passes.planner.forecast import MemoryBudgetError
from tests.runtime.test_runtime import random_delays, small_sgd, wide
from tests.support import models
from tests.support.jamming import always_jam
from tests.support.oracle import Pair, traffic


def loss_of(model, batch):
    return model(batch).square().mean()


def batches(pair, rank, count):
    return [models.rows(pair.seed(rank) + 10 * index) for index in range(count)]


def accumulate(pair, step, counts, make=batches, loss=loss_of, weigh=None):
    """One optimizer step. Rank r has counts[r] microbatches."""
    found = step(iter(make(pair, pair.rank, counts[pair.rank])), weigh)
    everyone = [batch for rank, count in enumerate(counts) for batch in make(pair, rank, count)]
    weights = [weigh(batch) if weigh else 1 for batch in everyone]
    losses = [w * loss(pair.oracle, batch) for w, batch in zip(weights, everyone, strict=True) if w]
    expected = sum(losses) / sum(weights)
    expected.backward()
    torch.testing.assert_close(found, expected.detach(), atol=1e-4, rtol=1e-4)
    pair.step()


def between():
    """A budget halfway between the leanest and the roomiest plans for a loop."""
    peaks = []
    for budget in ("min", "auto"):
        pair = Pair(wide, small_sgd, kernels=None, memory_budget=budget)
        step = fsdpc.forward_backward(pair.model, loss_of)
        for _ in range(2):
            accumulate(pair, step, (3, 3))
        peaks.append(fsdpc.explain(pair.model).peak_bytes)
    assert peaks[0] < peaks[1]
    return sum(peaks) // 2


@pytest.fixture(scope="module", params=["min", "between", "auto"])
def budget(request, ranks):
    return ranks(2).run(between)[0] if request.param == "between" else request.param


def train_counts(budget, schedule):
    pair = Pair(wide, small_sgd, kernels=None, memory_budget=budget)
    step = fsdpc.forward_backward(pair.model, loss_of)
    accumulate(pair, step, schedule[0])
    with traffic() as seen, random_delays(pair.model, 0):
        for counts in schedule:
            accumulate(pair, step, counts)
    pair.check()
    assert not seen.requests


@pytest.mark.sampled(3)
@pytest.mark.parametrize("counts", [(1, 1), (2, 2), (5, 5), (3, 1), (2, 0)])
def test_matches_one_process(ranks, budget, counts):
    ranks(2).run(train_counts, budget, [counts] * 3)


@pytest.mark.sampled(1)
def test_counts_that_change(ranks, budget):
    ranks(2).run(train_counts, budget, [(0, 1), (4, 2), (1, 1), (0, 3), (2, 2)])


def ramp(budget):
    def calculator():
        return RampupBatchsizeNumMicroBatchesCalculator(64, 8, 2, False, pair.rank, 16, 16, 96)

    def data(rank):
        return (models.rows(1000 * rank + index) for index in range(17 - rank))

    pair = Pair(wide, small_sgd, memory_budget=budget)
    step = fsdpc.forward_backward(pair.model, loss_of, calculator=calculator())
    mine, everyone, compiles = data(pair.rank), [data(0), data(1)], []
    for count in (1, 1, 2, 3, 4, 4):
        step(mine)
        drawn = [batch for each in everyone for batch in itertools.islice(each, count)]
        (sum(loss_of(pair.oracle, batch) for batch in drawn) / len(drawn)).backward()
        pair.step()
        regions = pair.model_state.compiler.capture.regions
        compiles.append(
            (regions.graphs, regions.compiled, torch._dynamo.utils.counters["frames"]["total"])
        )
        if count == 2:  # resume in mid-ramp
            saved = step.state_dict()
            assert saved == {"consumed_samples": 64}
            step = fsdpc.forward_backward(pair.model, loss_of, calculator=calculator())
            step.load_state_dict(saved)
    pair.check()
    with pytest.raises(StopIteration, match="4 microbatches are due, but rank 1 has 1"):
        step(mine)
    assert step.consumed_samples == 240
    with pytest.raises(TypeError, match=r"data = iter\(loader\)"):
        step([])
    fsdpc.forward_backward(pair.model, loss_of)(batches(pair, 0, 64))
    assert (
        set(compiles) == {(regions.graphs, regions.compiled, compiles[0][2])} and regions.compiled
    )


@pytest.mark.sampled(1)
def test_a_ramp_up_compiles_once(ranks, budget):
    ranks(2).run(ramp, budget)


def ragged(pair, rank, count):
    return [{"x": models.rows(pair.seed(rank) + n, count=3 * n + rank)} for n in range(count)]


def weighted():
    def loss(model, batch):
        return loss_of(model, batch["x"])

    pair = Pair(models.mlp, kernels=None)
    step = fsdpc.forward_backward(pair.model, loss)
    for _ in range(3):  # rank 0's first microbatch is empty, so its loss is NaN
        accumulate(pair, step, (3, 2), ragged, loss, lambda batch: len(batch["x"]))
    pair.check()


def test_weights_give_the_global_weighted_mean(ranks):
    ranks(2).run(weighted)


def opaque(budget):
    def loss(model, batch):
        """Calls the model as often as the data says, and uses a weight itself."""
        calls = 1 + int(batch[0, 0].item() > 0) + int(batch[0, 1].item() > 0)
        with torch.no_grad():
            target = model(batch * 2)
        outputs = sum(model(batch + call) for call in range(calls))
        return (outputs - target).square().mean() / 9 + (batch @ model.head.weight.T).mean()

    pair = Pair(models.mlp, small_sgd, kernels=None, memory_budget=budget)
    step = fsdpc.forward_backward(pair.model, loss)
    for _ in range(8):
        accumulate(pair, step, (3, 2), loss=loss)
    pair.check()


@pytest.mark.sampled(1)
@pytest.mark.parametrize("budget", ["min", "auto"])
def test_the_loss_function_may_do_anything(ranks, budget):
    ranks(2).run(opaque, budget)


def stacked():
    pair = Pair(models.mlp, kernels=None)
    stack = torch.stack(batches(pair, 0, 3))
    step = fsdpc.forward_backward(pair.model, loss_of)
    step(stack)
    by_key = fsdpc.forward_backward(
        pair.model, lambda model, b: loss_of(model, b["x"]) * b["scale"]
    )
    by_key({"x": stack, "scale": 2})
    (3 * loss_of(pair.oracle, stack)).backward()  # the second step added to the first's gradients
    pair.step()
    pair.check()
    with torch.no_grad():
        torch.testing.assert_close(step(stack), loss_of(pair.oracle, stack))
    assert pair.model.head.weight.grad is None
    for error, message, call in [
        (
            ValueError,
            r"shapes are \[\[3, 8, 12\], \[2\]\]",
            lambda: step({"x": stack, "y": stack[:2, 0, 0]}),
        ),
        (ValueError, r"weights is \[1.0\] for 3", lambda: step(stack, [1])),
        (ValueError, "one finite number", lambda: step(stack, [1, -1, 1])),
        (ValueError, "0 microbatches of total weight 0", lambda: step([])),
        (TypeError, "step got a int", lambda: step(3)),
        (
            TypeError,
            r"shape \[8, 5\]",
            lambda: fsdpc.forward_backward(pair.model, lambda m, b: m(b))(stack),
        ),
    ]:
        with pytest.raises(error, match=message):
            call()
    accumulate(pair, step, (2, 2))
    pair.check()


def test_forms_of_input_and_bad_input(ranks):
    ranks(2).run(stacked)


def wire_for(counts):
    pair = Pair(wide, small_sgd, kernels=None, passes=["-jam", "-gather-early"])
    step, wires = fsdpc.forward_backward(pair.model, loss_of), []
    accumulate(pair, step, (2, 2))
    for count in counts:
        with traffic() as seen:
            accumulate(pair, step, (count, count))
        wires.append(seen.wire(pair.model_state))
        assert fsdpc.explain(pair.model).wire_bytes == seen.bytes
    pair.check()
    return wires, str(fsdpc.explain(pair.model))


def train_jammed(counts):
    with always_jam():
        train_counts("auto", [counts] * 3)


@pytest.mark.parametrize("counts", [(3, 1), (2, 0)])
def test_and_so_does_a_jammed_loop(ranks, counts):
    ranks(2).run(train_jammed, counts)


def test_wire_does_not_grow_with_the_count(ranks):
    wires, table = ranks(2).run(wire_for, (1, 2, 7))[0]
    assert wires == [2, 2, 2]
    assert (
        "keep across microbatches, reduce once per step" in table and "for 7 microbatches" in table
    )


def hoist_by_hand(step):
    """Moves the loop's first gather and its wait in front of the loop."""
    gather = next(op for op in step.body if op.name == "fsdp.all_gather")
    wait = next(op for op in step.body if gather.results[0] in op.operands)
    step.body[:] = [op for op in step.body if op not in (gather, wait)]
    step.before += [gather, wait]
    step.commit()


def move_gather():
    moving = ("peel", "keep-weights", "hoist-gathers", "sink-reduce-scatters", "prefetch")
    left_out = [f"-{name}" for name in (*moving, "overlap-reductions", "bucket", "jam")]
    counts = []
    for edit in (lambda step: None, hoist_by_hand):
        pair = Pair(wide, small_sgd, kernels=None, passes=[*left_out, ("plan", edit)])
        step = fsdpc.forward_backward(pair.model, loss_of)
        accumulate(pair, step, (5, 5))
        with traffic() as seen:
            accumulate(pair, step, (5, 5))
        pair.check()
        counts.append(sum("blocks.0.up.weight" in names for names in seen.gathers))
    return counts


def test_moving_a_gather_out_of_the_loop_cuts_the_wire(ranks):
    assert ranks(2).run(move_gather)[0] == [5, 1]


def by_hand(budget, no_sync):
    def body(model, seed):
        for index in range(3):
            local = no_sync and index < 2 and model is pair.model
            with model.no_sync() if local else contextlib.nullcontext(), traffic() as seen:
                (models.square_loss(model, seed + 10 * index) / 3).backward()
            assert not (local and seen.reduces)

    pair = Pair(wide, small_sgd, kernels=None, memory_budget=budget)
    pair.train(body)
    if no_sync:
        with pair.model.no_sync():
            models.square_loss(pair.model, 0).backward()
        with pytest.raises(RuntimeError, match=r"made under no_sync\(\)"):
            pair.optimizer.step()
        pair.optimizer.zero_grad()  # drops the local gradients, as in DDP
        pair.train(body, steps=1)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("no_sync", [False, True])
@pytest.mark.parametrize("budget", ["min", "auto"])
def test_a_loop_written_by_hand(ranks, budget, no_sync):
    ranks(2).run(by_hand, budget, no_sync)


def too_small():
    pair = Pair(wide, small_sgd, kernels=None, memory_budget=1000)
    with pytest.raises(MemoryBudgetError):
        fsdpc.forward_backward(pair.model, loss_of)(batches(pair, 0, 2))


def test_a_budget_that_no_loop_meets(ranks):
    ranks(2).run(too_small)


class SharedGradients(models.Block):
    """Autograd gives two weights one tensor, three a slice of one, and one a ZeroTensor."""

    def __init__(self, width, hidden):
        super().__init__(width, hidden)
        self.extra = torch.nn.ParameterList(torch.randn(width, width) / 9 for _ in range(6))

    def forward(self, x):
        a, b, c, d, e, f = self.extra
        joined = torch.nn.functional.linear(x, torch.cat([c, d, e])).view(len(x), 3, -1)
        return super().forward(x @ (a + b)) + joined.prod(1) + x @ f.sgn() / 9


def accumulate_shared():
    pair = Pair(lambda: (models.Net(SharedGradients, depth=2), None), small_sgd, kernels=None)
    step = fsdpc.forward_backward(pair.model, loss_of)
    for _ in range(3):
        accumulate(pair, step, (3, 3))
    pair.check()


def test_gradients_that_share_memory_accumulate_apart(ranks):
    ranks(2).run(accumulate_shared)
