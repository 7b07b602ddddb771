"""This machine's network interfaces, and which of them leads where."""

from __future__ import annotations

import ctypes
import ipaddress
import socket
import sys
from collections.abc import Iterator
from typing import NamedTuple

_UP, _LOOPBACK = 0x1, 0x8
# The offset and length of the address in a sockaddr, by family.
_ADDRESS_AT: dict[int, tuple[int, int]] = {socket.AF_INET: (4, 4), socket.AF_INET6: (8, 16)}


class Interface(NamedTuple):
    name: str
    address: str
    is_loopback: bool


class _Entry(ctypes.Structure):
    """The start of Linux's `struct ifaddrs`."""

    _fields_ = [
        ("next", ctypes.c_void_p),
        ("name", ctypes.c_char_p),
        ("flags", ctypes.c_uint),
        ("address", ctypes.c_void_p),
    ]


def interfaces() -> list[Interface]:
    """Lists the interfaces, with one entry per address, in gloo's order. Empty except on Linux."""
    libc, first = ctypes.CDLL(None), ctypes.c_void_p()
    if sys.platform != "linux" or libc.getifaddrs(ctypes.byref(first)):
        return []
    try:
        return list(_walk(first.value))
    finally:
        libc.freeifaddrs(first)


def _walk(pointer: int | None) -> Iterator[Interface]:
    while pointer:
        entry = _Entry.from_address(pointer)
        family = entry.address and ctypes.c_ushort.from_address(entry.address).value
        if family in _ADDRESS_AT and entry.flags & _UP:
            offset, length = _ADDRESS_AT[family]
            address = ipaddress.ip_address(ctypes.string_at(entry.address + offset, length))
            # An IPv6 link-local address means nothing to another machine.
            if address.version == 4 or not address.is_link_local:
                yield Interface(entry.name.decode(), str(address), bool(entry.flags & _LOOPBACK))
        pointer = entry.next


def route_to(host: str) -> Interface | None:
    """The interface on which packets leave for `host`, unless that is the loopback."""
    outward = {each.address: each for each in interfaces() if not each.is_loopback}
    try:
        targets = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM) if host else []
    except OSError:
        return None
    for family, kind, _, _, target in targets:
        try:
            with socket.socket(family, kind) as probe:
                probe.connect(target)  # for UDP this sends nothing
                if found := outward.get(probe.getsockname()[0]):
                    return found
        except OSError:
            continue
    return None


def matching(pattern: str) -> Interface | None:
    """The first non-loopback interface that matches `pattern`, in NCCL_SOCKET_IFNAME's syntax."""
    excludes, exact = pattern.startswith("^"), pattern.lstrip("^").startswith("=")
    names = tuple(filter(None, pattern.lstrip("^=").split(",")))
    for each in interfaces():
        listed = each.name in names if exact else each.name.startswith(names)
        if listed != excludes and not each.is_loopback:
            return each
    return None
