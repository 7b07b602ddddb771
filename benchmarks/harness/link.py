"""A private network namespace, whose loopback device can be slowed and counts our bytes alone."""

import os
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

# Holds the namespace that we left, so that no stray setting can make us shape the machine's own.
_OUTER = "BENCHMARKS_OUTER_NETNS"
_RATE_UNITS = {"kbit": 1e3, "mbit": 1e6, "gbit": 1e9}
SHARE_OF_SLOW = {"slow": 1.0, "very-slow": 0.5}


@dataclass(frozen=True)
class Link:
    name: str
    bits_per_second: float | None = None

    def bytes_sent(self) -> int | None:
        return bytes_sent()


LOOPBACK = Link("loopback")


def check_name(name: str) -> str:
    if name != LOOPBACK.name and name not in SHARE_OF_SLOW:
        parse_rate(name)
    return name


def parse_rate(text: str) -> float:
    match = re.fullmatch(r"(\d+(?:\.\d+)?)([kmg]bit)", text.lower())
    if match is None or float(match[1]) == 0:
        raise ValueError(f"bad link {text!r}: use slow, very-slow, loopback or a rate like 2gbit")
    return float(match[1]) * _RATE_UNITS[match[2]]


def slow_rate(weight_bytes: int, floor_seconds: float) -> float:
    """The bits per second at which one copy of the weights takes a third of the floor step."""
    return 8 * weight_bytes / (floor_seconds / 3)


def resolve(name: str, slow: float) -> Link:
    if name == LOOPBACK.name:
        return LOOPBACK
    return Link(name, slow * SHARE_OF_SLOW[name] if name in SHARE_OF_SLOW else parse_rate(name))


def is_private() -> bool:
    return _OUTER in os.environ and os.environ[_OUTER] != os.readlink("/proc/self/ns/net")


def enter_namespace(argv: list[str]) -> str | None:
    """Run Python with `argv` in a private namespace, in place of this process, or say why not.

    Returns None in the new process, once its loopback device is up.
    """
    if is_private():
        subprocess.run(_bring_up(), check=True)
        return None
    unshare = [_tool("unshare"), "-n" if os.geteuid() == 0 else "-rn"]
    # There is no way back from exec, so rehearse in namespaces that are thrown away.
    for command in (_bring_up(), _limit(1e9)):
        try:
            trial = subprocess.run([*unshare, *command], capture_output=True, text=True)
        except OSError as error:
            return str(error)
        if trial.returncode:
            return trial.stderr.strip()
    environment = os.environ | {_OUTER: os.readlink("/proc/self/ns/net")}
    os.execve(unshare[0], [*unshare, sys.executable, *argv], environment)


def shape(link: Link) -> None:
    """Change the rate in place: open connections carry on."""
    if not is_private():
        if link.bits_per_second is not None:
            raise RuntimeError("a link can be shaped only in the benchmark's own namespace")
    elif link.bits_per_second is not None:
        subprocess.run(_limit(link.bits_per_second), check=True)
    else:
        tc = [_tool("tc"), "qdisc"]
        if b"tbf" in subprocess.check_output([*tc, "show", "dev", "lo"]):
            subprocess.run([*tc, "del", "dev", "lo", "root"], check=True)


def bytes_sent() -> int | None:
    """The bytes that all ranks have sent so far, or None where others share the counter."""
    return parse_bytes_sent(Path("/proc/net/dev").read_text()) if is_private() else None


def parse_bytes_sent(table: str) -> int:
    rows = (line.partition(":") for line in table.splitlines())
    return next(int(counters.split()[8]) for name, _, counters in rows if name.strip() == "lo")


def _bring_up() -> list[str]:
    return [_tool("ip"), "link", "set", "lo", "up"]


def _limit(bits_per_second: float) -> list[str]:
    bucket = f"tbf rate {round(bits_per_second)}bit burst 512kb latency 200ms"
    return [_tool("tc"), *f"qdisc replace dev lo root {bucket}".split()]


def _tool(name: str) -> str:
    # An ordinary user's PATH often lacks the folders where iproute2 lives.
    return shutil.which(name) or shutil.which(name, path="/usr/sbin:/sbin") or name
