"""The emitted program, the streams under it, and the memory that it frees."""

import contextlib
import functools
import gc
import random
import threading
import time
import weakref

import pytest
import torch
import torch.distributed as dist

import fsdpc
from fsdpc.runtime.comm import streams, transport
from fsdpc.runtime.params import collectives
from tests.support import models
from tests.support.oracle import Pair, traffic
from tests.support.ranks import DEVICE, PLATFORM

cpu_only = pytest.mark.skipif(PLATFORM != "cpu", reason="it watches host threads")


@contextlib.contextmanager
def patched(owner, name, value):
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


def wrapping_jobs(wrap):
    submit = collectives.Collective.submit
    return patched(
        collectives.Collective, "submit", lambda self, job: submit(self, wrap(self, job))
    )


def wide():
    return models.Net(depth=4, hidden=4096), models.square_loss


def stall(seconds):
    if DEVICE == "cuda":
        torch.cuda._sleep(int(seconds * 1e9))
    else:
        time.sleep(seconds)


@contextlib.contextmanager
def random_delays(model, seed):
    """On every stream, compute included."""
    chance = random.Random(seed * 10 + dist.get_rank())

    def delay():
        return chance.choice([0, 0, 0.001, 0.005])

    def wrap(_, job):
        seconds = delay()
        return lambda turn: (stall(seconds), job(turn))

    # A hook that drew its delay would change state, which ends a jammed plan.
    hooks = [
        lambda *_, seconds=seconds: stall(seconds) for seconds in [delay() for _ in model.blocks]
    ]
    handles = list(map(torch.nn.Module.register_forward_hook, model.blocks, hooks))
    with wrapping_jobs(wrap):
        yield
    for handle in handles:
        handle.remove()


def small_sgd(params):
    return torch.optim.SGD(params, lr=1e-3, momentum=0.9)


def train_with_delays(budget, seed):
    pair = Pair(wide, small_sgd, kernels=None, memory_budget=budget)
    with random_delays(pair.model, seed):
        pair.train(steps=5)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("budget", ["auto", "min"])
def test_random_delays_change_nothing(ranks, budget, seed):
    ranks(2 + seed).run(train_with_delays, budget, seed)


def skip_waits():
    def late(collective, job):
        return lambda turn: (stall(0.05), job(turn))

    def forget(transfer):
        kept.extend(transfer.events)

    pair, kept = Pair(wide, small_sgd, kernels=None).train(), []
    expected = pair.oracle(models.rows(0))
    with torch.no_grad():
        for _ in range(3):
            pair.model(models.rows(0))
        for param in (*pair.model.parameters(), *pair.oracle.parameters()):
            param.mul_(0.5)
        expected = pair.oracle(models.rows(0))
        with wrapping_jobs(late), patched(collectives.Transfer, "wait", forget):
            assert not torch.allclose(pair.model(models.rows(0)), expected, atol=1e-4)
    for event in kept:
        event.wait()


def test_a_missing_wait_shows(ranks):
    ranks(2).run(skip_waits)


def overlap():
    """Block 2's gather cannot end until block 1 computes, and block 1 cannot until it has begun."""
    pair = Pair(wide, small_sgd, kernels=None, memory_budget="min").train()
    began, computing, order = threading.Event(), threading.Event(), []

    def wrap(collective, job):
        names = [weight.name for weight in collective.bucket]
        if "blocks.2.up.weight" not in names or order:
            return job
        order.append("issued")

        def held(turn):
            began.set()
            order.append("computed first" if computing.wait(20) else "blocked")
            job(turn)

        return held

    def compute(*_):
        assert order == ["issued"]
        # Earlier gathers are ahead of it on its stream, and block 1 has waited for those.
        assert began.wait(20)
        computing.set()

    pair.model.blocks[1].register_forward_hook(compute)
    with wrapping_jobs(wrap):
        pair.train(steps=1)
    assert order == ["issued", "computed first"]


def slow_link(function, *args):
    """Plans as if a block took as long to send as to compute, whatever this machine is doing."""
    from fsdpc.compiler.schedule import planning
    from fsdpc.runtime.model import measurements
    from fsdpc.runtime.profiling.calibrate import LinkCosts

    def steady(trace, *others):
        for site in trace.sites:
            site.seconds = 0.01 * site.label.startswith("blocks")
        return imported(trace, *others)

    imported, costs = planning.import_step, LinkCosts(1e-4, 2e-8, 1e-4, 2e-8)
    with (
        patched(measurements, "prepare_probes", lambda *_: lambda channel: costs),
        patched(planning, "import_step", steady),
    ):
        return function(*args)


@cpu_only
def test_a_gather_overlaps_compute(ranks):
    ranks(2).run(slow_link, overlap)


class Transposed(models.Block):
    def forward(self, x):
        return x + torch.tanh(x @ self.up.weight.T) @ self.down.weight.t()


def reshard_frees(kernels, autocast):
    """Between forward and backward, no whole weight and no copy of one is alive."""
    pair = Pair(lambda: (models.Net(Transposed, 6, hidden=4096), None), kernels=kernels)
    storages, start = [], collectives.Gather.start

    def watched(gather):
        storages.extend(
            weakref.ref(c.tensor.untyped_storage()) for c in start(gather).copies.values()
        )
        return gather

    saved = []
    hooks = torch.autograd.graph.saved_tensors_hooks(
        lambda t: saved.append(t.numel()) or t.detach(), lambda t: t
    )
    gc.disable()
    try:
        with (
            patched(collectives.Gather, "start", watched),
            hooks,
            torch.autocast(DEVICE, enabled=autocast),
        ):
            loss = pair.model(models.rows(0)).sum()
        assert len(storages) == 26 and not any(storage() for storage in storages)
        assert saved and max(saved) < 12 * 4096
        loss.backward()
        for _ in range(2):  # now with a program, which keeps the weights until its graph dies
            with patched(collectives.Gather, "start", watched):
                loss = pair.model(models.rows(0)).sum()
            del loss
            # A prefetch for backward owns its buffers until its job has run.
            pair.model_state.peers.streams.synchronize("gather")
            assert not any(storage() for storage in storages)
            pair.model(models.rows(0)).sum().backward()
    finally:
        gc.enable()


@pytest.mark.sampled(2)
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("kernels", [None, "eager"])
def test_reshard_frees_views_and_casts(ranks, kernels, autocast):
    ranks(2).run(reshard_frees, kernels, autocast)


@pytest.mark.sampled(0.2)
def test_reshard_frees_casts_with_inductor(ranks):
    ranks(1).run(reshard_frees, "inductor", True)


def without(name):
    def edit(step):
        for op in step.ops():
            op.set(**{name: None})

    return edit


def edit_ir():
    wires = []
    for edit in (lambda step: None, without("keep")):
        pair = Pair(wide, small_sgd, kernels=None, passes=[("plan", edit)]).train()
        with traffic() as seen:
            pair.train(steps=1)
        wires.append(seen.wire(pair.model_state))
    return wires


def test_editing_the_ir_changes_the_run(ranks):
    kept, regathered = ranks(2).run(edit_ir)[0]
    assert kept == 2 and regathered >= 3


def transfer(kind, dtype, small_bytes):
    group, rank, size = dist.group.WORLD, dist.get_rank(), dist.get_world_size()
    way, turn = getattr(transport, kind)(group), contextlib.nullcontext()
    full = functools.partial(torch.full, dtype=dtype, device=DEVICE)
    with patched(transport, "_SMALL_BYTES", small_bytes), patched(transport, "_PIECE", 2):
        wholes = [full((size, 3), 0), full((size, 0), 0), full((size, 2), 0)]
        shards = [full((3,), rank + 1), full((0,), 0), full((2 if rank == 0 else 0,), 9)]
        way.gather([shard.float() for shard in shards], wholes)(turn)
        assert wholes[0][:, 0].tolist() == list(range(1, size + 1))
        assert wholes[2][0].tolist() == [9, 9]
        # The sum would overflow in fp16. The second is padded, and the last is not contiguous.
        long = torch.arange(size * 5, device=DEVICE).to(dtype) * (rank == 1)
        gradients = [full((size * 2, 2), 40000), full((1,), 3 * rank), long, full((2, size), 6).T]
        if rank == 1:  # ranks must cut the bucket alike, whatever their gradients' dtypes
            gradients = [each.float().contiguous() for each in gradients]
        out = full((12,), 1)
        way.reduce(gradients, out, transport.Scales.split(1 / size, dtype))(turn)
    padded = 1.5 * (size - 1) if rank == 0 else 0
    expected = [40000] * 4 + [
        padded,
        *(each / size for each in range(5 * rank, 5 * rank + 5)),
        6,
        6,
    ]
    assert out.tolist() == pytest.approx(expected, rel=2e-3)
    # A bucket of empty weights launches no kernel, since CUDA's would divide by zero.
    with patched(torch, "split_with_sizes_copy", None):
        way.gather([full((0,), 0)], [full((size, 0), 0)])(turn)
        way.reduce([full((0, 3), 0)], full((0,), 0), transport.Scales())(turn)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize(
    ("kind", "small_bytes"),
    [
        *(("CoalescedTransport", size) for size in (0, 30, 1000)),
        ("PackedTransport", 0),
        pytest.param("DirectTransport", 0, marks=cpu_only),
    ],
)
def test_transports(ranks, kind, small_bytes, dtype):
    ranks(3).run(transfer, kind, dtype, small_bytes)


@pytest.mark.parametrize(("ranks_", "before"), [(1, 1), (8, 1 / 4), (1024, 1 / 32)])
def test_fp16_is_scaled_half_before_the_sum(ranks_, before):
    assert transport.Scales.split(1 / ranks_, torch.float16) == (before, 1 / ranks_ / before)
    assert transport.Scales.split(1 / ranks_, torch.bfloat16) == (1, 1 / ranks_)


def scale_in_one_pass(dtype):
    group, chance = dist.group.WORLD, torch.manual_seed(0)
    gradients = torch.randn(2, 2, 37, generator=chance).to(dtype)
    gradients[0, :, 0], out = torch.inf, torch.empty(37, dtype=dtype)
    own, scales = [gradients[group.rank()]], transport.Scales.split(1 / 2, dtype)
    transport.DirectTransport(group).reduce(own, out, scales)(contextlib.nullcontext())
    assert torch.equal(out, (gradients[0] + gradients[1])[group.rank()] / 2)


@cpu_only
def test_scaling_the_terms_gives_the_bits_of_the_scaled_sum(ranks):
    for dtype in (torch.float32, torch.bfloat16, torch.float64):
        ranks(2).run(scale_in_one_pass, dtype)


def count_sent():
    class Counting:
        sent = 0

        def __getattr__(self, name):
            return getattr(dist.group.WORLD, name)

        def send(self, tensors, *args):
            self.sent += tensors[0].nbytes
            return dist.group.WORLD.send(tensors, *args)

    group = Counting()
    transport.DirectTransport(group).reduce([torch.ones(30)], torch.empty(10), transport.Scales())(
        contextlib.nullcontext()
    )
    return group.sent


@cpu_only
def test_gloo_reduce_scatter_sends_the_minimum(ranks):
    assert ranks(3).run(count_sent) == [2 * 10 * 4] * 3


def test_the_host_cannot_run_ahead_without_bound():
    queues, gate, finished = streams.CpuStreams(), threading.Event(), []

    def submit_too_many():
        for _ in range(streams.MAX_JOBS_IN_FLIGHT + 1):
            queues.submit("gather", lambda turn: gate.wait(20))
        finished.append(gate.is_set())

    host = threading.Thread(target=submit_too_many)
    host.start()
    host.join(0.2)
    gate.set()
    host.join(20)
    assert finished == [True]


def explain_early():
    with pytest.raises(RuntimeError, match="Run one forward and backward"):
        fsdpc.explain(Pair(models.mlp, kernels=None).model)


def test_explain_before_the_first_step(ranks):
    ranks(1).run(explain_early)
