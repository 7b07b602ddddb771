"""Weight gradients that are added in their product, or deferred, against one unsharded process."""

import contextlib
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

import fsdpc
from fsdpc.passes.transforms import defer_products
from fsdpc.runtime.model.sharding.ranks import COORDINATORS
from fsdpc.runtime.params.accumulator import Accumulator, add_rows
from fsdpc.runtime.profiling.trace import Deferrable, Site
from tests.support import models
from tests.support.oracle import Pair, shard, traffic, whole
from tests.support.ranks import DEVICE


@contextlib.contextmanager
def deferring():
    """Makes the pass defer all that it can. Lists the weights whose products the runtime took."""
    taken, add = [], Accumulator.add_product

    def counted(own, *operands):
        weights = (
            w for each in COORDINATORS[dist.group.WORLD].values() for w in each.weights.values()
        )
        taken.extend(weight.name for weight in weights if weight.gradient is own)
        add(own, *operands)

    def seconds(choice, *_):
        return -1e6 * sum(map(len, choice.values()))

    with (
        mock.patch.object(defer_products, "_seconds", seconds),
        mock.patch.object(Accumulator, "add_product", counted),
    ):
        yield taken


def microbatches(pair, count=3):
    step = fsdpc.forward_backward(pair.model, pair.loss)

    def body(model, seed):
        seeds = [seed + 1000 * each for each in range(count)]
        if model is pair.model:
            step(seeds)
        for each in seeds if model is pair.oracle else ():
            (pair.loss(model, each) / count).backward()

    return body


def the_last_products_follow_the_embedding(kernels):
    with deferring() as taken:
        pair = Pair(lambda: models.llama(2, tie_word_embeddings=False), kernels=kernels).train()
        taken.clear()
        with traffic() as seen:
            pair.backward()
        pair.step()
        assert len(taken) >= 14 and "model.layers.0." in taken[-1]
        order = [name for names in seen.reduces for name in names]
        assert order.index("model.embed_tokens.weight") < min(map(order.index, taken[-14:]))
        assert "deferred" in str(fsdpc.explain(pair.model))
        pair.train(microbatches(pair))


@pytest.mark.sampled(0.5)
@pytest.mark.parametrize(("platform", "kernels"), [("cpu", "inductor"), ("sim", "eager")])
def test_the_last_products_follow_the_embedding(ranks, platform, kernels):
    ranks(2, platform).run(the_last_products_follow_the_embedding, kernels)


class TiedEnds(models.Net):
    def __init__(self):
        super().__init__()
        self.blocks[0].up.weight = self.blocks[2].up.weight


def defer_by_hand_and_tied(by_hand):
    def compile(model, **options):
        for module in (*model.blocks, model) if by_hand else ():
            fsdpc.fully_shard(module)
        return shard(model, **options)

    with deferring() as taken:
        build = models.mlp if by_hand else lambda: (TiedEnds(), models.square_loss)
        pair = Pair(build, compile=compile).train()
        taken.clear()
        with traffic() as seen:
            pair.backward()
        assert "blocks.0.up.weight" in taken and "gradient deferred" in str(
            fsdpc.explain(pair.model)
        )
        assert not by_hand or len(seen.reduces) == 4  # each group is still one collective
        pair.step()
        pair.train(microbatches(pair))


@pytest.mark.parametrize("by_hand", [False, True])
def test_groups_and_tied_weights_are_deferred(ranks, by_hand):
    ranks(2).run(defer_by_hand_and_tied, by_hand)


def later_microbatches_add_in_the_product():
    with deferring() as taken:
        pair = Pair(models.mlp, passes=["-defer-products"])
        pair.train(body := microbatches(pair))
        taken.clear()
        pair.backward(body)
        assert taken.count("blocks.1.up.weight") == 2
        pair.step()
        pair.check()


def test_later_microbatches_add_in_the_product(ranks):
    ranks(2).run(later_microbatches_add_in_the_product)


class Twice(models.Block):
    """One weight is in two graphs, and the other twice in one."""

    def forward(self, x):
        x = x + self.down(self.up(x).tanh()) + self.down(self.up(2 * x).sin())
        torch._dynamo.graph_break()
        return x + self.up(x)[:, :12]


class Transposed(models.Block):
    def forward(self, x):
        return x + (x @ self.down.weight).tanh() @ self.up.weight


class Autocast(models.Block):
    def forward(self, x):
        with torch.autocast(x.device.type, torch.bfloat16):
            return super().forward(x).float()


class Checkpointed(models.Net):
    def forward(self, x):
        for index, block in enumerate(self.blocks):
            x = checkpoint(block, x.requires_grad_(), use_reentrant=index == 1)
        return self.head(x)


NETS = {
    "twice": lambda: models.Net(Twice),
    "transposed": lambda: models.Net(Transposed),
    "autocast": lambda: models.Net(Autocast),
    "checkpointed": Checkpointed,
}


def unusual_layers_train(name):
    tolerance = {"atol": 1e-2} if name == "autocast" else {}
    with deferring() as taken:
        pair = Pair(lambda: (NETS[name](), models.square_loss)).train(**tolerance)
        assert any(each.startswith("blocks.0.") for each in taken) or name == "twice"
        pair.train(microbatches(pair, 2), **tolerance)
        assert any(each.startswith("blocks.0.") for each in taken)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("name", NETS)
def test_unusual_layers_train(ranks, name):
    ranks(2).run(unusual_layers_train, name)


class Leaking(models.Block):
    """Hands its weight to the script, which hooks it after the forward."""

    leaked = []

    def forward(self, x):
        self.leaked.append(self.up.weight)
        return super().forward(x)


def hooks_on_unsharded_weights_see_their_gradients(is_late):
    handles = []

    def hook(*_):
        while Leaking.leaked:
            handles.append(Leaking.leaked.pop().register_hook(lambda gradient: 3 * gradient))

    def build():
        model = models.Net(Leaking)
        for block in () if is_late else model.blocks:
            block.register_forward_hook(torch.compiler.disable(hook))
        return model, models.square_loss

    def body(model, seed):
        loss = models.square_loss(model, seed)
        hook()
        loss.backward()
        while handles:
            handles.pop().remove()

    with deferring() as taken:
        Pair(build).train(body)
        assert "blocks.0.down.weight" in taken and "blocks.0.up.weight" not in taken


@pytest.mark.parametrize("is_late", [False, True])
def test_hooks_on_unsharded_weights_see_their_gradients(ranks, is_late):
    ranks(2).run(hooks_on_unsharded_weights_see_their_gradients, is_late)


class Skipping(models.Net):
    skips, fails = False, False

    def forward(self, x):
        x = x.requires_grad_() * 1
        if self.fails:
            x.register_hook(lambda _: 1 / 0)
        for block in reversed(self.blocks) if self.skips else self.blocks:
            x = block(x)
        return self.head(x)


def a_step_that_leaves_its_plan_loses_no_product():
    def reversed_on_one_rank(model, seed):
        next(each for each in model.modules() if isinstance(each, Skipping)).skips = seed % 2
        models.square_loss(model, seed).backward()

    def asking_for_one_first(model, seed):
        (gradient,) = torch.autograd.grad(models.square_loss(model, seed), next(model.parameters()))
        assert gradient.shape == (17, 12)
        models.square_loss(model, seed).backward()

    with deferring():
        pair = Pair(lambda: (Skipping(), models.square_loss)).train()
        pair.train(asking_for_one_first, steps=1)
        inner = pair.model._orig_mod
        inner.fails = True
        with pytest.raises(ZeroDivisionError):
            models.square_loss(pair.model, 0).backward()
        inner.fails = False
        assert not any(weight.gradient.deferred for weight in pair.model_state.weights)
        pair.zero_grad().train(steps=1)
        pair.train(reversed_on_one_rank, steps=2)


def test_a_step_that_leaves_its_plan_loses_no_product(ranks):
    ranks(2).run(a_step_that_leaves_its_plan_loses_no_product)


def look_up(tied):
    def build():
        return models.llama(2, tie_word_embeddings=tied, pad_token_id=3)

    add = mock.create_autospec(Accumulator.add_lookups, side_effect=Accumulator.add_lookups)
    with mock.patch.object(Accumulator, "add_lookups", add):
        pair = Pair(build, kernels="inductor")
        pair.train(microbatches(pair))
    return add.called


@pytest.mark.sampled(1)
@pytest.mark.parametrize("tied", [False, True])
def test_an_embeddings_gradient_adds_in_place(ranks, tied):
    assert ranks(2).run(look_up, tied) == [True, True]


def test_a_frequent_tokens_rows_are_not_rounded_away_in_16_bits():
    indices = torch.tensor([[3, 0] * 2000, [3, 3, 3, 1] * 1000], device=DEVICE)
    total = torch.ones(5, 4, dtype=torch.bfloat16, device=DEVICE)
    add_rows(total, indices, torch.full((*indices.shape, 4), 0.125, device=DEVICE))
    expected = 1 + torch.tensor([2000, 1000, 0, 5000, 0], device=DEVICE) / 8
    torch.testing.assert_close(total, expected[:, None].expand(5, 4).bfloat16())


def reduce_in_fp32(kernels):
    """Returns the dtypes in which the layers' matrices reached their reductions."""
    policy = fsdpc.MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    pair = Pair(lambda: models.llama(2, intermediate_size=24), kernels=kernels, mp_policy=policy)
    dtypes = set()

    def outgoing(accumulator, *args, real=Accumulator.outgoing):
        gradient = real(accumulator, *args)
        if accumulator in [w.gradient for w in pair.model_state.weights if "_proj" in w.name]:
            dtypes.add(gradient.dtype)
        return gradient

    for _ in range(4):
        dtypes.clear()
        with mock.patch.object(Accumulator, "outgoing", outgoing):
            pair.zero_grad().backward()
        for ours, exact in zip(pair.model.parameters(), pair.oracle.parameters(), strict=True):
            assert (whole(ours.grad) - exact.grad.cpu()).norm() < 0.05 * exact.grad.norm()
    return dtypes


@pytest.mark.sampled(0.5 if DEVICE == "cpu" else 2)
@pytest.mark.parametrize("kernels", ["eager", "inductor"])
def test_a_gpu_multiplies_straight_into_the_dtype_of_the_reduction(ranks, kernels):
    expected = torch.float32 if DEVICE == "cuda" else torch.bfloat16
    assert ranks(2).run(reduce_in_fp32, kernels) == [{expected}] * 2


def test_ranks_that_used_different_weights_keep_all_their_products():
    one = Site("backward", "experts", writes={1, 2}, products=Deferrable((0.2, 0.0)))
    other = Site("backward", "experts", writes={2, 3}, products=Deferrable((0.0, 0.3)))
    assert one.join(other).product_shares == {1: 0.2, 3: 0.3}


class Looped(models.Net):
    def forward(self, x):
        for _ in range(3):
            x = self.blocks[0](x)
        return self.head(self.blocks[1](x))


def repeat_a_layer():
    with deferring():
        pair = Pair(lambda: (Looped(depth=2), models.square_loss)).train()
    (compiled,) = {p.select(1).program for p in pair.model_state.scheduler.latest.plans.values()}
    return {layer for layer, _ in compiled.deferred}


def test_a_layer_that_runs_several_times_holds_no_operands(ranks):
    for layers in ranks(2).run(repeat_a_layer):
        assert "blocks.1" in layers and "blocks.0" not in layers
