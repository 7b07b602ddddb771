"""Random scripts against one process. FSDPC_SEEDS=1000 runs more of them.

A script may end in two ways: with the oracle's values, or with an error of ours on every rank.
"""

import contextlib
import copy
import os
import random
import tempfile
import traceback
import warnings
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional as F  # noqa: F401  (for the scripts, like `local`)

import fsdpc
from fsdpc.passes.planner.forecast import MemoryBudgetError
from fsdpc.runtime.model.loop.group import Group
from tests.api.test_fully_shard import by_hand
from tests.parity.test_edits import full, local, plain  # noqa: F401
from tests.parity.test_whole_values import Counts, clip_adaptively  # noqa: F401
from tests.support import models
from tests.support.jamming import always_jam
from tests.support.oracle import shard

WEIGHTS = ["blocks[0].up.weight", "blocks[1].down.weight", "blocks[2].up.bias", "head.weight"]
ALIASES = ["{}", "{}.data", "{}.detach()", "{}[1:4]", "{}.data[3:]", "{}.view(-1)[2:14]", "{}[0]"]
LOCAL_ALIASES = ["local({})", "local({}).data", "local({}.detach())"]
EDITS = [
    "{}.mul_(0.8)",
    "{}.fill_(0.05)",
    "{}.clamp_(-0.1, 0.2)",
    "torch._foreach_add_([{}], 0.01)",
]
WHOLE_EDITS = ["{0}.mul_(plain(*{0}.shape) > 0)", "{0}[...] = 0.1", "seeded({0}).normal_(0, 0.1)"]
TERMS = [
    *("0", "0", "0", "{}.square().sum() / 9", "(full({}) * x[0, 0]).sin().mean()"),
    *("({0} - 0.5 * {0}.detach().clone()).square().mean()", "({}[1:3] * x.mean()).sum()"),
]
# Uses of a wide head's logits, `z`, with the labels `y`.
LOSSES = [
    *["F.cross_entropy(z, y)"] * 4,
    "F.cross_entropy(z[1:] * 0.5, y[1:], label_smoothing=0.1)",
    "F.cross_entropy(z, y) + 0.01 * z.logsumexp(-1).square().mean()",
    "F.cross_entropy(z, y) * (1 + 0 * (z.argmax(-1) == y).float().mean())",
    "-(z.softmax(-1) * z.log_softmax(-1)).sum(-1).mean()",
    "F.cross_entropy(z.double(), y).float() + z[:2].square().mean()",
    "(z.grad_fn and z.grad_fn.register_prehook(halve), F.cross_entropy(z, y))[1]",
]
FAILURES = ["forward", "backward", "step"]
OPTIMIZERS = [
    *["torch.optim.SGD(params, lr=0.02, momentum=0.9, weight_decay=0.1)"] * 3,
    *("torch.optim.AdamW(params, lr=0.003, eps=1e-2)", "Counts(params, lr=0.1)"),
    "torch.optim.RMSprop(params, lr=0.002, eps=1e-1, centered=True)",
]

SEEDS = range(int(os.environ.get("FSDPC_SEEDS", 12)))


def random_script(seed):
    chance, names = random.Random(seed), []
    is_wide = chance.random() < 0.3

    def weight():
        return "m." + chance.choice(WEIGHTS)

    def edit(target=None):
        if target is None and names and chance.random() < 0.4:
            return chance.choice(EDITS).format(chance.choice(names))
        target = target or weight()
        kinds = chance.choice([(ALIASES, EDITS), (ALIASES, WHOLE_EDITS), (LOCAL_ALIASES, EDITS)])
        return chance.choice(kinds[1]).format(chance.choice(kinds[0]).format(target))

    def loss():
        first = "m(x).square().mean()"
        if is_wide:
            first = f"(lambda z, y: {chance.choice(LOSSES)})(m(x), torch.arange(len(x)) % 7)"
        return f"lambda x: {first} + {chance.choice(TERMS).format(weight())}"

    def step():
        return f"s.forward({loss()}); s.backward(); opt.step(); opt.zero_grad()"

    def alias():
        names.append(f"alias{len(names)}")
        return f"{names[-1]} = {chance.choice(ALIASES + LOCAL_ALIASES).format(weight())}"

    def gradient_edit():
        return f"if {(grad := weight() + '.grad')} is not None: {edit(grad)}"

    def block():
        return f"m.blocks[{chance.randrange(3)}]"

    # Each is (how often, a function that gives the line).
    actions = [
        (8, step),
        (2, lambda: f"{block()}.shift{chance.choice(['', '.data', '[2:5]'])}.add_(0.3)"),
        (1, lambda: f"s.fail({loss()}, {block()}, {chance.choice(FAILURES)!r})"),
        (1, lambda: f"s.see(torch.tensor({weight()}.tolist()))"),
        (1, lambda: f"s.see(torch.tensor({weight()}.norm().item()))"),
        (1, lambda: "clip_adaptively([p for p in m.parameters() if p.grad is not None])"),
        (3, lambda: f"s.forward({loss()})"),
        (3, lambda: f"s.forward({loss()}); s.backward()"),
        (2, lambda: "s.backward()"),
        (
            1,
            lambda: (
                f"s.forward({loss()}, sync=False); s.backward(); s.forward({loss()}); s.backward()"
            ),
        ),
        (3, lambda: f"s.accumulate({loss()}, {chance.randint(1, 3)})"),
        (2, lambda: f"s.accumulate({loss()}, 3, between={edit()!r})"),
        (2, lambda: "opt.step()"),
        (2, lambda: f"opt.zero_grad(set_to_none={chance.random() < 0.5})"),
        (1, lambda: "s.see(m(models.rows(7)))"),
        (1, lambda: f"s.see({chance.choice(ALIASES).format(weight())})"),
        (1, lambda: f"s.see({weight()}.grad)"),
        (4, edit),
        (2, alias),
        (2, gradient_edit),
        (1, lambda: f"{(w := weight())}.data = {w}.data * 0.9"),
        (1, lambda: "s.see(nn.utils.clip_grad_norm_(m.parameters(), 0.5))"),
        (1, lambda: f"if {(w := weight())}.requires_grad: {w}.register_hook(lambda g: g * 0.5)"),
        (1, lambda: f"{block()}.register_forward_hook(lambda _, __, out: out * 0.9)"),
        (1, lambda: f"{block()}.requires_grad_({chance.random() < 0.4})"),
        (1, lambda: "saved = copy.deepcopy(m.state_dict())"),
        (1, lambda: "m.load_state_dict(saved)"),
        (0.3, lambda: "s.export()"),
        (1, lambda: f"s.setting({block()}, 'set_reshard_after_backward', {chance.random() < 0.2})"),
        (1, lambda: f"s.setting({block()}, 'set_reshard_after_forward', {chance.random() < 0.5})"),
        (1, lambda: f"s.setting({(b := block())}, 'unshard'); {b}.up.weight[2:12].mul_(0.5)"),
    ]
    often, lines = zip(*actions, strict=True)
    script = [each() for each in chance.choices(lines, often, k=chance.randint(6, 16))]
    form = chance.choice(["fully_shard", "fully_shard", "auto", "min", chance.uniform(1.0, 2.0)])
    if chance.random() < 0.3:  # so that all else first happens under the final plan
        script.insert(0, f"for _ in range(9): {step()}")
    elif chance.random() < 0.6:  # and likewise under a jammed plan
        looped = f"s.accumulate({loss()}, 3); opt.step(); opt.zero_grad()"
        script = [f"for _ in range(4): {looped}", *script, looped]
    optimizer = f"params = list(m.parameters()); opt = {chance.choice(OPTIMIZERS)}"
    return (form, is_wide), [optimizer, *script]


class Shifted(models.Block):
    def __init__(self, width, hidden):
        super().__init__(width, hidden)
        self.register_buffer("shift", torch.zeros(width))

    def forward(self, x):
        return x + (self.down(torch.tanh(self.up(x))) + self.shift).sin()


class Failure(Exception):
    pass


def halve(grads):
    return tuple(None if each is None else each / 2 for each in grads)


class Session:
    """`ranks` are those whose losses this process computes: its own, or for the oracle all."""

    def __init__(self, model, ranks, folder=None):
        self.model, self.ranks, self.folder = model, ranks, folder
        self.module = getattr(model, "_orig_mod", model)
        self.losses, self.seen, self.batches = [], [], 0
        self.rows = rows_for(self.module)
        self.names = globals() | {"m": model, "s": self, "seeded": seeded}
        self.names["saved"] = copy.deepcopy(model.state_dict())

    @torch.no_grad()
    def run(self, line):
        exec(line, self.names)

    def loss(self, function, number=None):
        if number is None:
            number = self.batches = self.batches + 1
        batches = [models.rows(10 * number + rank, self.rows) for rank in self.ranks]
        return sum(map(function, batches)) / len(batches)

    @torch.enable_grad()
    def forward(self, function, sync=True):
        if sync or not hasattr(self.model, "no_sync"):
            return self.losses.append(self.loss(function))
        with self.model.no_sync():
            self.losses.append(self.loss(function))

    def backward(self):
        if self.losses and (loss := self.losses.pop()).requires_grad:
            loss.backward()

    @torch.enable_grad()
    def accumulate(self, function, count, between="pass"):
        def loss(_, number):
            self.run(between)
            return self.loss(function, number)

        numbers = range(self.batches + 1, self.batches + 1 + count)
        self.batches += count
        if self.folder is not None:
            return fsdpc.forward_backward(self.model, loss)(numbers)
        for number in numbers:
            (loss(None, number) / count).backward()

    def fail(self, function, block, where):
        """An exception on every rank, which the script catches."""

        def fail(*_):
            raise Failure

        def fail_later(_, __, output):
            if output.requires_grad:
                output.register_hook(fail)

        optimizer, batches, waiting = self.names["opt"], self.batches, len(self.losses)
        hook = optimizer.register_step_pre_hook(fail)
        if where != "step":
            hook.remove()
            hook = block.register_forward_hook(
                torch.compiler.disable(fail if where == "forward" else fail_later)
            )
        with hook, contextlib.suppress(Failure):
            self.forward(function)
            self.backward()
            if where == "step":
                optimizer.step()
        del self.losses[waiting:]
        self.batches = batches + 1
        self.model.zero_grad()

    def setting(self, module, name, *args):
        if hasattr(module, name):
            getattr(module, name)(*args)

    def see(self, tensor):
        self.seen.append(None if tensor is None else full(tensor).detach().cpu().clone())

    def export(self):
        state = self.module.state_dict()
        if self.folder is not None:
            fsdpc.save_pretrained(self.model, self.folder)
            state = load_file(Path(self.folder) / "model.safetensors")
            dist.barrier()
        for name in sorted(state):
            self.see(state[name])

    def finish(self):
        for tensor in self.module.state_dict().values():
            self.see(tensor)
        for param in self.module.parameters():
            self.see(param.grad)


def rows_for(model):
    """Enough for a wide head to give lazy logits."""
    return 320 if model.head.out_features > 5 else 8


def seeded(tensor):
    torch.manual_seed(5)
    return tensor


def sharded(model, form, kernels):
    """A number is a budget, in units of the least one."""
    if form == "fully_shard":
        return by_hand(model)
    if isinstance(form, float):
        with pytest.raises(MemoryBudgetError) as info:
            probe = shard(copy.deepcopy(model), kernels, memory_budget=1)
            probe(models.rows(0, rows_for(model))).square().mean().backward()
        form = int(info.value.least * form)
    return shard(model, kernels, memory_budget=form)


JAMMED = mock.create_autospec(Group.run, side_effect=Group.run)


@always_jam()
@mock.patch.object(Group, "run", JAMMED)
def play(form, kernels, script, folder):
    """Returns "match", our error, or what went wrong."""
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    form, is_wide = form
    JAMMED.reset_mock()
    model = models.Net(Shifted)
    if is_wide:
        model.head = nn.Linear(12, 300)
    model.to(plain(1).device)
    oracle = Session(copy.deepcopy(model), range(dist.get_world_size()))
    ours = Session(sharded(model, form, kernels), [dist.get_rank()], folder)
    for line in [*script, "s.finish()"]:
        try:
            oracle.run(line)
        except RuntimeError:  # torch refuses it too, as when a weight changes before its backward
            return "match: as far as one process goes"
        try:
            ours.run(line)
        except Exception as error:
            place = traceback.extract_tb(error.__traceback__)[-1].filename
            is_ours = place.startswith(str(Path(fsdpc.__file__).parent))
            if not is_ours or not isinstance(error, (RuntimeError, ValueError)):
                raise
            return f"refused: {error}"
        try:
            torch.testing.assert_close(ours.seen, oracle.seen, atol=2e-5, rtol=2e-4)
        except (AssertionError, TypeError) as error:
            return f"differs after {line}: {error}"
    return "match" + ": with jammed steps" * JAMMED.called


def fault(pool, form, kernels, script):
    with tempfile.TemporaryDirectory() as folder:
        try:
            outcomes = pool.run(play, form, kernels, script, folder, timeout=120)
        except AssertionError as error:
            return str(error)
    kinds = {outcome.split(":")[0] for outcome in outcomes}
    print(outcomes[0].partition("\n")[0])
    return None if kinds in ({"match"}, {"refused"}) else "\n".join(outcomes)


@pytest.mark.sampled(6)
@pytest.mark.parametrize("seed", SEEDS)
def test_matches_one_process_or_is_refused(ranks, seed):
    pool, (form, script) = ranks(3 if seed % 5 == 4 else 2), random_script(seed)
    # Compiling takes most of the time, but only compiled layers are recomputed.
    kernels = "eager" if seed % 4 == 1 else None
    if (found := fault(pool, form, kernels, script)) is None:
        return
    for index in reversed(range(1, len(script))):
        shorter = script[:index] + script[index + 1 :]
        if (again := fault(pool, form, kernels, shorter)) and "NameError" not in again:
            script, found = shorter, again
    pytest.fail("\n".join([f"Under {form!r}:", *script, "", found]), pytrace=False)
