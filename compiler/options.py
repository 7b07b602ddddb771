"""Checks what the user passed to `torch.compile`, before anything is touched."""

from __future__ import annotations

import contextlib
import difflib
import math
import numbers
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from fractions import Fraction
from pathlib import Path
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, OffloadPolicy

from fsdpc.passes.pipeline import PIPELINE, Pass, customised
from fsdpc.runtime import compat
from fsdpc.runtime.model.units import LayerName, parse_layer_names
from fsdpc.runtime.params import codes

_KERNELS = ("inductor", "eager")
_SHORT_DTYPES = dict.fromkeys(("float8", "fp8", "e4m3", "float8_e4m3"), "float8_e4m3fn")
_SHORT_DTYPES["e5m2"] = "float8_e5m2"
_LEAST_WITHOUT_UNIT = 4096  # whoever types a smaller number means gigabytes
_UNITS = {"": 1, "b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", start=1)
    for suffix, base in (("b", 1000), ("ib", 1024), ("", 1024))
}


@dataclass(frozen=True)
class Percent:
    """A budget that is a share of the device's total memory."""

    value: float

    def of(self, total: int) -> int:
        return max(int(total * Fraction(self.value) / 100), 1)

    def __str__(self) -> str:
        return f"{self.value!r}%".replace(".0%", "%")


@dataclass(frozen=True)
class Options:
    layers: tuple[LayerName, ...] | None = None
    memory_budget: int | str | Percent = "auto"
    host_budget: int | None = None  # bytes for each rank; None for a share of what is free
    recompute: bool = True
    mesh: DeviceMesh | None = None
    mp_policy: MixedPrecisionPolicy = field(default_factory=MixedPrecisionPolicy)
    offload_policy: OffloadPolicy = field(default_factory=OffloadPolicy)
    kernels: str = "inductor"
    dump: Path | None = None
    passes: tuple[Pass, ...] = PIPELINE
    gather_dtype: str | None = None  # one of `codes.DTYPES`

    @staticmethod
    def parse(given: Mapping[str, Any] | None) -> Options:
        given = {} if given is None else given
        if not isinstance(given, Mapping):
            raise TypeError(f"options must be a dict, not {given!r}.")
        valid = [each.name for each in fields(Options)]
        for name in given:
            if name not in valid:
                close = difflib.get_close_matches(str(name), valid, n=1)
                hint = f" Did you mean {close[0]!r}?" if close else ""
                raise ValueError(
                    f"fsdpc has no option {name!r}.{hint} The options are {', '.join(valid)}."
                )
        values = {name: value for name, value in given.items() if value is not None}
        if "dump" not in values and os.environ.get("FSDPC_DUMP"):
            values["dump"] = os.environ["FSDPC_DUMP"]
        return Options(**{name: _PARSERS[name](value) for name, value in values.items()})

    def budget_on(self, total: int) -> int | str:
        """Bytes, "auto" or "min", for a device of `total` bytes."""
        budget = self.memory_budget
        return budget.of(total) if isinstance(budget, Percent) else budget

    @property
    def agreed(self) -> dict[str, Any]:
        """The options that shape a plan, which all ranks must give alike."""
        budget = self.memory_budget
        shown = str(budget) if isinstance(budget, Percent) else budget
        rounding: dict[str, Any] = {"gather_dtype": self.gather_dtype} if self.gather_dtype else {}
        rounding |= {} if self.host_budget is None else {"host_budget": self.host_budget}
        return {"memory_budget": shown, "recompute": self.recompute} | rounding


def parse_budget(value: Any) -> int | str | Percent:
    size: Any = None
    if isinstance(value, str):
        text = value.strip().lower()
        if text in ("auto", "min"):
            return text
        match = re.fullmatch(r"((?:\d+\.?\d*|\.\d+)(?:e\+?\d{1,2})?)\s*([a-z]*|%)", text)
        if match and match[2] == "%" and 0 < float(match[1]) <= 100:
            return Percent(float(match[1]))
        if match and match[2] in _UNITS:
            size = Fraction(match[1]) * _UNITS[match[2]]
        if match and not match[2] and size < _LEAST_WITHOUT_UNIT:
            raise ValueError(
                f"options['memory_budget'] is {value!r}, which would be bytes. Add a unit, as in "
                f"'{text}GiB'."
            )
    elif isinstance(value, numbers.Real) and not isinstance(value, bool) and math.isfinite(value):
        size = value
    if size is None or size < 1:
        raise ValueError(
            f"options['memory_budget'] is {value!r}. Give 'auto', 'min', a positive number of "
            "bytes, a size such as '40GiB', '40G' or '40 GB' (B; K, M, G, T or KiB, MiB, GiB, TiB "
            "in powers of 1024; KB, MB, GB, TB in powers of 1000), or a share of the device's "
            "memory such as '80%', up to '100%'."
        )
    return min(int(size), 1 << 62)


def parse_host_budget(value: Any) -> int | None:
    text = str(value).strip().lower()
    if text == "auto":
        return None
    if re.fullmatch(r"0+\.?0*\s*([kmgt]i?)?b?", text):
        return 0
    with contextlib.suppress(ValueError):
        if isinstance(size := parse_budget(text), int):
            return size
    raise ValueError(
        f"options['host_budget'] is {value!r}. Give the host memory that each rank may fill, as "
        "a size such as '100GiB'; 0 for none; or 'auto'."
    )


def _parse_recompute(value: Any) -> bool:
    if not isinstance(value, bool):
        raise ValueError(
            f"options['recompute'] is {value!r}. Give True to let the planner recompute "
            "activations, or False to keep them all. options['memory_budget'] sets how much."
        )
    return value


def _parse_kernels(value: Any) -> str:
    if value not in _KERNELS:
        raise ValueError(f"options['kernels'] is {value!r}. Give 'inductor' or 'eager'.")
    return value


def _parse_gather_dtype(value: Any) -> str:
    name = str(value).strip().lower().removeprefix("torch.")
    name = _SHORT_DTYPES.get(name, name)
    if name not in codes.DTYPES or not isinstance(value, (str, torch.dtype)):
        raise ValueError(
            f"options['gather_dtype'] is {value!r}. Give torch.int8, torch.float8_e4m3fn or "
            "torch.float8_e5m2, or a name such as 'int8' or 'float8'. To gather in 16 bits, give "
            "options['mp_policy'] = fsdpc.MixedPrecisionPolicy(torch.bfloat16)."
        )
    return name


def check_mesh(value: Any, source: str) -> DeviceMesh:
    if not isinstance(value, DeviceMesh) or value.ndim > 2:
        raise ValueError(
            f"{source} is {value!r}. Give a DeviceMesh of 1 dimension for FSDP, or of 2 for HSDP. "
            "Slice a larger one, as in mesh['replicate', 'shard']."
        )
    if value.ndim == 2 and value.mesh_dim_names is None:
        raise ValueError(
            f"{source} is {value!r}, whose dimensions have no names. For HSDP, build it with "
            "mesh_dim_names=('replicate', 'shard')."
        )
    rows = value.mesh.reshape(-1, value.size(-1)).tolist()
    if value.get_coordinate() is None or any(row != sorted(row) for row in rows):
        raise ValueError(
            f"{source} is {value!r}. It must hold this rank, with ranks ascending along its last "
            "dimension, as init_device_mesh gives them."
        )
    return value


def check_policy(value: Any, source: str) -> MixedPrecisionPolicy:
    if isinstance(value, MixedPrecisionPolicy):
        dtypes = (value.param_dtype, value.reduce_dtype, value.output_dtype)
        if all(d is None or isinstance(d, torch.dtype) and d.is_floating_point for d in dtypes):
            return value
    raise ValueError(
        f"{source} is {value!r}. Give a fsdpc.MixedPrecisionPolicy whose dtypes are floating "
        "point, such as MixedPrecisionPolicy(torch.bfloat16)."
    )


def check_offload(value: Any, source: str) -> OffloadPolicy:
    if not isinstance(value, OffloadPolicy):
        raise ValueError(f"{source} is {value!r}. Give fsdpc.CPUOffloadPolicy(), or leave it out.")
    return value


def check_folder(value: Any, source: str) -> Path:
    if not isinstance(value, (str, os.PathLike)) or not os.fspath(value):
        raise ValueError(f"{source} is {value!r}. Give the path of a folder.")
    folder = Path(value).expanduser().absolute()
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ValueError(
            f"{source} is {str(value)!r}, which cannot be made ({error.strerror}). "
            "Give a folder that you can write to."
        ) from None
    return folder


_PARSERS: dict[str, Any] = {
    "layers": lambda value: parse_layer_names(value, "options['layers']"),
    "memory_budget": parse_budget,
    "host_budget": parse_host_budget,
    "recompute": _parse_recompute,
    "mesh": lambda value: check_mesh(value, "options['mesh']"),
    "mp_policy": lambda value: check_policy(value, "options['mp_policy']"),
    "offload_policy": lambda value: check_offload(value, "options['offload_policy']"),
    "kernels": _parse_kernels,
    "dump": lambda value: check_folder(value, "options['dump'] or FSDPC_DUMP"),
    "passes": lambda value: customised(value, "options['passes']"),
    "gather_dtype": _parse_gather_dtype,
}


def inductor_settings(mode: str | None) -> dict[str, Any]:
    """What `torch.compile(mode=...)` means. CUDA graphs would pin every gathered weight."""
    modes = compat.inductor_modes()
    valid = [name for name, settings in modes.items() if not settings.get("triton.cudagraphs")]
    if (mode or "default") not in valid:
        raise ValueError(f"fsdpc cannot use mode={mode!r}. The modes are {', '.join(valid)}.")
    return modes[mode or "default"]
