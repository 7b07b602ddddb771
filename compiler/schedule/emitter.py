"""Writes a verified module as Python, one line for each op. It decides nothing."""

from __future__ import annotations

import hashlib
import keyword
import linecache
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from fsdpc.passes.ir.costs import Costs
from fsdpc.passes.ir.dialect import (
    GATHERING,
    REDUCING,
    WHOLE,
    AllGatherOp,
    ConstantOp,
    Declaration,
    LossOp,
    ProductsOp,
    RecomputeOp,
    ReduceScatterOp,
    ReloadOp,
    SiteOp,
    SubtractOp,
    WaitOp,
    WeightOp,
    name_of,
    settings_of,
    weights_of,
)
from fsdpc.passes.ir.op import Op, Value
from fsdpc.passes.ir.step import Step
from fsdpc.passes.ir.structure import ARGUMENTS
from fsdpc.runtime.execution.program import Program
from fsdpc.runtime.params.rounded import parse_rounding
from fsdpc.runtime.params.weight import Weight

_HEADER = '''"""Emitted by fsdpc. At each `yield` the model computes one site."""


def step(rt, microbatches):'''
_ROUNDED = """

# Every gather of these weights sends codes of this dtype.
ROUNDED = {"""
_SUFFIXES = {GATHERING: "gather", WHOLE: "whole", REDUCING: "reduce"}


def emit(step: Step) -> str:
    """Returns the program's source for a step that `Verify` has passed.

    Text from the module enters the program only as a literal, or reduced to an identifier.
    """
    return _Emitter(step).source()


def resident_buckets(step: Step) -> list[list[str]]:
    """The names of the weights that stay unsharded between calls, in the order of their use."""
    starts = (op.start for op in step.find(WaitOp))
    shards = dict.fromkeys(op.shard for op in starts if isinstance(op, AllGatherOp))
    shards |= dict.fromkeys(op.shard for op in step.find(AllGatherOp))
    return [[w.fqn for w in weights_of(each)] for each in shards if settings_of(each).resident]


def deferred_weights(step: Step) -> list[tuple[str, str]]:
    """The layers and the weights whose gradient products are deferred to an `fsdp.products`."""
    ops = step.find(ProductsOp, step.body)
    ops = [op for op in ops if not op.member]
    return [(op.layer or "", w.fqn) for op in ops for shard in op.writes for w in weights_of(shard)]


def early_buckets(step: Step) -> list[list[str]]:
    """The names of the weights that an optimizer's step gathers for the next call, in order."""
    return [[w.fqn for w in weights_of(op.shard)] for op in step.find(AllGatherOp) if op.early]


def load(
    source: str,
    weights: Mapping[str, Weight],
    path: Path | None = None,
    resident: Sequence[Sequence[str]] = (),
    deferred: Sequence[tuple[str, str]] = (),
    early: Sequence[Sequence[str]] = (),
) -> Program:
    """Loads `source`, in a way that tracebacks and debuggers can show. It is written to `path`."""
    digest = hashlib.sha256(source.encode()).hexdigest()[:16]
    name, defined = str(path or f"<fsdpc step_{digest}.py>"), dict[str, Any]()
    if path is not None:
        path.write_text(source, encoding="utf-8")
    linecache.cache[name] = len(source), None, source.splitlines(keepends=True), name
    exec(compile(source, name, "exec"), defined)
    buckets = [[weights[name] for name in names] for names in resident]
    late = frozenset((layer, weights[name]) for layer, name in deferred)
    first = [[weights[name] for name in names] for names in early]
    rounding = parse_rounding(defined.get("ROUNDED", {}), weights)
    settings = {"rounding": rounding, "chunk": defined.get("CHUNK", 0)}
    settings["host_state"] = defined.get("HOST_STATE", 0)
    return Program(digest, defined["step"], weights, buckets, late, first, **settings)


class _Emitter:
    def __init__(self, step: Step) -> None:
        self.step = step
        self.lines = [_HEADER]
        self.names: dict[Value, str] = {step.count: "microbatches", step.index: "i"}
        self.stems: dict[Value, str] = {}
        self.taken = Counter(["rt", "microbatches", "i", "range", "step"])
        self.trainable: dict[Value, str] = {}
        self.reduced = {op.shard for op in step.find(ReduceScatterOp)}
        self.used = self.reduced | {op.shard for op in step.find(AllGatherOp)}
        self.used |= {shard for op in step.find(ProductsOp) for shard in op.writes}

    def source(self) -> str:
        step, loop = self.step, self.step.loop
        self.block(step.before, 1)
        for initial, argument, result in zip(
            loop.operands[3:], step.carried, loop.results, strict=True
        ):
            self.names[result] = self.define(argument, self.stems[initial], "carried")
            self.stems[result] = self.stems[initial]
            self.write(1, f"{self.names[argument]} = {self.names[initial]}")
        low, high, stride = (self.names[value] for value in loop.operands[:3])
        self.write(1, f"for i in range({low}, {high}{'' if stride == '1' else ', ' + stride}):")
        self.block(step.body, 2)
        if step.carried:
            self.write(2, f"{self.listed(step.carried)} = {self.listed(step.repeat.operands)}")
        self.block(step.after, 1)
        for chunk in {op.chunk for op in step.find(LossOp, step.body) if op.chunk}:
            self.lines.append(f"\n\nCHUNK = {chunk}  # the loss's tokens at a time")
        if hosted := Costs.of(step).host_state:
            self.lines.append(f"\n\nHOST_STATE = {hosted}  # bytes of the optimizer's state")
        if rounded := [weight for weight in step.find(WeightOp) if weight.rounded]:
            self.lines.append(_ROUNDED)
            self.lines += [*(f"    {w.fqn!r}: {w.gather_dtype!r}," for w in rounded), "}"]
        return "\n".join(self.lines) + "\n"

    def write(self, depth: int, line: str) -> None:
        self.lines.append("    " * depth + line)

    def listed(self, values: list[Value]) -> str:
        return ", ".join(self.names[value] for value in values)

    def fresh(self, name: str) -> str:
        while self.taken[name]:
            self.taken[name] += 1
            name = f"{name}_{self.taken[name]}"
        self.taken[name] += 1
        return name

    def define(self, value: Value, stem: str, suffix: str = "") -> str:
        self.stems[value] = stem
        suffix = suffix or _SUFFIXES.get(value.type, "")
        self.names[value] = self.fresh(f"{stem}_{suffix}" if suffix else stem)
        return self.names[value]

    def block(self, ops: list[Op], depth: int) -> None:
        for op in ops:
            if isinstance(op, ConstantOp):
                self.names[op.result] = str(op.value)
            elif isinstance(op, SubtractOp):
                self.names[op.result] = "({} - {})".format(*(self.names[v] for v in op.operands))
            elif isinstance(op, Declaration):
                self.declare(op.result, depth)
            else:
                self.write(depth, self.statement(op))

    def declare(self, shard: Value, depth: int) -> None:
        if shard not in self.used:
            return
        stem = re.sub(r"\W+", "_", name_of(shard), flags=re.ASCII).strip("_")
        if not stem.isidentifier() or keyword.iskeyword(stem):
            stem = f"layer_{stem}"
        name = self.trainable[shard] = self.define(shard, stem)
        self.stems[shard] = name
        weights = weights_of(shard)
        self.shards(name, weights, depth)
        trained = [weight for weight in weights if not weight.frozen]
        if shard in self.reduced and len(trained) < len(weights):
            self.trainable[shard] = self.fresh(f"{name}_trainable")
            self.shards(self.trainable[shard], trained, depth)

    def shards(self, name: str, weights: list[WeightOp], depth: int) -> None:
        self.write(depth, f"{name} = rt.shards(")
        for weight in weights:
            self.write(depth + 1, f"{weight.fqn!r},")
        self.write(depth, ")")

    def statement(self, op: Op) -> str:
        method = op.name.removeprefix("fsdp.")
        settings = [f"{name}={op.attrs[name]!r}" for name in ARGUMENTS if name in op.attrs]
        if isinstance(op, ProductsOp):
            return f"rt.products({self.listed(op.writes)})"
        if isinstance(op, (SiteOp, RecomputeOp, ReloadOp)):
            layer = [] if isinstance(op, LossOp) else [repr(op.layer)]
            call = (
                f"rt.{method}({', '.join([*layer, *(self.names[v] for v in op.reads), *settings])})"
            )
            return f"yield {call}" if isinstance(op, SiteOp) else call
        operand = op.operands[0]
        argument = (self.trainable if "reduce" in method else self.names)[operand]
        if method == "microbatch":
            return f"yield rt.microbatch({', '.join([argument, *settings])})"
        argument = ", ".join([argument, *settings])
        target = f"{self.define(op.result, self.stems[operand])} = " if op.results else ""
        return f"{target}rt.{method}({argument})"
