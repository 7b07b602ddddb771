"""Jammed microbatches give what the written order gives, and the script cannot tell."""

import contextlib
import copy
import gc
import itertools
import random
import re
import statistics
import weakref
from unittest import mock

import numpy
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint
from transformers import BatchEncoding

import fsdpc
from fsdpc.runtime import compat
from fsdpc.runtime.model.interceptor import model_state_for
from fsdpc.runtime.model.loop.balance import deal
from fsdpc.runtime.model.loop.snapshots import SharedState
from tests.parity.test_products import deferring
from tests.support import models, parallel
from tests.support.jamming import always_jam, slow_link
from tests.support.oracle import Pair, shard, traffic
from tests.support.ranks import DEVICE

COUNT = 4


class Loop:
    """Trains with `forward_backward`, beside an oracle that runs each rank's loop as written."""

    def __init__(self, build, loss=None, balance=False, **options):
        self.pair = pair = Pair(build, **options)
        self.loss = loss or pair.loss
        self.step = fsdpc.forward_backward(pair.model, self.loss, balance=balance)
        self.copies = [copy.deepcopy(pair.oracle) for _ in range(pair.size)]  # for their buffers

    def train(self, steps=4, counts=(COUNT,) * 4):
        pair = self.pair
        for _ in range(steps):
            seeds = [[pair.seed(r) + 10 * i for i in range(counts[r])] for r in range(pair.size)]
            torch.manual_seed(pair.steps)
            with traffic() as self.seen:
                found = self.step(seeds[pair.rank])
            drawn, expected, total = torch.get_rng_state(), 0, sum(map(len, seeds))
            for rank, twin in enumerate(self.copies):
                twin.load_state_dict(dict(pair.oracle.named_parameters()), strict=False)
                torch.manual_seed(pair.steps)
                for seed in seeds[rank]:
                    (loss := self.loss(twin, seed) / total).backward()
                    expected += loss.item()
                assert rank != pair.rank or torch.equal(drawn, torch.get_rng_state())
                for own, summed in zip(twin.parameters(), pair.oracle.parameters(), strict=True):
                    if own.grad is not None:
                        summed.grad = own.grad + (0 if summed.grad is None else summed.grad)
                twin.zero_grad()
            assert found.item() == pytest.approx(expected, rel=1e-4)
            pair.step()
        pair.check()
        buffers = (each.buffers() for each in (pair.model, self.copies[pair.rank]))
        torch.testing.assert_close(*map(list, buffers))
        return self

    @property
    def wire(self):
        return self.seen.wire(self.pair.model_state)

    @property
    def text(self):
        return str(fsdpc.explain(self.pair.model))


def square_loss(model, seed):
    return model(models.rows(seed, 2, 64)).square().mean() / 10


def deep(block=models.Block, net=models.Net):
    return lambda: (net(block, 8, 64, 400), square_loss)


def jam_llama(kind):
    def build():
        model, _ = models.llama(6, hidden_size=128, intermediate_size=512)
        if kind == "checkpointing":
            model.gradient_checkpointing_enable()
        if kind == "reentrant":
            model.gradient_checkpointing_enable({"use_reentrant": True})
        if kind == "frozen":
            for name, param in model.named_parameters():
                param.requires_grad_("q_proj" in name)
        return model, ragged

    def ragged(model, seed):
        ids = models.tokens(seed, 1, 4 + seed // 10 % 4 * (kind == "ragged"))
        return model(input_ids=ids, labels=ids, output_hidden_states=kind == "ragged").loss

    options = {}
    if kind == "hsdp":
        options["mesh"] = init_device_mesh(DEVICE, (2, 2), mesh_dim_names=("replicate", "shard"))
    if kind == "offload":
        options["offload_policy"] = fsdpc.CPUOffloadPolicy(pin_memory=False)
    with slow_link(room={"frozen": 0.3, "hsdp": 0.9}.get(kind, 0.5)):
        loop = Loop(build, **options).train(5)
    assert "groups of 4" in loop.text and "backward alone" not in loop.text, loop.text
    assert not loop.seen.requests and loop.wire < 3.05 + (kind == "hsdp")


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    "kind", ["plain", "checkpointing", "reentrant", "frozen", "ragged", "offload", "hsdp"]
)
def test_a_llama_is_gathered_twice_and_reduced_once(ranks, kind):
    ranks(4 if kind == "hsdp" else 2).run(jam_llama, kind)


@pytest.mark.sampled(1)
@pytest.mark.parametrize("kind", ["plain", "offload"])
def test_on_the_simulator(ranks, kind):
    ranks(2, "sim").run(jam_llama, kind)


def jam_deferred():
    with always_jam(), deferring() as taken:
        loop = Loop(lambda: models.llama(2, tie_word_embeddings=False)).train()
    assert "groups of 4" in loop.text and "deferred" in loop.text.partition("Off in")[0]
    assert "model.layers.0." in taken[-1] and not loop.seen.requests


@pytest.mark.sampled(1)
@pytest.mark.parametrize("platform", ["cpu", "sim"])
def test_with_deferred_products(ranks, platform):
    ranks(2, platform).run(jam_deferred)


def jam_split(split):
    mesh = parallel.mesh_of(dp=2, **{"ep" if split is parallel.split_experts else "tp": 2})
    torch.manual_seed(0)
    model = parallel.Stack(parallel.Experts if "ep" in mesh.mesh_dim_names else parallel.Mlp)
    oracle, own = copy.deepcopy(model.to(DEVICE)), mesh.get_local_rank("dp")
    split(model, mesh[mesh.mesh_dim_names[1]])
    if "ep" in mesh.mesh_dim_names:
        sharded, own, count = shard(model, None), dist.get_rank(), 4
    else:
        sharded, count = shard(model, mesh=mesh["dp"]), 2
    step = fsdpc.forward_backward(sharded, parallel.stack_loss)
    optimizers = [torch.optim.SGD(each.parameters(), 0.1) for each in (sharded, oracle)]
    for number in range(4):
        with always_jam():
            step([100 * number + 10 * index + own for index in range(3)])
        for index, rank in itertools.product(range(3), range(count)):
            (parallel.stack_loss(oracle, 100 * number + 10 * index + rank) / 3 / count).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    parallel.assert_same_weights(model, oracle)
    assert "groups of 3" in (text := str(fsdpc.explain(sharded))), text


@pytest.mark.sampled(1)
@pytest.mark.parametrize(
    "split", [parallel.split_mlps, parallel.split_sequences, parallel.split_experts]
)
def test_with_tensor_and_expert_parallelism(ranks, split):
    ranks(4).run(jam_split, split)


def change_counts(most):
    with slow_link(most):
        loop = Loop(deep()).train(counts=(6, 6))
        plans = len(loop.pair.model_state.scheduler.latest.plans)
        assert f"groups of {min(most, 6)}" in loop.text
        for counts in [(5, 5), (6, 2), (0, 5), (4, 6)]:
            assert not loop.train(1, counts).seen.requests
    assert len(loop.pair.model_state.scheduler.latest.plans) <= plans


@pytest.mark.sampled(1)
@pytest.mark.parametrize("most", [16, 3, 2])
def test_short_groups_and_unequal_counts(ranks, most):
    ranks(2).run(change_counts, most)


SHARED = {}


class Stateful(models.Block):
    """Passes values to later layers, in the way that `how` names."""

    how, early = "", True

    def __init__(self, width, hidden):
        super().__init__(width, hidden)
        self.register_buffer("scale", torch.ones(width))
        self.box = []

    def forward(self, x):
        how = self.how if self.early or x[0, 0] > 0 else ""
        if how == "global":
            x, SHARED["value"] = x + 0.1 * SHARED.get("value", 0), x.detach()
        elif how == "attribute":
            self.extra = x.square().mean()
        elif how == "buffer":
            self.scale.mul_(0.9).add_(x.detach().mean(0), alpha=0.1)
            x = x * self.scale
        elif how == "data":
            self.scale.data.mul_(0.9)
            x = x * self.scale
        elif how == "dropout":
            x = nn.functional.dropout(x, 0.3)
        elif how == "list":
            x = x + 0.1 * sum(self.box)
            self.box[:] = [x.detach().mean()]
        return super().forward(x)


def stateful_loss(model, seed):
    SHARED.clear()
    for block in model.blocks:
        block.extra = 0
    return square_loss(model, seed) + sum(each.extra for each in model.blocks)


def share_state(how, kernels):
    with slow_link(), mock.patch.object(Stateful, "how", how):
        loss = stateful_loss if how in ("global", "attribute") else None
        loop = Loop(deep(Stateful), loss, kernels=kernels).train()
    assert "backward alone" in loop.text and not loop.seen.requests
    assert loop.wire < COUNT + 2.1


WAYS = ["global", "attribute", "buffer", "data", "dropout", "list"]


@pytest.mark.sampled(3)
@pytest.mark.parametrize("kernels", [None, "eager"])
@pytest.mark.parametrize("how", WAYS)
def test_forwards_that_share_state_run_whole(ranks, how, kernels):
    ranks(2).run(share_state, how, kernels)


def share_state_late(how, early):
    def loss(model, seed):
        if Stateful.how == "global":
            SHARED.pop("value", None)
        return square_loss(model, seed) + (how == "attribute") * sum(
            vars(each).pop("extra", 0) for each in model.blocks
        )

    with slow_link():
        loop = Loop(deep(Stateful), loss, kernels=None).train()
        assert "groups of 4" in loop.text and "backward alone" not in loop.text
        with mock.patch.multiple(Stateful, how=how, early=early):
            assert "backward alone" in loop.train(1).train(2).text


@pytest.mark.sampled(3)
@pytest.mark.parametrize("early", [True, False])
@pytest.mark.parametrize("how", WAYS)
def test_a_wrong_guess_costs_no_wrong_step(ranks, how, early):
    ranks(2, "cpu").run(share_state_late, how, early)


class Grows(models.Net):
    """Its table grows with the longest input, as a rotary cache does."""

    table = torch.arange(2.0, device=DEVICE)

    def forward(self, x):
        for at, block in enumerate(self.blocks):
            if at == self.where and len(x) > len(self.table):
                self.table = torch.arange(float(len(x)), device=DEVICE)
            x = block(x)
        return self.head(x + 0.01 * self.table[: len(x), None])


def leave_on_one_rank(member, where, most):
    longer, log = set(), []

    def loss(model, seed):
        value = model(models.rows(seed, 2 + (seed in longer), 64)).square().mean() / 10
        if model_state_for(model):
            dist.all_reduce(total := torch.tensor(seed % 100, device=DEVICE))
            log.append(total.item())
        return value

    with slow_link(most), mock.patch.object(Grows, "where", where, create=True):
        loop = Loop(deep(net=Grows), loss, kernels=None).train()
        assert not loop.seen.requests and "backward alone" not in loop.text
        longer.add(loop.pair.seed(1) + 10 * member)
        loop.train(1).train(1)
    assert log == [20 * index + 1 for index in range(COUNT)] * 6


@pytest.mark.sampled(2)
@pytest.mark.parametrize("platform", ["cpu", "sim"])
@pytest.mark.parametrize(
    ("member", "where", "most"), [(0, 3, 16), (1, 0, 16), (3, 7, 16), (1, 2, 2), (2, 2, 3)]
)
def test_one_rank_may_leave_the_order_though_the_loss_has_collectives(
    ranks, platform, member, where, most
):
    ranks(2, platform).run(leave_on_one_rank, member, where, most)


class TwoHeads(models.Net):
    def __init__(self, *args):
        super().__init__(*args)
        self.other = nn.Linear(64, 3)

    def forward(self, x, is_other):
        for block in self.blocks:
            x = block(x)
        return self.other(x) if is_other else self.head(x)


def choose_heads(talks):
    log = []

    def loss(model, seed):
        output = model(models.rows(seed, 2, 64), (seed // 10 * (seed > 300) + seed) % 2)
        if model_state_for(model):
            own = torch.tensor(seed // 10 % 10, device=DEVICE)
            log.append((own.item(), talks and dist.all_reduce(own) or own.item()))
        return output.square().mean() / 10

    with always_jam():
        loop = Loop(deep(net=TwoHeads), loss, kernels=None).train(6)
    assert "groups of 4" in loop.text and "backward alone" not in loop.text
    assert log == [(index, (1 + talks) * index) for index in range(COUNT)] * 6
    assert not loop.seen.requests


@pytest.mark.parametrize("talks", [False, True])
def test_a_microbatch_that_skips_the_last_layer_runs_its_loss_in_turn(ranks, talks):
    ranks(2).run(choose_heads, talks)


class EndsEarly(models.Net):
    def __init__(self, *args):
        super().__init__(*args)
        self.norm = nn.BatchNorm1d(64, affine=False)
        with torch.inference_mode():  # as a cache that an evaluation has rebuilt
            self.cache = torch.ones(2, device=DEVICE)

    def forward(self, x, is_short=False):
        if not is_short:
            return super().forward(x)
        return nn.functional.dropout(self.norm(self.blocks[0](x)))


def ends_early_late(model, seed):
    return model(models.rows(seed, 2, 64), seed // 10 == 31).square().mean() / 10


def with_a_penalty(model, seed):
    output = model(x := models.rows(seed, 2, 64).requires_grad_())
    [slope] = torch.autograd.grad(output.sum(), x, create_graph=True)
    if model_state_for(model):
        dist.all_reduce(torch.ones(1, device=DEVICE))
    return (output.square().mean() + slope.square().mean()) / 100


def twice_on_one_rank(model, seed):
    return sum(square_loss(model, seed + 2 * each) for each in range(1 + seed % 2))


def end_in_other_ways(loss):
    with always_jam():
        loop = Loop(lambda: (EndsEarly(models.Block, 3, 64), None), loss, kernels=None).train(5)
    assert "groups of 4" in loop.text and not loop.seen.requests


@pytest.mark.parametrize("loss", [ends_early_late, with_a_penalty, twice_on_one_rank])
def test_the_models_return_need_not_be_the_last_of_a_forward(ranks, loss):
    ranks(2).run(end_in_other_ways, loss)


def end_early_on_a_gpu():
    def mark(state, tensor, real=SharedState._mark):
        """The simulator's tensors are on the CPU, where their values would be compared."""
        return real(state, tensor) if state.by_value else (compat.version(tensor), None)

    with mock.patch.object(SharedState, "_mark", mark):
        end_in_other_ways(ends_early_late)


def test_a_gpu_undoes_a_cancelled_forwards_write_that_moved_no_version(ranks):
    ranks(2, "sim").run(end_early_on_a_gpu)


def attend_both_ways(start):
    def loss(model, seed):
        ids, is_causal = models.tokens(seed), seed < start or seed // 10 % 2 == 0
        return model(input_ids=ids, labels=ids, **{} if is_causal else {"is_causal": False}).loss

    with always_jam():
        loop = Loop(lambda: (models.llama(2)[0], loss), kernels=None).train(5)
    assert "forward changes model.config.is_causal" in loop.text
    assert not hasattr(loop.pair.model.config, "is_causal")


@pytest.mark.parametrize("start", [0, 300], ids=["always", "late"])
def test_a_value_that_transformers_sets_on_the_config(ranks, start):
    ranks(2).run(attend_both_ways, start)


def edit_inputs_and_log():
    pair, history = Pair(deep(), kernels=None), {"loss": [0.0] * 990}

    def loss(model, batch):
        if batch["halves"]:
            batch["x"].mul_(0.5)
        value = model(batch["x"]).square().mean() / 10
        if pair.steps > 3 and model is pair.model:
            history["loss"].append(value.item())
        return value

    def batches(rank):
        rows = (models.rows(pair.seed(rank) + 10 * at, 2, 64) for at in range(COUNT))
        return [dict(x=x, halves=(pair.steps, at) == (3, 2)) for at, x in enumerate(rows)]

    with always_jam():
        for _ in range(8):
            fsdpc.forward_backward(pair.model, loss)(batches(pair.rank))
            for batch in (*batches(0), *batches(1)):
                (loss(pair.oracle, batch) / 2 / COUNT).backward()
            pair.step()
    pair.check()
    assert len(history["loss"]) == 1006 and "groups of 4" in str(fsdpc.explain(pair.model))


def test_a_write_to_an_input_and_a_long_log_are_harmless(ranks):
    ranks(2).run(edit_inputs_and_log)


class Recomputes(models.Net):
    def forward(self, x):
        self.shift = x.mean()
        for block in self.blocks:
            x = checkpoint(lambda x, block=block: block(x + self.shift), x, use_reentrant=False)
        return self.head(x)


def recompute_from_state():
    with slow_link():
        loop = Loop(deep(net=Recomputes), kernels=None).train()
    assert "backward alone layer by layer, in groups of 4: forward changes model.shift" in loop.text


def test_a_backward_sees_the_state_of_its_own_forward(ranks):
    ranks(2).run(recompute_from_state)


def log_draw_and_talk():
    log = []

    def loss(model, seed):
        output = model(models.rows(seed, 2, 64) + torch.randn(64).to(DEVICE))
        if model is loop.pair.model:
            dist.all_reduce(total := torch.tensor(seed, device=DEVICE))
            log.append(total.item())
        return output.square().mean()

    loop = None
    with slow_link():
        loop = Loop(deep(), loss, kernels=None)
        loop.train()
    assert "groups of 4" in loop.text and "backward alone" not in loop.text
    assert log == [200 * step + 20 * index + 1 for step in range(4) for index in range(COUNT)]


def test_draws_logs_and_collectives_keep_their_order(ranks):
    ranks(2).run(log_draw_and_talk)


def with_a_hook(model, seed):
    found = []
    with model.blocks[2].register_forward_hook(lambda *args: found.append(args[2])):
        return square_loss(model, seed) + found[0].square().mean()


def with_a_setting(model, seed):
    with sdpa_kernel(SDPBackend.MATH):
        loss = square_loss(model, seed)
        assert not torch.backends.cuda.flash_sdp_enabled()
    return loss


def with_a_collective(model, seed):
    if model_state_for(model):
        dist.all_reduce(torch.ones(1, device=DEVICE))
    return square_loss(model, seed)


ONES, SEEN = itertools.repeat(1), numpy.zeros(1)


def with_an_iterator(model, seed):
    return square_loss(model, seed * next(ONES))


def with_an_array(model, seed):
    SEEN[0] = seed % 7
    return square_loss(model, seed) * float(SEEN[0])


def with_saved_tensor_hooks(model, seed):
    with torch.autograd.graph.saved_tensors_hooks(lambda x: x.detach(), lambda x: x):
        return square_loss(model, seed)


def with_a_large_buffer(model, seed):
    LARGE.data.add_(1)
    return square_loss(model, seed)


LARGE = torch.zeros(1 << 16)
HABITS = {
    with_a_hook: "backward alone .* changes model.blocks.2.hooks",
    with_a_setting: "backward alone .* changes torch's .* attention",
    with_a_collective: "backward alone .* collectives of its own",
    with_an_iterator: "backward alone .* may advance ONES",
    with_an_array: "backward alone .* changes SEEN",
    with_saved_tensor_hooks: "jammed microbatches .* keeps the tensors that forward saves",
    with_a_large_buffer: "jammed microbatches .* changes LARGE",
}


def follow_habit(loss):
    with always_jam():
        loop = Loop(deep(), loss, kernels=None).train()
    assert re.search(HABITS[loss], loop.text), loop.text
    assert torch.backends.cuda.flash_sdp_enabled()


@pytest.mark.sampled(3)
@pytest.mark.parametrize("loss", HABITS)
def test_what_interleaved_forwards_would_spoil_is_found(ranks, loss):
    ranks(2).run(follow_habit, loss)


def keep_finding():
    with always_jam(), mock.patch.object(Stateful, "how", "data"):
        assert "backward alone" in Loop(deep(Stateful), kernels=None).train(22).text


@pytest.mark.sampled(0.3)
def test_a_gpu_does_not_forget_a_write_that_moves_no_version(ranks):
    ranks(2, "sim").run(keep_finding)


def write_late_in_backward():
    scale, is_due = torch.ones(()), False

    def late(module, *_):
        if is_due:
            scale.mul_(0.5)

    with slow_link():
        loop = Loop(deep(), lambda m, s: square_loss(m, s) * float(scale), kernels=None)
        loop.pair.model.blocks[3].register_full_backward_hook(late)
        loop.train()
        is_due = True
        with pytest.raises(RuntimeError, match="A backward changes scale"):
            loop.step(range(COUNT))


def test_a_late_write_in_backward_that_forward_reads_is_an_error(ranks):
    ranks(2, "cpu").run(write_late_in_backward)


def hook_backward_late():
    order = []

    def note(module, *_):
        order.append(module)

    with slow_link():
        loop = Loop(deep(), kernels=None).train()
        loop.pair.model.blocks[3].register_full_backward_hook(note)
        loop.train(1).train(1)
    assert len(order) == 2 * COUNT and "backward changes order" in loop.text


def test_a_backward_that_changes_state_ends_the_jamming(ranks):
    ranks(2).run(hook_backward_late)


def fail(where):
    def loss(model, seed):
        value = square_loss(model, seed)
        if seed in failing and where == "loss":
            raise KeyError(seed)
        if seed in failing:
            value.register_hook(lambda _: {}[seed])
        return value

    failing = ()
    with slow_link():
        loop = Loop(deep(), loss, kernels=None).train()
        failing = (11, 21)
        with pytest.raises((KeyError, RuntimeError), match="11"):
            loop.step([loop.pair.rank + 10 * index for index in range(COUNT)])
        failing = ()
        loop.pair.zero_grad()
        assert "groups of 4" in loop.train(2).text


@pytest.mark.parametrize("where", ["loss", "backward"])
def test_the_first_error_is_raised_and_the_next_step_is_right(ranks, where):
    ranks(2).run(fail, where)


def autocast_outside():
    seen = []

    def loss(model, seed):
        seen.append((output := model(models.rows(seed, 2, 64))).dtype)
        return output.float().square().mean()

    with slow_link(), torch.autocast(DEVICE, torch.bfloat16):
        model = shard(deep()()[0], kernels=None)
        for _ in range(4):
            fsdpc.forward_backward(model, loss)(range(COUNT))
    assert set(seen) == {torch.bfloat16} and "groups of 4" in str(fsdpc.explain(model))


def test_members_inherit_autocast(ranks):
    ranks(2).run(autocast_outside)


def loop_by_hand(idiom):
    pair = Pair(deep(), kernels=None)

    def body(model, seed):
        for index in range(8):
            is_last, context = index == 7 or model is pair.oracle, contextlib.nullcontext()
            if idiom == "no_sync" and not is_last:
                context = model.no_sync()
            elif idiom == "setter" and model is pair.model:
                model.set_requires_gradient_sync(is_last)
            elif idiom == "flag":
                model.require_backward_grad_sync = is_last
            with context:
                (pair.loss(model, seed + 10 * index) / 8).backward()

    with slow_link(room=None):
        pair.train(body, steps=4)
        with traffic() as seen:
            pair.train(body, steps=1)
    assert seen.wire(pair.model_state) == pytest.approx(2 if idiom else 9)
    assert fsdpc.explain(pair.model).wire_bytes == pytest.approx(seen.bytes, rel=0.01)
    assert "Forecast for 8 microbatches" in str(fsdpc.explain(pair.model))


@pytest.mark.sampled(2)
@pytest.mark.parametrize("idiom", ["", "no_sync", "setter", "flag"])
def test_a_loop_by_hand_keeps_the_weights_until_they_change(ranks, idiom):
    ranks(2).run(loop_by_hand, idiom)


def test_dealing_evens_out_lognormal_lengths():
    ratios = []
    for chance in map(random.Random, range(20)):
        sizes = {rank: [chance.lognormvariate(0, 0.7) for _ in range(8)] for rank in range(8)}
        hands = deal(sizes)
        assert sorted(p for hand in hands.values() for p in hand) == [
            (rank, at) for rank in range(8) for at in range(8)
        ]
        work = [sum(sizes[rank][at] for rank, at in hand) for hand in hands.values()]
        assert set(map(len, hands.values())) == {8}
        ordered = sorted(size for each in sizes.values() for size in each)
        least = max(statistics.fmean(work), ordered[-1] + sum(ordered[:7]))
        assert max(work) < 1.02 * least
        ratios.append(max(work) / statistics.fmean(work))
    assert statistics.fmean(ratios) < 1.05


def balanced():
    pair, work = Pair(models.mlp, kernels=None), []

    def batches(rank):
        lengths = [3, 2, 4] if rank else [20, 30, 25]
        fields = ({"x": models.rows(n, n), "name": "a", "scale": [n % 3 + 1]} for n in lengths)
        return list(map(BatchEncoding, fields))

    def loss(model, batch):
        work.append(len(batch["x"]))
        return model(batch.x).square().mean() * batch["scale"][0]

    step = fsdpc.forward_backward(pair.model, loss, balance=True)
    step(batches(pair.rank), weights=lambda batch: len(batch["x"]))
    own, everything = sum(work), [each for rank in range(2) for each in batches(rank)]
    (sum(loss(pair.oracle, each) * len(each["x"]) for each in everything) / 84).backward()
    pair.step()
    pair.check()
    with pytest.raises(ValueError, match="a microbatch holds a range"):
        step([range(3)] if pair.rank else batches(0))
    return own


def test_balance_keeps_the_gradient(ranks):
    assert sorted(ranks(2).run(balanced)) == [37, 47]


def profiled():
    with slow_link():
        loop = Loop(deep(), kernels=None).train()
        with torch.profiler.profile() as profile:
            loop.step(range(COUNT))
    assert "groups of 4" in loop.text
    return sum(event.name == "aten::tanh" for event in profile.events())


def test_torchs_profiler_sees_every_member(ranks):
    assert ranks(2, "cpu").run(profiled) == [8 * COUNT] * 2


def drop_model(profiles):
    with slow_link(), torch.profiler.profile() if profiles else contextlib.nullcontext():
        state = weakref.ref(Loop(deep()).train().pair.model_state)
    gc.collect()
    return state() is None


@pytest.mark.parametrize("profiles", [False, True])
def test_the_threads_keep_no_model_alive(ranks, profiles):
    assert ranks(2, "cpu").run(drop_model, profiles) == [True, True]
