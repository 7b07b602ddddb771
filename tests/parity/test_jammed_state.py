"""Microbatches that share state are interleaved only as far as the script cannot tell."""

import itertools
import re
from unittest import mock

import numpy
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import fsdpc
from fsdpc.runtime import compat
from fsdpc.runtime.model.interceptor import model_state_for
from fsdpc.runtime.model.loop.snapshots import SharedState
from tests.support import models
from tests.support.jamming import always_jam, slow_link
from tests.support.loops import COUNT, Loop, deep, square_loss
from tests.support.oracle import Pair
from tests.support.ranks import DEVICE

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


@pytest.mark.sampled(2)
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


@pytest.mark.sampled(2)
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


@pytest.mark.sampled(1)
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


@pytest.mark.sampled(1)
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


def freezes_for_one_pass(model, seed):
    model.head.requires_grad_(False)
    first = square_loss(model, seed)
    model.head.requires_grad_(True)
    return first + square_loss(model, seed + 5)


def freezes_every_other(model, seed):
    model.head.requires_grad_(seed // 10 % 2 == 1)
    return square_loss(model, seed)


def toggle_requires_grad(loss):
    with always_jam():
        loop = Loop(deep(), loss, kernels=None).train()
    assert re.search("backward alone .* requires_grad", loop.text), loop.text


@pytest.mark.parametrize("loss", [freezes_for_one_pass, freezes_every_other])
def test_each_microbatch_keeps_its_own_frozen_weights(ranks, loss):
    ranks(2).run(toggle_requires_grad, loss)
