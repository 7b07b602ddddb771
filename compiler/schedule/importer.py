"""Turns a trace into the step's MLIR module: its weights and sites, with no collectives yet."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Collection, Mapping
from typing import Any

from torch import nn

from fsdpc.passes.analysis.levels import TILED
from fsdpc.passes.ir.costs import Costs
from fsdpc.passes.ir.dialect import SHARD
from fsdpc.passes.ir.step import Step
from fsdpc.runtime.comm.transport import is_scaled_early
from fsdpc.runtime.params.codes import encoded_bytes
from fsdpc.runtime.params.rounded import is_worth_rounding
from fsdpc.runtime.params.weight import Weight
from fsdpc.runtime.profiling.coding import CodingCosts
from fsdpc.runtime.profiling.trace import BACKWARD, FORWARD, LOSS, Site, Trace


def import_step(
    trace: Trace,
    weights: Mapping[int, Mapping[str, Any]],
    costs: Costs,
    sources: Mapping[str, tuple[str, int]],
    repeats: bool = False,
    widened: Collection[int] = (),
) -> Step:
    """`weights` has the attributes for each id in the trace, and `sources` each layer's line.

    If the script `repeats` the call between two updates, a trained weight may be resident too.
    The products of the `widened` weights are made in the reduce dtype; see Note [Products].
    """
    made_wide = {each for site in trace.sites for each in site.product_shares if each in widened}
    extra = {each: _widening(weights[each]) for each in made_wide}
    weights = {**weights, **{each: _widen(weights[each]) for each in made_wide if extra[each]}}
    step = Step.parse()
    costs.store(step)
    declarations = {}
    written = {each for site in trace.sites for each in site.writes}
    for number, given in weights.items():
        declared = dict(given)
        if number not in written:
            declared.pop("gradient_bytes", None)
            declared.pop("reduce_bytes", None)
            declared["frozen"] = True
        if (number in written and not repeats) or costs.goal == "min" or declared.get("retained"):
            declared.pop("constant", None)
        step.before.append(op := step.create("fsdp.weight", [], SHARD, **declared))
        op.locate(declared["fqn"], sources.get(declared["layer"]))
        declarations[number] = op
    elements = trace.size.elements
    trained = any(site.kind == BACKWARD for site in trace.sites)
    # A script that still holds its outputs after backward holds them through the next forward.
    left_over = trace.sites[-1].live if trained else 0
    live = 0
    for site in trace.sites:
        earlier = 0 if site.kind == BACKWARD else left_over
        live = site.live if site.peak else live  # no rank has measured this site yet
        wider = sum(extra.get(each, 0) for each in site.product_shares)
        peak = max(site.peak, live) + earlier + wider
        new = (weights[each].get("gradient_bytes", weights[each]["bytes"]) for each in site.writes)
        gradients = min(sum(new), peak)
        attrs: dict[str, Any] = {
            "seconds": f"{site.seconds / elements:.4g}*N",
            "peak": _linear(peak - gradients, gradients, elements),
            "live": _linear(live + earlier, 0, elements),
        }
        if trained and site.kind == FORWARD:
            attrs |= _levels(site, elements)
            if site.input_bytes and costs.host_budget:
                attrs["input_bytes"] = _linear(site.input_bytes, 0, elements)
        if (products := site.products).shares:
            attrs["operand_bytes"] = _linear(products.operand_bytes, 0, elements)
            attrs["operand_seconds"] = f"{products.operand_share * site.seconds / elements:.4g}*N"
        for number, share in site.product_shares.items():
            declarations[number].set(product_seconds=f"{share * site.seconds / elements:.4g}*N")
        for number in site.lookups:
            declarations[number].set(adds_rows=True)
        if site.kind != LOSS:
            attrs["layer"] = site.label
        elif chunk := max(each.chunk for each in trace.sites):
            attrs["chunk"] = chunk
        if site.regions:
            attrs["regions"] = site.regions
        reads, writes = (
            [declarations[each].result for each in sorted(ids)] for ids in (site.reads, site.writes)
        )
        step.body.append(step.site(f"fsdp.{site.kind}", reads, writes, **attrs))
        step.body[-1].locate(site.label, sources.get(site.label))
    step.commit()
    step.add_update()
    return step


def _widening(attrs: Mapping[str, Any]) -> int:
    """The bytes that a gradient gains by having the reduce dtype."""
    narrow = attrs.get("gradient_bytes", attrs["bytes"])
    return int(attrs.get("reduce_bytes", narrow) - narrow)


def _widen(attrs: Mapping[str, Any]) -> dict[str, Any]:
    wide = dict(attrs, gradient_bytes=attrs["reduce_bytes"])
    if wide.pop("only_casts", False):
        wide["reduce_buffer"] -= attrs["reduce_bytes"]
    return wide


def _levels(site: Site, elements: int) -> dict[str, Any]:
    if tile := site.tiles.tokens:
        reason = f"{TILED} of {tile} tokens, since all at once would not fit"
        return {"tile": tile, "room": site.tiles.room, "reason": reason}
    if any(size > 0 for size in site.levels.frees):
        seconds = (share * site.seconds / elements for share in site.levels.shares)
        return {
            "frees": [_linear(max(size, 0), 0, elements) for size in site.levels.frees],
            "recompute_seconds": [f"{each:.4g}*N" for each in seconds],
        }
    if not (site.saved or site.levels.obstacle):
        return {}
    if site.levels.obstacle or site.levels.frees:
        return {"reason": site.levels.obstacle or "it saves nothing that could be rebuilt"}
    return {"reason": "its code is not compiled"}


def declare(name: str, weight: Weight, link: int, all_ranks: int) -> dict[str, Any]:
    """The attributes of the weight's `fsdp.weight` op. `all_ranks` counts every rank that follows
    the plan, under any kind of parallelism.
    """
    attrs: dict[str, Any] = {
        "fqn": name,
        "layer": weight.layer,
        "bytes": weight.unsharded_bytes,
        "shard_bytes": weight.shard_bytes,
        "dtype": str(weight.gather_dtype).removeprefix("torch."),
        "reduce_dtype": str(weight.reduce_dtype).removeprefix("torch."),
    }
    group = weight.group
    if weight.may_be_resident:
        attrs["constant"] = True
    if group.by_hand:
        attrs |= {"group": group.name, "ranks": weight.comm.size}
    if link:
        attrs |= {"link": link, "ranks": weight.comm.size}
    if weight.comms.replicas > 1:
        attrs["replicas"] = weight.comms.replicas
    if (parts := all_ranks // (weight.comm.size * weight.comms.replicas)) > 1:
        attrs["parts"] = parts
    if group.offloads:
        attrs["offloaded_bytes"] = weight.layout.widest * weight.dtype.itemsize
    if weight.new_gradient_bytes != weight.unsharded_bytes:
        attrs["gradient_bytes"] = weight.new_gradient_bytes
    if weight.reduced_bytes != weight.unsharded_bytes:
        attrs["reduce_bytes"] = weight.reduced_bytes
    return attrs | {name: size for name, size in _buffers(weight).items() if size}


def _buffers(weight: Weight) -> dict[str, int]:
    """What the weight needs beside itself while each collective runs."""
    group, ranks, unsharded = weight.group, weight.comm.size, weight.unsharded_bytes
    comms, reduced = weight.comms, weight.reduced_bytes
    always = weight.layout.copies_gradient or is_scaled_early(weight.reduce_dtype)
    copied = always or weight.compute_dtype != weight.reduce_dtype
    buffer = functools.partial(comms.reduce_comm.transport.reduce_buffer, reduced, ranks=ranks)
    moved = unsharded * weight.layout.copies_gather
    # An offloaded result is cast on the device, before it goes to the host.
    is_cast = group.offloads and weight.reduce_dtype != weight.dtype
    return {
        "gather_buffer": comms.gather_comm.transport.gather_buffer(unsharded) + moved,
        "reduce_buffer": buffer(copied) + is_cast * weight.layout.widest * weight.dtype.itemsize,
        "only_casts": buffer(copied) - buffer(always) >= reduced,
    }


def declare_codes(weight: Weight, dtype: str, costs: CodingCosts) -> dict[str, Any]:
    """The attributes that let the planner round the weight, or none if it is not worth rounding."""
    if not is_worth_rounding(weight):
        return {}
    row, transport = (
        encoded_bytes(weight.layout.widest, weight.compute_dtype),
        weight.comms.gather_comm.transport,
    )
    size = row * weight.comm.size
    packing = transport.gather_buffer(size) - transport.gather_buffer(weight.unsharded_bytes)
    return {
        "gather_dtype": dtype,
        "code_bytes": size,
        "code_buffer": max(row + size + packing, 0),
        "code_seconds": float(f"{costs.seconds(weight):.4g}"),
    }


def source_of(module: nn.Module) -> tuple[str, int] | None:
    code = getattr(inspect.unwrap(module.forward), "__code__", None)
    return code and (code.co_filename, code.co_firstlineno)


def _linear(varying: int, constant: int, elements: int) -> str:
    """A formula in N that equals `varying + constant` at the profiled size, N = `elements`."""
    quotient, remainder = divmod(varying, elements)
    term = f"{varying}*N/{elements}" if remainder else f"{quotient}*N"
    return f"{term} + {constant}" if constant else term
