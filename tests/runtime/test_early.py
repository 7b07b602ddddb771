"""Gathers that run during `optimizer.step()` change nothing that a script can see."""

import contextlib
import functools
import gc
import re
import tempfile
import weakref
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh

import fsdpc
from fsdpc import MixedPrecisionPolicy
from fsdpc.passes.ir.costs import Costs
from fsdpc.passes.ir.dialect import BackwardOp
from fsdpc.runtime.comm import ballots
from fsdpc.runtime.params.collectives import Gather
from tests.api.test_accumulation import accumulate, loss_of
from tests.integrations import jobs
from tests.runtime.test_out_of_step import out_of_step
from tests.runtime.test_resident import by_hand, evaluate, held
from tests.support import models, sim
from tests.support.oracle import Pair, sgd, shard, traffic, whole
from tests.support.ranks import DEVICE, PLATFORM

EARLY = 4  # weights


def hidden_by_optimizer(step):
    changes = dict(gather_latency=1.0, gather_seconds_per_byte=1e-9, lost_seconds_per_byte=0.0)
    replace(Costs.of(step), **changes, optimizer_seconds=100.0).store(step)


def first_weights(step):
    for op, _ in step.gathers()[:EARLY]:
        op.early = bool(step.find(BackwardOp)) and not op.retained


# Measured times would give another plan in each run.
PASSES = ["-bucket", "-gather-early", first_weights]
ADAMW = functools.partial(torch.optim.AdamW, lr=0.01, eps=1e-3, foreach=True)


def warm(optimizer=sgd, steps=3, tolerance=None, **options):
    pair = Pair(models.mlp, optimizer, **({"kernels": None, "passes": PASSES} | options))
    pair.train(steps=steps, **(tolerance or {}))
    assert held(pair) == EARLY
    return pair


def gathers_in(action):
    with traffic() as seen:
        action()
    assert not seen.requests
    return [name for names in seen.gathers for name in names]


def is_idle(streams):
    """Whether compute has waited for all that was sent. On the simulator a race would say so."""
    return all(getattr(each, "is_set", True) for each in streams.unfinished)


def train(case):
    options, tolerance, optimizer = {}, {}, ADAMW
    if case == "fully_shard":
        sharded = by_hand(lambda model: model.blocks)
        options["compile"] = lambda model, **options: shard(sharded(model), **options)
    elif case == "hsdp and bf16":
        options["mesh"] = init_device_mesh(DEVICE, (2, 2), mesh_dim_names=("replicate", "shard"))
        options["mp_policy"], optimizer = MixedPrecisionPolicy(torch.bfloat16), sgd
        tolerance = dict(atol=2e-2, rtol=2e-2)
    pair = warm(optimizer, tolerance=tolerance, **options)
    first = [weight.name for weight in pair.model_state.weights if weight.copy]
    for _ in range(2):
        in_forward = gathers_in(pair.backward)[: len(pair.model_state.weights) - EARLY]
        assert not held(pair) and not set(first) & set(in_forward)
        assert sorted(gathers_in(pair.step)) == sorted(first)
        assert is_idle(pair.model_state.peers.streams)
    pair.check(**tolerance)


@pytest.mark.sampled(1)
@pytest.mark.parametrize("case", ["compile", "fully_shard"])
def test_the_first_gathers_move_into_the_step(ranks, case):
    ranks(2).run(train, case)


def train_with_the_real_pass(case):
    def compile(model, **options):
        if case == "fully_shard":
            for module in (*model.model.layers, model):
                fsdpc.fully_shard(module, reshard_after_forward=True)
        return shard(model, **options)

    passes = [("bucket", hidden_by_optimizer)]
    pair = Pair(models.llama, ADAMW, compile, kernels=None, passes=passes)  # with tied weights
    pair.train(steps=4)
    assert "gather early" in str(fsdpc.explain(pair.model))
    for _ in range(2):  # the check's to_local() has the copies compared by value once
        in_forward, in_step = gathers_in(pair.backward), gathers_in(pair.step)
    assert in_step and in_step[0] not in in_forward[:1]
    pair.check()


@pytest.mark.parametrize(
    ("platform", "case"), [(PLATFORM, "compile"), (PLATFORM, "fully_shard"), ("sim", "compile")]
)
def test_the_pass_itself_chooses_gathers_that_train_right(ranks, platform, case):
    ranks(2, platform).run(train_with_the_real_pass, case)


def explain_what_is_off():
    pair = Pair(lambda: (models.Net(hidden=4000), models.square_loss), torch.optim.Adafactor)
    for _ in range(3):
        pair.backward(), pair.step()
    text = str(fsdpc.explain(pair.model))
    assert re.search("early gathers +Adafactor cannot be stepped bucket by bucket", text)
    text = str(fsdpc.explain(Pair(models.mlp, kernels=None).train().model))
    assert re.search("early gathers +the trainable weights are under 1 MiB", text)
    assert re.search("deferred products +no weight's gradient .* compiled", text)


def test_explain_says_why_a_feature_is_off(ranks):
    ranks(2).run(explain_what_is_off)


def train_steadily():
    pair = warm(steps=sim.WARM_UP + 1)
    pair.backward(), pair.step()  # the check's to_local() has the copies compared by value once
    for _ in range(2):
        with sim.steady_step():
            pair.backward()
            pair.step()
        with torch.no_grad():
            for model in (pair.model, pair.oracle):
                model.blocks[0].up.weight.mul_(0.9)
    pair.train(steps=2)


def test_on_the_simulator(ranks):
    ranks(2, "sim").run(train_steadily)
    ranks(4, "sim").run(train, "hsdp and bf16")


def clipped_and_scaled(passes, fused):
    torch.manual_seed(0)
    model, sent = shard(models.Net(), kernels=None, passes=passes), []
    biases, others = ([p for p in model.parameters() if p.dim() == dim] for dim in (1, 2))
    optimizers = [sgd(biases), torch.optim.AdamW(others, lr=0.01, fused=fused)]
    scaler = torch.amp.GradScaler(DEVICE, init_scale=8)
    for step in range(6):
        overflow = float("inf") if step == 3 and dist.get_rank() else 1
        scaler.scale(models.square_loss(model, step + dist.get_rank()) * overflow).backward()
        for optimizer in optimizers:
            scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        sent.append([len(gathers_in(lambda o=each: scaler.step(o))) for each in optimizers])
        scaler.update(), model.zero_grad()
    return [whole(param).tolist() for param in model.parameters()], sent


def test_two_optimizers_with_clipping_and_a_scaler_give_the_same_bits(ranks):
    for fused in (False, True):
        (found, sent), _ = ranks(2).run(clipped_and_scaled, PASSES, fused)
        (expected, unsent), _ = ranks(2).run(clipped_and_scaled, PASSES[:-1], fused)
        assert found == expected and unsent == [[0, 0]] * 6
        assert sent == [[0, 0], [0, EARLY], [0, EARLY], [0, 0], [0, EARLY], [0, EARLY]]


def in_microbatches():
    pair = Pair(models.mlp, kernels=None, passes=[("bucket", hidden_by_optimizer)])
    step = fsdpc.forward_backward(pair.model, loss_of)
    for _ in range(4):
        accumulate(pair, step, (3, 2))
    assert held(pair) and pair.model_state.scheduler.unused_early_steps == 1
    assert "gather early" in str(fsdpc.explain(pair.model))

    def by_hand(model, seed):
        with model.no_sync() if model is pair.model else contextlib.nullcontext():
            pair.loss(model, seed).backward()
        pair.loss(model, seed + 10).backward()

    pair.train(by_hand, steps=5)
    with traffic() as seen:  # the weights stay from call to call, which gains more
        pair.train(by_hand, steps=1)
    assert seen.wire(pair.model_state) == 2


def test_accumulation(ranks):
    ranks(2).run(in_microbatches)


def test_under_trainer(ranks, tmp_path):
    options = jobs.EAGER | {"passes": [("bucket", hidden_by_optimizer)]}
    [alone] = ranks(1).run(jobs.train, jobs.plain, tmp_path / "alone", None)
    (found, sent), _ = ranks(2).run(trainer_with_early_gathers, tmp_path / "a", options)
    jobs.assert_same(found["weights"], alone["weights"])
    assert sent >= 4


def trainer_with_early_gathers(folder, options):
    cast, carried = ballots.Ballots.cast, []

    def noted(self, vote):
        ballot = cast(self, vote)
        carried.append(bool(vote and ballot and ballot.is_carried()))
        return ballot

    with mock.patch.object(ballots.Ballots, "cast", noted):
        return jobs.train(jobs.plain, folder, options), sum(carried)


def measured():
    """The optimizer's time is real here, so only its presence is checked."""
    seen = []
    passes = [lambda step: seen.append(Costs.of(step).optimizer_seconds)]
    for optimizer, hides in ((ADAMW, True), (torch.optim.Adafactor, False)):
        model = shard(models.Net(hidden=4000), kernels=None, passes=passes)
        stepper = optimizer(model.parameters())
        for step in range(3):
            models.square_loss(model, step).backward()
            stepper.step()
        assert (seen[-1] > 0) == hides
        seen.clear()


def test_a_plan_has_the_time_of_an_optimizer_that_can_hide_gathers(ranks):
    ranks(2).run(measured)


def between_steps():
    pair = warm(functools.partial(torch.optim.SGD, lr=0.02))
    param, expected = pair.model.blocks[0].up.weight, pair.oracle.blocks[0].up.weight

    def clamp():
        param.data.clamp_(-0.1, 0.1), expected.data.clamp_(-0.1, 0.1)

    def on_one_rank(shard):  # row 0 is on the first rank
        expected.data[0] += 0.125
        if pair.rank == 0:
            shard()[0] += 0.125

    def swap():
        for model in (pair.model, pair.oracle):
            model.saved = [each.data for each in model.parameters()]
            for each in model.parameters():
                each.data = each.data * 0.5
        evaluate(pair)
        for model in (pair.model, pair.oracle):
            for each, saved in zip(model.parameters(), model.saved, strict=True):
                each.data.copy_(saved)

    def load():
        for model in (pair.model, pair.oracle):
            model.load_state_dict({k: v * 0.9 for k, v in model.state_dict().items()})

    def save():
        with tempfile.TemporaryDirectory() as folder:
            dist.broadcast_object_list(shared := [folder])
            dcp.save(pair.model.state_dict(), checkpoint_id=shared[0])

    def step_again():
        for each in (*pair.model.parameters(), *pair.oracle.parameters()):
            each.grad = torch.ones_like(each)
        pair.step()

    def cast():
        pair.model.bfloat16().float(), pair.oracle.bfloat16().float()

    for action in (
        *(clamp, swap, load, save, step_again, cast, lambda: evaluate(pair)),
        lambda: on_one_rank(param.to_local),
        lambda: on_one_rank(lambda: param.to_local().data),
        lambda: on_one_rank(lambda: param._local_tensor),
        lambda: on_one_rank(lambda: param.data._local_tensor),
        lambda: on_one_rank(lambda: param._local_tensor.data),
    ):
        assert held(pair) == EARLY, action
        with torch.no_grad():
            action()
        pair.train(steps=1).train(steps=1)
    for take in (lambda: param.to_local().data, lambda: param._local_tensor):
        lent = take()  # the script keeps it
        for _ in range(3):
            pair.backward(), pair.step()  # with no check, which would take the shards again
            on_one_rank(lambda lent=lent: lent.data)
        pair.train(steps=3, planned=False)
    del lent, take

    sent = [load() or pair.backward() or len(gathers_in(pair.step)) for _ in range(7)]
    assert sent == [EARLY, 0, EARLY, 0, 0, 0, EARLY]  # no call takes them
    for each in pair.model.parameters() if pair.rank else ():
        each.detach().to_local().mul_(1)  # it then has no copy
    pair.train(steps=2)


def test_what_a_script_does_between_steps(ranks):
    ranks(2).run(between_steps)


def delete_the_model():
    pair = warm()
    weight = pair.model_state.weights[0]
    copy = weakref.ref(weight.copy.tensor)
    del pair, weight
    gc.collect()
    assert copy() is None


def step_apart():
    pair = warm()
    for waits in (False, True):
        with mock.patch.object(ballots, "OPEN_SECONDS", 0.2):
            pair.backward()
            if pair.rank == 0:
                assert not gathers_in(pair.optimizer.step)
            if waits:  # an agreement in the step would wait for a rank that waits here
                dist.barrier()
        with out_of_step(pair, "rank 0 took 1 step.*rank 1 took 0"):
            pair.loss(pair.model, 0)
        pair.train(steps=2)
        assert held(pair) == EARLY

    pair.backward()
    with torch.inference_mode(pair.rank == 1):  # so this rank alone can gather nothing
        pair.optimizer.step()
    assert not held(pair)


def fail_in_the_step():
    pair = warm()
    start, failures = Gather.prepare_and_submit, [torch.OutOfMemoryError("no room")] * pair.rank

    def short_of_memory(gather):
        if failures:
            raise failures.pop()
        start(gather)

    pair.backward()
    with mock.patch.object(Gather, "prepare_and_submit", short_of_memory):
        pair.step()
    assert held(pair) == EARLY and not failures
    pair.backward()
    if pair.rank:
        pair.optimizer.param_groups[0]["lr"] = "high"
    with pytest.raises(TypeError) if pair.rank else contextlib.nullcontext():
        pair.optimizer.step()
    dist.barrier()
    pair.optimizer.param_groups[0]["lr"] = 0.1
    with out_of_step(pair):
        pair.loss(pair.model, 0)


@pytest.mark.parametrize("script", [delete_the_model, step_apart, fail_in_the_step])
def test_nothing_hangs_or_leaks(ranks, script):
    ranks(2).run(script, timeout=60)
