"""What people do with autograd and with weights, beyond `loss.backward()`."""

import functools

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import fsdpc
from fsdpc import CPUOffloadPolicy
from tests.support import models
from tests.support.oracle import Pair, sgd, shard, traffic, whole
from tests.support.ranks import DEVICE

both_paths = pytest.mark.parametrize("kernels", [None, "eager"])


class Dropping(models.Block):
    def forward(self, x):
        return x + self.down(nn.functional.dropout(torch.tanh(self.up(x)), 0.3))


def selective():
    return create_selective_checkpoint_contexts([torch.ops.aten.addmm.default])


CHECKPOINTS = {
    "plain": functools.partial(checkpoint, use_reentrant=False),
    "reentrant": functools.partial(checkpoint, use_reentrant=True),
    "selective": functools.partial(checkpoint, use_reentrant=False, context_fn=selective),
}


class Around(models.Net):
    def forward(self, x):
        x = x.requires_grad_()
        for block in self.blocks:
            x = CHECKPOINTS[self.style](block, x)
        return self.head(x)


class Inside(Dropping):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


def checkpointed(style, kernels):
    def build():
        if style in CHECKPOINTS:
            model = Around(Dropping)
            model.style = style
        elif style == "wrapper":
            model = models.Net(lambda *sizes: checkpoint_wrapper(Dropping(*sizes)))
        else:
            model = models.Net(Inside)
        return model, models.square_loss

    def body(model, seed):
        torch.manual_seed(seed)
        models.square_loss(model, seed).backward()

    pair = Pair(build, kernels=kernels, memory_budget="min").train(body, atol=1e-4)
    with traffic() as seen:
        pair.train(body, steps=1, atol=1e-4)
    assert not seen.requests and seen.wire(pair.model_state) <= 3


@pytest.mark.sampled(4)
@both_paths
@pytest.mark.parametrize("style", [*CHECKPOINTS, "wrapper", "inside"])
def test_checkpointing_costs_no_extra_gather(ranks, style, kernels):
    ranks(2).run(checkpointed, style, kernels)


def hugging_face_checkpointing():
    activations = []
    for enabled in (False, True):
        pair = Pair(lambda: models.llama(6), kernels="eager")
        if enabled:
            pair.model.gradient_checkpointing_enable()
        pair.train()
        plan_cache = pair.model_state.scheduler.latest
        activations.append(
            next(site.live for site in plan_cache.trace.sites if site.kind == "loss")
        )
        assert all(
            site.regions
            for site in plan_cache.trace.sites
            if site.kind == "forward" and "layers" in site.label
        )
    assert activations[1] < 0.6 * activations[0]  # most of what is left is RNG state


@pytest.mark.sampled(0.2)
def test_hugging_face_checkpointing_is_compiled_and_forecast(ranks):
    ranks(2).run(hugging_face_checkpointing)


def use_weight(name, model, seed):
    x, weight = models.rows(seed), model.head.weight
    extra = {
        "linear": lambda: nn.functional.linear(x, weight).square().mean(),
        "transposed": lambda: (x @ weight.T.contiguous()).square().mean(),
        "penalty": lambda: 0.1 * sum(p.square().sum() for p in model.parameters()),
        "one rank": lambda: (x @ weight.t()).mean() if seed % 100 else 0,
        "submodule": lambda: model.blocks[1].up(x).mean() + model.head(x).mean(),
    }[name]
    (model(x).square().mean() + extra()).backward()


def train_using(name):
    body = functools.partial(use_weight, name)
    Pair(models.mlp, kernels=None).train(body, steps=4, planned=False)


@pytest.mark.sampled(3)
@pytest.mark.parametrize("name", ["linear", "transposed", "penalty", "one rank", "submodule"])
def test_the_loss_uses_a_weight_itself(ranks, name):
    ranks(2).run(train_using, name)


class Reaching(models.Net):
    """Reads its children's weights, returns a view of one, and leaks a loss past the boundary."""

    class Table(nn.Module):
        def __init__(self):
            super().__init__()
            self.rows = nn.Parameter(torch.randn(20, 12))

        def forward(self, count):
            return self.rows[:count]

    class Leaky(models.Block):
        def forward(self, x):
            hidden = self.up(x)
            self.extra = (hidden @ self.down.weight.T).square().mean()
            return x + self.down(hidden.tanh())

    def __init__(self):
        super().__init__(self.Leaky)
        self.table, self.large = self.Table(), nn.Parameter(torch.randn(12, 40) / 9)

    def forward(self, x):
        x = x * self.table(len(x)) + self.blocks[2].down.bias
        x = x.to(self.head.weight.dtype) @ self.large @ self.large.T
        return super().forward(x) + sum(block.extra for block in self.blocks)


def train_reaching(kernels):
    pair = Pair(
        lambda: (Reaching(), models.square_loss),
        lambda p: torch.optim.SGD(p, 0.01),
        kernels=kernels,
    )
    pair.train(atol=1e-4)
    with traffic() as seen:
        pair.train(steps=1, atol=1e-4)
    assert not seen.requests


@both_paths
def test_weights_and_gradients_that_cross_boundaries(ranks, kernels):
    ranks(2).run(train_reaching, kernels)


def select_gradients():
    pair = Pair(models.mlp, kernels=None).train()
    model, oracle = pair.model, pair.oracle
    x = models.rows(pair.rank).requires_grad_()
    torch.testing.assert_close(*(torch.autograd.grad(m(x).sum(), x) for m in (model, oracle)))
    found = torch.autograd.grad(pair.loss(model, pair.rank), [model.head.weight])
    mean = sum(pair.loss(oracle, rank) for rank in range(2)) / 2
    torch.testing.assert_close(
        whole(found[0]), torch.autograd.grad(mean, oracle.head.weight)[0].cpu()
    )
    assert all(param.grad is None for param in model.parameters())
    pair.train(lambda m, s: pair.loss(m, s).backward(inputs=[m.blocks[1].up.weight]), planned=False)

    def penalty(m, seed):
        x = models.rows(seed).requires_grad_()
        out = m(x).square().mean()
        (out + torch.autograd.grad(out, x, create_graph=True)[0].square().sum()).backward()

    pair.train(penalty, steps=4, planned=False)
    with pytest.raises(RuntimeError, match="create_graph=True reached the sharded weights"):
        torch.autograd.grad(pair.loss(model, 0), model.head.weight, create_graph=True)
    pair.train()


def test_grad_changes_only_where_autograd_would_change_it(ranks):
    ranks(2).run(select_gradients)


def hooks():
    pair, seen = Pair(models.mlp, kernels=None), []
    for model in (pair.model, pair.oracle):
        model.head.weight.register_hook(lambda grad: grad * 2)
    pair.model.head.bias.register_post_accumulate_grad_hook(
        lambda p: seen.append(p.grad is not None)
    )
    pair.train()
    with pair.model.no_sync():
        pair.loss(pair.model, 0).backward()
    pair.optimizer.zero_grad()
    fsdpc.forward_backward(pair.model, pair.loss)([1, 2])
    assert seen == [True] * 4


def test_hooks_on_parameters(ranks):
    ranks(2).run(hooks)


def change_too_soon():
    pair = Pair(models.mlp, lambda params: torch.optim.SGD(params, 0.1, foreach=True), kernels=None)
    pair.train().backward()
    loss = pair.loss(pair.model, 0)
    pair.step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation: the parameter head"):
        loss.backward()
    out = pair.model.blocks[0](x := models.rows(0))
    x.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation: a saved tensor"):
        out.sum().backward()
    pair.optimizer.zero_grad()
    pair.train()
    snapshot = pair.model.head.weight.detach().double()
    x, earlier = models.rows(0).double(), whole(snapshot).to(DEVICE)
    pair.train(steps=1)
    torch.testing.assert_close(x @ snapshot.T, x @ earlier.T)  # never today's weight in its place
    assert not torch.allclose(earlier, pair.oracle.head.weight.double())
    for change in (lambda w: w.data.mul_(0.5), lambda w: w.detach().clamp_(0, 1)):
        model = models.Net()
        model.head.register_forward_pre_hook(
            lambda m, _, change=change: change(m.weight) is None or None
        )
        with pytest.raises(RuntimeError, match="changed the parameter head.weight in place"):
            shard(model, kernels=None)(models.rows(0))


def test_changes_in_place_are_errors_not_wrong_gradients(ranks):
    ranks(2).run(change_too_soon)


def freeze_within_a_step():
    def loss(model, seed):
        model.head.requires_grad_(False)
        first = models.square_loss(model, seed)
        model.head.requires_grad_(True)
        return first + models.square_loss(model, seed + 10)

    pair = Pair(models.mlp, kernels=None)
    step = fsdpc.forward_backward(pair.model, loss)
    for _ in range(3):
        step([pair.seed(pair.rank)])
        (sum(loss(pair.oracle, pair.seed(rank)) for rank in range(2)) / 2).backward()
        pair.step()
    pair.check(atol=1e-4)


def test_requires_grad_may_change_within_a_step(ranks):
    ranks(2).run(freeze_within_a_step)


def discard_local_gradients(settings):
    pair = Pair(models.mlp, lambda params: torch.optim.SGD(params, 0.1, foreach=True), kernels=None)
    with pair.model.no_sync():
        pair.loss(pair.model, 9).backward()
    with pytest.raises(RuntimeError, match=r"no_sync\(\) has not reduced yet"):
        pair.model.head.weight.grad.mul_(2)

    def body(model, seed):
        loss = pair.loss(model, seed)
        if model is pair.model:
            pair.optimizer.zero_grad(**settings)
        loss.backward()

    pair.train(body)


@pytest.mark.parametrize("settings", [{}, {"set_to_none": False}])
def test_zero_grad_drops_what_no_sync_kept(ranks, settings):
    ranks(2).run(discard_local_gradients, settings)


def two_models(accumulate):
    policy, reference = Pair(models.mlp, kernels=None), Pair(models.broken, kernels=None)
    front = Pair(lambda: (nn.Sequential(models.Block(), models.Block()), None), kernels=None)
    for model in (reference.model, reference.oracle):
        model.requires_grad_(False)

    def loss(first, second, frozen, seed):
        x = models.rows(seed)
        return (second(first(x)) - 2 * frozen(x)).square().mean()

    def sharded(model, seed):
        return loss(front.model, model, reference.model, seed)

    step = fsdpc.forward_backward(policy.model, sharded)
    for _ in range(4):
        seed = policy.seed(policy.rank)
        with traffic() as seen:
            step([seed, seed]) if accumulate else sharded(policy.model, seed).backward()
        for rank in range(2):
            (loss(front.oracle, policy.oracle, reference.oracle, policy.seed(rank)) / 2).backward()
        policy.step(), front.step()
    policy.check(atol=1e-4), front.check(atol=1e-4)
    assert not seen.requests


@pytest.mark.parametrize("accumulate", [False, True])
def test_several_models_in_one_step(ranks, accumulate):
    ranks(2).run(two_models, accumulate)


class Sloped(models.Block):
    def forward(self, x):
        return x + self.down(nn.functional.leaky_relu(self.up(x), self.slope)) * self.slope


def differ_in_a_float():
    def build():
        model = models.Net(Sloped, depth=5)
        for index, block in enumerate(model.blocks):
            block.slope = 0.1 + index / 7
        return model, models.square_loss

    Pair(build).train(atol=1e-4)


def test_layers_that_differ_in_a_float(ranks):
    ranks(2).run(differ_in_a_float)


def scale_gradients(optimizer=sgd, **options):
    pair = Pair(models.mlp, optimizer, kernels=None, **options)
    scaler = torch.amp.GradScaler(DEVICE, init_scale=8)
    for step in range(4):
        overflow = float("inf") if step == 1 and pair.rank == pair.size - 1 else 1
        scaler.scale(pair.loss(pair.model, pair.seed(pair.rank)) * overflow).backward()
        scaler.step(pair.optimizer), scaler.update(), pair.optimizer.zero_grad()
        if step != 1:
            (
                sum(pair.loss(pair.oracle, pair.seed(r)) for r in range(pair.size)) / pair.size
            ).backward()
        pair.step()
    pair.check()
    assert scaler.get_scale() == 4


def test_grad_scaler(ranks):
    ranks(2 if DEVICE == "cpu" else 1).run(scale_gradients)


@pytest.mark.parametrize("fused", [False, True])
def test_grad_scaler_with_offloaded_shards(ranks, fused):
    optimizer, policy = (
        functools.partial(torch.optim.Adam, eps=0.1, fused=fused),
        CPUOffloadPolicy(),
    )
    ranks(2 if DEVICE == "cpu" else 1).run(scale_gradients, optimizer, offload_policy=policy)


def overflow_in_one_shard():
    class Scaled(models.Net):
        def __init__(self):
            super().__init__()
            self.scale = nn.Parameter(torch.tensor(1.0))  # the first, and on every rank

        def forward(self, x):
            return super().forward(x) * self.scale

    pair = Pair(lambda: (Scaled(), models.square_loss), kernels=None)
    scaler = torch.amp.GradScaler(DEVICE, init_scale=8)
    scaler.scale(pair.loss(pair.model, 0)).backward()
    pair.model.head.weight.grad[0, 0] = torch.inf
    scaler.step(pair.optimizer), scaler.update()
    assert scaler.get_scale() == 4
    pair.zero_grad().train()


def test_every_rank_sees_an_overflow_in_one_shard(ranks):
    ranks(2).run(overflow_in_one_shard)
