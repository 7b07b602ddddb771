"""Real ranks on gloo, from start-up to their exit status."""

import signal
import subprocess
import sys

import pytest

from tests.runtime.cluster import scripts
from tests.runtime.cluster.launcher import ROOT, free_port


def job(size, master="127.0.0.1", **more):
    found = {"MASTER_ADDR": master, "MASTER_PORT": free_port()} if master else {}
    return [{"RANK": rank, "WORLD_SIZE": size, **found, **more} for rank in range(size)]


def test_the_masters_name_is_its_own_loopback(two_nodes, tmp_path):
    envs = job(3, "node0")
    statuses, logs = two_nodes.run(tmp_path, scripts.train, envs=envs, nodes=[0, 0, 1])
    assert statuses == [0, 0, 0], logs


def test_gloo_left_alone_fails_there(two_nodes, tmp_path):
    script = scripts.train_with_gloo_left_alone
    envs = job(2, "node0")
    statuses, logs = two_nodes.run(tmp_path, script, envs=envs, nodes=[0, 1], timeout=30)
    assert 0 not in statuses and any("connectFullMesh" in log for log in logs), logs


def test_ipv6(two_nodes, tmp_path):
    with open("/proc/net/if_inet6") as addresses:
        if not addresses.read():
            pytest.skip("IPv6 is off")
    statuses, logs = two_nodes.run(tmp_path, scripts.train, envs=job(2, "fd09::10"), nodes=[0, 1])
    assert statuses == [0, 0], logs


@pytest.mark.parametrize("kind", ["tcp", "file"])
def test_the_scripts_own_group_without_a_master_address(two_nodes, tmp_path, kind):
    method = "tcp://node0:29400" if kind == "tcp" else f"file://{tmp_path}/store"
    envs = job(2, None, NCCL_SOCKET_IFNAME="decoy" if kind == "tcp" else "^decoy")
    statuses, logs = two_nodes.run(tmp_path, scripts.train, method, envs=envs, nodes=[0, 1])
    assert statuses == [0, 0], logs


@pytest.mark.parametrize(
    "name, said",
    [
        ("lo", "(127.0.0.1 on lo, because GLOO_SOCKET_IFNAME names it): a loopback address"),
        ("decoy", "(10.8.1.1 on decoy, because GLOO_SOCKET_IFNAME names it): [Errno 101]"),
        ("typo0", "Rank 1 on node1 has no address on 'typo0'. It has lo (127.0.0.1), decoy"),
    ],
)
def test_a_wrong_interface_is_explained_on_every_rank(two_nodes, tmp_path, name, said):
    envs = job(2, "node0")
    envs[1]["GLOO_SOCKET_IFNAME"] = name
    statuses, logs = two_nodes.run(tmp_path, scripts.train_impatiently, envs=envs, nodes=[0, 1])
    assert statuses == [1, 1], logs
    assert all(said in log and "Set GLOO_SOCKET_IFNAME on every node" in log for log in logs), logs


def test_srun_without_torchrun(launcher, tmp_path):
    shared = {"SLURM_STEP_NUM_TASKS": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    envs = [shared | {"SLURM_PROCID": rank} for rank in range(2)]
    statuses, logs = launcher.run(tmp_path, scripts.train, envs=envs)
    assert statuses == [0, 0] and not any("Warning" in log for log in logs), logs


def test_a_rank_connects_only_to_its_neighbours(launcher, tmp_path):
    path = str(tmp_path / "store")
    statuses, logs = launcher.run(tmp_path, scripts.count_sockets, path, envs=job(7, None))
    assert statuses == [0] * 7, logs
    # Each of the two groups also has a listener.
    assert [int(log.split()[-1]) - 2 for log in logs] == [4, 3, 1, 1, 1, 1, 1]


def test_a_mesh_over_some_ranks_after_uneven_groups(launcher, tmp_path):
    statuses, logs = launcher.run(tmp_path, scripts.use_some_ranks, envs=job(3))
    assert statuses == [0, 0, 0], logs


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    "how, owner, status",
    [
        ("raise", "script", 1),
        ("exit", "fsdpc", 3),
        ("interrupt", "fsdpc", -signal.SIGINT),
        ("stuck", "fsdpc", 1),
    ],
)
def test_a_failing_rank_exits_and_its_peer_follows(launcher, tmp_path, how, owner, status):
    statuses, logs = launcher.run(tmp_path, scripts.fail, how, owner, envs=job(2))
    assert statuses == [1, status], logs
    assert "PeerFailed" in logs[0]


@pytest.mark.sampled(1)
@pytest.mark.parametrize("last", ["step", "backward"])
def test_a_clean_exit_with_early_gathers(launcher, tmp_path, last):
    statuses, logs = launcher.run(tmp_path, scripts.end_with_early_gathers, last, envs=job(2))
    assert statuses == [0, 0] and "Traceback" not in "".join(logs), logs


def torchrun(size, *args, module=scripts.__name__):
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={size}"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=localhost:0", "-m", module]
    pipes = dict(stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    with subprocess.Popen([*command, *args], cwd=ROOT, **pipes) as process:
        try:
            output = process.communicate(timeout=120)[0]
        finally:
            process.terminate()  # torchrun then ends its ranks
    return process.returncode, output


def test_a_failing_rank_ends_torchrun():
    status, output = torchrun(2, "fail", "raise")
    assert status == 1 and "ValueError: bad batch" in output, output
