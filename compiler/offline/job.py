"""A job's settings, and how they arrange its ranks."""

from __future__ import annotations

from dataclasses import dataclass, replace

from fsdpc.compiler.offline.devices import Ring

MOST_TOKENS = 1 << 24  # in one microbatch
AUTO = "auto"  # the checkpointing that is left to the planner
POLICIES = ("none", "selective", "full")  # of a script, from the fastest to the leanest


@dataclass(frozen=True)
class Job:
    world_size: int
    replicas: int = 1
    batch: int = 1
    seq: int | None = None
    microbatches: int = 1
    param_dtype: str = "bfloat16"
    reduce_dtype: str = "float32"
    checkpointing: str = AUTO
    compiled_loss: bool = True
    budget: int | str = "auto"
    chunked_loss: bool = True  # where the model has a head and a loss that allow it
    tensor_parallel: int = 1
    expert_parallel: int = 1
    compiled_layers: bool = True
    global_batch: int | None = None  # rows in a step, which then set `microbatches`
    optimizer: str = "adamw"
    offload: bool = False
    lora: int = 0  # the adapters' rank
    four_bit: bool = False
    reference: bool = False
    host_budget: int | None = None  # None for what the device's usual host has
    tiled: bool = False  # the planner sets it, where nothing else fits
    trains: bool = True  # False for the reference model's forward in this job

    def __post_init__(self) -> None:
        if self.global_batch:
            count = self.global_batch // max(self.data_ranks * self.batch, 1)
            object.__setattr__(self, "microbatches", max(count, 1))

    @property
    def traced(self) -> Job:
        """Without the settings that make no difference to one rank's trace."""
        job = replace(self, world_size=1, replicas=1, microbatches=1, global_batch=None)
        job = replace(job, budget="auto", optimizer="adamw", offload=False, reference=False)
        job = replace(job, host_budget=None)
        return (
            job if job.trains or job.checkpointing == AUTO else replace(job, checkpointing="none")
        )

    @property
    def passes(self) -> list[Job]:
        """Its training, and then its reference model's forward."""
        return [self, replace(self, trains=False)][: 1 + self.reference]

    @property
    def span(self) -> int:
        """The ranks that hold one copy of the model."""
        return self.world_size // self.replicas

    @property
    def data_ranks(self) -> int:
        """How many different batches the ranks have."""
        return self.world_size // self.tensor_parallel

    @property
    def rings(self) -> tuple[Ring, Ring]:
        """The ranks that shard a dense weight, and an expert. Parallel ranks are neighbours."""
        tensor, expert = self.tensor_parallel, self.expert_parallel
        return Ring(self.span // tensor, tensor), Ring(self.span // expert, expert)

    @property
    def communicators(self) -> int:
        """One for each kind of group that a rank is in."""
        experts = self.rings[1].ranks if self.expert_parallel > 1 else 1
        parallel = self.tensor_parallel, self.expert_parallel
        return sum(size > 1 for size in (self.rings[0].ranks, experts, self.replicas, *parallel))

    @property
    def fault(self) -> str:
        """Why its ranks cannot be arranged, if they cannot."""
        whole = f"--world-size {self.world_size}"
        if self.world_size % self.replicas:
            return f"--replicas {self.replicas} must divide {whole}."
        if self.replicas > 1:
            whole = f"the {self.span} ranks of each replica ({whole}, --replicas {self.replicas})"
        tensor, expert = self.tensor_parallel, self.expert_parallel
        for kind, size in (("tensor", tensor), ("expert", expert)):
            if self.span % size:
                return f"--{kind}-parallel {size} must divide {whole}."
        if expert > 1 and expert % tensor:
            return f"--expert-parallel {expert} must be a multiple of --tensor-parallel {tensor}."
        if self.lora and tensor > 1:
            return f"--lora cannot be forecast with --tensor-parallel {tensor}. Leave one out."
        if (self.global_batch or 0) % (rows := self.data_ranks * self.batch):
            return (
                f"--global-batch {self.global_batch} must be a multiple of {rows}: "
                f"{self.data_ranks} ranks have rows of their own, and --batch is {self.batch}."
            )
        return ""
