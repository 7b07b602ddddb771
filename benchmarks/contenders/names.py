"""The contenders' names, and what each asks of FSDP2 or of fsdpc."""

import importlib.util
import re
from dataclasses import dataclass


@dataclass(frozen=True)
class Setting:
    """One way to run FSDP2."""

    label: str
    fair: bool = True  # on gloo, overlaps and sends the least, as it does on NCCL
    tuned: bool = False  # spends memory for speed: one gather and one reduction per step
    chunked_loss: bool = False
    checkpointed: float = 0.0  # the share of the blocks
    selective: bool = False
    frozen_whole: bool = False  # frozen weights are not sharded at all
    joined: bool = False  # a step's microbatches are made into one
    offloads: bool = False


HAND_TUNED = {
    "fair": Setting("fair FSDP2"),
    "fair-chunked": Setting("chunked loss", chunked_loss=True),
    "fair-chunked-half": Setting(
        "chunked loss, half checkpointed", chunked_loss=True, checkpointed=0.5
    ),
    "fair-chunked-selective": Setting(
        "chunked loss, selective checkpoints", chunked_loss=True, checkpointed=1, selective=True
    ),
    "fair-all": Setting("all checkpointed", checkpointed=1),
    "fair-chunked-all": Setting(
        "chunked loss, all checkpointed", chunked_loss=True, checkpointed=1
    ),
}
FSDP2 = {
    "fsdp2-eager": Setting("stock FSDP2, eager", fair=False),
    "fsdp2": Setting("stock FSDP2", fair=False),
    "fsdp2-tuned": Setting("stock FSDP2, tuned", fair=False, tuned=True),
    "fsdp2-offload": Setting("stock FSDP2, offloaded", fair=False, offloads=True),
    "fair-tuned": Setting("fair FSDP2, tuned", tuned=True),
    "fair-frozen-whole": Setting("tuned, frozen weights whole", tuned=True, frozen_whole=True),
    "expert": Setting("one batch", chunked_loss=True, checkpointed=1, joined=True),
    **HAND_TUNED,
}
PEERS = ("floor", *FSDP2, "simplefsdp", "ddp")
_PRESETS = {
    "fsdpc": ("auto", "inductor"),
    "fsdpc-min": ("min", "inductor"),
    "fsdpc-eager": ("auto", "eager"),
}
UNDER_TRAINER = ("fsdpc-trainer", "fsdpc-sft")  # transformers' own, and TRL's SFTTrainer
CUDA_PATH = "fsdpc-cuda-path"  # on the CPU, with the streams and the transport of a GPU
ROUNDED = {"fsdpc-int8": "int8", "fsdpc-float8": "float8"}  # with their `gather_dtype`
NAMES = (*PEERS, *_PRESETS, *ROUNDED, *UNDER_TRAINER, CUDA_PATH)
DEFAULT = (
    *("floor", "fsdp2-eager", "fsdp2", "fsdp2-tuned", "fair", "fair-tuned", "simplefsdp", "ddp"),
    *_PRESETS,
)
_OPTIONAL_PASSES = (
    *("bucket", "jam", "keep-weights", "prefetch", "overlap-reductions"),
    *("peel", "hoist-gathers", "sink-reduce-scatters", "defer-products", "gather-early"),
)
STOCK_REDUCE = "no-direct-reduce"  # gloo's own reduce-scatter, as FSDP2 has it
ABLATIONS = (*(f"no-{name}" for name in _OPTIONAL_PASSES), STOCK_REDUCE)

_UNITS = {"": 1, "b": 1, "kb": 10**3, "mb": 10**6, "gb": 10**9}
_UNITS |= {"kib": 2**10, "mib": 2**20, "gib": 2**30}


def check_name(name: str) -> str:
    if name not in (*NAMES, *ABLATIONS) and budget_of(name) is None and not matched_peer(name):
        raise ValueError(
            f"unknown contender {name!r}: use {', '.join((*NAMES, *ABLATIONS))}, fsdpc:<budget> "
            "or fsdpc@<a setting of FSDP2>"
        )
    return name


def matched_peer(name: str) -> str | None:
    """The peer in `fsdpc@<peer>`, whose measured peak is the budget."""
    ours, _, peer = name.partition("@")
    return peer if ours == "fsdpc" and peer in FSDP2 else None


def is_installed(name: str) -> bool:
    return name != "simplefsdp" or importlib.util.find_spec("torchtitan") is not None


def is_fsdpc(name: str) -> bool:
    return name not in PEERS


def is_stock_fsdp2(name: str) -> bool:
    return name in FSDP2 and not FSDP2[name].fair


def budget_of(name: str) -> int | None:
    """The bytes in `fsdpc:<budget>`, parsed here so that fsdpc does not judge itself."""
    if not name.startswith("fsdpc:"):
        return None
    match = re.fullmatch(r"fsdpc:(\d+(?:\.\d+)?) *([a-z]*)", name.lower())
    if match is None or match[2] not in _UNITS:
        raise ValueError(f"bad budget in {name!r}: use bytes, or text such as 400MB or 1.5GiB")
    return round(float(match[1]) * _UNITS[match[2]])


def fsdpc_options(name: str, limit: int | None = None) -> dict[str, object]:
    """`limit` is the workload's own budget."""
    budget, kernels = _PRESETS.get(name) or (budget_of(name) or "auto", "inductor")
    options = {"memory_budget": limit if limit and budget == "auto" else budget, "kernels": kernels}
    if name in ABLATIONS and name != STOCK_REDUCE:
        return options | {"passes": [name.removeprefix("no")]}
    return options | ({"gather_dtype": ROUNDED[name]} if name in ROUNDED else {})


def sweep_names(lean_peak: float, fast_peak: float, count: int) -> list[str]:
    """Up to `count` contenders, with budgets evenly spaced strictly between two peaks."""
    if fast_peak <= lean_peak:
        return []
    gap = (fast_peak - lean_peak) / (count + 1)
    return list(dict.fromkeys(f"fsdpc:{round(lean_peak + gap * (i + 1))}" for i in range(count)))
