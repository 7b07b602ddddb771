"""Chooses the interface that gloo listens on, and checks that the ranks can reach each other.

Left alone, gloo listens on whatever the hostname resolves to, which is often 127.0.1.1.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import socket
from collections.abc import Iterator
from pathlib import Path

import torch.distributed as dist

from fsdpc.runtime.comm.channel import neighbours
from fsdpc.runtime.comm.startup.interfaces import Interface, interfaces, matching, route_to
from fsdpc.runtime.comm.startup.roll_call import RollCall

CONNECT_SECONDS = 20
_VARIABLE = "GLOO_SOCKET_IFNAME"
_FIX = (
    f"Set {_VARIABLE} on every node to an interface that the other nodes can reach (`ip addr` "
    "lists them), and let the nodes connect to each other on any TCP port."
)


@contextlib.contextmanager
def gloo_settings(call: RollCall, lazy: bool) -> Iterator[None]:
    """Sets gloo's environment variables while the ranks of `call` make a group. A `lazy` group
    connects on first use.
    """
    name, why = _choose(call)
    _check(call, name, why)
    # torch takes these from the environment only, when it makes the group.
    wanted = {_VARIABLE: name, "TORCH_GLOO_LAZY_INIT": "1" if lazy else ""}
    added = {key: value for key, value in wanted.items() if value and not os.environ.get(key)}
    before = {key: os.environ[key] for key in added if key in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for key in added:
            del os.environ[key]
        os.environ.update(before)


def _choose(call: RollCall) -> tuple[str, str]:
    """An interface's name, or "" to leave it to gloo, and the reason for it."""
    master = _master(call.store)
    route = route_to(master)
    outsider = _outsider(call, route)
    if named := os.environ.get(_VARIABLE):
        return named, f"{_VARIABLE} names it"
    if outsider is None:
        loopback = next((each.name for each in interfaces() if each.is_loopback), "")
        return loopback, "all ranks are on one node"
    # On the master's own node, its name often leads to the loopback.
    if found := route or route_to(outsider):
        return found.name, f"it is the route to {master if route else outsider}"
    if found := matching(os.environ.get("NCCL_SOCKET_IFNAME", "")):
        return found.name, "NCCL_SOCKET_IFNAME names it"
    found = route_to(socket.gethostname()) or matching("^docker,virbr,br-,veth")
    return found.name if found else "", "no route to the master is known"


def _master(store: dist.Store) -> str:
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return store.host if isinstance(store, dist.TCPStore) else os.environ.get("MASTER_ADDR", "")


def _outsider(call: RollCall, route: Interface | None) -> str | None:
    """The address of a rank on another node, "" if it knows none, or None if there is one node."""
    node = _node()
    me = json.dumps([node, route.address if route else ""])
    first_node, first_address = json.loads(call.claim("first", me))
    if first_node != node:
        call.claim("second", me)
    call.barrier()
    if first_node != node:
        return first_address
    second = call.claim("second", "")
    return json.loads(second)[1] if second else None


def _node() -> str:
    """An id that is equal for ranks that share a loopback interface. The hostname is not enough,
    because containers may share one and have separate loopbacks.
    """
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()
        return f"{socket.gethostname()} {boot} {os.readlink('/proc/self/ns/net')}"
    except OSError:
        return socket.gethostname()


def _check(call: RollCall, name: str, why: str) -> None:
    """Tries plain connections first, because gloo's would fail late or hang."""
    known, host = interfaces(), socket.gethostname()
    # gloo takes an interface's first address.
    address = next((each.address for each in known if each.name == name.split(",")[0]), "")
    me = f"rank {call.rank} on {host} ({address} on {name}, because {why})"
    problem, port = "", 0
    with contextlib.ExitStack() as stack:
        if address:
            family = socket.AF_INET6 if ":" in address else socket.AF_INET
            listener = stack.enter_context(socket.create_server((address, 0), family=family))
            port = listener.getsockname()[1]
        elif known:
            choices = ", ".join(f"{each.name} ({each.address})" for each in known)
            lack = f"no address on {name!r}" if name else "no interface that leads to other nodes"
            problem = f"Rank {call.rank} on {host} has {lack}. It has {choices}. {_FIX}"
        call.store.set(f"listener{call.index}", json.dumps([me, address, port]))
        for neighbour in itertools.chain(*neighbours(call.index, call.size)) if address else ():
            peer, theirs, port = json.loads(call.store.get(f"listener{neighbour}"))
            if theirs and (cause := _try_to_connect(address, theirs, port)):
                problem = f"gloo cannot connect {me} to {peer}: {cause}. {_FIX}"
                break
        call.barrier(problem)


def _try_to_connect(mine: str, theirs: str, port: int) -> str:
    if (":" in mine) != (":" in theirs):
        return "one address is IPv4 and the other IPv6"
    try:
        socket.create_connection((theirs, port), CONNECT_SECONDS).close()
    except OSError as error:
        local = theirs.startswith("127.") or theirs == "::1"
        return "a loopback address cannot be reached from another node" if local else str(error)
    return ""
