"""What libraries and training recipes do to modules, autograd and optimizers."""

import copy
import functools
import io

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor
from torch.nn.utils import parametrizations, prune
from torch.optim import swa_utils

from tests.support import models
from tests.support.oracle import Pair, sgd

both_paths = pytest.mark.parametrize("kernels", [None, "eager"])
close = functools.partial(torch.testing.assert_close, atol=1e-5, rtol=1e-4)


def unwrapped(model):
    return getattr(model, "_orig_mod", model)


def sides(pair):
    """Each model, its optimizer, and the seeds whose losses it averages in this step."""
    yield pair.model, pair.optimizer, [pair.seed(pair.rank)]
    yield pair.oracle, pair.oracle_optimizer, [pair.seed(rank) for rank in range(pair.size)]


REPARAMETRISATIONS = {
    "weight_norm": parametrizations.weight_norm,
    "weight_norm hook": nn.utils.weight_norm,
    "spectral_norm": parametrizations.spectral_norm,
    "orthogonal": parametrizations.orthogonal,
    "prune": lambda linear: prune.l1_unstructured(linear, "weight", 0.4),
}


def reparametrised(name, kernels):
    def build():
        model = models.Net()
        for linear in (*(block.up for block in model.blocks), model.head):
            REPARAMETRISATIONS[name](linear)
            if "weight" in vars(linear):  # deepcopy takes only leaves
                linear.weight = linear.weight.detach()
        return model, models.square_loss

    def body(model, seed):
        # The oracle runs once per rank, but its power iteration may advance only once per step.
        before = [buffer.clone() for buffer in model.buffers()]
        models.square_loss(model, seed).backward()
        if model is pair.oracle and seed % 100 < pair.size - 1:
            for buffer, value in zip(model.buffers(), before, strict=True):
                buffer.copy_(value)

    pair = Pair(build, kernels=kernels)
    pair.train(body, atol=1e-4)
    close(pair.model.eval()(models.rows(7)), pair.oracle.eval()(models.rows(7)), atol=1e-3)


@pytest.mark.sampled(1)
@both_paths
@pytest.mark.parametrize("name", REPARAMETRISATIONS)
def test_weights_computed_from_parameters(ranks, name, kernels):
    ranks(2).run(reparametrised, name, kernels)


class Recurrent(nn.Module):
    def __init__(self, width, hidden):
        super().__init__()
        self.lstm = nn.LSTM(width, width)

    def forward(self, x):
        self.lstm.flatten_parameters()
        return x + self.lstm(x)[0]


def recurrent():
    pair = Pair(lambda: (models.Net(Recurrent), models.square_loss), kernels=None).train()
    for block in pair.model.blocks:
        for cached in block.lstm._flat_weights:
            sharded = cached is None or isinstance(cached, DTensor)
            assert sharded or not cached.untyped_storage().nbytes(), "a whole weight is still held"
    close(copy.deepcopy(pair.model)(models.rows(7)), pair.oracle(models.rows(7)))


def test_an_lstm_keeps_no_whole_weight(ranks):
    ranks(2).run(recurrent)


def assign_data(way):
    pair = Pair(models.mlp, kernels=None).train(steps=1)
    for model in (pair.model, pair.oracle):
        for param, plain in zip(model.parameters(), pair.oracle.parameters(), strict=True):
            if way == "sharded":
                param.data = param.data.clamp(-0.1, 0.1)
            elif way == "whole":
                param.data = torch.full_like(plain, 0.05)
            else:
                param.data.copy_(torch.full_like(plain, 0.05))
    pair.check()
    pair.train()


@pytest.mark.parametrize("way", ["sharded", "whole", "copy of a whole"])
def test_assigning_to_data(ranks, way):
    ranks(2).run(assign_data, way)


def average(way):
    pair, outputs = Pair(models.mlp, kernels=None), []
    both = (pair.model, pair.oracle)
    if way == "data":
        averages = [[param.data.clone() for param in model.parameters()] for model in both]
    else:
        update = swa_utils.get_ema_multi_avg_fn(0.7) if way == "ema" else None
        averages = [swa_utils.AveragedModel(model, multi_avg_fn=update) for model in both]
    for _ in range(3):
        pair.train(steps=1)
        for model, kept in zip(both, averages, strict=True):
            if way != "data":
                kept.update_parameters(model)
                outputs.append(kept(models.rows(7)).detach())
                continue
            swaps = []
            for param, shadow in zip(model.parameters(), kept, strict=True):
                shadow.mul_(0.7).add_(param.data, alpha=0.3)
                swaps.append((param, param.data.clone()))
                param.data.copy_(shadow)
            with torch.no_grad():
                outputs.append(model(models.rows(7)))
            for param, live in swaps:
                param.data.copy_(live)
        close(*outputs[-2:])
    pair.train()


@pytest.mark.parametrize("way", ["data", "ema", "swa"])
def test_averaged_weights(ranks, way):
    ranks(2).run(average, way)


def lora():
    from peft import LoraConfig, get_peft_model

    model, loss = models.llama(2)
    config = LoraConfig(r=3, target_modules=["q_proj", "up_proj"], init_lora_weights=False)
    return get_peft_model(model, config), loss


def without_adapter(kernels):
    def body(model, seed):
        ids = models.tokens(seed)
        output = model(input_ids=ids, labels=ids)
        with torch.no_grad(), model.disable_adapter():
            reference = model(input_ids=ids).logits
        (output.loss + (output.logits - reference).square().mean()).backward()

    Pair(lora, kernels=kernels).train(body, steps=4)


@pytest.mark.sampled(0.2)
@both_paths
def test_a_reference_pass_with_the_adapter_disabled(ranks, kernels):
    ranks(2).run(without_adapter, kernels)


def merge(way):
    pair, ids = Pair(lora, kernels=None).train(steps=2), models.tokens(7)
    expected = pair.oracle(input_ids=ids).logits.detach()
    if way == "unload":
        close(pair.model.merge_and_unload()(input_ids=ids).logits, expected)
        return
    for model in (pair.model, pair.oracle):
        model.merge_adapter(safe_merge=way == "safe")
        with torch.no_grad():
            close(model(input_ids=ids).logits, expected)
    pair.check()
    pair.model.unmerge_adapter(), pair.oracle.unmerge_adapter()
    pair.train()


@pytest.mark.sampled(1)
@pytest.mark.parametrize("way", ["plain", "safe", "unload"])
def test_merging_an_adapter(ranks, way):
    ranks(2).run(merge, way)


class Sharpness(torch.optim.Optimizer):
    """Steps an inner optimizer with the gradient from a point a little way uphill."""

    def __init__(self, params):
        super().__init__(params, {})
        self.inner = sgd(self.param_groups[0]["params"])

    @torch.no_grad()
    def step(self, closure):
        params = self.param_groups[0]["params"]
        closure()
        norm = torch.stack([param.grad.norm() for param in params]).norm()
        moves = [param.grad * (0.05 / norm) for param in params]
        for param, move in zip(params, moves, strict=True):
            param.add_(move)
        closure()
        for param, move in zip(params, moves, strict=True):
            param.sub_(move)
        self.inner.step()


WITH_CLOSURE = {
    "sgd": sgd,
    "reads a weight first": sgd,
    "sam": Sharpness,
}


def step_with_closure(name):
    pair = Pair(models.mlp, WITH_CLOSURE[name], kernels=None)

    def loss(model, seed):
        extra = 0
        if name == "reads a weight first":
            extra = nn.functional.linear(models.rows(seed), model.head.weight).square().mean()
        return extra + pair.loss(model, seed)

    @torch.enable_grad()
    def closure(model, optimizer, seeds):
        optimizer.zero_grad()
        mean = sum(loss(model, seed) for seed in seeds) / len(seeds)
        mean.backward()
        total = mean.detach().cpu().clone()
        dist.all_reduce(total)
        return total / pair.size

    for _ in range(3):
        for model, optimizer, seeds in sides(pair):
            optimizer.step(functools.partial(closure, model, optimizer, seeds))
        pair.steps += 1
    pair.check(atol=1e-4)


@pytest.mark.sampled(1)
@pytest.mark.parametrize("name", WITH_CLOSURE)
def test_forward_inside_the_optimizers_step(ranks, name):
    ranks(2).run(step_with_closure, name)


def transform():
    pair = Pair(models.mlp, kernels=None)
    with pytest.raises(RuntimeError, match="torch.func transform"):
        torch.func.vmap(pair.model)(models.rows(0).view(2, 4, 12))
    pair.train()


def test_function_transforms_are_refused(ranks):
    ranks(2).run(transform)


def call_functionally():
    pair, outputs = Pair(models.mlp, kernels=None).train(steps=1), []
    for model in (unwrapped(pair.model), pair.oracle):
        halves = {name: param.detach() / 2 for name, param in model.named_parameters()}
        with torch.no_grad():
            outputs.append(torch.func.functional_call(model, halves, models.rows(7)))
    close(*outputs)
    with pytest.raises(RuntimeError, match="functional_call cannot swap in whole tensors"):
        torch.func.functional_call(unwrapped(pair.model), halves, models.rows(7))
    pair.train()


def test_functional_call(ranks):
    ranks(2).run(call_functionally)


class FusedLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        out = nn.functional.linear(x, weight)
        ctx.save_for_backward(x, weight, out)
        return out.square().mean()

    @staticmethod
    def backward(ctx, grad):
        x, weight, out = ctx.saved_tensors
        slope = out * (2 * grad / out.numel())
        return slope @ weight, slope.T @ x


class Headless(models.Net):
    def forward(self, x, fuse):
        for block in self.blocks:
            x = block(x)
        return FusedLoss.apply(x, self.head.weight) if fuse else x


def fused_loss(where):
    def loss(model, seed):
        out = model(models.rows(seed), where == "forward")
        return out if where == "forward" else FusedLoss.apply(out, model.head.weight)

    Pair(lambda: (Headless(), loss), kernels=None).train(planned=where == "forward")


@pytest.mark.parametrize("where", ["forward", "loss"])
def test_a_custom_function_takes_the_weight_of_a_module_that_is_not_called(ranks, where):
    ranks(2).run(fused_loss, where)


def step_in_backward():
    pair = Pair(models.mlp, kernels=None)

    def step(optimizer, _):
        optimizer.step()
        optimizer.zero_grad()

    for param in pair.model.parameters():
        param.register_post_accumulate_grad_hook(functools.partial(step, sgd([param])))
    for _ in range(4):
        pair.backward()
        assert all(param.grad is None for param in pair.model.parameters())
        pair.step()
    pair.check()


def test_the_optimizer_steps_in_backward(ranks):
    ranks(2).run(step_in_backward)


def pickle_the_model():
    with pytest.raises(TypeError, match="Save its state_dict"):
        torch.save(Pair(models.mlp, kernels=None).model, io.BytesIO())


def test_a_pickle_of_the_model_is_refused(ranks):
    ranks(2).run(pickle_the_model)
