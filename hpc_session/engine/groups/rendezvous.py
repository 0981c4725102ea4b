"""The store through which ranks find each other: its server, and a rank's connection to it."""

import contextlib
import ctypes
import os
import re
import socket
import time
from collections.abc import Iterator
from datetime import timedelta
from functools import partial

import psutil
import torch.distributed as dist

from hpc_session.util.processes import has_exited

# What torch says when `_without_dns` has done its job.
NAMELESS = re.compile(r"\[W[^\n\[]{0,80}\[c10d\] The hostname of the client socket cannot be retrieved[^\n]*\n")


@contextlib.contextmanager
def _without_dns() -> Iterator[None]:
    """torch looks up a name for each store socket, only for its messages, and each lost query stalls it for 5 s."""
    try:
        libc = ctypes.CDLL(None)
        libc.__res_init()
        libc.__res_state.restype = ctypes.POINTER(ctypes.c_int)
    except AttributeError:  # not glibc
        yield
        return
    resolver = libc.__res_state()  # this thread's own; its second field is the number of attempts
    attempts, resolver[1] = resolver[1], 0
    try:
        yield
    finally:
        resolver[1] = attempts


def connect(address: tuple[str, int], timeout: timedelta) -> dist.TCPStore:
    with _without_dns():
        return dist.TCPStore(*address, is_master=False, timeout=timeout)


def serve(listener: int) -> None:
    """In a process of its own, so that it outlives any rank, and the fork server too: the last save needs it."""
    agent = psutil.Process().parents()[1].pid
    with socket.socket(fileno=os.dup(listener)) as bound:
        address, port = bound.getsockname()
    start = partial(dist.TCPStore, address, port, is_master=True, wait_for_workers=False, master_listen_fd=listener)
    with _without_dns(), _silenced():
        try:
            store = start()
        except NotImplementedError:  # in older versions, only the server without libuv takes a bound socket
            store = start(use_libuv=False)
    while not has_exited(agent):
        time.sleep(1)
    del store


@contextlib.contextmanager
def _silenced() -> Iterator[None]:
    """Keeps `NAMELESS` out of the job's log. A failure still arrives, as an exception."""
    stderr = os.dup(2)
    with open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), 2)
    try:
        yield
    finally:
        os.dup2(stderr, 2)
        os.close(stderr)
