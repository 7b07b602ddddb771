"""What the chunked loss costs: its memory, its waits and the rows that it computes."""

from unittest import mock

import pytest
import torch

import fsdpc
from fsdpc.passes.planner.forecast import MemoryBudgetError
from fsdpc.runtime import compat
from fsdpc.runtime.loss import ignored, products
from fsdpc.runtime.profiling.recorder import Profiler
from fsdpc.runtime.profiling.trace import Size
from tests.parity.test_chunked_loss import CLASSES, LENGTH, WIDTH, Tiny, batch, flat, tiny
from tests.support import models, sim
from tests.support.memory import allocator_peak
from tests.support.oracle import Pair, shard, traffic
from tests.support.ranks import DEVICE, Ranks


def steady(kernels):
    def loss(logits, labels):
        return flat(
            torch.tanh(logits[:, 1:] / 0.7) * 3, labels[:, :-1].clone(), label_smoothing=0.1
        )

    pair = Pair(tiny(loss, "tied"), kernels=kernels).train(steps=sim.WARM_UP)
    ids, labels = batch(0)
    with sim.steady_step():
        (found := loss(logits := pair.model(ids), labels)).backward()
    assert logits.buffer.values is None
    assert (logits.buffer.head.fused is not None) == (kernels == "inductor")
    torch.testing.assert_close(found, loss(pair.oracle(ids), labels))


@pytest.mark.parametrize("kernels", [None, "inductor"])
def test_a_steady_step_never_waits_for_the_device(ranks, kernels):
    ranks(2, "sim").run(steady, kernels)


def measure(holds_logits, looped, **options):
    """The peak from the first step on, and the forecast."""
    torch.manual_seed(0)
    model, found, held = shard(Tiny(width=128, classes=4096), **options), [], []
    shards = sum(param.to_local().nbytes for param in model.parameters() if param.is_cpu)
    ids = models.tokens(0, 8, 256, 4096)
    with allocator_peak(found):
        optimizer = torch.optim.AdamW(model.parameters(), foreach=True)
        step = fsdpc.forward_backward(model, lambda model, ids: flat(model(ids), ids))
        for _ in range(4):
            if looped:
                step([ids] * 3)
            else:
                loss = flat(logits := model(ids), ids)
                held[:] = [logits] * holds_logits  # through the next step's loss
                del logits
                loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    return shards + found[0], fsdpc.explain(model).peak_bytes


@pytest.mark.sampled(1)
@pytest.mark.parametrize(("holds", "looped"), [(False, False), (True, False), (False, True)])
def test_the_peak_is_below_the_logits_and_is_forecast(fresh, holds, looped):
    for peak, forecast in fresh.run(measure, holds, looped, memory_budget="min"):
        assert peak < 8 * 256 * 4096 * 4
        assert forecast == pytest.approx(peak, rel=0.03)


def budgeted(budget):
    model = shard(Tiny(width=256, classes=4096), None, memory_budget=budget)
    model.optimizer = torch.optim.SGD(model.parameters(), 0.1)
    return model


def peak_of(model, tokens):
    ids = models.tokens(0, tokens // 64, 64, 4096)
    with allocator_peak(found := []):
        flat(model(ids), ids).backward()
        model.zero_grad()
    return found[0]


def grow(first):
    model = budgeted("32MiB")
    assert max(peak_of(model, tokens) for tokens in (first, first, 2048, 2048)) < 28 << 20
    with pytest.raises(MemoryBudgetError), traffic() as seen:
        peak_of(model, 1 << 15)
    assert not seen.order


@pytest.fixture
def fresh():
    """No model of an earlier test counts against a budget here."""
    pool = Ranks(2, freeze=False)
    yield pool
    pool.stop()


@pytest.mark.parametrize("first", [256, 512])  # dense, and chunked
def test_a_larger_batch_that_fits_is_not_refused(fresh, first):
    fresh.run(grow, first)


def shrink():
    model = budgeted("min")
    *_, longer, shorter = (peak_of(model, tokens) for tokens in (512, 512, 512, 256))
    assert shorter <= longer


def test_a_shorter_batch_takes_no_more_memory(ranks):
    ranks(2).run(shrink)


def count_rows(reduction, kept):
    """The rows that the head multiplies in a late step, where the first `kept` of a row count."""

    def loss(model, seed):
        ids, _ = batch(seed)
        labels = ids.masked_fill(torch.arange(LENGTH, device=DEVICE) >= kept, -100)
        return flat(model(ids), labels, reduction=reduction).sum() / 400

    with mock.patch.object(ignored, "LEAST_FLOPS", 1):
        pair = Pair(lambda: (Tiny(), loss)).train(steps=5)
        with mock.patch.object(products, "project", wraps=products.project) as project:
            pair.train(steps=1)
    return sum(len(call.args[1]) for call in project.call_args_list)


@pytest.mark.parametrize(
    ("platform", "reduction", "kept", "rows"),
    [
        *(("cpu", "sum", 30, 200), ("sim", "mean", 25, 100), ("cpu", "none", 1, 2 * 100)),
        *(("cpu", "sum", 0, 400), ("sim", "sum", 80, 400)),
    ],
)
def test_tokens_whose_label_is_ignored_are_not_computed(ranks, platform, reduction, kept, rows):
    assert ranks(2, platform).run(count_rows, reduction, kept) == [rows] * 2


def test_a_heads_weight_is_an_activation_only_while_its_logits_hold_it():
    """A plan that keeps it for the next microbatch counts it by itself."""
    weight = torch.empty(CLASSES, WIDTH)
    profiler = Profiler(Size(), mock.Mock(tape=None), in_use := {compat.storage_id(weight)})
    holds = [profiler.outlives_site(weight) for _ in range(2)]
    in_use.clear()
    profiler.begin("loss")
    assert profiler.live == weight.nbytes
    holds.clear()
    assert profiler.live == 0
