"""Writes to weights and gradients, against the same script in one process."""

import contextlib
import copy
import functools
import pickle
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

import fsdpc
from fsdpc.runtime.params.weight import Weight
from tests.api.test_fully_shard import by_hand
from tests.support import models, sim
from tests.support.jamming import always_jam
from tests.support.oracle import Pair, shard, whole
from tests.support.ranks import DEVICE

FORMS = ["one-liner", "fully_shard"]
both_forms = pytest.mark.parametrize("form", FORMS)


def pair_of(form, build=models.mlp, **options):
    compile = by_hand if form == "fully_shard" else functools.partial(shard, kernels=None)
    return Pair(build, compile=compile, **options)


def full(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def local(tensor):
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


@contextlib.contextmanager
def noted(name):
    try:
        yield
    except Exception as error:
        error.add_note(f"in the case {name!r}")
        raise


def plain(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(1)).to(DEVICE)


def set_data(t):
    t.data = t.data.clamp(-0.01, 0.01)


def scale_a_slice(t):
    t[2:11] *= 3


def through_an_old_view(t):
    row, other = t[9], t[1]
    t.mul_(2)
    row.div_(row.norm())
    other.copy_(row)


def in_inference_mode(t):
    with torch.inference_mode():
        t.data[3:10].zero_()


# Each takes a tensor of 17 x 12.
WRITES = {
    "a slice": lambda t: t[2:5].zero_(),
    "a slice of .data": lambda t: t.data[7:10, 1:].fill_(3),
    "a row": lambda t: t.__setitem__(5, 0.0),
    "columns": lambda t: t[:, 2:5].copy_(plain(17, 3)),
    "indexes": lambda t: t.__setitem__([1, 16], plain(2, 12)),
    "a plain mask": lambda t: t.data.__setitem__(plain(17, 12) > 0, 0),
    "a sharded mask": lambda t: t.__setitem__(t.abs() < t.abs().mean(), 0),
    "a plain factor": lambda t: t.data.mul_(plain(17, 12) > 0),
    "a broadcast term": lambda t: t.add_(plain(12)),
    "masked_fill_": lambda t: t.masked_fill_(plain(17, 1) > 0, 0.5),
    "index_fill_": lambda t: t.index_fill_(0, torch.tensor([0, 12], device=DEVICE), 1.0),
    "flat": lambda t: t.view(-1)[100:130].add_(1),
    "a plain template": lambda t: t.data.view_as(plain(17, 12)).type_as(plain(1)).mul_(3),
    "a copy": lambda t: t.detach().to(plain(1), copy=True).zero_(),
    "transposed": lambda t: t.T[3, 5:].neg_(),
    "a chunk": lambda t: t.chunk(3)[1].mul_(0.5),
    "each row": lambda t: [row.sub_(index) for index, row in enumerate(t)],
    "the diagonal": lambda t: t.diagonal().zero_(),
    "fill_diagonal_": lambda t: t.fill_diagonal_(2.0),
    "tril_": lambda t: t.tril_(),
    "cumsum_": lambda t: t.cumsum_(0),
    "renorm_": lambda t: t.renorm_(2, 1, 0.01),
    "another row": lambda t: t.__setitem__(0, t[16]),
    "out=": lambda t: torch.add(t, plain(17, 12), out=t),
    "inplace=": lambda t: nn.functional.relu(t, inplace=True),
    "eye_": nn.init.eye_,
    "constant_": lambda t: nn.init.constant_(t[8:10], 0.25),
    "foreach": lambda t: torch._foreach_add_([t[:9], t[9:]], [plain(9, 12), plain(8, 12)]),
    ".data =": set_data,
    ".data = a plain tensor": lambda t: setattr(t, "data", t.data * plain(17, 12)),
    "*=": scale_a_slice,
    "an old view": through_an_old_view,
    "inference mode": in_inference_mode,
}


def write(form, what):
    options = {"shard_placement_fn": lambda p: Shard(p.dim() - 1)} if what == "columns" else {}
    if dist.get_world_size() == 4:
        options["mesh"] = init_device_mesh(DEVICE, (2, 2), mesh_dim_names=("replicate", "shard"))
    pair = pair_of(form, **options).train()
    start = pair.oracle.blocks[1].up.weight.detach().clone()
    for name, edit in WRITES.items():
        pair.backward()
        found = []
        for model in (pair.model, pair.oracle):
            weight = model.blocks[1].up.weight
            with torch.no_grad(), noted(name):
                target = (weight.grad if what == "gradient" else weight).copy_(start)
                edit(target)
                found.append(whole(target) if model is pair.model else target.cpu().clone())
                target.copy_(start * 0.1)
        torch.testing.assert_close(*found, msg=lambda text, name=name: f"{name}: {text}")
        pair.step()
    pair.check()


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    "form, what, size",
    [
        *(
            (form, what, 2)
            for form in ("one-liner", "fully_shard")
            for what in ("weight", "gradient")
        ),
        ("fully_shard", "columns", 3),
        ("one-liner", "weight", 4),
    ],
)
def test_a_write_lands(ranks, form, what, size):
    ranks(size).run(write, form, what)


def write_in_hooks(form):
    def zero_rows(grad):
        grad = grad.clone()
        grad[:10] = 0
        return grad

    pair = pair_of(form)
    mask = (plain(12, 17) > 0).float()
    for model in (pair.model, pair.oracle):
        block = model.blocks[0]
        block.up.weight.register_hook(zero_rows)
        block.down.weight.register_hook(lambda grad: grad * mask)
        block.up.bias.register_post_accumulate_grad_hook(
            lambda p: p.grad[5:12].zero_() is None or None
        )
    pair.train(planned=False)

    weight = pair.model.head.weight
    with pytest.raises(RuntimeError, match="the parameter head.weight in place.*no_grad"):
        weight[1:4].zero_()
    pair.backward()
    with pytest.raises(RuntimeError, match="differs between the ranks.*gradient of head.weight"):
        weight.grad.add_(models.rows(pair.rank, 5))
    with pytest.raises(RuntimeError, match="differs between the ranks"):  # only in their order
        weight.grad.add_(torch.eye(12, device=DEVICE)[6 + pair.rank])
    pair.step()
    pair.check()


@both_forms
def test_hooks_write_to_gradients_and_a_write_that_cannot_land_raises(ranks, form):
    ranks(2).run(write_in_hooks, form)


def write_in_forward(form):
    def clamp(module, _):
        module.weight.data.clamp_(-0.01, 0.01)

    pair = pair_of(form).train()
    handle = pair.model.blocks[1].up.register_forward_pre_hook(clamp)
    with pytest.raises(RuntimeError, match="changed the parameter blocks.1.up.weight in place"):
        pair.loss(pair.model, 0).backward()  # a GPU reports it by the end of backward
    handle.remove()
    pair.train()


@both_forms
def test_a_late_write_through_data_in_a_layer_raises(ranks, form):
    ranks(2).run(write_in_forward, form)


class Mergeable(nn.Linear):
    """Names `.data` in code that seldom runs, as PEFT's layers do."""

    merges = breaks = False

    def merge(self):
        self.weight[1:].data.add_(1)

    def forward(self, x):
        if self.breaks:
            self.merge_eagerly()
        elif self.merges:
            self.merge()
        return super().forward(x)

    @torch.compiler.disable
    def merge_eagerly(self):
        if self.merges:
            self.merge()


def mergeable(breaks):
    model, loss = models.mlp()
    for block in model.blocks:
        block.up.__class__, block.up.breaks = Mergeable, breaks
    return model, loss


def merge_late(kernels, breaks):
    def differences(weight, *given, real=Weight.differences):
        compared.append(weight.name)
        return real(weight, *given)

    pair, compared = Pair(lambda: mergeable(breaks), kernels=kernels).train(), []
    with mock.patch.object(Weight, "differences", differences):
        pair.train()
    assert bool(compared) == breaks
    pair.model.blocks[1].up.merges = True
    with pytest.raises(RuntimeError, match="changed the parameter blocks.1.up.weight in place"):
        pair.loss(pair.model, 0).backward()  # a GPU reports it by the end of backward


@pytest.mark.parametrize(("kernels", "breaks"), [(None, False), ("eager", False), ("eager", True)])
def test_values_are_compared_only_where_a_write_through_data_could_hide(ranks, kernels, breaks):
    ranks(2).run(merge_late, kernels, breaks)


def merge_late_on_an_accelerator():
    pair, message = Pair(lambda: mergeable(True)), "changed the parameter blocks.1.up.weight"
    layer = pair.model.blocks[1].up
    for _ in range(sim.WARM_UP):
        pair.backward(), pair.step()
    with sim.steady_step():
        pair.backward(), pair.step()
    with mock.patch.object(layer, "merges", True), pytest.raises(RuntimeError, match=message):
        pair.loss(pair.model, 0).backward()
    assert all(param.grad is None for param in pair.model.parameters())
    with torch.no_grad():
        pair.loss(pair.model, 0)
        with mock.patch.object(layer, "merges", True), pytest.raises(RuntimeError, match=message):
            pair.loss(pair.model, 0)
    with mock.patch.object(layer, "merges", True), pytest.raises(RuntimeError, match=message):
        pair.loss(pair.model, 0), pair.loss(pair.model, 0)  # a forward whose backward never comes
    pair.train()


def test_an_accelerator_compares_with_no_wait_and_still_raises_before_the_step(ranks):
    ranks(2, "sim").run(merge_late_on_an_accelerator)


# Each gives a function that fills the tensor. It is called long after the alias was taken.
ALIASES = {
    "itself": lambda p: lambda value: p.fill_(value),
    "detach": lambda p: p.detach().fill_,
    "data": lambda p: p.data.fill_,
    "a slice": lambda p: p.data[:].fill_,
    "foreach": lambda p: lambda value: torch._foreach_copy_([p.detach()], [p.detach() * 0 + value]),
    "to_local": lambda p: local(p.detach()).fill_,
    "data of to_local": lambda p: local(p).data.fill_,
    "a new to_local": lambda p: lambda value: local(p).data.fill_(value),
    "set data": lambda p: lambda value: setattr(p, "data", torch.full_like(p, value)),
}


def fill_between_microbatches(form, budget):
    for name, alias in ALIASES.items():
        pair = pair_of(form, **({"memory_budget": budget} if form == "one-liner" else {}))
        with torch.no_grad():
            pair.model.head.weight.zero_()
            fill = alias(pair.model.head.bias)

        def loss(model, value, fill=fill):
            with torch.no_grad():
                fill(value)
            return model(models.rows(0)).mean()

        step = fsdpc.forward_backward(pair.model, loss)
        with always_jam():
            losses = [step([1.0, 2.0, 3.0]).item() for _ in range(4)]
        assert losses == pytest.approx([2] * 4), name


@pytest.mark.sampled(0.5)
@pytest.mark.parametrize(
    "form, budget", [("one-liner", "auto"), ("one-liner", "min"), ("fully_shard", None)]
)
def test_a_write_between_microbatches_is_seen(ranks, form, budget):
    ranks(2).run(fill_between_microbatches, form, budget)


def fill_retained_weights():
    for name, alias in ALIASES.items():
        pair = pair_of("fully_shard")
        pair.model.set_reshard_after_backward(False)
        with torch.no_grad():
            fills = [alias(model.blocks[1].up.bias) for model in (pair.model, pair.oracle)]
        for value in (0.1, 0.2, 0.3):
            pair.zero_grad().backward()
            with torch.no_grad():
                for fill in fills:
                    fill(value)
        with noted(name):
            pair.step()
            pair.check()

    # Only the first rank's rows change, so the other rank has no way to see it.
    for _ in range(3):
        pair.zero_grad().backward()
        with torch.no_grad():
            if pair.rank == 0:
                pair.model.blocks[1].up.bias.to_local().add_(1)
            pair.oracle.blocks[1].up.bias[:9] += 1
    pair.step()
    pair.check()


def test_weights_that_stay_unsharded_follow_their_shards(ranks):
    ranks(2).run(fill_retained_weights)


def write_alone_in_a_step():
    pair = pair_of("one-liner")
    writes = False

    def loss(model, seed):
        if writes and pair.rank == 0 and seed:
            with torch.no_grad():
                model.head.bias.to_local().add_(1)
        return models.square_loss(model, seed)

    step = fsdpc.forward_backward(pair.model, loss)
    for _ in range(3):
        step([0, 1, 2])
    writes = True
    with pytest.raises(RuntimeError, match="changed its shard of head.bias|changes a parameter"):
        step([0, 1, 2])


def test_one_rank_that_writes_in_a_step_fails_all(ranks):
    ranks(2).run(write_alone_in_a_step)


def edit_unsharded():
    pair = pair_of("fully_shard", mp_policy=fsdpc.MixedPrecisionPolicy(torch.bfloat16))
    edits = (
        lambda w: w[3:12].zero_(),
        lambda w: w.data[0].fill_(2),
        lambda w: setattr(w, "data", torch.ones_like(w)),
    )
    for edit in edits:
        pair.model.blocks[1].unshard()
        with torch.no_grad():
            for model in (pair.model, pair.oracle):
                edit(model.blocks[1].up.weight)
        pair.model.blocks[1].reshard()
        pair.check(atol=0, rtol=0)


def test_an_edit_of_an_unsharded_weight_is_kept(ranks):
    ranks(2).run(edit_unsharded)


WHILE_UNSHARDED = {
    "zero_grad": lambda block: block.zero_grad(),
    "zero_grad in place": lambda block: block.zero_grad(set_to_none=False),
    "clip": lambda block: nn.utils.clip_grad_norm_(block.parameters(), 1e-3),
    "freeze": lambda block: block.requires_grad_(False),
    "unfreeze": lambda block: setattr(block.up.weight, "requires_grad", True),
    "hook": lambda block: block.up.weight.register_hook(lambda grad: grad * 0.5),
}


def summed(pair):
    """`Pair.backward` would divide the oracle's earlier gradients again."""
    pair.loss(pair.model, pair.seed(pair.rank)).backward()
    losses = [pair.loss(pair.oracle, pair.seed(rank)) for rank in range(pair.size)]
    (sum(losses) / pair.size).backward()


def change_while_unsharded():
    pair = pair_of("fully_shard")
    for change in WHILE_UNSHARDED.values():
        summed(pair)
        pair.model.blocks[1].unshard()
        assert type(copy.deepcopy(pair.model.blocks[1].up.weight)) is nn.Parameter
        assert type(pickle.loads(pickle.dumps(pair.model.blocks[1].up.weight))) is nn.Parameter
        for model in (pair.model, pair.oracle):
            change(model.blocks[1])
        summed(pair)
        pair.step()
        pair.check()


def test_an_unsharded_parameter_shares_its_gradient_hooks_and_freezing(ranks):
    ranks(2).run(change_while_unsharded)


def freeze_before_backward(form):
    pair = pair_of(form)
    for has_gradients in (False, True, True):
        if has_gradients:
            summed(pair)
        for model, ranks in ((pair.model, [pair.rank]), (pair.oracle, range(pair.size))):
            loss = sum(pair.loss(model, pair.seed(rank)) for rank in ranks) / len(ranks)
            model.blocks[1].requires_grad_(False)
            loss.backward()
            model.blocks[1].requires_grad_(True)
        pair.step()
        pair.check()


@both_forms
def test_a_weight_frozen_after_its_forward_takes_no_gradient(ranks, form):
    ranks(2).run(freeze_before_backward, form)
