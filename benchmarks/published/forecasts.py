"""FSDP2's column for each run. Runs that differ only in their cards or ranks share a trace."""

from __future__ import annotations

import json
import tempfile
from collections import Counter, defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any

from benchmarks.published.runs import Run
from fsdpc.compiler.offline.devices import Device
from fsdpc.compiler.offline.hardware import Hardware
from fsdpc.compiler.offline.job import Job
from fsdpc.compiler.offline.models import Source, find_source
from fsdpc.compiler.offline.planning.fsdp2 import fsdp2_of
from fsdpc.compiler.offline.planning.planner import Planner
from fsdpc.compiler.offline.rehearsal import Rehearsal


class _Repricing(Planner):
    """Its rehearsals may have been timed on another device."""

    def __init__(self, source: Source, device: Device, shared: dict[Job, Rehearsal]) -> None:
        super().__init__(source, None, Hardware(device))
        self.rehearsals, self.repriced = shared, dict[Job, Rehearsal]()

    def rehearsal(self, job: Job) -> Rehearsal:
        if job not in self.repriced:
            found, seconds = super().rehearsal(job), defaultdict[tuple[str, str], float](float)
            calls = Counter((site.kind, site.label) for site in found.trace.sites)
            for site, kernel in found.kernels:
                key = site.kind, site.label
                seconds[key] += self.hardware.device.seconds(kernel) / max(calls[key], 1)
            sites = [replace(s, seconds=seconds[s.kind, s.label]) for s in found.trace.sites]
            self.repriced[job] = replace(found, trace=replace(found.trace, sites=sites))
        return self.repriced[job]


class Forecasts:
    def __init__(self, cache: Path | None = None) -> None:
        self.cache = cache
        self.known = json.loads(cache.read_text()) if cache and cache.exists() else {}
        self.config: dict[str, Any] = {}
        self.rehearsals: dict[Job, Rehearsal] = {}  # of that config

    def of(self, run: Run, told: bool) -> dict[str, Any]:
        """The column's JSON, and the count of each kernel in a microbatch."""
        key = f"{run} {told}"
        if key not in self.known:
            self.known[key] = self._forecast(run, told)
            if self.cache:
                self.cache.with_suffix(".new").write_text(json.dumps(self.known))
                self.cache.with_suffix(".new").replace(self.cache)
        return self.known[key]

    def _forecast(self, run: Run, told: bool) -> dict[str, Any]:
        if run.config() != self.config:
            self.config, self.rehearsals = run.config(), {}
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "config.json").write_text(json.dumps(self.config))
            source = find_source(folder, False)
        planner, job = _Repricing(source, run.card(told), self.rehearsals), run.job(told)
        kernels = Counter(kernel for _, kernel in planner.rehearsal(job).kernels)
        return fsdp2_of(planner, job).as_json() | {"kernels": list(kernels.items())}
