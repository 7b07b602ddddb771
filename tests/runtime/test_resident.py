"""Weights that do not change stay unsharded between calls, and give the same results."""

import gc
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import fsdpc
from fsdpc import CPUOffloadPolicy, MixedPrecisionPolicy
from fsdpc.runtime.comm import agreement
from fsdpc.runtime.model.interceptor import require_model_state
from tests.api.test_accumulation import accumulate, loss_of
from tests.support import models
from tests.support.memory import allocator_peak
from tests.support.oracle import Pair, shard, traffic
from tests.support.ranks import DEVICE, Ranks


def adapted():
    """Like LoRA: a small trainable weight in each block, so backward reads the frozen ones."""
    model = models.Net(depth=4, width=12, hidden=600).requires_grad_(False)
    for block in model.blocks:
        block.down.bias.requires_grad_(True)
    return model, models.square_loss


def by_hand(blocks, **settings):
    def compile(model):
        for module in (*blocks(model.to(DEVICE)), model):
            fsdpc.fully_shard(module, **settings)
        return model

    return compile


def wire(pair, action):
    with traffic() as seen:
        action()
    return seen.wire(pair.model_state)


def held(pair):
    return sum(
        weight.copy is not None and not weight.is_pinned for weight in pair.model_state.weights
    )


def evaluate(pair, mode=torch.no_grad, **tolerance):
    x = models.rows(pair.rank)
    with mode():
        torch.testing.assert_close(pair.model(x).float(), pair.oracle(x), **tolerance)


def train_adapters(case):
    options, tolerance = {"kernels": None}, {}
    if case == "compiled":
        options = {}
    elif case == "fully_shard":
        options = {"compile": by_hand(lambda model: model.blocks)}
    elif case == "hsdp, offload and bf16":
        options["mesh"] = init_device_mesh(DEVICE, (2, 2), mesh_dim_names=("replicate", "shard"))
        options["mp_policy"] = MixedPrecisionPolicy(torch.bfloat16)
        options["offload_policy"], tolerance = CPUOffloadPolicy(), dict(atol=1e-2, rtol=1e-2)
    pair = Pair(adapted, **options).train(**tolerance)
    with traffic() as seen:
        pair.train(steps=1, **tolerance)
    assert seen.wire(pair.model_state) < 0.05 and not seen.requests
    assert all(name.endswith("down.bias") for names in seen.gathers for name in names)
    assert "keep across steps" in str(fsdpc.explain(pair.model))


@pytest.mark.parametrize("case", ["compiled", "fully_shard"])
def test_frozen_weights_are_gathered_once(ranks, case):
    ranks(2).run(train_adapters, case)


@pytest.mark.sampled(1)
@pytest.mark.parametrize(("size", "case"), [(2, "plain"), (4, "hsdp, offload and bf16")])
def test_on_the_simulator(ranks, size, case):
    ranks(size, "sim").run(train_adapters, case)


def accumulate_adapters():
    pair = Pair(adapted, kernels=None)
    step = fsdpc.forward_backward(pair.model, loss_of)
    sent = [wire(pair, lambda: accumulate(pair, step, (3, 2))) for _ in range(3)]
    pair.check()
    assert sent[-1] < 0.05


def test_the_microbatch_loop(ranks):
    ranks(2).run(accumulate_adapters)


def steady_agreements():
    pair = Pair(adapted, kernels=None).train(steps=12)
    with mock.patch.object(agreement, "agree", wraps=agreement.agree) as awaited:
        pair.train(steps=1)
    return awaited.call_count


def test_a_steady_step_has_four_agreements(ranks):
    assert ranks(2).run(steady_agreements) == [4] * 2


def stay_sharded(options):
    if "reshard_after_forward" in options:
        options = {"compile": by_hand(lambda model: model.blocks, **options)}
    pair = Pair(adapted, **options).train()
    assert [wire(pair, lambda: evaluate(pair)) for _ in range(3)] == [1, 1, 1] and not held(pair)


@pytest.mark.parametrize(
    "options", [{"memory_budget": "min", "kernels": None}, {"reshard_after_forward": True}]
)
def test_nothing_stays_if_the_script_says_so(ranks, options):
    ranks(2).run(stay_sharded, options)


def evaluate_between_steps(budget, expected):
    pair = Pair(models.mlp, kernels=None, memory_budget=budget)
    for each in expected:
        pair.train()
        assert not held(pair)
        assert [wire(pair, lambda: evaluate(pair)) for _ in each] == each


@pytest.mark.parametrize(
    ("budget", "expected"), [("auto", [[1, 0, 0], [1, 0]]), ("1GiB", [[1, 1, 0], [1, 0]])]
)
def test_a_run_of_evaluation_steps(ranks, budget, expected):
    ranks(2).run(evaluate_between_steps, budget, expected)


def infer_then_train():
    pair = Pair(adapted, kernels=None).train()
    pair.model_state.reshard()
    evaluate(pair, torch.inference_mode)
    assert wire(pair, lambda: pair.train(steps=1)) < 0.05


def test_copies_from_inference_mode_serve_training(ranks):
    ranks(2).run(infer_then_train)


def generate(pair, count):
    settings = dict(max_new_tokens=count, min_new_tokens=count, do_sample=False)
    prompt = models.tokens(pair.rank)
    with traffic() as seen:
        found = pair.model.generate(prompt, **settings)
    assert torch.equal(found, pair.oracle.generate(prompt, **settings))
    return seen.wire(pair.model_state)


def talker():
    return models.llama(use_cache=True)


def generate_twice(budget):
    pair = Pair(talker, kernels=None, memory_budget=budget)
    sent = [generate(pair, 32 if budget != "min" else 4), generate(pair, 2 + 3 * pair.rank)]
    pair.train(steps=1)
    return [*sent, generate(pair, 4)]


@pytest.mark.parametrize("budget", ["auto", "1GiB"])
def test_generate_sends_one_model(ranks, budget):
    assert ranks(2).run(generate_twice, budget) == [[1, 0, 1]] * 2


def test_generate_under_min(ranks):
    assert all(sent >= 4 for sent in ranks(2).run(generate_twice, "min")[0])


def generate_by_hand(reshard):
    compile = by_hand(lambda model: model.model.layers, reshard_after_forward=reshard)
    pair = Pair(talker, compile=lambda model: shard(compile(model), None, memory_budget="min"))
    for _ in range(2):
        for module in pair.model.modules() if reshard else ():
            if isinstance(module, fsdpc.FSDPModule):
                module.unshard()
        assert generate(pair, 3 + pair.rank) == (0 if reshard else 1)
        assert not any(weight.is_pinned for weight in pair.model_state.weights)
        pair.train(steps=1)


@pytest.mark.parametrize("reshard", [True, False])
def test_generate_honours_unshard_and_reshard_after_forward(ranks, reshard):
    ranks(2).run(generate_by_hand, reshard)


def edit(pair, how):
    """Changes a frozen weight. Row 0 is on the first rank."""
    param, expected = pair.model.blocks[1].up.weight, pair.oracle.blocks[1].up.weight
    if how == "on all ranks":
        param.data.mul_(0.5)
        expected.data.mul_(0.5)
    elif how == "new data":
        for _ in range(2):
            param.data, expected.data = param.data * 0.9, expected.data * 0.9
    elif how == "load":
        pair.model.load_state_dict({k: v * 0.9 for k, v in pair.model.state_dict().items()})
        pair.oracle.load_state_dict({k: v * 0.9 for k, v in pair.oracle.state_dict().items()})
    elif how == "cast":
        pair.model.bfloat16().float()
        pair.oracle.bfloat16().float()
    else:
        expected.data[0] += 1
        if pair.rank == 0:
            (param.to_local() if how == "on one rank" else param.to_local().data)[0] += 1


def edit_between_calls():
    pair = Pair(adapted, kernels=None).train(steps=6)
    for how in ("on all ranks", "on one rank", "with no mark", "new data", "load", "cast"):
        edit(pair, how)
        with traffic() as seen:
            pair.train(steps=1)
        assert not seen.requests and (how != "on all ranks" or seen.wire(pair.model_state) < 0.2)
        assert wire(pair, lambda: pair.train(steps=1)) < 0.05
        evaluate(pair)
        edit(pair, how)
        evaluate(pair)
        pair.train(steps=2)


def test_a_write_between_calls_is_seen_by_all_ranks(ranks):
    ranks(2).run(edit_between_calls)


def edit_before_generating_alone():
    pair = Pair(talker, kernels=None)
    generate(pair, 2)
    pair.oracle.lm_head.weight.data[:5] *= -3
    if pair.rank == 0:
        pair.model.lm_head.weight.to_local().data[:5] *= -3
    generate(pair, 2 + 4 * pair.rank)


def test_a_write_before_generate(ranks):
    ranks(2).run(edit_before_generating_alone)


class Leaky(models.Net):
    def forward(self, x):
        self.head.register_forward_hook(lambda head, *_: setattr(self, "seen", [head.weight]))
        return super().forward(x)


def edit_a_copy():
    pair = Pair(lambda: (Leaky(), None), kernels=None)
    evaluate(pair)
    if pair.rank == 0:
        pair.model.seen[0].zero_()
    evaluate(pair)


def test_a_copy_that_the_script_changed_is_not_used(ranks):
    ranks(2).run(edit_a_copy)


def drop_and_go_on():
    pair = Pair(adapted, compile=by_hand(lambda model: model.blocks)).train()
    everything = held(pair)
    pair.model.blocks[0].reshard()
    assert held(pair) == everything - 3
    pair.train(steps=1)

    def reshard_before_backward(model, seed):
        loss = models.square_loss(model, seed)
        if model is pair.model and pair.rank == 1:
            model.blocks[2].reshard()
        loss.backward()

    pair.train(reshard_before_backward, planned=False).train()
    assert held(pair) == everything

    def fail(*_):
        if pair.rank == 1:
            raise ValueError("no luck")

    with pair.model.head.register_forward_hook(fail), pytest.raises(Exception, match="no luck"):
        pair.backward()
    assert not held(pair)
    pair.train(steps=2)
    assert held(pair) == everything


def test_reshard_and_failure_drop_them(ranks):
    ranks(2).run(drop_and_go_on)


def two_forwards():
    def body(model, seed):
        with torch.no_grad():
            target = model(models.rows(seed + 20))
        chosen, rejected = model(models.rows(seed)), model(models.rows(seed + 10))
        (chosen - rejected - target).square().mean().backward()

    pair = Pair(adapted, kernels=None).train(body, steps=4)
    assert wire(pair, lambda: pair.train(body, steps=1)) < 0.05


def test_several_forwards_to_a_step(ranks):
    ranks(2).run(two_forwards)


def with_reference(order):
    reference = Pair(lambda: (models.Net().requires_grad_(False), None), kernels=None)
    pair = Pair(models.mlp, kernels=None)

    def loss(model, x):
        frozen = reference.model if model is pair.model else reference.oracle
        output = model(x) if order != "first" else None
        with torch.no_grad():
            target = frozen(x + 1)
        return ((model(x) if output is None else output) - target).square().mean()

    def body(model, seed):
        if order == "inside" and model is pair.model:
            step([models.rows(seed)])
        else:
            loss(model, models.rows(seed)).backward()

    step = fsdpc.forward_backward(pair.model, loss)
    pair.train(body, steps=5)
    assert wire(pair, lambda: pair.train(body, steps=1)) <= 3  # its own, at the most
    assert held(reference) == len(reference.model_state.weights)
    reference.oracle.head.bias.data[0] += 1
    if pair.rank == 0:
        reference.model.head.bias.to_local()[0] += 1
    pair.train(body)


@pytest.mark.parametrize("order", ["first", "between", "inside"])
def test_a_frozen_reference(ranks, order):
    ranks(2).run(with_reference, order)


@pytest.fixture(scope="module")
def fresh():
    """No model of an earlier test counts against a budget here."""
    pool = Ranks(2, freeze=False)
    yield pool
    pool.stop()


def large():
    return models.Net(depth=8, width=128, hidden=1024)


def job(kind, budget):
    """The peak from the first step on, and what the last step sends, both in models."""
    gc.collect()
    gc.freeze()  # each profile collects, which takes long with all modules in sight
    torch.manual_seed(0)
    size, model = sum(param.nbytes for param in large().parameters()), large()
    for name, param in model.named_parameters():
        param.requires_grad_(kind != "adapters" or name.endswith("down.bias"))
    options = dict(kernels=None, memory_budget=int(budget * size))
    both = [model := shard(model, **options)]
    if kind.startswith("reference"):
        both.append(shard(large().requires_grad_(False), **options))
    shards = sum(p.numel() * 4 // dist.get_world_size() for m in both for p in m.parameters())
    x, found = models.rows(0, 32, 128), []

    def without_gradients():
        with torch.no_grad():
            return both[-1](x)

    with allocator_peak(found):
        optimizer = torch.optim.AdamW(model.parameters(), foreach=False)
        for _ in range(4):
            with traffic() as seen:
                if kind == "reference first":
                    without_gradients()
                loss = model(x).square().mean()
                if kind == "reference between":
                    without_gradients()
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
                for _ in range(2 * (kind == "evaluation")):
                    without_gradients()
    gc.unfreeze()
    return (shards * (DEVICE == "cpu") + found[0]) / size, seen.bytes / size


@pytest.mark.sampled(1)
@pytest.mark.parametrize(
    ("kind", "budgets"),
    [
        ("adapters", (1.0, 1.4, 2.0)),
        ("evaluation", (2.6, 4.0)),
        ("reference first", (3.5, 5.0)),
        ("reference between", (3.1, 4.0, 5.0)),
    ],
)
def test_they_stay_as_far_as_the_budget_allows(fresh, kind, budgets):
    peaks, sent = zip(*(fresh.run(job, kind, budget)[0] for budget in budgets), strict=True)
    assert all(peak <= budget for peak, budget in zip(peaks, budgets, strict=True)), peaks
    assert sent[0] > sent[-1] and sent[-1] <= {"adapters": 0.05, "evaluation": 4.01}.get(kind, 3.01)


def evaluate_beside_unreduced_gradients():
    model = shard(models.Net(depth=6, width=256, hidden=1024), memory_budget="30MB")
    optimizer = torch.optim.SGD(model.parameters())
    x, kept = models.rows(0, 4, 256), []
    weights = require_model_state(model, "test").weights
    for has_gradients in (False, True):
        if has_gradients:
            with model.no_sync():
                model(x).sum().backward()
        with torch.no_grad():
            for _ in range(4):
                model(x)
        kept.append(sum(w.unsharded_bytes for w in weights if w.copy))
    state = sum(w.shard_bytes + w.gradient_bytes() for w in weights)
    optimizer.zero_grad()
    return kept, state


def test_residents_leave_room_for_unreduced_gradients(ranks):
    for (alone, beside), state in ranks(2).run(evaluate_beside_unreduced_gradients):
        assert beside + state <= 30e6 < alone + state
