"""One rank of one job. The launcher starts it with the job's folder."""

import gc
import importlib
import os
import pickle
import sys
from pathlib import Path

import torch
import torch.distributed as dist

from benchmarks.contenders.names import is_fsdpc
from benchmarks.harness.jobs import Cluster, Job, say
from benchmarks.harness.link import shape
from benchmarks.harness.results import Result, merge_ranks
from benchmarks.harness.rounds import race, race_with_meter


def start(folder: Path) -> tuple[Job, torch.device]:
    """Reads the job, and joins the other ranks."""
    job: Job = pickle.loads((folder / "job").read_bytes())
    device = _join(job.cluster, folder)
    _keep_contenders_apart(job)
    # Imported now, so that they count towards no contender's first step or memory.
    importlib.import_module("torch._inductor.compile_fx")
    if any(map(is_fsdpc, job.contenders)):
        importlib.import_module("fsdpc")
    if job.workload.lora_rank:
        importlib.import_module("peft")
    return job, device


def main(folder: Path) -> None:
    job, device = start(folder)
    results: list[Result] = []
    for link, count in job.races():
        say(f"{job.workload.name}, {link.name}, {count} microbatch(es)")
        if job.cluster.is_paced:
            from benchmarks.harness.paced_link import PacedLink  # it needs Triton

            link = PacedLink(link.name, link.bits_per_second)
            link.install()
        elif dist.get_rank() == 0:
            shape(link)
        own = (race_with_meter if job.memory else race)(job, link, count, device)
        results += merged(own, job.cluster)
        # Saved after each race, so that a later failure loses only its own.
        if job.cluster.torchrun or dist.get_rank() == 0:
            (folder / "results").write_bytes(pickle.dumps(results))
        gc.collect()
        if device.type == "cuda":
            torch.cuda.empty_cache()
    dist.destroy_process_group()


def _join(cluster: Cluster, folder: Path) -> torch.device:
    if cluster.device == "cuda":
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    else:
        device = torch.device("cpu")
        torch.set_num_threads(1)

    backend = "nccl" if cluster.device == "cuda" else "gloo"
    if cluster.fake:
        from torch.testing._internal.distributed.fake_pg import FakeStore  # registers "fake"

        backend, store = "fake", FakeStore()
    elif cluster.torchrun:
        # torchrun's store outlives a job, so each job needs keys of its own.
        store = dist.PrefixStore(folder.name, next(dist.rendezvous("env://"))[0])
    else:
        store = dist.FileStore(str(folder / "store"), cluster.world)
    rank = int(os.environ["RANK"])
    dist.init_process_group(backend, store=store, rank=rank, world_size=cluster.world)
    return device


def _keep_contenders_apart(job: Job) -> None:
    """Dynamo keeps its state per code object, and all contenders run the same model code."""
    config = torch._dynamo.config
    # Together they would use up the limit, and the later ones would silently run uncompiled.
    config.recompile_limit = config.accumulated_recompile_limit = 4096
    config.fail_on_recompile_limit_hit = True
    # A size seen under one contender must not make another's kernels dynamic.
    config.automatic_dynamic_shapes = job.workload.ragged
    # DDP already overlaps between compiled blocks. Splitting them further only costs time.
    config.optimize_ddp = False


def merged(own: list[Result], cluster: Cluster) -> list[Result]:
    ranks = [own] * (1 if cluster.fake else cluster.world)
    if len(ranks) > 1:
        dist.all_gather_object(ranks, own)
    return [merge_ranks(list(same)) for same in zip(*ranks, strict=True)]


if __name__ == "__main__":
    main(Path(sys.argv[1]))
