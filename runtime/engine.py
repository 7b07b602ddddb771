"""One sharded model: its weights and boundaries, and the start of each call to it."""

from __future__ import annotations

import contextlib
import functools
import json
import weakref
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.distributed.tensor import DTensor

from fsdpc.runtime import optimizers, parameter, private, sharding, world
from fsdpc.runtime.book import Book, Choice, Plan, Situation
from fsdpc.runtime.boundary import Boundary
from fsdpc.runtime.calibrate import measure_link
from fsdpc.runtime.coordinator import coordinator_for
from fsdpc.runtime.layers import Cut
from fsdpc.runtime.memory import Resident
from fsdpc.runtime.nested import map_tensors, tensors_in
from fsdpc.runtime.program import Program
from fsdpc.runtime.run import Run
from fsdpc.runtime.trace import LOSS, Size, Trace
from fsdpc.runtime.visit import SavedTensors
from fsdpc.runtime.watch import registrations

# Methods that call the model a number of times that may differ between ranks.
_LOOPING_METHODS = ("generate",)


class Compiler(Protocol):
    """What the runtime needs from the compiler, which it does not import."""

    def capturing(self) -> AbstractContextManager[None]: ...

    def plan(self, trace: Trace, resident: Resident, situation: Situation) -> Plan: ...

    def empty_loop(self) -> Program:
        """A microbatch loop with no collectives, for steps that have no plan yet."""


class Engine:
    compiler: Compiler

    def __init__(
        self,
        model: nn.Module,
        cuts: Sequence[Cut],
        mesh: DeviceMesh,
        policy: MixedPrecisionPolicy,
        settings: dict[str, Any],
    ) -> None:
        self.model, self.mesh, self.policy = model, mesh, policy
        ranks = mesh.mesh.flatten().tolist()
        self.coordinator = coordinator = coordinator_for(ranks, world.device_for(mesh.device_type))
        sharding.check_same_on_all_ranks(coordinator, model, settings)
        self.id: int = coordinator.engines_made
        coordinator.engines_made += 1
        coordinator.engines[self.id] = self
        self.sync: bool = True
        self.compiling = self.trained_compiled = False
        self.books: dict[str, Book] = {}
        self.losses: dict[object, int] = {}
        self.latest: Book | None = None
        self.awaiting_backward: weakref.WeakSet[Run] = weakref.WeakSet()
        self.optimizer_spans: dict[int, tuple[Any, Any]] = {}
        self.refreshed_in: weakref.ref[Any] | None = None
        self.weights = sharding.shard_model(self, cuts)
        self.boundaries = _make_boundaries(self, cuts)
        self.registrations = registrations()
        largest = max(sum(w.whole_bytes for w in each.weights) for each in self.boundaries)
        self.link_costs = measure_link(coordinator.link, coordinator.channel, largest)
        for cut in cuts:
            for name in _LOOPING_METHODS:
                if callable(getattr(type(cut.module), name, None)):
                    method = getattr(cut.module, name)
                    wrapper = functools.partial(_call_together, cut.module, name, method)
                    vars(cut.module)[name] = functools.update_wrapper(wrapper, method)
        optimizers.watch_steps()

    def label(self, model: int, name: str) -> str:
        """What this model's plans call a layer or weight. It may be another model's."""
        return name if model == self.id else f"model {model}: {name}"

    def book(self, key: str) -> Book:
        if key not in self.books:
            self.books[key] = Book(self, key)
        return self.books[key]

    def number_loss(self, identity: object) -> int:
        """Ranks know a loss function by the order in which they first saw it."""
        return self.losses.setdefault(identity, len(self.losses) + 1)

    def runs_compiled(self) -> bool:
        return self.compiling or (self.trained_compiled and private.in_backward())

    def computing(self) -> bool:
        """Whether the caller is the model's forward, or a checkpoint's recomputation of it."""
        if private.in_backward():
            return torch.is_grad_enabled()
        run = self.coordinator.run
        return run is not None and bool(run.visits)

    def backward_run(self) -> Run:
        """The run for a recomputation, which does not say which forward it repeats."""
        waiting = max(self.awaiting_backward, key=lambda run: run.number, default=None)
        return (self.coordinator.run or waiting or Run(self)).for_backward()

    def refresh(self) -> None:
        """Notices what the script did between calls: freezing, casting, loading, `zero_grad`."""
        scopes = self.coordinator.scopes
        if scopes and self.refreshed_in is not None and self.refreshed_in() in scopes:
            return
        self.refreshed_in = weakref.ref(scopes[-1]) if scopes else None
        with private.no_torch_function():
            if self.registrations != registrations():
                self._check_parameters()
                self.registrations = registrations()
            for weight in self.weights:
                table, name = weight.slots[0]
                param: Any = table.get(name)
                if param is not weight.param or type(param) is not parameter.ShardedTensor:
                    self._check_replacement(weight.name, param, weight.shape)
                    parameter.adopt(param, weight, self)
                elif param.requires_grad != weight.trainable or param.dtype != weight.dtype:
                    weight.bind(param)
                if private.local(param).device != weight.link.device:
                    raise RuntimeError(
                        f"The parameter {weight.name} is on {private.local(param).device}, but "
                        f"this rank computes on {weight.link.device}. Move the model back with "
                        ".to(), or, from 'meta', call .to_empty() and initialise it."
                    )

    def _check_replacement(self, name: str, param: Any, shape: torch.Size) -> None:
        if not isinstance(param, DTensor) or param.shape != shape:
            raise RuntimeError(_ADDED_LATE.format(name))

    def _check_parameters(self) -> None:
        known = {(id(table), name): w for w in self.weights for table, name in w.slots}
        for path, module in self.model.named_modules():
            for table, name in sharding.slots_of([module]):
                weight = known.get((id(table), name))
                # A tie that was cut would leave one end of it untrained.
                if weight is None or table[name] is not weight.slots[0][0].get(weight.slots[0][1]):
                    raise RuntimeError(_ADDED_LATE.format(f"{path}.{name}".lstrip(".")))

    def to_device(self, inputs: Any) -> Any:
        device, policy = self.coordinator.device, self.policy
        dtype = policy.param_dtype if policy.cast_forward_inputs else None

        def move(tensor: Tensor) -> Tensor:
            if tensor.device != device:
                tensor = tensor.to(device, non_blocking=device.type == "cuda")
            return tensor.to(dtype) if dtype and tensor.is_floating_point() else tensor

        return map_tensors(inputs, move)

    @contextlib.contextmanager
    def running(self, what: str, size: Size, count: int = 1, share: Any = None) -> Iterator[Any]:
        """Opens a scope with all ranks and picks the program. Yields the run, whether to
        profile it, and each rank's `(count, share)`.
        """
        self.refresh()
        self.coordinator.gradients.forget_zeroed()
        coordinator, grad = self.coordinator, torch.is_grad_enabled()
        state = [(weight.trainable, weight.dtype) for weight in self.weights]
        subject = {
            "what": what,
            "model": self.id,
            "grad_enabled": grad,
            "training": self.model.training,
            "autocast": torch.is_autocast_enabled(coordinator.device.type),
            "trainable_parameters": sum(trainable for trainable, _ in state),
            "digest_of_requires_grad_and_dtypes": zlib.crc32(repr(state).encode()),
        }
        book = self.book(json.dumps([*subject.values(), self.compiling]))
        with private.no_torch_function():
            has_grads = any(weight.param.grad is not None for weight in self.weights)
        holding = not coordinator.gradients.held.keys().isdisjoint(self.weights)
        waiting = list(self.awaiting_backward)
        detail = [has_grads, holding, len(waiting), book.excess(size), count, share]
        subject |= {"compiled": self.compiling, "no_sync": not self.sync}
        details = coordinator.open(subject, detail)
        self.refreshed_in = weakref.ref(coordinator.scopes[-1])
        with coordinator.closing():
            choice = Choice()
            if details is not None:
                has_grads, holding, calls, count = (
                    max(d[i] for d in details) for i in (0, 1, 2, 4)
                )
                # Rounded up, so that a script that leaks graphs is not planned for at every step.
                calls = calls if calls < 4 else 1 << (calls - 1).bit_length()
                situation = Situation(self.sync, has_grads, holding, calls, count > 1)
                choice = book.choose(situation, [Size(*d[3]) for d in details if d[3]], count)
            if not choice.roomy:
                for earlier in waiting:
                    earlier.cursor = None  # its backward gathers again what it had kept
            if grad or self.latest is None or self.latest.trace is None:
                self.latest = book
            if grad:
                self.trained_compiled = self.compiling
            run = Run(self, book, choice.program)
            run.activate()
            pushed = grad and SavedTensors.push(run, None)
            try:
                yield run, choice.profile, [d[4:] for d in details or [detail]]
            finally:
                if pushed:
                    private.pop_saved_tensor_hooks()

    def forward(self, boundary: Boundary, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        args, kwargs = self.to_device((args, kwargs))
        size = Size.of((args, kwargs))
        with self.running(f"a forward of {boundary.name!r}", size) as (run, profile, _):
            run.record(size, profile)
            if run.program is not None:
                run.start_program(1, LOSS).next_microbatch()
            with self.compiler.capturing():
                output = boundary.visit(run, args, kwargs)
            output = self.cast_output(output)
            run.reach_loss()
            nodes = {tensor.grad_fn for tensor in tensors_in(output) if tensor.grad_fn}
            run.expects_backward = bool(nodes) or bool(run.tokens)
            for node in nodes:
                # Starts the prefetch early, and brings in a rank whose backward needs no weight.
                node.register_prehook(functools.partial(_reach_output, run))
        return output

    def cast_output(self, output: Any) -> Any:
        if (dtype := self.policy.output_dtype) is None:
            return output
        return map_tensors(output, lambda t: t.to(dtype) if t.is_floating_point() else t)


_ADDED_LATE = (
    "The parameter {} was added or replaced after torch.compile, so it is not sharded and the "
    "ranks would train it apart. Finish building the model (adapters, resized embeddings, ties) "
    "before torch.compile."
)


@private.untraced
def _reach_output(run: Run, _: Any) -> None:
    run.for_backward()


def _call_together(
    module: nn.Module, name: str, method: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """A rank that finishes early serves the others' gathers until they finish too."""
    engine = engine_for(module)
    if engine is None or engine.coordinator.scopes:
        return method(*args, **kwargs)
    args, kwargs = engine.to_device((args, kwargs))
    engine.coordinator.open({"what": f"{name}()", "model": engine.id})
    with engine.coordinator.closing():
        return method(*args, **kwargs)


def engine_for(module: Any) -> Engine | None:
    module = private.unwrap(module)
    call = private.interceptor(module) if isinstance(module, nn.Module) else None
    boundary = call.args[0] if isinstance(call, functools.partial) and call.args else None
    return boundary.engine if isinstance(boundary, Boundary) else None


def sharded_engine(model: Any, caller: str) -> Engine:
    if (engine := engine_for(model)) is None:
        raise TypeError(
            f"{caller} needs a model that fsdpc has sharded, but got a {type(model).__name__}. "
            'First write model = torch.compile(model, backend="fsdpc").'
        )
    return engine


def _make_boundaries(engine: Engine, cuts: Sequence[Cut]) -> list[Boundary]:
    def slots(cut: Cut) -> list[Any]:
        return [
            (t, name, parameter.weight_of(t[name])) for t, name in sharding.slots_of(cut.owners)
        ]

    sizes = [sum(w.whole_bytes for *_, w in slots(cut)) for cut in cuts if cut.role == "layer"]
    boundaries = []
    for cut in cuts:
        owned = slots(cut)
        if cut.role in ("trunk", "shell") and sizes:
            # These stay whole through every layer, so large ones are gathered where they are read.
            owned = [slot for slot in owned if slot[2].whole_bytes <= max(sizes) / 4]
        boundaries.append(Boundary(engine, cut, owned))
    return boundaries
