"""What `doctor --probe` learns on a node, and how it reports."""

from msgspec import Struct

MODULE = "hpc_session.node.node_probe"
NOTICE = "hpc_session has found: "  # in a node's log
Line = tuple[str, str, str]  # topic, what was found, and a remedy if it needs one


class NodeFindings(Struct, kw_only=True):
    host: str
    alias: str
    python: str
    version: str  # of hpc_session
    torch: str
    torch_problem: str
    gpus: int
    cpus: int
    has_cwd: bool
    reached: list[str]  # the notebook's addresses that it can connect to
    tried: list[str]  # and those that it can't
