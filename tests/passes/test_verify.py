import pytest

from fsdpc.passes.analysis.verify import Verify
from fsdpc.passes.ir.errors import BrokenRule
from fsdpc.passes.transforms.assign_streams import AssignStreams
from tests.support import ir
from tests.support.ir import with_weights

GATHER = "%p = all_gather %sa; %w = wait %p;"
READ = GATHER + "forward a %w; reshard %w;"
REDUCE = "%r = reduce_scatter %sa; wait %r;"
GOOD = READ + "loss; backward a -> %sa;" + REDUCE


def test_a_good_step_passes_unchanged():
    step = ir.run(ir.parse(GOOD, budget=200), AssignStreams())
    assert ir.run(step, Verify()).text() == step.text()


@pytest.mark.parametrize(
    ("rule", "step"),
    [
        ("use-before-wait", dict(body="forward a %sa")),
        ("use-after-reshard", dict(body=READ + "backward a %w")),
        ("use-after-reshard", dict(body=READ + "reshard %w")),
        # Only a second trip round the loop shows this one.
        ("use-after-reshard", dict(body="forward a %w; reshard %w", before=GATHER)),
        ("stream-race", dict(body="%p = all_gather %sa")),
        ("stream-race", dict(body="backward a -> %sa; %r = reduce_scatter %sa")),
        ("stream-race", dict(body=READ + "%w1 = wait %p")),
        ("stream-race", dict(body="backward a -> %sa; %r = reduce_scatter %sa; loss; wait %r")),
        ("leak", dict(body=GATHER + "forward a %w")),
        ("reduce-once", dict(body="backward a -> %sa")),
        ("reduce-once", dict(body=GOOD + "%r1 = reduce_scatter %sa; wait %r1")),
        ("reduce-once", dict(body=REDUCE + "backward a -> %sa")),
        ("products", dict(body="products a -> %sa; backward a;" + REDUCE)),
        ("microbatches", dict(body=GOOD, after="microbatch %c0")),
        ("budget", dict(body=GOOD, budget=149)),
        ("budget", dict(body=GATHER + "forward a %w {peak = 60}; reshard %w", budget=159)),
        ("budget", dict(body=GOOD, budget=200, optimizer_step=151)),
    ],
)
def test_each_rule(rule, step):
    with pytest.raises(BrokenRule, match=rf"\[{rule}\]"):
        ir.run(ir.parse(**step), AssignStreams(), Verify())


LEVELS = "frees = [10, 40], recompute_seconds = [0.1, 0.2]"
DROP = GATHER + f"forward a %w {{peak = 50, live = 50, {LEVELS}, level = 2}};"
AGAIN, LAST = "recompute a %w {level = 2};", "backward a %w; reshard %w"


def test_a_recomputation_lowers_what_the_budget_must_cover():
    body = DROP + "loss {peak = 100, live = 50};" + AGAIN + LAST
    ir.run(ir.parse(body, budget=160), AssignStreams(), Verify())
    with pytest.raises(BrokenRule, match=r"\[budget\]"):
        ir.run(ir.parse(body, budget=159), AssignStreams(), Verify())


@pytest.mark.parametrize(
    ("message", "body"),
    [
        ("drops activations, but has no backward", DROP + "reshard %w"),
        ("needs activations that were dropped", DROP + LAST),
        ("finds no forward of that level", GATHER + "forward a %w;" + AGAIN + LAST),
        ("finds no forward of that level", DROP + "recompute a %w {level = 1};" + LAST),
        ("finds no forward of that level", DROP + AGAIN + AGAIN + LAST),
        ("finds no forward of that level", DROP + "recompute b %w {level = 2};" + LAST),
        ("just before its layer's backward", DROP + AGAIN + "loss;" + LAST),
        ("read the same weights", DROP + "recompute a {level = 2};" + LAST),
        (
            "just before its layer's backward",  # the second call's comes first
            DROP + "forward a %w;" + AGAIN + "backward a %w;" + LAST,
        ),
        (
            "follows another",
            DROP
            + f"forward b {{{LEVELS}, level = 1}}; recompute b {{level = 1}};"
            + f"{AGAIN} backward b; {LAST}",
        ),
    ],
)
def test_each_way_to_recompute_wrongly(message, body):
    with pytest.raises(BrokenRule, match=rf"\[recompute\].*{message}"):
        ir.run(ir.parse(body), AssignStreams(), Verify())


@pytest.mark.parametrize(
    ("rule", "body"),
    [
        ("use-before-wait", DROP + "reshard %w; recompute a %sa {level = 2}; backward a"),
        ("use-after-reshard", DROP + "reshard %w;" + AGAIN + "backward a %w"),
        ("attribute", f"forward a {{{LEVELS}, level = 3}}; recompute a {{level = 3}}; backward a"),
        ("attribute", "forward a {frees = [1, 2], recompute_seconds = [0.1]}"),
        ("attribute", "forward a {frees = [1, 2, 3, 4], recompute_seconds = [1, 2, 3, 4]}"),
        ("attribute", "forward a {frees = [-1], recompute_seconds = [0.1]}"),
        ("attribute", "forward a; recompute a {level = 0}; backward a"),
    ],
)
def test_levels_obey_the_other_rules(rule, body):
    with pytest.raises(BrokenRule, match=rf"\[{rule}\]"):
        ir.run(ir.parse(body), AssignStreams(), Verify())


@pytest.mark.parametrize(
    ("attrs", "least"),
    [
        (dict(gather_buffer=70), 170),
        (dict(gather_buffer=50), 160),  # it is gone before forward's peak
        (dict(reduce_buffer=70), 220),
        (dict(offloaded_bytes=50), 210),  # its copy stays until forward has run
    ],
)
def test_a_buffer_counts_while_its_collective_runs(attrs, least):
    def verify(budget):
        step = ir.parse(GOOD.replace("a %w;", "a %w {peak = 60};"), budget=budget)
        ir.run(with_weights(step, **attrs), AssignStreams(), Verify())

    verify(least)
    with pytest.raises(BrokenRule, match=r"\[budget\]"):
        verify(least - 1)


def test_a_collective_needs_a_stream():
    with pytest.raises(BrokenRule, match="names no stream"):
        ir.run(ir.parse(GOOD), Verify())


def test_a_replicated_gradient_needs_an_all_reduce():
    with pytest.raises(BrokenRule, match="not all-reduced"):
        ir.run(with_weights(ir.parse(GOOD), replicas=2), AssignStreams(), Verify())


PARK = GATHER + "forward a %w {peak = 50, live = 50, input_bytes = 40, offload = true};"


def with_host(body, **costs):
    body = body.replace("reload;", 'reload {layer = "a"};')
    return ir.run(ir.parse(body, host_budget=40, **costs), AssignStreams(), Verify())


def test_an_offload_lowers_what_the_budget_must_cover():
    body = PARK + "loss {peak = 100, live = 50}; reload;" + LAST
    with_host(body, budget=160)
    with pytest.raises(BrokenRule, match=r"\[budget\]"):
        with_host(body, budget=159)


@pytest.mark.parametrize(
    ("message", "body"),
    [
        ("offloads its inputs, but has no backward", PARK + "reshard %w"),
        ("needs inputs that are still on the host", PARK + LAST),
        ("finds no forward that offloaded", PARK + "reload; reload;" + LAST),
        ("finds no forward that offloaded", GATHER + "forward a %w; reload;" + LAST),
        ("puts 41 bytes on the host", PARK.replace("40", "41") + "reload;" + LAST),
    ],
)
def test_each_offload_is_reloaded_once_and_fits_the_host(message, body):
    with pytest.raises(BrokenRule, match=message):
        with_host(body)
