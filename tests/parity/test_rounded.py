"""`gather_dtype`. The oracle computes with the same rounded weights, and steps the exact ones."""

import contextlib
import copy
import functools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import Shard
from torch.utils.checkpoint import checkpoint

import fsdpc
from fsdpc import CPUOffloadPolicy
from fsdpc.compiler.options import Options
from fsdpc.runtime.comm.errors import RanksDisagree
from fsdpc.runtime.model import measurements
from fsdpc.runtime.params import codes
from fsdpc.runtime.profiling.calibrate import LinkCosts
from fsdpc.runtime.profiling.coding import CodingCosts
from tests.api.test_accumulation import loss_of
from tests.api.test_fully_shard import by_hand, hybrid_mesh
from tests.integrations import jobs
from tests.parity.test_sim_parity import BF16
from tests.runtime.test_runtime import patched
from tests.support import models, sim
from tests.support.oracle import Pair, shard, whole

INT8, E4M3, E5M2 = codes.DTYPES.values()
close = functools.partial(torch.testing.assert_close, equal_nan=True)


def rounded(weight, code, ranks=1, dim=0):
    """As the docs define it."""
    limits, top = torch.finfo(weight.dtype), {INT8: 127, E4M3: 448, E5M2: 57344}[code]
    least = 2.0**-24 if weight.dtype == torch.float16 else limits.tiny

    def of_shard(flat):
        blocks = torch.nn.functional.pad(flat, (0, -len(flat) % 128)).view(-1, 128)
        scales = (blocks.abs().amax(1, keepdim=True) / top + least).clamp(max=limits.max)
        steps = (blocks / scales).clamp(-top, top)
        steps = steps.round() if code == INT8 else steps.to(code).to(flat.dtype)
        return (steps * scales).flatten()[: len(flat)]

    moved = weight.detach().movedim(dim, 0)
    shards = [of_shard(part.flatten()) for part in moved.chunk(ranks)]
    return torch.cat(shards).view(moved.shape).movedim(0, dim).contiguous()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
@pytest.mark.parametrize(("code", "error"), [(INT8, 1 / 254), (E4M3, 1 / 16), (E5M2, 1 / 8)])
def test_the_codes(code, error, dtype, monkeypatch):
    monkeypatch.setattr(codes, "_CACHED_BLOCKS", 3)  # so that pieces end inside weights
    torch.manual_seed(0)
    special = torch.randn(6, 128)
    special[0], special[1, :64], special[1, 64:], special[2, 5] = 0, -torch.inf, 0, torch.nan
    special[3] *= torch.logspace(-6, 0, 128)
    special[4, 0] = torch.finfo(torch.float16).min / 2
    shards = [each.to(dtype) for each in (special.flatten(), torch.randn(300), torch.randn(0))]
    rows = [torch.empty(2, width, dtype=dtype) for width in (768, 450, 7)]
    parcel = codes.Parcel(shards, rows, code)
    assert parcel.sent.nbytes == sum(codes.encoded_bytes(each.shape[1], dtype) for each in rows)
    parcel.encode()
    parcel.received.copy_(parcel.sent)
    parcel.decode()
    for exact, both in zip(shards[:2], rows, strict=False):
        expected = rounded(exact, code)
        close(both[:, : len(exact)], expected.expand(2, -1), atol=0, rtol=0)
        close(codes.round_rows(exact[None], code)[0], expected, atol=0, rtol=0)
    exact, found = shards[0].view(6, 128), rows[0][0].view(6, 128)
    assert torch.equal(found[:2], exact[:2]) and found[2].isnan().all()
    bounds = (error + torch.finfo(dtype).eps) * exact[3:].abs().amax(1, keepdim=True)
    assert ((found[3:] - exact[3:]).abs() <= bounds).all()


def test_the_option_takes_dtypes_and_their_names():
    def parse(value):
        return Options.parse({"gather_dtype": value}).gather_dtype

    assert {parse(each) for each in (torch.int8, "int8", "torch.int8", "INT8")} == {"int8"}
    assert {parse(each) for each in (E4M3, "float8", "fp8")} == {"float8_e4m3fn"}
    assert parse(E5M2) == "float8_e5m2" and parse(None) is None
    for bad in (torch.bfloat16, torch.uint8, "int4", 8, True, ["int8"]):
        with pytest.raises(ValueError, match="Give torch.int8") as info:
            parse(bad)
        assert repr(bad) in str(info.value)


def round_all(step):
    for op in step.before:
        op.set(rounded=True if "gather_dtype" in op.attrs else None)


def options_for(code, **more):
    """In place of the planner's choice."""
    return {"gather_dtype": code, "passes": [("bucket", round_all)], **more}


def uneven(block=models.Block):
    return models.Net(block, depth=2, hidden=381), models.square_loss


class RoundedPair(Pair):
    """Each step starts from the same weights, or a last bit could change a code."""

    def __init__(self, code, build=uneven, dtype=torch.float32, dim=0, **options):
        super().__init__(build, lambda params: torch.optim.SGD(params, 0.01), **options)
        self.code, self.dtype, self.dim = code, dtype, dim
        self.matrices = [f"blocks.{i}.{n}.weight" for i in range(2) for n in ("up", "down")]

    def twin(self, names):
        twin, ranks = copy.deepcopy(self.oracle), self.model_state.weights[0].comm.size
        for name, param in twin.named_parameters():
            param.data = param.data.to(self.dtype)
            if name in names:
                param.data = rounded(param, self.code, ranks, self.dim)
        return twin

    def checked_step(self, body=None, names=None, own=None):
        """Only the first step is exact. `own` runs in place of `body` on the sharded model."""
        body = body or (lambda model, seed: self.loss(model, seed).backward())
        names = names if names is not None else self.matrices * bool(self.steps)
        (own or body)(self.model, self.seed(self.rank))
        twins = [self.twin(names) for _ in range(self.size)]
        for rank, twin in enumerate(twins):
            body(twin, self.seed(rank))
        for param, found, *copies in zip(
            *(each.parameters() for each in (self.oracle, self.model, *twins)), strict=True
        ):
            param.grad = sum(each.grad.float() for each in copies) / self.size
            error = (whole(found.grad) - param.grad.cpu()).abs().max()
            assert error <= (1e-5 if self.dtype == torch.float32 else 2e-3) * param.grad.abs().max()
        self.step()
        self.check(atol=1e-7 if self.dtype == torch.float32 else 1e-4, rtol=1e-6)
        for param, found in zip(self.oracle.parameters(), self.model.parameters(), strict=True):
            param.data.copy_(whole(found))
        return self


def in_bf16(model, seed):
    return model(models.rows(seed).bfloat16()).square().mean()


def train(code, hybrid=False, steady=False, kernels=None, **options):
    options |= {"mesh": hybrid_mesh()} if hybrid else {}
    if "mp_policy" in options:
        options |= {"dtype": torch.bfloat16, "build": lambda: (uneven()[0], in_bf16)}
    pair = RoundedPair(code, kernels=kernels, **options_for(code, **options))
    for _ in range(3):
        before = pair.model_state.coordinator.unplanned_bytes
        pair.checked_step()
    assert pair.model_state.coordinator.unplanned_bytes == before
    for number in range(3, (sim.WARM_UP + 1) * steady):
        with sim.steady_step() if number == sim.WARM_UP else contextlib.nullcontext():
            pair.loss(pair.model, number).backward()
            pair.step()


def by_hand_on_columns(code):
    def compile(model, **options):
        by_hand(model, shard_placement_fn=lambda param: Shard(param.dim() - 1))
        return shard(model, kernels=None, **options)

    pair = RoundedPair(code, dim=1, compile=compile, **options_for(code))
    pair.checked_step().checked_step()
    pair.checked_step(twice)
    # What the script sees of a weight, and what goes back to its shard, is exact.
    block = pair.model.blocks[0]
    block.unshard()
    assert torch.equal(block.up.weight, pair.oracle.blocks[0].up.weight)
    pair.checked_step(names=pair.matrices[2:])

    def keep_after_forward(model, seed):
        loss = pair.loss(model, seed)
        block.set_reshard_after_backward(False)  # so backward follows a plan that rounds less
        loss.backward()

    pair.checked_step(own=keep_after_forward)

    def free_after_forward(model, seed):
        loss = pair.loss(model, seed)
        block.set_reshard_after_backward(True)  # and now one that rounds more
        block.reshard()
        loss.backward()

    pair.checked_step(own=free_after_forward, names=pair.matrices[2:])


def on_two_ranks():
    train(INT8, kernels="eager", memory_budget="min")  # gathers again, and recomputes
    train(E4M3, mp_policy=BF16)
    by_hand_on_columns(E5M2)


def test_training(ranks):
    ranks(2).run(on_two_ranks)


def test_training_with_replicas(ranks):
    ranks(4).run(train, INT8, hybrid=True)


def simulated():
    train(INT8, steady=True, memory_budget="min", mp_policy=BF16)
    train(E4M3, steady=True, offload_policy=CPUOffloadPolicy())


def test_training_on_the_simulator(ranks):
    ranks(2, "sim").run(simulated)


class Checkpointed(models.Block):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


def twice(model, seed):
    """The second backward has no program."""
    loss = models.square_loss(model, seed)
    loss.backward(retain_graph=True)
    loss.backward()


def leave_the_plan():
    for block in (models.Block, Checkpointed):
        build = functools.partial(uneven, block)
        options = options_for(INT8, memory_budget="min")
        pair = RoundedPair(INT8, build, kernels=None, **options).checked_step().checked_step()
        pair.checked_step(twice)

        # A gradient for the inputs alone, through a rounded forward and an exact one.
        x = models.rows(pair.rank).requires_grad_()
        total = pair.model.train()(x).square().sum() + pair.model.eval()(x).square().sum()
        expected = pair.twin(pair.matrices)(x).square().sum() + pair.oracle(x).square().sum()
        close(*(torch.autograd.grad(each, x)[0] for each in (total, expected)))
        del total
        with torch.no_grad():
            for _ in range(2):
                close(pair.model(x), pair.oracle(x))
        pair.model.train()

    def lend(model, seed):
        """A loan has the copies compared with their shards, and none may seem stale."""
        loans = [param.to_local() for param in model.parameters()]
        models.square_loss(model, seed).backward()
        del loans

    pair = RoundedPair(INT8, kernels=None, **options_for(INT8, memory_budget="min"))
    for _ in range(4):
        before = pair.model_state.coordinator.unplanned_bytes
        pair.checked_step(own=lend)
    assert pair.model_state.coordinator.unplanned_bytes == before


def test_a_backward_sees_what_its_forward_saw(ranks):
    ranks(2).run(leave_the_plan)


class Clipped(models.Net):
    clips = True

    def forward(self, x):
        if self.clips:
            with torch.no_grad():
                weight = self.blocks[0].up.weight
                weight.copy_(weight.clamp(-0.2, 0.2))
        return super().forward(x)


def refuse():
    def build():
        return Clipped(depth=2, hidden=381), models.square_loss

    pair = Pair(build, kernels=None, **options_for(INT8)).train(planned=False)
    assert "the script writes to a parameter inside the step" in str(fsdpc.explain(pair.model))
    model, loss = build()
    model.clips = False
    sharded = shard(model, kernels=None, **options_for(INT8))
    loss(sharded, 0).backward()
    model.clips = True
    with pytest.raises(RuntimeError, match="blocks.0.up.weight was written to inside a step"):
        loss(sharded, 0)
    with pytest.raises(RanksDisagree, match="gather_dtype='int8'"):
        shard(uneven()[0], gather_dtype="int8" if dist.get_rank() else None)


def test_no_rounded_value_reaches_a_shard(ranks):
    ranks(2).run(refuse)


def plan_for(seconds_per_byte):
    """Two microbatches a step, on a link of that speed. Also counts what this rank sends."""
    link, sent = LinkCosts(1e-5, seconds_per_byte, 1e-5, seconds_per_byte), []
    pair = RoundedPair(INT8, kernels=None, gather_dtype="int8")
    step = fsdpc.forward_backward(pair.model, loss_of)
    transport = pair.model_state.weights[0].comm.transport

    def counted(shards, rows, gather=transport.gather):
        sent.extend(each.nbytes for each in rows)
        return gather(shards, rows)

    def body(model, seed):
        for each in (seed, seed + 10):
            (loss_of(model, models.rows(each)) / 2).backward()

    def own(model, seed):
        step(iter([models.rows(seed), models.rows(seed + 10)]))

    with (
        patched(measurements, "prepare_probes", lambda *_: lambda channel: link),
        patched(measurements, "measure_coding", lambda *_: CodingCosts(1e-4, 1e-9, 1e-9)),
    ):
        pair.checked_step(body, own=own)
    explanation = fsdpc.explain(pair.model)
    with patched(transport, "gather", counted):
        pair.checked_step(body, pair.matrices * (seconds_per_byte > 1e-6), own)
    total = sum(weight.unsharded_bytes for weight in pair.model_state.weights)
    return str(explanation), explanation.wire_bytes, sum(sent), total


def test_the_planner_rounds_on_a_slow_link_alone(ranks):
    slow, wire, gathered, total = ranks(2).run(plan_for, 1e-3)[0]
    fast = ranks(2).run(plan_for, 1e-10)[0][0]
    assert "in int8" in slow and "rounded gathers        95% of the weights' bytes" in slow
    assert "int8 would be no quicker on this link" in fast and "gathers        none" in fast
    assert gathered < 0.3 * total and wire == gathered + total  # with one exact reduction


def trainer_with_rounded_gathers(folder):
    with mock.patch("fsdpc.runtime.params.rounded._LEAST_ELEMENTS", 256):
        return jobs.train(jobs.plain, folder, jobs.EAGER | options_for(INT8))["weights"]


def test_under_trainer(ranks, tmp_path):
    [alone] = ranks(1).run(jobs.train, jobs.plain, tmp_path / "alone", None)
    found, _ = ranks(2).run(trainer_with_rounded_gathers, tmp_path / "rounded")
    jobs.assert_same(found, alone["weights"], 2e-3)
    with pytest.raises(AssertionError):
        jobs.assert_same(found, alone["weights"])
