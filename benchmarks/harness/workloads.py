"""The model shapes and batch sizes that are raced."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Workload:
    name: str
    family: str  # "llama" or "gpt2"
    vocabulary: int
    hidden: int
    intermediate: int
    layers: int
    heads: int
    batch: int  # sequences per microbatch per rank
    seq: int
    kv_heads: int | None = None
    tied: bool = False
    bf16: bool = False  # gather and compute in bf16, reduce in fp32
    graph_break: bool = False
    lora_rank: int = 0  # of adapters on q_proj and v_proj, with all else frozen
    tensor_parallel: int = 1  # ranks that split each layer, and share their data
    link_of: str | None = None  # the workload whose slow link it runs on, if not its own
    budget: int | None = None  # bytes, in place of "auto"
    ragged: bool = False  # lengths are lognormal, and at most `seq`


# fmt: off
WORKLOADS = {workload.name: workload for workload in (
    #        name         family   vocab   hidden inter  layers heads batch seq
    Workload("reference", "llama", 4096,   512,   1376,  8,     8,    4,    128),
    Workload("tight",     "llama", 4096,   512,   1376,  8,     8,    1,    128,
             link_of="reference", budget=320_000_000),
    Workload("ragged",    "llama", 4096,   512,   1376,  8,     8,    1,    256,
             link_of="reference", budget=320_000_000, ragged=True),
    Workload("lora",      "llama", 4096,   512,   1376,  8,     8,    4,    128,
             lora_rank=8, link_of="reference"),
    Workload("long",      "llama", 8192,   256,   688,   12,    4,    4,    512,
             link_of="reference"),
    Workload("split",     "llama", 4096,   512,   1376,  8,     8,    4,    128,
             tensor_parallel=2, link_of="reference"),
    Workload("wide",      "llama", 16384,  1024,  2752,  2,     8,    2,    80,   tied=True),
    Workload("deep",      "gpt2",  2048,   256,   1024,  24,    4,    2,    128,  tied=True),
    Workload("tiny",      "llama", 256,    128,   344,   4,     4,    2,    16),
    Workload("1b",        "llama", 128256, 2048,  8192,  16,    32,   2,    2048,
             kv_heads=8, tied=True, bf16=True),
    Workload("8b",        "llama", 128256, 4096,  14336, 32,    32,   1,    2048,
             kv_heads=8, bf16=True),
)}
# fmt: on
