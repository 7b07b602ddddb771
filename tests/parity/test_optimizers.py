"""Optimizers that are not elementwise, or keep their state in 8 bits, against one process."""

import copy
import functools
import math
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

import fsdpc
from fsdpc.runtime import compat
from fsdpc.runtime.model.optimizers import muon
from fsdpc.runtime.model.optimizers.footprint import footprint
from tests.runtime.test_runtime import patched
from tests.support import models
from tests.support.oracle import Pair, shard, whole
from tests.support.ranks import DEVICE


class Shapes(models.Net):
    """Even, uneven and empty shards, of weights with no to three dimensions."""

    def __init__(self):
        super().__init__(depth=2, hidden=57)
        self.wide, self.gate = nn.Linear(12, 256), nn.Linear(256, 1)
        self.experts = nn.Parameter(torch.randn(3, 12, 12) / 4)
        self.scale = nn.Parameter(torch.tensor(1.5))
        self.unused = nn.Linear(12, 57)

    def forward(self, x):
        x = (x @ self.experts).tanh().sum(0) * self.gate(self.wide(x).tanh()) * self.scale
        return super().forward(x)


def shapes():
    return Shapes(), models.square_loss


def transformers_adafactor(params, **settings):
    from transformers.optimization import Adafactor

    return Adafactor(params, **settings)


def eight_bit(params, kind="AdamW8bit", **settings):
    import bitsandbytes

    return getattr(bitsandbytes.optim, kind)(params, **{"min_8bit_size": 200} | settings)


def matrices_only(params, **settings):
    return torch.optim.Muon([each for each in params if each.dim() == 2], lr=0.02, **settings)


OPTIMIZERS = {
    "adafactor": functools.partial(torch.optim.Adafactor, weight_decay=0.1),
    "maximize": functools.partial(torch.optim.Adafactor, maximize=True, d=1.5, eps=(1e-3, 0.3)),
    "transformers": functools.partial(transformers_adafactor, beta1=0.9, weight_decay=0.1),
    "trainer": functools.partial(
        transformers_adafactor, lr=0.01, relative_step=False, scale_parameter=False
    ),
    "muon": matrices_only,
    "plain muon": functools.partial(matrices_only, nesterov=False, adjust_lr_fn="match_rms_adamw"),
    "8 bits": eight_bit,
    "ademamix": functools.partial(eight_bit, kind="AdEMAMix8bit"),
    "32 bits": functools.partial(eight_bit, kind="Lion32bit"),
}
ROUNDED = ("8 bits", "ademamix")


def by_hand(model, replicas=1, last=False):
    sizes, names = (replicas, dist.get_world_size() // replicas), ("replicate", "shard")
    mesh = init_device_mesh(DEVICE, sizes, mesh_dim_names=names)
    place = (lambda param: Shard(param.dim() - 1) if param.dim() else None) if last else None
    for module in (*model.to(DEVICE).blocks, model):
        fsdpc.fully_shard(
            module, mesh=mesh if replicas > 1 else mesh["shard"], shard_placement_fn=place
        )
    return model


LAYOUTS = {
    "one line": functools.partial(shard, kernels=None),
    "last dimension": functools.partial(by_hand, last=True),
    "hsdp": functools.partial(by_hand, replicas=2),
}


def backward(pair):
    """Both sides get the same bits, since Muon's bfloat16 and 8 bits magnify any difference."""
    pair.loss(pair.model, pair.seed(pair.rank)).backward()
    for param, expected in zip(pair.model.parameters(), pair.oracle.parameters(), strict=True):
        expected.grad = None if param.grad is None else whole(param.grad).to(DEVICE)
    return pair


def train(pair, steps=3):
    for _ in range(steps):
        backward(pair).step()
        pair.zero_grad()
    return pair


def flat(model):
    tensors = (whole(p) if isinstance(p, DTensor) else p.detach().cpu() for p in model.parameters())
    return torch.cat([each.flatten() for each in tensors])


def match(layout):
    for name, build in OPTIMIZERS.items():
        pair = Pair(shapes, build, LAYOUTS[layout])
        start, weights = flat(pair.oracle), pair.model_state.weights
        used = [weight for weight in weights if "unused" not in weight.name]
        forecast = footprint(used)[0]
        both = (pair.optimizer, pair.oracle_optimizer) if name != "transformers" else ()
        schedules = [torch.optim.lr_scheduler.ExponentialLR(each, 0.8) for each in both]
        for _ in range(3):
            train(pair, 1)
            for schedule in schedules:
                schedule.step()
        if name in ROUNDED:
            error, moved = flat(pair.model) - flat(pair.oracle), flat(pair.oracle) - start
            assert error.norm() < 0.03 * moved.norm(), (name, error.norm() / moved.norm())
        else:
            pair.check(atol=1e-6, rtol=1e-5)
        if name in ROUNDED and layout != "last dimension":  # its shards end where blocks do
            assert torch.equal(whole(pair.model.wide.weight), pair.oracle.wide.weight.cpu())
        assert pair.model.unused.weight not in pair.optimizer.state
        if pair.rank == 0:  # its shards are full. Step counts and 8 bits' codes are not forecast.
            assert 0 <= footprint(used)[2] - forecast <= (2200 if name in ROUNDED else 130), name


@pytest.mark.sampled(0.5)
@pytest.mark.parametrize(
    ("size", "platform", "layout"),
    [(2, "sim", "one line"), (2, None, "last dimension"), (4, None, "hsdp")],
)
def test_they_match_one_process(ranks, size, platform, layout):
    (ranks(size, platform) if platform else ranks(size)).run(match, layout)


def count_work():
    calls, matrices = [], []

    def counted(name):
        original = getattr(dist, name)
        return patched(dist, name, lambda *a, **k: calls.append(a[0].numel()) or original(*a, **k))

    pair = backward(Pair(shapes, torch.optim.Adafactor, kernels=None))
    with counted("all_reduce"):
        pair.optimizer.step()
    assert len(calls) == 2

    pair = backward(
        Pair(lambda: (models.Net(depth=6), models.square_loss), matrices_only, kernels=None)
    )
    original, calls[:] = compat.orthogonalise, []
    with (
        counted("all_to_all_single"),
        patched(muon, "_ROUND_ELEMENTS", 2 * 12 * 17),
        patched(
            compat, "orthogonalise", lambda m, *a: matrices.append(m.numel()) or original(m, *a)
        ),
    ):
        pair.optimizer.step()
    pair.oracle_optimizer.step()
    pair.check(atol=0, rtol=0)
    assert max(calls[::2]) <= 2 * 12 * 17
    return matrices


def test_few_collectives_and_each_matrix_once(ranks):
    assert ranks(2).run(count_work) == [[204] * 6 + [60], [204] * 6]


RESUMED = ("adafactor", "transformers", "muon", "8 bits", "ademamix")


def same_batch(model, optimizer, steps):
    for step in steps:
        models.square_loss(model, step).backward()
        optimizer.step()
        model.zero_grad()
    return flat(model)


def job(name):
    torch.manual_seed(0)
    model = shard(Shapes(), kernels=None)
    return model, OPTIMIZERS[name](model.parameters())


def state_of(model, optimizer, plain):
    weights, moments = get_state_dict(model, optimizer)  # also makes a new optimizer's state
    return {"model": weights, "optim": optimizer.state_dict() if plain else moments}


def save(folder):
    ends = {}
    for name in RESUMED:
        model, optimizer = job(name)
        middle = same_batch(model, optimizer, range(3))
        for plain in (False, True):
            dcp.save(state_of(model, optimizer, plain), checkpoint_id=f"{folder}/{name}{plain}")
        ends[name] = middle.tolist(), same_batch(model, optimizer, range(3, 5)).tolist()
    return ends


def resume(folder, ends, exactly):
    for name in RESUMED:
        for plain in (False, True) if exactly else (name == "ademamix",):
            model, optimizer = job(name)
            dcp.load(
                state := state_of(model, optimizer, plain), checkpoint_id=f"{folder}/{name}{plain}"
            )
            if plain:
                optimizer.load_state_dict(state["optim"])
            else:
                set_state_dict(
                    model,
                    optimizer,
                    model_state_dict=state["model"],
                    optim_state_dict=state["optim"],
                )
            middle, end = map(torch.tensor, ends[name])
            error = (same_batch(model, optimizer, range(3, 5)) - end).norm() / (end - middle).norm()
            limit = 0 if exactly else 0.04 if name in ROUNDED else 1e-4
            assert error <= limit, (name, plain, error)


@pytest.mark.sampled(0.2)
def test_resuming_on_any_number_of_ranks(ranks, tmp_path):
    ends = ranks(2).run(save, str(tmp_path))[0]
    ranks(2).run(resume, str(tmp_path), ends, True)
    ranks(4).run(resume, str(tmp_path), ends, False)


def load_whole_states(name):
    """Those of one process and of a sharded job, through both ways of loading."""
    full = StateDictOptions(full_state_dict=True)
    torch.manual_seed(0)
    alone = Shapes().to(DEVICE)
    for source in ((alone, OPTIMIZERS[name](alone.parameters())), job(name)):
        source[0].unused.requires_grad_(False)
        middle = same_batch(*source, range(3))
        saved = copy.deepcopy(get_state_dict(*source, options=full))
        end = same_batch(*source, range(3, 5))
        for plain in (False, True):
            model, optimizer = job(name)
            model.unused.requires_grad_(False)
            weights, moments = copy.deepcopy(saved)
            set_state_dict(
                model,
                optimizer,
                model_state_dict=weights,
                optim_state_dict=copy.deepcopy(moments),
                options=full,
            )
            if plain:
                optimizer.load_state_dict(moments)
            error = (same_batch(model, optimizer, range(3, 5)) - end).norm()
            limit = 0 if source[0] is not alone else 0.04 if name in ROUNDED else 1e-4
            assert error <= limit * (end - middle).norm(), (name, plain, error)


@pytest.mark.sampled(1)
@pytest.mark.parametrize("name", RESUMED)
def test_a_state_that_is_not_sharded_can_be_loaded(ranks, name):
    ranks(2).run(load_whole_states, name)


def take_over():
    """State from before sharding, a plain parameter, a closure and hooks."""
    for name in RESUMED:
        torch.manual_seed(0)
        oracle, extra = Shapes().to(DEVICE), nn.Parameter(torch.ones(3, 4, device=DEVICE))
        sides = [(oracle, extra), copy.deepcopy((oracle, extra))]
        start, optimizers = flat(oracle), [OPTIMIZERS[name]([*m.parameters(), e]) for m, e in sides]
        for (model, extra), optimizer in zip(sides, optimizers, strict=True):
            same_batch(model, optimizer, range(2))
            if model is not oracle:
                model = shard(model, kernels=None)
            order = []
            optimizer.register_step_pre_hook(lambda *_, order=order: order.append("before"))
            optimizer.register_step_post_hook(lambda *_, order=order: order.append("after"))

            @torch.enable_grad()
            def closure(model=model, extra=extra, order=order):
                order.append("closure")
                (models.square_loss(model, 7) + extra.square().sum()).backward()
                return "loss"

            assert optimizer.step(closure=closure) == "loss"
            assert order == ["before", "closure", "after"]
        error = (flat(model) - flat(oracle)).norm() / (flat(oracle) - start).norm()
        assert error < (0.02 if name in ROUNDED else 1e-4), (name, error)
        assert torch.equal(sides[0][1], extra) and (extra != 1).all()


def test_an_optimizer_from_before_sharding(ranks):
    ranks(2).run(take_over)


class Trusting(torch.optim.Optimizer):
    """Takes statistics of whole weights in each way that other people's optimizers do."""

    def __init__(self, params):
        super().__init__(params, {})

    @torch.no_grad()
    def step(self, closure=None):
        for param in self.param_groups[0]["params"]:
            if (grad := param.grad) is not None:
                param.sub_(grad, alpha=0.01 * param.norm().item() / math.sqrt(grad.square().sum()))
                param.add_(grad, alpha=-grad.abs().sum() / 100)
                param.addcmul_(grad, grad, value=grad.norm())
                param.add_(torch.full_like(grad, grad.norm().square_()))
                param.sub_(grad - grad.mean(), alpha=0.1 if grad.sum() > 0 else 0.2)


def overriding(kind):
    class Subclass(kind):
        def step(self, closure=None):
            return super().step(closure)

    return Subclass


def other_peoples():
    import bitsandbytes

    def own_muon(params):
        matrices = [each for each in params if each.dim() == 2 and len(each) > 1]
        return overriding(torch.optim.Muon)(matrices, ns_steps=1)

    for build, limit in ((Trusting, 1e-5), (own_muon, 0.01)):  # each iteration magnifies rounding
        pair = Pair(shapes, build, kernels=None)
        start = flat(pair.oracle)
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "This value")
            error = flat(train(pair, 1).model) - flat(pair.oracle)
        assert (error := error.norm() / (flat(pair.oracle) - start).norm()) < limit, (build, error)

    refused = {
        torch.optim.LBFGS: "closure's loss",
        torch.optim.SparseAdam: "sparse gradients",
        bitsandbytes.optim.LAMB: "max_unorm=1.0 scales the update of blocks.0.up.weight",
        overriding(bitsandbytes.optim.AdamW8bit): "overrides step of bitsandbytes",
        overriding(torch.optim.Adafactor): "overrides step of Adafactor",
    }
    pair = backward(Pair(models.mlp, kernels=None))
    for build, reason in refused.items():
        with pytest.raises(RuntimeError, match=f"{build.__name__} cannot step sharded.*{reason}"):
            build(pair.model.parameters()).step(lambda: 0.0)
    pair.step()
    with torch.no_grad():  # an update written by hand
        for param in (*pair.model.parameters(), *pair.oracle.parameters()):
            param.add_(param.sign(), alpha=param.norm() / 100)
    pair.train()


@pytest.mark.sampled(0.2)
def test_other_optimizers_are_right_or_refused(ranks):
    ranks(2).run(other_peoples)


def state_of_torchs_own():
    kinds = "SGD Adam AdamW RMSprop Adagrad ASGD Adadelta Adamax NAdam RAdam Rprop".split()  # noqa: SIM905
    cases = [(kind, {}) for kind in kinds] + [("SGD", {"momentum": 0.9})]
    cases += [("AdamW", {"amsgrad": True}), ("RMSprop", {"momentum": 0.9, "centered": True})]
    for kind, settings in cases:
        pair = Pair(
            models.mlp, functools.partial(getattr(torch.optim, kind), **settings), kernels=None
        )
        weights = pair.model_state.weights
        forecast = footprint(weights)[0]
        pair.train(steps=2, planned=False, atol=1e-4, rtol=1e-3)
        if pair.rank == 0:  # its shards are full
            assert 0 <= footprint(weights)[2] - forecast <= 12 * len(weights), (kind, settings)


@pytest.mark.sampled(0.5)
def test_the_state_of_torchs_optimizers_is_known_before_their_first_step(ranks):
    ranks(2).run(state_of_torchs_own)


def give_sharded_state_to_a_plain_optimizer():
    pair = Pair(lambda: (models.Net(hidden=64), models.square_loss), eight_bit)
    pair.backward()
    pair.optimizer.step()
    plain = eight_bit(pair.oracle.parameters())
    for own, sharded in zip(
        pair.oracle.parameters(), pair.optimizer.state_dict()["state"].values(), strict=True
    ):
        plain.state[own] = sharded
    with pytest.raises(RuntimeError, match="8-bit state of a sharded job"):
        plain.step()


def test_a_plain_optimizer_says_that_its_8_bit_state_is_a_sharded_jobs(ranks):
    ranks(2).run(give_sharded_state_to_a_plain_optimizer)
