"""The planner, through the whole pipeline. The verifier runs on every plan here."""

import random
from dataclasses import replace

import pytest

from fsdpc.compiler.schedule.emitter import emit
from fsdpc.passes.analysis.timeline import simulate
from fsdpc.passes.ir.costs import Costs, Forecast
from fsdpc.passes.ir.dialect import Collective, ForwardOp, SiteOp
from fsdpc.passes.ir.formulas import MICROBATCHES, evaluate, symbolic
from fsdpc.passes.pipeline import run_passes
from fsdpc.passes.planner.forecast import MemoryBudgetError
from tests.support import ir

# A layer takes as long to send as its forward takes to compute.
SLOW = dict(gather_seconds_per_byte=0.01, reduce_seconds_per_byte=0.01)
QUICK = dict(gather_seconds_per_byte=0.002, reduce_seconds_per_byte=0.002)
# As on a CPU, where a collective takes cycles from compute.
SHARED_CORES = dict(lost_seconds_per_byte=1e-6)


def plan(layers=6, **costs):
    step = run_passes(ir.chain(layers, **(SLOW | SHARED_CORES | costs)))
    forecast, count = Forecast.of(step), costs.get("microbatches", 1)
    wire = evaluate(forecast.wire, M=count) / (layers * 100)
    return step, forecast.peak, evaluate(forecast.seconds, M=count), wire


def least(**costs):
    with pytest.raises(MemoryBudgetError) as info:
        plan(budget=1, **costs)
    return info.value.least


def test_ample_memory_gathers_once_and_hides_all_but_the_ends():
    _, _, seconds, wire = plan()
    assert wire == 2 and seconds == pytest.approx(18 + 2, abs=0.01)


def test_min_is_the_least_budget_and_a_little_more_buys_overlap():
    _, peak, seconds, _ = plan(goal="min")
    assert (peak, seconds) == plan(budget=least())[1:3] and peak == least()
    _, roomier_peak, roomier_seconds, _ = plan(budget=peak + 150)
    assert peak < roomier_peak < plan()[1]
    assert roomier_seconds < 21.1 < seconds


def reasons(step):
    return {op.attrs["reason"] for op in step.before if "reason" in op.attrs}


@pytest.mark.parametrize("microbatches", [1, 8])
@pytest.mark.parametrize("goal", ["auto", "bytes"])
def test_memory_that_buys_no_time_is_not_spent(goal, microbatches):
    costs = dict(layers=24, goal=goal, microbatches=microbatches, **QUICK)
    step, peak, seconds, _ = plan(lost_seconds_per_byte=0.0, **costs)
    _, kept_peak, fastest, wire = plan(**costs)
    assert wire == 2  # however little compute is lost
    assert seconds <= 1.01 * fastest
    # One layer's weights and its part of a gradient in flight hide everything.
    least_peak, slowest = plan(**costs | dict(goal="min"))[1:3]
    assert peak <= least_peak + 150 < kept_peak - 1000 and seconds < slowest
    assert any("gathering again costs under 1%" in reason for reason in reasons(step))


@pytest.mark.parametrize(("launch", "keeps"), [(0.1, True), (0.01, False)])
def test_weights_are_kept_where_launching_a_gather_would_delay_the_kernels(launch, keeps):
    *_, wire = plan(24, lost_seconds_per_byte=0.0, launch_seconds=launch, **QUICK)
    assert (wire == 2) == keeps


def test_a_reason_names_the_memory_that_is_missing():
    assert any("needs 100 B more, with" in each for each in reasons(plan(budget=least())[0]))


@pytest.mark.parametrize("rate", [0.002, 0.006, 0.008, 0.012])
def test_a_lean_plan_still_ties_on_a_slower_link(rate):
    def slowed(lost):
        link = dict.fromkeys(SLOW, rate)
        step, *_ = plan(24, lost_seconds_per_byte=lost, **link)
        replace(Costs.of(step), **dict.fromkeys(SLOW, 1.5 * rate)).store(step)
        return simulate(step, 1).seconds

    fastest = plan(24, **dict.fromkeys(SLOW, 1.5 * rate))[2]
    assert max(slowed(0.0), slowed(1e-6)) <= 1.02 * fastest


@pytest.mark.parametrize("lost", [0.0, 1e-6])
@pytest.mark.parametrize("microbatches", [1, 8])
def test_more_memory_is_never_slower(microbatches, lost):
    costs = dict(microbatches=microbatches, lost_seconds_per_byte=lost)
    low = least(**costs)
    plans = [plan(budget=budget, **costs) for budget in range(low, low + 1300, 100)]
    assert all(peak <= low + 100 * index for index, (_, peak, *_) in enumerate(plans))
    for (*_, slower, _), (*_, faster, _) in zip(plans, plans[1:], strict=False):
        assert faster <= 1.02 * slower
    assert plans[-1][3] == 2 or not lost


def test_the_error_gives_the_least_budget_and_its_parts():
    costs = dict(shards=300, optimizer=600)
    with pytest.raises(
        MemoryBudgetError, match="least that would do is 1700 bytes.*optimizer state 600 B"
    ):
        plan(budget=1699, **costs)
    assert plan(budget=1700, **costs)[1] == 1700


def test_auto_never_refuses():
    assert plan(goal="auto", budget=1)[1] == least()


def test_the_optimizer_step_has_a_peak_of_its_own():
    assert plan(optimizer_step=5000)[1] == 5000 + 6 * 50


def test_the_loop_is_empty_of_collectives_when_memory_allows():
    step, *_ = plan(microbatches=4)
    assert not step.find(Collective, step.body)
    first_site, (_, last_wait) = step.find(SiteOp)[0], step.gathers()[-1]
    assert step.before.index(first_site) < step.before.index(last_wait)  # it still overlaps
    forecast = Forecast.of(step)
    assert symbolic(forecast.wire) == 1200
    assert symbolic(forecast.seconds).diff(MICROBATCHES) == pytest.approx(18)
    assert "for i in range(1, (microbatches - 1)):" in emit(step)


def random_step(chance, **costs):
    """Layers that share, repeat, are frozen, or whose backward reads nothing."""
    names = [f"x{index}" for index in range(chance.randint(1, 8))]
    weights = " ".join(f"{name}:{chance.choice([2, 40, 100, 100, 900])}" for name in names)
    calls = [
        chance.sample(names, min(chance.randint(1, 2), len(names)))
        for _ in range(chance.randint(1, 7))
    ]

    def cost():
        live = chance.randrange(500)
        seconds, peak = chance.random(), live + chance.randrange(300)
        return f"{{seconds = {seconds:e}, live = {live}, peak = {peak}}}"

    def shards(call, share=1.0):
        return " ".join(f"%s{name}" for name in call if chance.random() < share)

    sites = [f"forward c{index} {shards(call)} {cost()}" for index, call in enumerate(calls)]
    sites.append(f"loss {cost()}")
    for index, call in reversed(list(enumerate(calls))):
        writes = shards(call) if chance.random() < 0.8 else ""
        sites.append(f"backward c{index} {shards(call, 0.8)} -> {writes} {cost()}")
    step = ir.parse(";".join(sites), weights, **costs)
    for op in step.before:
        if op.name == "fsdp.weight":
            sizes = [None, 0, op.attrs["bytes"], 2 * op.attrs["bytes"]]
            op.set(gather_buffer=chance.choice(sizes), reduce_buffer=chance.choice(sizes))
    return step


def with_random_levels(step, chance):
    """Some layers have none, and a later level need not free more or take longer."""
    for op in step.find(ForwardOp):
        count = chance.randrange(4)
        frees = [chance.choice([0, 30, chance.randrange(300)]) for _ in range(count)]
        op.set(frees=frees or None, recompute_seconds=[chance.random() for _ in frees] or None)
    return step


@pytest.mark.sampled(25)
@pytest.mark.parametrize("seed", range(60))
def test_random_steps_verify(seed):
    def made(**costs):
        step = random_step(chance := random.Random(seed), **costs)
        return with_random_levels(step, chance) if seed % 2 else step

    chance = random.Random(seed)
    costs = dict(
        ranks=chance.choice([1, 2, 5]),
        microbatches=chance.choice([1, 2, 9]),
        sync=chance.random() < 0.85,
        holding=chance.random() < 0.2,
        gradients=chance.choice([0, 50]),
        other_calls=chance.choice([0, 0, 1]),
        gather_latency=chance.choice([1e-5, 0.05]),
        gather_seconds_per_byte=10 ** chance.uniform(-4, -1.5),
        reduce_seconds_per_byte=10 ** chance.uniform(-4, -1.5),
        other=chance.choice([0, 200]),
        lost_seconds_per_byte=chance.choice([0.0, 1e-4]),
    )
    with pytest.raises(MemoryBudgetError) as info:
        run_passes(made(budget=1, **costs))
    for extra in (0, chance.randrange(400), chance.randrange(3000)):
        budget = info.value.least + extra
        step = run_passes(made(budget=budget, **costs))
        assert Forecast.of(step).peak <= budget
        compile(emit(step), "step.py", "exec")
    assert Forecast.of(run_passes(made(goal="min", **costs))).peak <= info.value.least
