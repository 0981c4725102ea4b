"""Which network the ranks should share."""

from collections import Counter
from collections.abc import Sequence

from hpc_session.errors import HpcSessionError
from hpc_session.protocol.agent_link import Interface, NodeReport
from hpc_session.util.wording import some

_FABRICS = ("ib", "hsn")  # InfiniBand and Slingshot


def choose(nodes: Sequence[NodeReport], name: str | None) -> list[Interface]:
    """For each node, the interface that its ranks talk through."""
    if name:
        chosen = [next((item for item in node.interfaces if item.name == name), None) for node in nodes]
        for node, item in zip(nodes, chosen, strict=True):
            if item is None:
                has = some(item.name for item in node.interfaces)
                raise HpcSessionError(
                    f"{node.host} has no interface {name}. It has {has}; pass one to --interface.", "usage"
                )
        return [item for item in chosen if item]
    if len(nodes) == 1:
        return [_owner(nodes[0], "127.0.0.1")]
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
