"""Reads the `calibration.json` that `fsdpc.record` writes, whose figures replace a preset's."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from fsdpc.compiler.offline.devices import PRESETS, Device, Ring, ring_share
from fsdpc.compiler.offline.errors import PlanError
from fsdpc.compiler.offline.gpus.presets import SUSTAINED
from fsdpc.compiler.offline.models import read_json
from fsdpc.runtime.comm.memory.headroom import LIVE_SHARE
from fsdpc.runtime.profiling.calibrate import LinkCosts
from fsdpc.runtime.profiling.peaks import known_card

_FORMAT = 1
_LINK = tuple(LinkCosts.__annotations__)
_RANGE = 1e-30, 1e30  # anything outside is no measurement, and could overflow


@dataclass(frozen=True)
class Calibration:
    device: Device
    preset: str  # it gives what was not measured
    ring: Ring  # that was measured
    measured: LinkCosts
    dtypes: tuple[str, ...]  # whose rates were measured
    is_capped: bool = False  # the job's GPUs may lack the fabric that was measured

    def link(self, ring: Ring, assumed: LinkCosts) -> tuple[LinkCosts, str]:
        """The link for `ring`, and a note if it is not what was measured."""
        measured, old, ranks = self.measured, self.ring, ring.ranks
        if not measured.all_reduce_seconds_per_byte:
            measured = measured._replace(
                all_reduce_latency=assumed.all_reduce_latency,
                all_reduce_seconds_per_byte=assumed.all_reduce_seconds_per_byte,
            )
        if old.crosses_nodes and not ring.crosses_nodes:
            return assumed, (
                f"The link was measured across nodes. Within one it is the {self.preset} preset's."
            )
        is_capped = self.is_capped or (ring.crosses_nodes and not old.crosses_nodes)
        if (ranks, ring.sharing) == (old.ranks, old.sharing) and not is_capped:
            return measured, ""
        if old.ranks == 1:
            return assumed, f"One rank measures no link, so the link is the {self.preset} preset's."
        hops, share = (ranks - 1) / (old.ranks - 1), ring_share(ranks) / ring_share(old.ranks)
        share *= ring.sharing / old.sharing if old.crosses_nodes else 1
        scaled = [value * by for value, by in zip(measured[:4], (hops, share) * 2, strict=True)]
        note = f"The link was measured on {old.ranks} ranks"
        note += "." if ranks == old.ranks else f", and is scaled to {ranks} as a ring."
        if is_capped:
            scaled = list(map(max, scaled, assumed))
            fabric = "network" if ring.crosses_nodes else "PCIe"
            note += f" It is taken to be no faster than the {self.preset} preset's {fabric}."
        return LinkCosts._make((*scaled, *measured[4:])), note


def read_calibration(path: Path, preset: Device | None) -> Calibration:
    data = read_json(path)

    def refuse(key: str, value: Any, wanted: str) -> PlanError:
        found = f"no {key}" if value is None else f"{key} = {value!r:.60}"
        return PlanError(
            f"{path} has {found}, but needs {wanted}. Give a calibration.json from fsdpc.record."
        )

    def number(table: dict[str, Any], key: str, may_be_zero: bool = False) -> Any:
        value: Any = table.get(key)
        if type(value) in (int, float) and (
            _RANGE[0] <= value <= _RANGE[1] or (may_be_zero and value == 0)
        ):
            return value
        raise refuse(key, value, "a number of 0 or more" if may_be_zero else "a positive number")

    if data.get("format") != _FORMAT:
        raise refuse("format", data.get("format"), f"format {_FORMAT}")
    kinds = {"device": str, "ranks": int, "link": dict, "flops_per_second": dict}
    for key, kind in kinds.items():
        if type(data.get(key)) is not kind:
            raise refuse(
                key, data.get(key), f"a JSON {'object' if kind is dict else kind.__name__}"
            )
    link = dict.fromkeys(_LINK[4:], 0.0) | data["link"]
    name = " ".join(data["device"].split())
    preset = preset or PRESETS[known_card(name) or "h100"]
    share = SUSTAINED  # the measurement is over before the GPU reaches its power limit
    if name == "cpu":
        preset, share = replace(preset, multiprocessors=0, launch_seconds=0.0), 1.0
    table = data["flops_per_second"]
    rates = {dtype: share * number(table, dtype) for dtype in table}
    usable = min(int(number(data, "memory_bytes")), 1 << 62)
    device = replace(
        preset,
        name=name,
        memory_bytes=int(usable / LIVE_SHARE),
        measured_usable=usable,
        memory_bytes_per_second=number(data, "memory_bytes_per_second"),
        memory_share=1.0,  # it is what a copy reached
        flops_per_second={**preset.flops_per_second, **rates},
        gather_scratch=number(data, "gather_scratch", True),
        reduce_scratch=number(data, "reduce_scratch", True),
    )
    measured = LinkCosts(*(number(link, key, True) for key in _LINK))
    ring = Ring(number(data, "ranks"), number({"stride": 1} | data, "stride"))
    ring = ring._replace(node=preset.links.node)
    return Calibration(device, preset.name, ring, measured, tuple(rates))
