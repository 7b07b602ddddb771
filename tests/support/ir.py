"""Small IR texts for the passes' tests."""

from fsdpc.passes.ir.costs import Costs
from fsdpc.passes.ir.dialect import ForwardOp, WeightOp
from fsdpc.passes.ir.step import VERSION, VERSION_ATTRIBUTE, Step
from fsdpc.passes.pipeline import run_passes

_TYPES = {"s": "!fsdp.shard", "p": "!fsdp.gathering", "w": "!fsdp.whole", "r": "!fsdp.reducing"}


def op(line):
    """Expands `%w0 = wait %p0 {attrs}` to MLIR's generic form. A name's first letter is its type.

    In `backward a %w -> %s`, the shards after the arrow get gradients.
    """
    line, brace, attrs = line.partition("{")
    result, _, line = line.rpartition("=")
    name, *words = line.split()
    attrs = [attrs.rstrip("} ")] if brace else []
    if name in ("forward", "recompute", "backward", "products"):
        attrs.append(f'layer = "{words.pop(0)}"')
    if name in ("backward", "products"):
        reads = words.index("->") if "->" in words else len(words)
        words = [word for word in words if word != "->"]
        attrs.append(f"operandSegmentSizes = array<i32: {reads}, {len(words) - reads}>")
    types = ", ".join(_TYPES.get(word[1], "index") for word in words)
    gives = _TYPES[result.strip()[1]] if result else "()"
    call = f'"fsdp.{name}"({", ".join(words)}) {{{", ".join(attrs)}}} : ({types}) -> {gives}'
    return f"{result}= {call}" if result else call


def text(body, weights="a b", before="", after=""):
    """Weight `a` is the shard `%sa`, of 100 bytes unless it is written `a:BYTES`."""
    lines = ["func.func @step(%m: index) {"]
    lines += ["%c0 = arith.constant 0 : index", "%c1 = arith.constant 1 : index"]
    for name, _, size in (weight.partition(":") for weight in weights.split()):
        lines.append(op(f'%s{name} = weight {{fqn = "{name}", bytes = {size or 100}}}'))

    def block(source):
        return [op(line) for line in source.replace("\n", ";").split(";") if line.strip()]

    lines += [*block(before), "scf.for %i = %c0 to %m step %c1 {", *block("microbatch %i;" + body)]
    return "\n".join([*lines, "}", *block(after), "return", "}"])


def parse(body, weights="a b", before="", after="", **costs):
    step = Step.parse(text(body, weights, before, after))
    Costs(**costs).store(step)
    step.put(VERSION_ATTRIBUTE, VERSION)
    step.add_update()
    return step


def run(step, *passes):
    """Returns the module as its own text reads back, so a stale view cannot pass a test."""
    return Step.parse(run_passes(step, passes).text())


def with_weights(step, **attrs):
    for weight in step.find(WeightOp):
        weight.set(**attrs)
    return step


TWO_LAYERS = "forward a %sa; forward b %sb; loss; backward b %sb -> %sb; backward a %sa -> %sa"


def with_levels(step, frees=(20, 60, 90), seconds=(0.05, 0.5, 1.0)):
    for forward in step.find(ForwardOp):
        forward.set(frees=list(frees), recompute_seconds=list(seconds))
    return step


def chain(count, seconds=1.0, activation=100, size=100, **costs):
    """A model of `count` equal layers."""
    names = [f"l{index}" for index in range(count)]

    def cost(time, live, peak):
        return f"{{seconds = {time:e}, live = {live * activation}, peak = {peak}}}"

    sites = [
        f"forward {n} %s{n} {cost(seconds, i + 1, (i + 1) * activation)}"
        for i, n in enumerate(names)
    ]
    sites.append(f"loss {cost(0.0, count, count * activation)}")
    sites += [
        f"backward {n} %s{n} -> %s{n} {cost(2.0 * seconds, i, (i + 1) * activation + size)}"
        for i, n in reversed(list(enumerate(names)))
    ]
    return parse(";".join(sites), " ".join(f"{name}:{size}" for name in names), **costs)
