"""Backward sees what forward saw, and a write in a forward lands or raises."""

import functools
import weakref
from contextlib import nullcontext

import pytest
import torch
from torch import nn

from tests.support import models
from tests.support.oracle import Pair, shard, whole
from tests.support.ranks import DEVICE

LOST = "changed the parameter"


class Shifted(models.Block):
    """Its backward has no need of `shift`, but compiled kernels would read it."""

    def __init__(self, width, hidden, write):
        super().__init__(width, hidden)
        self.write = write
        self.register_buffer("shift", torch.linspace(0, 1, width))

    def forward(self, x):
        out = (self.down(self.up(x)) + self.shift).sin()
        if self.write == "in place":
            self.shift += 1
        elif self.write == "data":
            self.shift.data.add_(1)
        elif self.write == "view":
            self.shift[2:7].mul_(-2)
        elif self.write == "router":
            self.shift.add_(torch.sign(torch.arange(12.0, device=x.device) - 5), alpha=0.7)
        return out


def move_shift(write, kernels, budget):
    block = functools.partial(Shifted, write=write)
    pair = Pair(lambda: (models.Net(block), None), kernels=kernels, memory_budget=budget)

    def body(model, seed):
        shifts = [each.shift for each in model.blocks]
        for shift in shifts:
            shift.copy_(torch.linspace(0, 1, 12))
        loss = models.square_loss(model, seed)
        if write == "twice":
            for shift in shifts:
                shift += 1
            loss = loss + models.square_loss(model, seed + 7)
        for shift in shifts if write == "after" else ():
            shift.data.add_(1)
        loss.backward()

    pair.train(body, steps=5)


@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    "write, kernels, budget",
    [
        *((write, "eager", "auto") for write in ("in place", "data", "view", "twice", "after")),
        *(("in place", "inductor", "auto"), ("router", "eager", "min"), ("after", "eager", "min")),
    ],
)
def test_a_buffer_changes_after_its_use(ranks, write, kernels, budget):
    ranks(2).run(move_shift, write, kernels, budget)


class Conditioned(models.Block):
    def forward(self, x, c):
        return x + self.down((self.up(x) + c[: len(x), :17]).sin())


class Shares(models.Net):
    def forward(self, x, rows, through_data):
        c = torch.ones(rows, 20, device=x.device)
        for block in self.blocks:
            x = block(x, c)
            (c.data if through_data else c).mul_(0.5)
        return self.head(x)


def halve_input(rows, through_data, budget):
    def loss(model, seed):
        return model(models.rows(seed), rows, through_data).square().mean()

    Pair(lambda: (Shares(Conditioned), loss), memory_budget=budget).train(steps=5)


asserts_on_the_device = pytest.mark.skipif(DEVICE == "cuda", reason="that would end the process")


@pytest.mark.sampled(2)
@asserts_on_the_device
@pytest.mark.parametrize("budget", ["auto", "min"])
@pytest.mark.parametrize("rows, through_data", [(8, True), (1024, True), (1024, False)])
def test_a_shared_input_changes_between_layers(ranks, rows, through_data, budget):
    ranks(2, "cpu").run(halve_input, rows, through_data, budget)


def halve_input_unseen():
    with pytest.raises(RuntimeError, match="changed through .data between them"):
        halve_input(1024, True, "min")


@asserts_on_the_device
def test_a_device_asserts_that_a_shared_input_stays(ranks):
    ranks(2, "sim").run(halve_input_unseen)


def set_data(module):
    module.weight.data = torch.renorm(module.weight.data, 2, 0, module.limit)


def set_parameter(module):
    module.weight = nn.Parameter(module.weight.detach().clamp(-module.limit, module.limit))


def clamp(module):
    models.clamp_data(module.weight, module.limit)


class Constrained(nn.Linear):
    limit = 100.0

    def forward(self, x):
        self.write(self)
        return super().forward(x)


def write_late(write, where, kernels):
    def build():
        net = models.Net()
        owner, name = (net, "head") if where == "head" else (net.blocks[1], "up")
        setattr(owner, name, Constrained(*getattr(owner, name).weight.shape[::-1]))
        getattr(owner, name).write = write
        return net, models.square_loss

    pair = Pair(build, kernels=kernels)
    with pytest.raises(RuntimeError, match=LOST):
        if write is not set_parameter:  # which cuts the gradient off, even in one process
            pair.train(steps=9, planned=False)
            assert pair.steps == 9
        for module in pair.model.modules():
            module.limit = 0.05
        pair.backward()
    assert pair.steps == 9 * (write is not set_parameter)


@pytest.mark.sampled(4)
@pytest.mark.parametrize("kernels", [None, "eager"])
@pytest.mark.parametrize("where", ["layer", "head"])
@pytest.mark.parametrize("write", [set_data, set_parameter, clamp])
def test_a_write_in_forward_raises_when_it_first_bites(ranks, write, where, kernels):
    ranks(2).run(write_late, write, where, kernels)


class Listed(nn.Linear):
    """Writes to its own weight through a list that was made before sharding."""

    def forward(self, x):
        weight = self.weight
        with torch.no_grad():
            self.write(self.listed[0])
        return nn.functional.linear(x, weight, self.bias)


THROUGH_A_LIST = {
    "in place": lambda p: p.clamp_(-0.05, 0.05),
    "data": lambda p: p.data.clamp_(-0.05, 0.05),
    "set data": lambda p: setattr(p, "data", p.data.clamp(-0.05, 0.05)),
}


def write_through_a_list(write, where, kernels):
    def build():
        net = models.Net()
        owner, name = (net, "head") if where == "head" else (net.blocks[1], "up")
        setattr(owner, name, module := Listed(*getattr(owner, name).weight.shape[::-1]))
        module.write, module.listed = THROUGH_A_LIST[write], [module.weight]
        return net, models.square_loss

    Pair(build, kernels=kernels).train(steps=9, planned=False)


@pytest.mark.parametrize(("where", "kernels"), [("layer", None), ("head", "eager")])
@pytest.mark.parametrize("write", THROUGH_A_LIST)
def test_a_forward_computes_with_what_it_wrote_to_its_shard(ranks, write, where, kernels):
    ranks(2).run(write_through_a_list, write, where, kernels)


EARLY_ALIASES = {
    "data": lambda model: model.head.weight.data,
    "row": lambda model: model.head.weight.detach()[3],
    "state dict": lambda model: model.state_dict()["head.weight"],
    "array": lambda model: torch.from_numpy(model.head.weight.detach().numpy()),
}


def write_to_an_early_alias(kind):
    held = []

    def compile(model):
        held.extend([EARLY_ALIASES[kind](model.to(DEVICE)), model.head.bias.data])
        return shard(model)

    pair = Pair(models.mlp, compile=compile).train()
    bias = weakref.ref(held.pop().untyped_storage())
    held[0].copy_(held.pop().flip(0))  # the same values, in another order
    with pytest.raises(RuntimeError, match="shared memory with head.weight before"):
        pair.backward()
    pair.train()
    assert bias() is None


def write_to_what_became_data():
    pair = Pair(models.mlp, kernels=None)
    vector = nn.utils.parameters_to_vector(pair.oracle.parameters()).detach()
    for _ in range(3):
        vector.mul_(0.5)
        nn.utils.vector_to_parameters(vector, pair.model.parameters())
        nn.utils.vector_to_parameters(vector.clone(), pair.oracle.parameters())
        pair.train(steps=2)
    vector.data[-1] += 1
    with pytest.raises(RuntimeError, match="became the .data of head.bias"):
        pair.backward()
    # As an average of the weights is swapped in for an evaluation, and later updated.
    weight, average = pair.model.head.weight, torch.ones(5, 12, device=DEVICE)
    backup, weight.data = weight.data, average
    weight.data = backup
    average.mul_(2)
    pair.train()
    weight.data = average
    storage = weakref.ref(average.normal_().untyped_storage())
    del average
    for param in pair.model.blocks.parameters():
        param.data = whole(param).to(DEVICE)
    assert storage() is None
    with pytest.raises(RuntimeError, match="became the .data of head.weight"):
        pair.backward()


def write_to_what_became_grad():
    pair = Pair(models.mlp, kernels=None)
    flat, head, kept = torch.zeros(65, device=DEVICE), pair.model.head, []
    for _ in range(3):
        for param, part in zip(head.parameters(), flat.split([60, 5]), strict=True):
            param.grad = part.add_(1).view(param.shape)
            kept.append(param.grad)
        pair.optimizer.step()
    flat.mul_(1)  # even a write that leaves the values, as `zero_` would on a buffer never used
    with pytest.raises(RuntimeError, match="became the .grad of head.weight"):
        pair.optimizer.step()


@pytest.mark.parametrize("script", [write_to_what_became_data, write_to_what_became_grad])
def test_a_write_to_a_tensor_that_was_assigned_raises(ranks, script):
    ranks(2).run(script)


@pytest.mark.parametrize("kind", EARLY_ALIASES)
def test_a_write_to_an_alias_from_before_sharding_raises(ranks, kind):
    if kind == "array" and DEVICE == "cuda":
        pytest.skip("numpy shares no memory with a GPU")
    ranks(2).run(write_to_an_early_alias, kind)


def interrupt_step():
    pair = Pair(models.mlp).train(steps=9)

    def interrupt(*_):
        raise KeyboardInterrupt

    pair.backward()
    with pair.optimizer.register_step_pre_hook(interrupt), pytest.raises(KeyboardInterrupt):
        pair.optimizer.step()
    for model in (pair.model, pair.oracle):
        model.head.weight.data[3].zero_()
    assert not whole(pair.model.head.weight)[3].any()
    pair.zero_grad().train()


def test_a_write_lands_after_an_interrupted_step(ranks):
    ranks(2).run(interrupt_step)


class Normed(models.Block):
    """In 16 bits, uncompiled code saves only the cast of its input."""

    def forward(self, x):
        wide = x.float()
        return self.down(self.up((wide * wide.square().mean(-1, True).rsqrt()).to(x.dtype)))


def overwrite_an_activation(rows):
    model = shard(models.Net(Normed).bfloat16(), "inductor")
    seen = []
    model.blocks[1].register_forward_pre_hook(lambda _, args: seen.append(args[0]))
    for step in range(6):
        loss = model(models.rows(0, rows).bfloat16()).sum()
        given, is_written = seen.pop(), step in (3, 4)
        given.data.copy_(given.flip(0) if is_written else given)
        with (
            pytest.raises(RuntimeError, match="input was changed") if is_written else nullcontext()
        ):
            loss.backward(inputs=list(model.parameters()) if step == 4 else None)


@asserts_on_the_device
def test_a_write_to_an_input_that_only_compiled_code_saves_raises(ranks):
    ranks(2).run(overwrite_an_activation, 3)


class Gate(models.Block):
    """Its kernels save a flat alias of its input, and one of its result."""

    def forward(self, x):
        return self.down(self.up(x).tanh()).flatten(0, 1).sigmoid().view_as(x)


def overwrite_what_autograd_saves():
    model, seen = shard(models.Net(Gate), "inductor"), []
    model.blocks[1].register_forward_hook(lambda _, args, out: seen.extend([args[0], out]))
    x = models.rows(0).view(2, 4, 12)
    for step in range(8):
        loss = model(x).sum()
        if is_written := step in (0, 6, 7):
            seen[-1 if step == 7 else -2].detach().mul_(2)
        with pytest.raises(RuntimeError, match="inplace") if is_written else nullcontext():
            loss.backward()


def test_a_write_to_a_saved_input_or_result_raises_as_in_one_process(ranks):
    ranks(2).run(overwrite_what_autograd_saves)


def halve_input_under_a_penalty(rows):
    def body(model, seed):
        y = model(x := models.rows(seed).requires_grad_(), rows, True)
        (slope,) = torch.autograd.grad(y.sum(), x, create_graph=True)
        (slope.square().mean() + y.mean()).backward()

    Pair(lambda: (Shares(Conditioned), None)).train(body, planned=False)


def test_a_second_derivative_sees_the_input_as_it_was(ranks):
    ranks(2, "cpu").run(halve_input_under_a_penalty, 8)


class Binary(nn.Linear):
    """A straight-through estimator, which edits a cast of its weight."""

    def forward(self, x):
        weight = self.weight.to(torch.bfloat16)
        weight.t().data.sign_()
        return nn.functional.linear(x.bfloat16(), weight).float() / 9


def edit_a_cast():
    def build():
        net = models.Net()
        net.blocks[1].up = Binary(12, 17, bias=False)
        return net, models.square_loss

    Pair(build, kernels=None).train()


def test_backward_reads_a_cast_as_the_layer_edited_it(ranks):
    ranks(2).run(edit_a_cast)


def write_before_backward(kernels):
    pair = Pair(models.mlp, kernels=kernels).train()
    with torch.autocast(DEVICE, torch.bfloat16):
        loss = pair.loss(pair.model, 0)
    pair.model.blocks[1].down.weight.data.mul_(2)
    with pytest.raises(RuntimeError, match="blocks.1.down.weight changed between"):
        loss.backward()


@pytest.mark.parametrize("kernels", [None, "eager"])
def test_backward_never_casts_a_weight_that_has_changed(ranks, kernels):
    ranks(2).run(write_before_backward, kernels)
