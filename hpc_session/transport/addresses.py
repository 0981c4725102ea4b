"""This host's addresses and ports."""

import ipaddress
import random
import socket
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import psutil

from hpc_session.errors import HpcSessionError
from hpc_session.protocol.agent_link import Interface

LOOPBACK = "127.0.0.1"
CONNECT_TIMEOUT = 5
_VIRTUAL = ("docker", "virbr", "veth", "br-", "cni", "flannel")


def interfaces() -> list[Interface]:
    """The IPv4 interfaces that are up: real ones, then container bridges, then loopback."""
    up = {name for name, stats in psutil.net_if_stats().items() if stats.isup}
    found = [
        Interface(name, entry.address, str(ipaddress.ip_network(f"{entry.address}/{entry.netmask or 32}", False)))
        for name, entries in psutil.net_if_addrs().items()
        for entry in entries
        if name in up and entry.family == socket.AF_INET
    ]
    return sorted(found, key=lambda item: (item.address.startswith("127."), item.name.startswith(_VIRTUAL)))


def reserve(address: str, ports: tuple[int, int] | None) -> socket.socket:
    """A bound socket that keeps everyone else off its port, while ZeroMQ can still bind there."""
    candidates = random.sample(range(ports[0], ports[1] + 1), ports[1] - ports[0] + 1) if ports else [0]
    problem = ""
    for port in candidates:
        holder = socket.socket()
        try:
            holder.bind((address, port))
        except OSError as error:
            holder.close()
            problem = str(error.strerror)
            continue
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        return holder
    advice = f"Widen port_range beyond {ports[0]}-{ports[1]}." if ports else "Check --interface."
    raise HpcSessionError(f"Cannot listen on {address}: {problem}. {advice}", "start_failed")


def routes(addresses: Sequence[str], port: int) -> tuple[list[tuple[str, str]], list[str]]:
    """The addresses that accept a connection, each with the one that this host uses for it; and how others failed."""

    def attempt(address: str) -> tuple[str, str] | str:
        try:
            with socket.socket() as probe:
                probe.settimeout(CONNECT_TIMEOUT)
                probe.connect((address, port))
                return probe.getpeername()[0], probe.getsockname()[0]
        except OSError as error:
            return f"{address}:{port} ({error.strerror or error})"

    pool = ThreadPoolExecutor(len(addresses))
    attempts = [pool.submit(attempt, address) for address in addresses]
    pool.shutdown(wait=False)
    # Don't wait out a firewall's silence on one address once another has answered.
    while not all(item.done() for item in attempts):
        answered = any(item.done() and isinstance(item.result(), tuple) for item in attempts)
        time.sleep(0.05 if answered else 0.002)
        if answered:
            break
    results = [item.result() for item in attempts if item.done()]
    return [each for each in results if isinstance(each, tuple)], [each for each in results if isinstance(each, str)]
