"""Jamming, through the whole pipeline. The verifier runs on every plan here."""

import random

import pytest

from fsdpc.passes.analysis.timeline import simulate
from fsdpc.passes.ir.costs import Forecast
from fsdpc.passes.ir.dialect import MicrobatchOp, SiteOp
from fsdpc.passes.ir.errors import BrokenRule
from fsdpc.passes.ir.formulas import evaluate
from fsdpc.passes.ir.step import Step
from fsdpc.passes.ir.structure import JAMMING, OFF
from fsdpc.passes.pipeline import BY_NAME, run_passes
from fsdpc.passes.planner.forecast import MemoryBudgetError
from tests.support import ir
from tests.support.golden import opt

LAYERS, SIZE = 12, 1000
SLOW = dict(gather_seconds_per_byte=0.004, reduce_seconds_per_byte=0.004)


def plan(count=8, activation=20, **costs):
    costs = SLOW | dict(microbatches=count, most_jammed=16, budget=11_000) | costs
    step = run_passes(ir.chain(LAYERS, activation=activation, size=SIZE, **costs))
    forecast = Forecast.of(step)
    wire = evaluate(forecast.wire, M=count) / (LAYERS * SIZE)
    return step, evaluate(forecast.seconds, M=count), wire


def test_a_group_shares_each_gather_and_reduction():
    step, seconds, wire = plan()
    _, plain_seconds, plain_wire = plan(most_jammed=1)
    assert step.group == 8 and wire <= 3 < 19 < plain_wire
    assert seconds < 1.05 * 3 * LAYERS * 8 < plain_seconds / 2.5


def test_with_whole_forwards_only_the_backward_shares_them():
    step, _, wire = plan(jams_forward=False)
    assert step.group == 8 and 3 < wire <= 8 + 2


def test_the_group_shrinks_with_the_room():
    groups = [plan(activation=size, budget=14_000)[0].group for size in (20, 100, 200, 400)]
    assert groups == sorted(groups, reverse=True) and groups[0] == 8 and groups[-1] == 1
    assert "no room" in plan(activation=400, budget=14_000)[0].get(OFF)[JAMMING]


@pytest.mark.parametrize("seed", range(12))
def test_the_forecast_is_the_interpreters_and_holds_the_budget(seed):
    chance = random.Random(seed)
    count, budget = chance.randint(2, 20), chance.randint(9_000, 30_000)
    costs = dict(jams_forward=chance.random() < 0.6, most_jammed=chance.choice([2, 3, 16]))
    try:
        step, seconds, _ = plan(count, chance.choice([5, 30]), budget=budget, **costs)
    except MemoryBudgetError:
        costs["most_jammed"] = 1
        pytest.raises(MemoryBudgetError, plan, count, 5, budget=budget, **costs)
        return
    timeline = simulate(step, count)
    assert timeline.peak_bytes <= Forecast.of(step).peak <= budget
    if count % step.group == 0:
        assert timeline.seconds == pytest.approx(seconds, rel=0.05)


def test_a_jammed_module_reads_back():
    text = plan(count=4)[0].text()
    assert Step.parse(text).group == 4 and opt(text) == text


@pytest.mark.parametrize(
    ("kind", "attrs", "message"),
    [
        (SiteOp, dict(member=1), "same sites for each member"),
        (SiteOp, dict(member=7), "same sites for each member"),
        (MicrobatchOp, dict(jam=3), "same sites for each member"),
    ],
)
def test_every_member_runs_every_site(kind, attrs, message):
    step = plan(count=2)[0]
    step.find(kind)[0].set(**attrs)
    with pytest.raises(BrokenRule, match=message):
        run_passes(Step.parse(step.text()), [BY_NAME["verify"]])
