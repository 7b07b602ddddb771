"""The host memory that this process may take, within the limits of a container or of Slurm."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

PROC, GROUPS = Path("/proc"), Path("/sys/fs/cgroup")
# For each version of control groups: its controller, its file of the limit, and its count of use.
_VERSIONS = (("", "memory.max", "anon"), ("memory", "memory.limit_in_bytes", "total_rss"))


def total_bytes() -> int:
    physical = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return min([physical, *(limit for limit, _ in _limits())])


def available_bytes() -> int:
    try:
        fields = dict(line.split(":") for line in (PROC / "meminfo").read_text().splitlines())
        available = int(fields["MemAvailable"].split()[0]) * 1024
    except (OSError, KeyError):
        return total_bytes() // 2
    return min([available, *(limit - used for limit, used in _limits())])


def _limits() -> Iterator[tuple[int, int]]:
    """The limit and the use of this process's control group, and of each one above it."""
    own = PROC / "self/cgroup"
    for line in own.read_text().splitlines() if own.exists() else ():
        _, controllers, name = line.split(":", 2)
        path = Path(name.lstrip("/"))
        for controller, limit, used in (v for v in _VERSIONS if v[0] in controllers.split(",")):
            for folder in (GROUPS / controller / each for each in (path, *path.parents)):
                # A container sees only some of the groups, and one with no limit reads "max".
                with contextlib.suppress(OSError, ValueError, KeyError):
                    counts = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                    yield int((folder / limit).read_text()), int(counts[used])
