"""Addresses and ports: what this host has, and which network the ranks should share."""

import ipaddress
import random
import socket
from collections import Counter
from collections.abc import Sequence

import psutil

from hpc_session.errors import HpcSessionError
from hpc_session.protocol.messages import Interface, NodeReport
from hpc_session.util.wording import some

LOOPBACK = "127.0.0.1"
_VIRTUAL = ("docker", "virbr", "veth", "br-", "cni", "flannel")
_FABRICS = ("ib", "hsn")  # InfiniBand and Slingshot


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
    raise HpcSessionError(f"Cannot listen on {address}: {problem}. {advice}")


def choose(nodes: Sequence[NodeReport], name: str | None) -> list[Interface]:
    """For each node, the interface that its ranks talk through."""
    if name:
        chosen = [next((item for item in node.interfaces if item.name == name), None) for node in nodes]
        for node, item in zip(nodes, chosen, strict=True):
            if item is None:
                has = some(item.name for item in node.interfaces)
                raise HpcSessionError(f"{node.host} has no interface {name}. It has {has}; pass one to --interface.")
        return [item for item in chosen if item]
    if len(nodes) == 1:
        return [_owner(nodes[0], LOOPBACK)]
    own = [_owner(node, node.via) for node in nodes]
    # A node beside the coordinator reaches it on any address, so only the others' routes prove something.
    proven = Counter(item.network for node, item in zip(nodes, own, strict=True) if not node.beside_coordinator)
    for network, _ in proven.most_common():
        shared = [next((item for item in node.interfaces if item.network == network), None) for node in nodes]
        if all(shared) and not network.startswith("127."):
            return [item for item in shared if item]
    return own


def shared_fabric(nodes: Sequence[NodeReport]) -> str | None:
    """How the interfaces of a fast network that joins all nodes begin. The coordinator is seldom reached through it."""
    for prefix in _FABRICS if len(nodes) > 1 else ():
        networks = [{item.network for item in node.interfaces if item.name.startswith(prefix)} for node in nodes]
        if set.intersection(*networks):
            return prefix
    return None


def _owner(node: NodeReport, address: str) -> Interface:
    return next((item for item in node.interfaces if item.address == address), Interface("lo", address, "127.0.0.0/8"))
