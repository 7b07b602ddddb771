"""A small typed view of a step's MLIR module. Every edit goes straight to the module.

The bindings take tens of microseconds to read an operand, so the view reads each op once.
"""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

from torch_mlir import ir

from fsdpc.passes.ir import bindings
from fsdpc.passes.ir.bindings import context, diagnosed, from_attribute, to_attribute, to_type
from fsdpc.passes.ir.dialect import (
    INDEX,
    SHARD,
    AllGatherOp,
    MicrobatchOp,
    SiteOp,
    UpdateOp,
    WaitOp,
    weights_of,
)
from fsdpc.passes.ir.errors import BrokenRule, InvalidIR
from fsdpc.passes.ir.op import OPS, Op, Value

T = TypeVar("T", bound=Op)

# A change to what a module means raises the version, and adds a step to passes/upgrade.py.
VERSION_ATTRIBUTE, VERSION = "fsdp.version", 3

_EMPTY = f"""
module attributes {{{VERSION_ATTRIBUTE} = {VERSION}}} {{
  func.func @step(%microbatches: index) {{
    %c0 = arith.constant 0 : index
    %c1 = arith.constant 1 : index
    scf.for %i = %c0 to %microbatches step %c1 {{
      "fsdp.microbatch"(%i) : (index) -> ()
    }}
    return
  }}
}}
"""


class Step:
    """`func.func @step(%microbatches)`: the ops `before` its one loop, the `body`, and `after`.

    A pass edits these three lists and then calls `commit`, which makes the module agree. `update`
    is in none of them, and stays last.
    """

    def __init__(self, module: Any) -> None:
        self.module = module
        self.reload()

    def reload(self) -> None:
        """Reads the module anew. Ops and values from before are no longer this step's."""

        def refuse(raw: Any, message: str) -> InvalidIR:
            return InvalidIR(message, "structure", str(raw.location))

        functions = [op.operation for op in self.module.body.operations]
        function = functions[-1] if functions else self.module.operation
        if [op.name for op in functions] != ["func.func"] or len(function.regions[0].blocks) != 1:
            raise refuse(function, "a step's module holds one op: func.func @step, with one block")
        self.block = function.regions[0].blocks[0]
        if [str(argument.type) for argument in self.block.arguments] != [INDEX]:
            raise refuse(function, "@step takes one argument: the number of microbatches, an index")
        self._values: dict[Any, Value] = {}
        self.count = self._value(self.block.arguments[0], None)
        self.body: list[Op] = []
        *ops, self.exit = self._read(self.block)
        self.update = ops.pop() if ops and isinstance(ops[-1], UpdateOp) else None
        loops = [index for index, op in enumerate(ops) if op.name == "scf.for"]
        nested = [op.raw for op in self.body if op.raw.regions] + [ops[i].raw for i in loops[1:]]
        if nested or not loops:
            raise refuse([*nested, function][0], "@step holds one scf.for, over the microbatches")
        self.before, self.loop, self.after = ops[: loops[0]], ops[loops[0]], ops[loops[0] + 1 :]
        self._known = self.ops()
        del self._values

    @staticmethod
    def parse(text: str = _EMPTY) -> Step:
        with diagnosed():
            return Step(ir.Module.parse(text, context()))

    def text(self, locations: bool = False) -> str:
        return self.module.operation.get_asm(enable_debug_info=locations, assume_verified=True)

    def _value(self, raw: Any, op: Op | None) -> Value:
        value = self._values[raw] = Value(raw, str(raw.type), op)
        return value

    def _read(self, block: Any) -> list[Op]:
        ops = []
        for view in block.operations:
            raw = view.operation
            attrs = {name: from_attribute(raw.attributes[name]) for name in raw.attributes}
            operands = [self._values[value] for value in raw.operands]
            op = OPS.get(raw.name, Op)(raw, raw.name, operands, attrs)
            if op.name == "scf.for":
                inner = raw.regions[0].blocks[0]
                self.index, *self.carried = (self._value(each, None) for each in inner.arguments)
                if block == self.block:
                    *self.body, self.repeat = self._read(inner)
            op.results = [self._value(result, op) for result in raw.results]
            ops.append(op)
        return ops

    def ops(self) -> list[Op]:
        return [*self.before, *self.body, *self.after]

    def find(self, kind: type[T], ops: Iterable[Op] | None = None) -> list[T]:
        """The ops of one class, among `ops` or else in the whole step."""
        return [op for op in (self.ops() if ops is None else ops) if isinstance(op, kind)]

    def gathers(self, ops: Iterable[Op] | None = None) -> list[tuple[AllGatherOp, WaitOp]]:
        """Each gather with its wait, in the order of the waits."""
        waits = self.find(WaitOp, ops)
        return [(op.start, op) for op in waits if isinstance(op.start, AllGatherOp)]

    def remove(self, dropped: Container[Op]) -> None:
        for ops in self.segments():
            ops[:] = [op for op in ops if op not in dropped]

    def insert_after(self, new: Mapping[Op, Sequence[Op]]) -> None:
        for ops in (self.before, self.body, self.after):
            ops[:] = [each for op in ops for each in (op, *new.get(op, ()))]

    def segments(self) -> list[list[Op]]:
        """The copies of the microbatch: the body, and any peeled before and after it."""
        lists = (self.before, self.body, self.after)
        return [ops for ops in lists if any(isinstance(op, MicrobatchOp) for op in ops)]

    @property
    def group(self) -> int:
        """The microbatches in one trip through the loop. See Note [Jamming]."""
        return next((op.jam for op in self.find(MicrobatchOp, self.body)), 1)

    @property
    def location(self) -> str:
        return str(self.module.operation.location)

    def attribute(self, name: str) -> Any:
        """An attribute of the module, or None."""
        attributes = self.module.operation.attributes
        return from_attribute(attributes[name]) if name in attributes else None

    def get(self, name: str) -> dict[str, Any]:
        """A dictionary attribute of the module."""
        return self.attribute(name) or {}

    def put(self, name: str, values: Mapping[str, Any] | list[Any] | int | None) -> None:
        """None removes the attribute."""
        attributes = self.module.operation.attributes
        if values is not None:
            plain = dict(values) if isinstance(values, Mapping) else values
            attributes[name] = to_attribute(name, plain)
        elif name in attributes:
            del attributes[name]

    def create(
        self,
        name: str,
        operands: Iterable[Value] = (),
        *types: str,
        like: Op | None = None,
        **attrs: Any,
    ) -> Op:
        """A new op, to be put in one of the lists. It takes its location from `like`."""
        operands = list(operands)
        if like is not None:
            location = like.raw.location
        else:
            location = ir.Location.name(attrs.get("layer", name), context=context())
        converted = {key: to_attribute(key, value) for key, value in attrs.items()}
        if name == "arith.constant":
            converted["value"] = ir.IntegerAttr.get(to_type(INDEX), attrs["value"])
        raw = ir.Operation.create(
            name,
            [to_type(each) for each in types],
            [value.raw for value in operands],
            converted,
            regions=name == "scf.for",
            loc=location,
            ip=ir.InsertionPoint(self.exit.raw),
        ).operation
        op = OPS.get(name, Op)(raw, name, operands, attrs)
        op.results = [Value(value, types[i], op) for i, value in enumerate(raw.results)]
        self._known.append(op)
        return op

    def site(
        self,
        name: str,
        reads: Sequence[Value],
        writes: Sequence[Value],
        like: Op | None = None,
        **attrs: Any,
    ) -> Op:
        attrs = {**(like.attrs if like else {}), **attrs}
        if name in ("fsdp.backward", "fsdp.products"):
            attrs[bindings.SEGMENTS] = [len(reads), len(writes)]
        return self.create(name, [*reads, *writes], like=like, **attrs)

    def add_update(self) -> None:
        """Ends the step with an update of every weight that gets a gradient, if any does."""
        shards = (shard for op in self.find(SiteOp) for shard in op.writes)
        written = {weight for shard in shards for weight in weights_of(shard) if not weight.frozen}
        if written and self.update is None:
            trained = [op.result for op in self.before if op in written]
            self.update = self.create("fsdp.update", trained)
            self._known.remove(self.update)
            self.commit()

    def shard_behind(self, value: Value) -> Value:
        """The shard that a collective, or its result, started from."""
        while value.type != SHARD:
            if value.op is None or value.op is self.loop:
                carried = self.carried if value.op is None else self.loop.results
                value = self.loop.operands[3 + carried.index(value)]
            else:
                value = value.op.operands[0]
        return value

    def replace_uses(self, new: Mapping[Value, Value]) -> None:
        for op in (*self.ops(), self.loop, self.repeat):
            for index, value in enumerate(op.operands):
                if value in new:
                    for _ in new:  # follows a chain, and ends even if it is a cycle
                        if (value := new[value]) not in new:
                            break
                    op.set_operand(index, value)

    def carry(self, pairs: Sequence[tuple[Value, Value]]) -> list[tuple[Value, Value]]:
        """Carries each `(initial, next)` round the loop. Returns its `(argument, result)`."""
        if not pairs:
            return []
        old, old_arguments = self.loop, [self.index, *self.carried]
        inputs = [*old.operands, *(initial for initial, _ in pairs)]
        types = [value.type for value in inputs[3:]]
        self.loop = self.create("scf.for", inputs, *types, like=old)
        self._known.remove(self.loop)
        kinds = [INDEX, *types]
        where, blocks = old.raw.location, self.loop.raw.regions[0].blocks
        block = blocks.append(*map(to_type, kinds), arg_locs=[where] * len(kinds))
        self.index, *self.carried = map(Value, block.arguments, kinds)
        outputs = [*self.repeat.operands, *(following for _, following in pairs)]
        raws, end = [value.raw for value in outputs], ir.InsertionPoint(block)
        raw = ir.Operation.create("scf.yield", [], raws, loc=where, ip=end).operation
        self.repeat = Op(raw, "scf.yield", outputs, {})
        news = [*zip(old_arguments, [self.index, *self.carried], strict=False)]
        self.replace_uses(dict([*news, *zip(old.results, self.loop.results, strict=False)]))
        for op in self._known:
            op.raw.move_before(self.exit.raw)
        old.raw.erase()
        return list(zip(self.carried, self.loop.results, strict=True))[-len(pairs) :]

    def commit(self) -> None:
        """Orders the module's ops as the lists do, and erases those that are in none."""
        held = len(self.block.operations) + len(self.loop.raw.regions[0].blocks[0].operations)
        if held != len(self._known) + 3 + bool(self.update):  # the loop, its yield and the return
            message = "ops were added or erased through raw MLIR, so the lists cannot be committed"
            raise InvalidIR(message, "structure", self.location)
        kept = self.ops()
        members: set[Op] = set()
        known = set(self._known)
        for op in kept:
            if op not in known or op in members:
                # An erased op has no location to show.
                fault = "is listed twice" if op in members else "is not one of this step's ops"
                raise InvalidIR(f"{op.name} {fault}; make a new one with create", "structure")
            members.add(op)
        dead = {op: None for op in self._known if op not in members}
        # `erase` does not look for uses, and a dangling one would crash the process.
        for op in (*kept, self.loop, self.repeat, *filter(None, [self.update])):
            if any(value.op in dead for value in op.operands):
                raise BrokenRule("structure", op, "uses the result of a removed op")
        for op in (*self.before, self.loop, *self.after, *filter(None, [self.update])):
            op.raw.move_before(self.exit.raw)
        for op in self.body:
            op.raw.move_before(self.repeat.raw)
        for op in sorted(dead, key=lambda op: _depth(op, dead), reverse=True):  # users first
            op.raw.erase()
        self._known = kept

    @contextmanager
    def editing(self) -> Iterator[None]:
        """For code that may forget `commit`, assign to `attrs` or `operands`, or edit raw MLIR."""
        lists = [list(ops) for ops in (self.before, self.body, self.after)]
        seen = {op: (dict(op.attrs), list(op.operands)) for op in self.ops()}
        yield
        for op in self.ops():
            attrs, operands = seen.get(op, ({}, []))
            for name in attrs.keys() - op.attrs.keys():
                op.attrs[name] = attrs[name]
                op.set(**{name: None})
            op.set(**{k: v for k, v in op.attrs.items() if v is not attrs.get(k)})
            if op.operands != operands:
                if len(op.operands) != len(op.raw.operands):
                    raise BrokenRule("structure", op, "cannot gain or lose operands; create an op")
                for index, value in enumerate(op.operands):
                    op.set_operand(index, value)
        # With the lists as they were, a commit could only undo what was done to the raw module.
        if lists != [self.before, self.body, self.after] or len(self._known) != len(seen):
            self.commit()
        with diagnosed():
            self.module.operation.verify()
        self.reload()


def _depth(op: Op, among: Mapping[Op, None]) -> int:
    return 1 + max((_depth(v.op, among) for v in op.operands if v.op and v.op in among), default=0)
