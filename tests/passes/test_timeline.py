import itertools
import random
from dataclasses import replace

import pytest

from fsdpc.passes.analysis.clock import Span
from fsdpc.passes.analysis.memory import MEMORY_KINDS
from fsdpc.passes.analysis.timeline import simulate
from fsdpc.passes.analysis.verify import Verify
from fsdpc.passes.ir.costs import Costs, Forecast, Link
from fsdpc.passes.ir.dialect import RecomputeOp, WeightOp
from fsdpc.passes.ir.errors import BrokenRule
from fsdpc.passes.ir.formulas import evaluate
from fsdpc.passes.pipeline import PIPELINE, pass_name, run_passes
from fsdpc.passes.transforms.assign_streams import AssignStreams
from tests.passes.test_plan import SHARED_CORES, SLOW, random_step, with_random_levels
from tests.support import ir
from tests.support.ir import with_weights

EXACT = dict(gather_latency=0.0, reduce_latency=0.0, **SLOW, **SHARED_CORES)
SETTINGS = [
    {},
    dict(offloaded_bytes=30),
    dict(reduce_bytes=1000),
    dict(most_in_flight=1),
    dict(reshard_to=1, keep=False),
    dict(retain=True),
]


def exposed(timeline):
    return sum(span.end - span.start for span in timeline.spans if span.kind == "wait")


def test_a_module_written_by_hand():
    body = """
        %pa = all_gather %sa; %pb = all_gather %sb {stream = "mine"}
        %wa = wait %pa; forward a %wa {seconds = 0.5, peak = 7, live = 5}; reshard %wa
        %wb = wait %pb; backward b %wb -> %sb {seconds = 2.0}; reshard %wb
        %r = reduce_scatter %sb; wait %r
    """
    timeline = simulate(ir.run(ir.parse(body, shards=1000, **EXACT), AssignStreams()), 1)
    assert timeline.spans == [
        Span("gather", "all-gather", "a", 0, 1),
        Span("mine", "all-gather", "b", 1, 2),
        Span("compute", "wait", "all-gather of a", 0, 1),
        Span("compute", "forward", "a", 1, 1.5),
        Span("compute", "wait", "all-gather of b", 1.5, 2),
        Span("compute", "backward", "b", 2, 4),
        Span("reduce", "reduce-scatter", "b", 4, 5),
        Span("compute", "wait", "reduce-scatter of b", 4, 5),
    ]
    assert (timeline.seconds, exposed(timeline), timeline.wire_bytes) == (5, 2.5, 300)
    parts = {kind: size for kind, size in timeline.peak.parts.items() if size}
    assert parts == {"shards": 1000, "gathered weights": 200, "activations": 7}


def test_what_a_forward_drops_is_gone_until_it_is_recomputed():
    body = """
        forward a {peak = 100, live = 100, frees = [60], recompute_seconds = [0.5], level = 1}
        loss {seconds = 1.0, peak = 110, live = 100}
        recompute a {level = 1}; backward a {seconds = 2.0, peak = 120}
    """
    timeline = simulate(ir.parse(body), 1)
    assert timeline.spans[2:] == [
        Span("compute", "recompute", "a", 1, 1.5),
        Span("compute", "backward", "a", 1.5, 3.5),
    ]
    assert [each.parts["activations"] for each in timeline.memory] == [0, 100, 50, 120, 0]


def test_the_random_plans_recompute_with_and_without_the_loop():
    plans = [random_plan(seed, levels=True) for seed in range(12)]
    assert {count > 1 for step, count in plans if step.find(RecomputeOp)} == {False, True}


def test_buffers_add_up_and_live_from_start_to_wait():
    body = """
        %pa = all_gather %sa; %pb = all_gather %sb
        %wa = wait %pa; forward a %wa; reshard %wa
        %wb = wait %pb; backward b %wb -> %sb; reshard %wb
        %r = reduce_scatter %sb; wait %r
    """
    step = with_weights(ir.parse(body, **EXACT), gather_buffer=30, reduce_buffer=7)
    samples = simulate(ir.run(step, AssignStreams()), 1).memory
    sizes = [sample.parts["communication buffers"] for sample in samples]
    assert [size for size, _ in itertools.groupby(sizes)] == [0, 30, 60, 30, 0, 7, 0]


def random_plan(seed, levels=False):
    chance = random.Random(seed)
    costs = dict(
        ranks=chance.choice([1, 2, 5]),
        microbatches=chance.choice([1, 1, 3, 9]),
        sync=chance.random() < 0.85,
        holding=chance.random() < 0.2,
        gradients=chance.choice([0, 50]),
        other_calls=chance.choice([0, 0, 1]),
        optimizer_step=chance.choice([0, 0, 3000]),
        gather_latency=chance.choice([1e-5, 0.05]),
        gather_seconds_per_byte=10 ** chance.uniform(-4, -1.5),
        reduce_seconds_per_byte=10 ** chance.uniform(-4, -1.5),
        other=chance.choice([0, 200]),
        lost_seconds_per_byte=chance.choice([0.0, 1e-4]),
        goal=chance.choice(["auto", "auto", "min"]),
        budget=chance.randrange(6000),
    )
    step = random_step(chance, copy_seconds_per_byte=0.003, **costs)
    if seed % 3 == 1:  # experts, say, over other ranks
        rates = (10 ** chance.uniform(-5, -1) for _ in range(4))
        other = Link(*rates, lost_seconds_per_byte=chance.choice([0.0, 3e-4]))
        replace(Costs.of(step), links=(other,)).store(step)
        for weight in step.find(WeightOp)[::2]:
            weight.set(link=1, ranks=chance.choice([1, 3]), parts=2, gradient_bytes=700)
    if levels:  # with a budget that makes some of them worth taking
        replace(Costs.of(with_random_levels(step, chance)), budget=costs["budget"] // 3).store(step)
    return run_passes(with_weights(step, **SETTINGS[seed % len(SETTINGS)])), costs["microbatches"]


@pytest.mark.parametrize("levels", [False, True])
@pytest.mark.parametrize("seed", range(60))
def test_the_planners_model_equals_the_interpreter(seed, levels):
    step, count = random_plan(seed, levels)
    forecast, timeline = Forecast.of(step), simulate(step, count)
    assert timeline.wire_bytes == evaluate(forecast.wire, M=count)
    assert timeline.peak_bytes == forecast.peak
    assert set(forecast.parts) <= set(MEMORY_KINDS)
    at_peak = [each.parts for each in timeline.memory if each.total == forecast.peak]
    buffers = forecast.parts.get("communication buffers", 0)
    assert buffers in [parts["communication buffers"] for parts in at_peak]
    # The planner runs three microbatches, and extends a line through them.
    tolerance = 1e-9 if count <= 3 else 0.1
    assert timeline.seconds == pytest.approx(evaluate(forecast.seconds, M=count), rel=tolerance)
    compute = evaluate(forecast.compute_seconds, M=count)
    assert exposed(timeline) == pytest.approx(timeline.seconds - compute)


@pytest.mark.parametrize("seed", range(18))
def test_the_verifier_needs_exactly_the_peak(seed):
    step, count = random_plan(seed, levels=seed >= 9)
    peak = simulate(step, count).peak_bytes
    replace(Forecast.of(step), budget=peak).store(step)
    Verify()(step)
    replace(Forecast.of(step), budget=peak - 1).store(step)
    with pytest.raises(BrokenRule, match=r"\[budget\]"):
        Verify()(step)


def test_it_follows_the_ops_and_not_the_plan():
    passes = [each for each in PIPELINE if pass_name(each) != "prefetch"]
    step = run_passes(ir.chain(6, **EXACT), passes)
    assert evaluate(Forecast.of(step).seconds, M=1) == pytest.approx(20)
    assert simulate(step, 1).seconds == pytest.approx(25)


def test_the_optimizer_step_is_the_last_sample():
    timeline = simulate(run_passes(ir.chain(6, optimizer_step=5000)), 1)
    assert timeline.peak is timeline.memory[-1]
    assert timeline.peak.parts["optimizer step"] == 5000 and timeline.peak_bytes == 5300


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize(
    ("attrs", "streams"),
    [
        (dict(replicas=2), {"all-reduce"}),
        (dict(offloaded_bytes=50), {"copy-in", "copy-out"}),
        (dict(reshard_to=2, keep=False), set()),
        (dict(retain=True, retained=True), set()),
    ],
)
def test_settings(attrs, streams, count):
    costs = dict(all_reduce_latency=0.25, copy_seconds_per_byte=0.03, microbatches=count, ranks=4)
    step = run_passes(with_weights(ir.chain(3, **costs, **EXACT), **attrs))
    forecast, timeline = Forecast.of(step), simulate(step, count)
    assert {span.stream for span in timeline.spans} - {"compute", "gather", "reduce"} == streams
    assert timeline.wire_bytes == evaluate(forecast.wire, M=count)
    assert timeline.peak_bytes == forecast.peak


def test_a_peeled_loop_needs_two_microbatches():
    with pytest.raises(ValueError, match="2 or more microbatches, not 1"):
        simulate(run_passes(ir.chain(2, microbatches=4)), 1)
