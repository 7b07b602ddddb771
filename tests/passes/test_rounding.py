"""Which gathers send codes. The verifier runs on every plan here."""

import pytest

from fsdpc.compiler.schedule.emitter import emit
from fsdpc.passes.analysis.timeline import simulate
from fsdpc.passes.analysis.verify import Verify
from fsdpc.passes.ir.costs import Forecast
from fsdpc.passes.ir.dialect import WeightOp
from fsdpc.passes.ir.errors import BrokenRule
from fsdpc.passes.ir.formulas import evaluate
from fsdpc.passes.pipeline import run_passes
from fsdpc.passes.transforms.assign_streams import AssignStreams
from tests.passes import test_timeline
from tests.passes.test_verify import GATHER, READ
from tests.support import ir

CODES = dict(gather_dtype="int8", code_bytes=26, code_buffer=39, code_seconds=0.05)


def plan(rate, attrs=CODES, **costs):
    """A layer has 100 bytes, and its forward takes a second."""
    step = ir.chain(8, gather_seconds_per_byte=rate, reduce_seconds_per_byte=0.002, **costs)
    step = run_passes(ir.with_weights(step, **attrs))
    return step, [index for index, weight in enumerate(step.find(WeightOp)) if weight.rounded]


def test_as_few_are_rounded_as_keep_the_gain():
    assert plan(0.0005)[1] == []  # the codes take longer than they save
    assert plan(0.002)[1] == []  # they gain under 1%
    assert plan(0.008)[1] == [0]  # the others hide behind compute
    # The link is never idle, so the first few gathers get ahead for the rest.
    assert plan(0.015)[1] == [0, 1, 2, 3, 4]
    step, rounded = plan(0.05)
    assert rounded == list(range(8)) and "'l7': 'int8'," in emit(step)
    assert simulate(step, 1).seconds < 0.6 * simulate(plan(0.05, {})[0], 1).seconds


def test_the_codes_must_fit():
    least = Forecast.of(plan(0.05, {}, goal="min")[0]).peak
    step, rounded = plan(0.05, CODES | {"code_buffer": 250}, goal="min")
    assert Forecast.of(step).peak == least and rounded[0] == 0 and 7 not in rounded
    assert any("int8 needs 250 B of room" in op.attrs.get("reason", "") for op in step.before)


@pytest.mark.parametrize("setting", [{"retain": True}, {"reshard_to": 1}, {"resident": True}])
def test_a_copy_that_stays_is_exact(setting):
    assert plan(0.05, CODES | setting)[1] == []


def test_the_planners_model_equals_the_interpreter(monkeypatch):
    def offering(step, **attrs):
        for index, weight in enumerate(step.find(WeightOp)):
            size, constant = weight.bytes // 3 + 1, weight.frozen or None
            if index % 4 != 3:
                weight.set(**CODES | dict(code_bytes=size, code_buffer=2 * size, constant=constant))
        return ir.with_weights(step, **attrs)

    monkeypatch.setattr(test_timeline, "with_weights", offering)
    with_codes = 0
    for seed in range(40):
        step, count = test_timeline.random_plan(seed, levels=seed % 4 == 0)
        forecast, timeline = Forecast.of(step), simulate(step, count)
        with_codes += any(weight.rounded for weight in step.find(WeightOp))
        assert timeline.wire_bytes == evaluate(forecast.wire, M=count)
        assert timeline.peak_bytes == forecast.peak
        seconds = evaluate(forecast.seconds, M=count)
        assert timeline.seconds == pytest.approx(seconds, rel=1e-9 if count <= 3 else 0.1)
    assert with_codes >= 5


@pytest.mark.parametrize(
    ("rule", "body", "attrs"),
    [
        ("rounded", GATHER + "forward a %w; reshard %w {retain}", CODES),
        ("rounded", GATHER + "forward a %w; reshard %w {ranks = 1}", CODES),
        ("rounded", READ.replace("%sa;", "%sa {retained};"), CODES),
        ("rounded", READ, CODES | {"resident": True}),
        ("attribute", READ, {}),
        ("attribute", READ, CODES | {"gather_dtype": "int4"}),
    ],
)
def test_the_verifier(rule, body, attrs):
    step = ir.with_weights(ir.parse(body), rounded=True, **attrs)
    with pytest.raises(BrokenRule, match=rf"\[{rule}\]"):
        ir.run(step, AssignStreams(), Verify())
