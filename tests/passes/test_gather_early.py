"""Early gathers, through the whole pipeline. The verifier runs on every plan here."""

import random

import pytest

from fsdpc.compiler.inspect.report.figures import Figures
from fsdpc.passes.analysis.timeline import simulate
from fsdpc.passes.analysis.verify import Verify
from fsdpc.passes.ir.costs import Forecast
from fsdpc.passes.ir.dialect import AllGatherOp
from fsdpc.passes.ir.errors import BrokenRule
from fsdpc.passes.ir.formulas import evaluate
from fsdpc.passes.pipeline import run_passes
from fsdpc.passes.transforms.assign_streams import AssignStreams
from tests.passes.test_plan import random_step
from tests.support import ir

# A layer's gather takes 1.5 s and its forward 1 s, so six layers wait for 4 s in all.
SLOW = dict(gather_seconds_per_byte=0.015, reduce_seconds_per_byte=0.001, gather_latency=0.0)


def planned(weights=None, **costs):
    step = run_passes(ir.with_weights(ir.chain(6, **(SLOW | costs)), **(weights or {})))
    count, forecast = costs.get("microbatches", 1), Forecast.of(step)
    timeline, seconds = simulate(step, count), evaluate(forecast.seconds, M=count)
    assert timeline.seconds == pytest.approx(seconds) and timeline.peak_bytes == forecast.peak
    assert timeline.wire_bytes == evaluate(forecast.wire, M=count)
    assert Figures.of(step, count).planned_seconds is None  # the report agrees
    return sum(op.early for op in step.find(AllGatherOp)), seconds, forecast.peak


@pytest.mark.parametrize("microbatches", [1, 3])
@pytest.mark.parametrize(
    ("optimizer", "buckets", "gain"),
    # The first sixth of the optimizer's step is over before a gather can start.
    [(0.05, 0, 0), (1.2, 1, 1), (3.6, 2, 3), (60, 3, 4)],
)
def test_as_many_as_the_optimizer_hides_and_the_step_needs(microbatches, optimizer, buckets, gain):
    _, before, _ = planned(microbatches=microbatches)
    early, after, _ = planned(microbatches=microbatches, optimizer_seconds=optimizer)
    assert (early, before - after) == (buckets, pytest.approx(gain))


def test_they_fit_beside_the_optimizers_step():
    costs = dict(optimizer_seconds=60, optimizer_step=5000)
    found = [planned(budget=5300 + room, **costs) for room in (99, 100, 250, 1000)]
    assert [(early, peak - 5300) for early, _, peak in found] == [(n, 100 * n) for n in range(4)]


@pytest.mark.parametrize(
    "case",
    [
        dict(goal="min"),
        dict(holding=True),
        dict(lost_seconds_per_byte=0.015),
        dict(weights=dict(parts=2)),
        dict(weights=dict(offloaded_bytes=50)),
    ],
)
def test_where_it_is_left_off(case):
    assert planned(optimizer_seconds=60, **case)[0] == 0


@pytest.mark.parametrize("microbatches", [1, 3])
def test_random_steps_get_no_slower(microbatches):
    gains = []
    for seed in range(8):
        costs = dict(microbatches=microbatches, gather_seconds_per_byte=0.02)
        steps = (random_step(random.Random(seed), optimizer_seconds=t, **costs) for t in (0, 5))
        before, after = (simulate(run_passes(step), microbatches) for step in steps)
        assert after.wire_bytes == before.wire_bytes
        gains.append(before.seconds - after.seconds)
    assert min(gains) >= 0 and max(gains) > 0


@pytest.mark.parametrize(("first", "second"), [("", "{early}"), ("{early, retained}", "")])
def test_the_verifiers_rule(first, second):
    read = "%p{0} = all_gather %sa {1}; %w{0} = wait %p{0}; forward a %w{0}; reshard %w{0};"
    with pytest.raises(BrokenRule, match=r"\[early\]"):
        ir.run(ir.parse(read.format(0, first) + read.format(1, second)), AssignStreams(), Verify())
