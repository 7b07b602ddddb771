"""Each wait of the CUDA path, and each hold on a buffer, is needed: a scenario fails without it."""

import ast
import contextlib
import functools
import gc
import inspect
import types

import pytest
import torch
import torch.distributed as dist

from fsdpc import CPUOffloadPolicy, fully_shard
from fsdpc.runtime import compat
from fsdpc.runtime.comm import platform, streams
from fsdpc.runtime.execution import iteration, program
from fsdpc.runtime.params import collectives, exposed, weight
from tests.api.test_fully_shard import pair_of
from tests.api.test_stream_weights import read_on_other_streams, small_buckets
from tests.parity.test_sim_parity import make_pair
from tests.runtime.test_runtime import patched
from tests.support import models, sim
from tests.support.sim import WARM_UP, Hazard, gpu

pytestmark = sim.only

# Scenarios


def train():
    make_pair(memory_budget="min").train(steps=2)


def offload():
    make_pair(memory_budget="min", offload_policy=CPUOffloadPolicy()).train(steps=2)


def steady_offload():
    """The waits of the steps that measure would hide a missing one."""
    make_pair(offload_policy=CPUOffloadPolicy()).train(steps=WARM_UP + 1)


def accumulate():
    pair = make_pair()
    pair.backward()
    pair.backward()


def edit_offloaded_shards():
    pair = make_pair(offload_policy=CPUOffloadPolicy())
    with torch.no_grad():
        for _ in range(WARM_UP + 1):
            pair.model(models.rows(0))
            pair.model.head.weight.mul_(0.5)


def edit_offloaded_shards_at_the_loss():
    pair = make_pair(offload_policy=CPUOffloadPolicy()).train(steps=WARM_UP + 1)
    for write in (lambda w: w.mul_(0.5), lambda w: w.to_local().mul_(0.5)):
        output = pair.model(models.rows(0))
        with torch.no_grad():
            write(pair.model.head.weight)
        del output


def hook_on_a_stream():
    pair = pair_of()
    pair.model.blocks[1].set_all_reduce_hook(lambda out: out.mul_(1), stream=gpu.Stream())
    pair.train(steps=1)


def unshard_early():
    pair = pair_of().train(steps=1)
    gpu.synchronize()
    weights = pair.model_state.params.groups[fully_shard.state(pair.model.blocks[0])]
    copy = collectives.Gather(weights, "gather").start().copies[weights[0]]
    exposed.expose(copy, print)
    copy.tensor.sum()


def reuse_a_copy():
    pair = make_pair()
    gather = collectives.Gather(pair.model_state.weights[:1], "gather").start()
    pair.model_state.coordinator.copies.keep(gather.copies.values())
    for copy in collectives.Reuse(gather.bucket, "gather").arrived().values():
        copy.tensor.sum()


def compare_after_a_loan():
    gather = collectives.Gather(make_pair().model_state.weights[:1], "gather").start()
    for each, copy in gather.copies.items():
        each.param.to_local()
        with compat.no_torch_function():
            copy.is_current()


def backward_while_unsharding():
    """A forward would wait as it checks that the copies are current."""
    pair = pair_of()
    loss = pair.loss(pair.model, pair.rank)
    pair.model.unshard(async_op=True)
    loss.backward()


def gather_again_at_the_loss():
    pair = make_pair(memory_budget="1GiB").train(steps=WARM_UP)
    loss = pair.loss(pair.model, pair.rank)
    pair.model_state.drop_kept_weights()
    loss.backward()


def release_unread_weights():
    gather = collectives.Gather(make_pair().model_state.weights[:1], "gather").start()
    tensors = [copy.tensor for copy in gather.copies.values()]
    gather.release()
    for tensor in tensors:
        tensor.sum()


def wait_with_the_event_held():
    """An event that is dropped waits by itself."""
    gather = collectives.Gather(make_pair().model_state.weights[:1], "gather").start()
    held = list(gather.transfer.events)
    gather.wait()
    for copy in gather.copies.values():
        copy.tensor.sum()
    held.clear()


def stream_to_a_consumer():
    small_buckets(read_on_other_streams, True)


def new_streams():
    return streams.CudaStreams(torch.device("cpu"), gpu)


def copying(target):
    source = torch.ones(4)
    return lambda turn: target.copy_(source)


def wait_on_another_stream():
    target = torch.zeros(4)
    event = new_streams().submit("gather", copying(target))
    with gpu.stream(gpu.Stream()):
        event.wait()
        target.sum()
    gpu.synchronize()


def drop_a_prefetch():
    new_streams().submit("gather", copying(torch.zeros(4)))


def share_the_link():
    """Whether a plan has two collectives in flight at once depends on measured times."""

    def job(tensor, turn):
        with turn:
            dist.all_reduce(tensor)

    queues = new_streams()
    jobs = {name: functools.partial(job, torch.ones(1)) for name in ("gather", "reduce")}
    for event in [queues.submit(name, each) for name, each in jobs.items()]:
        event.wait()


def run_far_ahead():
    queues = new_streams()
    events = [
        queues.submit("gather", lambda _: None) for _ in range(streams.MAX_JOBS_IN_FLIGHT + 1)
    ]
    if not events[0].event.query():
        gpu.report("the host ran ahead without bound")


# Mutants

WAITS = {
    ("CudaEvent.wait", "self.event.wait(current)"): wait_on_another_stream,
    ("CudaEvent.wait", "self.event.wait(self.compute)"): wait_on_another_stream,
    ("CudaEvent.synchronize", "self.event.synchronize()"): steady_offload,
    ("CudaStreams.submit", "self.unfinished.popleft().synchronize()"): run_far_ahead,
    ("CudaStreams.submit", "side.wait_stream(compute)"): train,
    ("CudaStreams.submit", "side.wait_event(earlier.event)"): offload,
    ("CudaStreams.synchronize", "self.streams[stream].synchronize()"): edit_offloaded_shards,
    (
        "Weight.finish_copies",
        "self.comm.streams.synchronize('copy-in')",
    ): edit_offloaded_shards_at_the_loss,
    ("CudaStreams._turn", "side.wait_event(self.link)"): share_the_link,
    ("CudaStreams.seconds", "end.synchronize()"): train,
    ("CudaPlatform.run_on", "stream.wait_stream(current)"): hook_on_a_stream,
    ("CudaPlatform.run_on", "current.wait_stream(stream)"): hook_on_a_stream,
    (
        "CudaPlatform.finish_stream",
        "self.cuda.current_stream(self.device).synchronize()",
    ): stream_to_a_consumer,
    ("CudaPlatform.finish_all_streams", "self.cuda.synchronize(self.device)"): stream_to_a_consumer,
    ("Transfer.wait", "event.wait()"): wait_with_the_event_held,
    ("Gather.release", "self.wait()"): release_unread_weights,
    ("expose", "unsharded.arrival.wait()"): unshard_early,
    ("Iteration._fetch_unplanned", "copy.arrival.wait()"): backward_while_unsharding,
    ("Reuse.arrived", "copy.arrival.wait()"): reuse_a_copy,
    ("Copy.is_current", "self.arrival.wait()"): compare_after_a_loan,
    ("Gather.arrived", "self.wait()"): gather_again_at_the_loss,
    ("Reduction.finish", "self.wait()"): accumulate,
    ("Reduction.finish", "self.copied_out.synchronize()"): steady_offload,
}


def functions():
    """Those that a GPU runs, by name."""
    for module in (streams, collectives, platform, iteration, program, exposed, weight):
        for name, value in vars(module).items():
            if getattr(value, "__module__", None) == module.__name__ and "Cpu" not in name:
                for member in vars(value).values() if isinstance(value, type) else [value]:
                    if inspect.isfunction(member):
                        yield member.__qualname__, inspect.unwrap(member)


def waits_in(function):
    """Its file's tree, and its own statements in that tree which wait."""
    lines, first = inspect.getsourcelines(function)
    tree = ast.parse(inspect.getsource(inspect.getmodule(function)))
    return tree, [
        node
        for node in ast.walk(tree)
        if isinstance(node, ast.Expr)
        and first <= node.lineno < first + len(lines)
        and isinstance(node.value, ast.Call)
        and getattr(node.value.func, "attr", "").startswith(("wait", "synchronize"))
    ]


def code_objects(code):
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from code_objects(constant)


def without_statement(name, statement):
    function = dict(functions())[name]
    tree, waits = waits_in(function)
    (node,) = [each for each in waits if ast.unparse(each) == statement]
    node.value = ast.copy_location(ast.Constant(None), node.value)
    module = compile(tree, function.__code__.co_filename, "exec")
    (code,) = [each for each in code_objects(module) if each.co_qualname == name]
    return patched(function, "__code__", code)


def dropping_buffers_of(stream):
    """The jobs of that stream let go of their buffers as soon as they are queued."""
    submit = streams.CudaStreams.submit

    def forgetful(self, name, *args, **kwargs):
        event = submit(self, name, *args, **kwargs)
        if name == stream:
            event.job = lambda turn: None
        return event

    return patched(streams.CudaStreams, "submit", forgetful)


def without_destructor():
    return patched(streams.CudaEvent, "__del__", lambda self: None)


def fails_only_when_mutated(scenario, mutation, *args):
    if scenario not in PASSED:
        scenario()
        gpu.hazards.check()
        PASSED.add(scenario)
    with mutation(*args), contextlib.suppress(Hazard):
        scenario()
    gc.collect()
    gpu.synchronize()
    with pytest.raises(Hazard) as info:
        gpu.hazards.check()
    return str(info.value)


PASSED = set()


def test_every_wait_has_a_mutant():
    found = {
        (name, ast.unparse(node))
        for name, function in functions()
        if function.__code__.co_filename.endswith(".py")
        and not name.startswith(("_Flag", "_serve"))
        for node in waits_in(function)[1]
    }
    assert found == set(WAITS)


@pytest.mark.sampled(5)
@pytest.mark.parametrize("wait", WAITS, ids=": ".join)
def test_a_missing_wait_is_a_hazard(ranks, wait):
    reports = ranks(2, "sim").run(fails_only_when_mutated, WAITS[wait], without_statement, *wait)
    assert all("hazard" in report for report in reports)


def offload_with_a_cast():
    policy = torch.distributed.fsdp.MixedPrecisionPolicy(torch.bfloat16)
    make_pair(offload_policy=CPUOffloadPolicy(), mp_policy=policy).backward()


@pytest.mark.parametrize(
    ("scenario", "mutation"),
    [
        (train, (dropping_buffers_of, "gather")),
        (train, (dropping_buffers_of, "reduce")),
        (offload_with_a_cast, (dropping_buffers_of, "copy-out")),
        (drop_a_prefetch, (without_destructor,)),
    ],
    ids=["gather", "reduce", "copy-out", "dropped prefetch"],
)
def test_a_buffer_dropped_early_is_a_hazard(ranks, scenario, mutation):
    reports = ranks(2, "sim").run(fails_only_when_mutated, scenario, *mutation)
    assert all("freed while another stream uses it" in report for report in reports)
