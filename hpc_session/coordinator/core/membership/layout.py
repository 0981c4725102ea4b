"""From the agents' reports to ranks that can be started, and what to say when that goes wrong."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from hpc_session.coordinator.core.membership.roster import Rank, Roster
from hpc_session.errors import HpcSessionError
from hpc_session.protocol import agent_link, capabilities, rank_link
from hpc_session.protocol.agent_link import Interface, NodeReport
from hpc_session.schedulers import placement
from hpc_session.schedulers.plan import Plan
from hpc_session.schedulers.status import Grant
from hpc_session.util import versions
from hpc_session.util.units import format_bytes, format_duration
from hpc_session.util.wording import count, name_ranks, some

SMALL_SHM = 1 << 30
# NVIDIA asks for this wherever communicators are aborted: a rank can hang while it binds NVLink SHARP's memory.
_NCCL_DEFAULTS = {"NCCL_NVLS_ENABLE": "0"}
NETWORK_REMEDIES = (
    "Try `--interface NAME` with the network that connects the nodes, or `--env NCCL_P2P_DISABLE=1`; "
    "`--env NCCL_DEBUG=INFO` shows NCCL's own log."
)
MEMLOCK = (
    "InfiniBand needs more, so NCCL may fail in ibv_reg_mr or ibv_create_qp. Ask the site's administrators for an "
    "unlimited memlock, or use the slower `--env NCCL_IB_DISABLE=1`."
)
_STAGES = {
    "spawn": "did not get as far as its GPU",
    "device": "could not reach the first node, where the ranks meet",
    "store": "could not connect to the other ranks",
    "group": "did not complete the first all_reduce, or could not reach the notebook's host",
}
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


def is_complete(plan: Plan, reports: Sequence[agent_link.NodeReport], hosts: Sequence[str]) -> bool:
    request = plan.request
    if plan.here or (hosts and len(reports) >= len(hosts)):
        return bool(reports)
    if plan.awaits_grant or not request.devices:  # so only the scheduler's list of hosts can tell
        return False
    enough = request.cpu_ranks or sum(len(report.gpus) for report in reports) >= (request.gpus or 1)
    return bool(plan.submits and enough) and len(reports) >= (request.nodes or 1)


def missing_hosts(reports: Sequence[agent_link.NodeReport], hosts: Sequence[str]) -> list[str]:
    names = {name.partition(".")[0] for report in reports for name in (report.host, report.alias) if name}
    return [host for host in hosts if host.partition(".")[0] not in names]


class Layout:
    """Where each rank runs. It stays the same through restarts."""

    def __init__(self, plan: Plan, reports: Mapping[bytes, agent_link.NodeReport], grants: Mapping[str, Grant]) -> None:
        self.plan, request = plan, plan.request
        self._grants = {host.partition(".")[0]: grant for host, grant in grants.items()}
        self._packed = plan.submits and len(reports) < (request.nodes or 1)
        if self._packed:  # Torque may put several of the "nodes" on one host
            request = replace(request, nodes=None, gpus_per_node=None)
        self.placements = placement.assign(reports.values(), request, lambda node: self._grant(node).gpus, plan.taken)
        agents = {id(report): agent for agent, report in reports.items()}
        self.agents = [agents[id(place.node)] for place in self.placements]
        nodes = [place.node for place in self.placements]
        if request.backend == "nccl" and (lacking := [node for node in nodes if not node.gpu_build]):
            raise HpcSessionError(
                f"torch {lacking[0].versions.get('torch')} on {some(node.host for node in lacking)} was built without "
                "CUDA or NCCL. Install a CUDA build (see pytorch.org), choose another Python with --python, "
                "or rehearse with --device cpu.",
                "devices",
            )
        self.interfaces = choose(nodes, request.interface)
        self._fabric = shared_fabric(nodes)
        self.store_address = self.interfaces[0].address

    def _grant(self, node: agent_link.NodeReport) -> Grant:
        """The smallest, for a node that the scheduler knows by another name."""
        named = [self._grants.get(name.partition(".")[0]) for name in (node.alias or "", node.host)]
        least = min(self._grants.values(), key=lambda grant: grant.gpus or 0, default=Grant())
        return next(filter(None, named), least)

    def _cpus(self, node: agent_link.NodeReport) -> int:
        return min(node.cpus, self._grant(node).cpus or node.cpus)

    def notes(self) -> list[str]:
        request, nodes = self.plan.request, [place.node for place in self.placements]
        notes = _version_notes(nodes, self.plan.python)
        torches = {node.versions.get("torch", "") for node in nodes}
        notes += [f"{text} {versions.REMEDY}" for text in map(versions.untested_torch, sorted(torches)) if text]
        notes += _nccl_notes(nodes) if request.backend == "nccl" else []
        if request.ranks_per_gpu > 1:
            notes.append(
                f"{request.ranks_per_gpu} ranks share each GPU, its memory and its readings. That is for learning and "
                "for trying DDP, and not for speed: they take turns, so one rank alone would train faster."
            )
        if not request.training_hooks:
            notes.append(f"--training-hooks is off. {capabilities.CAPABILITIES['training'].cost}")
        if other := next((node.activated_python for node in nodes if node.activated_python), None):
            notes.append(
                f"--setup activates the Python {other}, but the ranks use the notebook's, and its packages. For the "
                f"other, stop the session, and start it with `--python {other}`. It needs hpc_session and torch."
            )
        if self._packed:
            notes.append(f"The scheduler put the job on {count(len(nodes), 'host')} instead of {request.nodes}.")
        if shared := [node.host for node in nodes if 0 < (self._grant(node).gpus or 0) < len(node.gpus)]:
            notes.append(
                f"This site doesn't hide other jobs' GPUs on {some(shared)}. The ranks take only as many as were "
                "granted, free ones first; a job that starts at the same moment could choose the same."
            )
        if small := [node for node in nodes if node.shm_bytes is not None and node.shm_bytes < SMALL_SHM]:
            notes.append(
                f"/dev/shm on {some(node.host for node in small)} has only {format_bytes(small[0].shm_bytes or 0)}, "
                'so NCCL and data loaders may fail with "No space left on device". In a pod, mount an emptyDir with '
                "medium: Memory there; in Docker, use --shm-size=8g; or pass --env NCCL_SHM_DISABLE=1."
            )
        gpus = [gpu for place in self.placements for gpu in place.gpus * place.ranks_per_gpu]
        if busy := [rank for rank, gpu in enumerate(gpus) if gpu.busy]:
            notes.append(f"Another process already uses the GPU of {name_ranks(busy)}; no free one was left.")
        if request.device == "cpu" and gpus:
            notes.append("--device cpu: the GPUs are held, but the ranks compute on the CPU.")
        return notes

    def check(self, roster: Roster) -> list[str]:
        """Once all ranks are ready. Raises unless each has its GPU, and returns notes for the user."""
        placement.require_distinct(((rank.uuid, rank.host) for rank in roster), self.plan.request.ranks_per_gpu)
        placement.require_chosen([rank.uuid for rank in roster], self.placements)
        if shared := [rank for rank in roster if rank.uuid in self.plan.taken]:  # where only CUDA knows the UUIDs
            raise HpcSessionError(
                f"{shared[0].label} got a GPU of session {self.plan.taken[shared[0].uuid or '']}. Choose others with "
                "`%env CUDA_VISIBLE_DEVICES=...` before the start.",
                "devices",
            )
        node_cpus = {rank: place.node.cpus for place in self.placements for rank in place.ranks}
        if not (bound := [rank for rank in roster if rank.cpus and rank.cpus < node_cpus[rank.rank]]):
            return []
        return [
            f"Of the {node_cpus[bound[0].rank]} CPUs on {bound[0].host}, {name_ranks(rank.rank for rank in bound)} may "
            f"use only {bound[0].cpus}, and all ranks there have the same ones. Take OMP_PROC_BIND, OMP_PLACES and "
            "their like out of --env."
        ]

    def spawn(
        self, epoch: int, store_port: int, secret: str, controller: dict[str, object]
    ) -> tuple[list[Rank], dict[bytes, agent_link.Spawn]]:
        request, roster, orders = self.plan.request, [], {}
        store, world_size = (self.store_address, store_port), self.placements[-1].ranks.stop
        for place, agent, interface in zip(self.placements, self.agents, self.interfaces, strict=True):
            sockets = {"GLOO_SOCKET_IFNAME": interface.name, "NCCL_SOCKET_IFNAME": f"={interface.name}"}
            fabric = {"NCCL_SOCKET_IFNAME": self._fabric} if self._fabric else {}
            orders[agent] = agent_link.Spawn(epoch, [], controller, _NCCL_DEFAULTS | sockets | fabric)
            for rank in place.ranks:
                local_rank = place.local_rank(rank)
                uuid = place.gpus[local_rank].uuid if place.gpus else None
                env = placement.variables(place, rank, self.placements, store)
                env |= {alias: env[name] for alias, name in self.plan.rank_aliases.items()}
                if place.ranks_per_gpu > 1 and request.backend == "nccl":
                    env |= placement.for_shared_gpus(place.node.versions["NCCL"], place.group_rank(rank))
                spec = agent_link.EngineSpec(
                    rank=rank,
                    local_rank=local_rank,
                    world_size=world_size,
                    backend=request.backend,
                    threads=max(1, self._cpus(place.node) // place.size),
                    uuid=uuid,
                    env=env | (sockets if request.interface else {}),
                    identity=f"rank-{rank}-{epoch}",
                    store=store,
                    prefix=f"{secret}/{epoch}",
                    step_guard=request.step_guard,
                    training_hooks=request.training_hooks,
                    ranks_per_gpu=place.ranks_per_gpu,
                    save_marker=self.plan.saves.root.marker if self.plan.saves else "",
                )
                orders[agent].specs.append(spec)
                share, has_gpu = 100 * place.node.cpus / place.size, bool(uuid) or request.backend == "nccl"
                roster.append(Rank(rank, local_rank, place.node.host, agent, spec.identity, share, has_gpu, uuid))
                roster[-1].on_nccl, roster[-1].shares_gpu = request.backend == "nccl", place.ranks_per_gpu > 1
        return roster, orders


def _nccl_notes(nodes: Sequence[agent_link.NodeReport]) -> list[str]:
    notes = []
    if flawed := [node for node in nodes if not node.amd and versions.nccl_flaw(node.versions.get("NCCL", "9"))]:
        version = flawed[0].versions["NCCL"]
        notes.append(f"NCCL {version} on {some(node.host for node in flawed)} {versions.nccl_flaw(version)}")
    if len(nodes) > 1 and (limited := [node for node in nodes if node.lockable_bytes is not None]):
        size = format_bytes(limited[0].lockable_bytes or 0)
        notes.append(f"On {some(node.host for node in limited)}, a process may lock only {size} of memory. {MEMLOCK}")
    return notes


def _version_notes(nodes: Sequence[agent_link.NodeReport], notebook_python: str) -> list[str]:
    hosts: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    hosts["Python"][notebook_python].append("the notebook")
    for node in nodes:
        for package, version in node.versions.items():
            hosts[package][version].append(node.host)
    return [
        f"{package} differs: {'; '.join(f'{version} on {some(names, 4)}' for version, names in found.items())}. "
        "Collectives, push and pull can fail across versions; --python and --setup choose the ranks' environment."
        for package, found in hosts.items()
        if len(found) > 1
    ]


def failed(rank: Rank, failure: rank_link.Failed) -> str:
    text = failure.text
    on_device = "`hpc-ddp doctor` on that node checks its driver, and whether torch's CUDA fits it."
    if failure.kind == "process_limit":
        return (
            f"{rank.label} could not start: {text}\nYou have reached your limit of processes and threads there. End "
            "other kernels and sessions, or ask for fewer ranks. `ulimit -u` or the administrators know the limit."
        )
    if rank.pid is None or failure.kind == "explained":  # these say what to do themselves
        return f"{rank.label} could not start: {text}"
    return f"{rank.label} could not start: {text}\n{on_device if rank.stage == 'spawn' else NETWORK_REMEDIES}"


def unproven(roster: Roster, seconds: float) -> str:
    """Names the ranks that got least far, since the others wait for them."""
    late = [rank for rank in roster if rank.stage != "ready"]
    stage = min((rank.stage for rank in late), key=list(_STAGES).index)
    last = [rank for rank in late if rank.stage == stage]
    return (
        f"The ranks were not ready within {format_duration(seconds)}: {name_ranks(rank.rank for rank in last)} on "
        f"{some(dict.fromkeys(rank.host for rank in last))} {_STAGES[stage]}. {NETWORK_REMEDIES} "
        "On a slow system, raise --start-timeout."
    )
