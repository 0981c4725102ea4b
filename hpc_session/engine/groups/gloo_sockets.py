"""Finds gloo's sockets. Shutting them down is the only thing that frees a rank from a gloo collective."""

import contextlib
import ctypes
import os
import socket
import stat
import sys
from collections.abc import Iterable, Iterator, Set
from typing import NamedTuple

_ESTABLISHED = 1
_libc = ctypes.PyDLL(None)  # keeps the GIL: winning it back from a busy cell takes 5 ms for each call


class Descriptor(NamedTuple):
    number: int
    inode: int  # shows whether the number has since been reused


def open_sockets() -> set[Descriptor]:
    found = set()
    for name in os.listdir("/dev/fd"):
        with contextlib.suppress(OSError):
            info = os.fstat(int(name))
            if stat.S_ISSOCK(info.st_mode):
                found.add(Descriptor(int(name), info.st_ino))
    return found


def _duplicates(descriptors: Iterable[Descriptor]) -> Iterator[tuple[Descriptor, socket.socket]]:
    for descriptor in descriptors:
        try:
            copy = os.dup(descriptor.number)
        except OSError:
            continue
        if os.fstat(copy).st_ino != descriptor.inode:
            os.close(copy)
            continue
        # Saying that it is non-blocking stops Python from changing the mode that the original shares.
        with socket.socket(type=socket.SOCK_STREAM | getattr(socket, "SOCK_NONBLOCK", 0), fileno=copy) as link:
            if link.family in (socket.AF_INET, socket.AF_INET6):
                yield descriptor, link


def _name(address: tuple[str, int]) -> str:
    return f"{address[0].removeprefix('::ffff:')}:{address[1]}"


def listening(descriptors: Iterable[Descriptor]) -> list[str]:
    return [
        _name(link.getsockname())
        for _, link in _duplicates(descriptors)
        if link.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)
    ]


def connected(descriptors: Iterable[Descriptor], addresses: set[str]) -> set[Descriptor]:
    """Those with one of the addresses at either end."""
    found = set()
    for descriptor, link in _duplicates(descriptors):
        with contextlib.suppress(OSError):
            if {_name(link.getsockname()), _name(link.getpeername())} & addresses:
                found.add(descriptor)
    return found


class Traffic:
    """The bytes that have passed. A connection's end isn't among them, or an abort would make its peers look busy."""

    def __init__(self) -> None:
        self._moved: dict[Descriptor, int] = {}

    def total(self, descriptors: Set[Descriptor]) -> int:
        """Asked for every peer several times a second, so it makes no socket objects."""
        self._moved = {descriptor: self._moved.get(descriptor, 0) for descriptor in descriptors}
        if sys.platform == "linux":
            info = (ctypes.c_uint64 * 17)()  # struct tcp_info, as far as tcpi_bytes_acked and tcpi_bytes_received
            state, size = ctypes.c_uint8.from_buffer(info), ctypes.byref(ctypes.c_uint32(ctypes.sizeof(info)))
            for descriptor, before in self._moved.items():
                failed = _libc.getsockopt(descriptor.number, socket.IPPROTO_TCP, socket.TCP_INFO, info, size)
                has_moved = not failed and state.value == _ESTABLISHED and info[15] + info[16] != before
                if has_moved and _inode(descriptor.number) == descriptor.inode:
                    self._moved[descriptor] = info[15] + info[16]
        return sum(self._moved.values())


def _inode(number: int) -> int | None:
    try:
        return os.fstat(number).st_ino
    except OSError:
        return None


def shut_down(descriptors: Iterable[Descriptor]) -> None:
    for _, link in _duplicates(descriptors):
        with contextlib.suppress(OSError):
            link.shutdown(socket.SHUT_RDWR)
