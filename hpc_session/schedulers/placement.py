"""From the agents' reports to ranks. Nothing here, or anywhere, reads a rank from a scheduler's variables."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from hpc_session.errors import HpcSessionError
from hpc_session.protocol.agent_link import NodeReport
from hpc_session.protocol.request import Request
from hpc_session.util import versions
from hpc_session.util.devices import Gpu
from hpc_session.util.wording import count, some

MAX_PER_NODE = 256


@dataclass(frozen=True)
class Placement:
    """One node's part of a session.

    Where ranks share GPUs, it poses as several nodes, each with one rank on every GPU. So LOCAL_RANK is still the
    number of a rank's GPU, as code that is written for torchrun expects.
    """

    node: NodeReport
    node_rank: int
    first_rank: int
    size: int
    gpus: tuple[Gpu, ...]  # none for CPU ranks
    ranks_per_gpu: int = 1

    def local_rank(self, rank: int) -> int:
        return (rank - self.first_rank) % (self.size // self.ranks_per_gpu)

    def group_rank(self, rank: int) -> int:
        """The number of the node that it poses as."""
        return self.node_rank * self.ranks_per_gpu + (rank - self.first_rank) // (self.size // self.ranks_per_gpu)

    @property
    def ranks(self) -> range:
        return range(self.first_rank, self.first_rank + self.size)


def assign(
    reports: Iterable[NodeReport],
    request: Request,
    granted: Callable[[NodeReport], int | None] = lambda _: None,
    taken: Mapping[str, str] = {},
) -> list[Placement]:
    """The ranks of each GPU, contiguous by node. Nodes that are not needed get no placement.

    `granted` is how many of a node's visible GPUs the job holds, where that is known. `taken` is as in a `Plan`.
    """
    nodes = sorted(reports, key=lambda node: (_natural(node.host), node.host, node.alias or ""))
    if request.cpu_ranks:
        sizes = spread(request.cpu_ranks, [request.cpu_ranks] * len(nodes[: request.nodes]))
    else:
        holders = [[name for gpu in node.gpus if (name := taken.get(gpu.uuid or ""))] for node in nodes]
        room = [max(0, len(node.gpus[: granted(node)]) - len(its)) for node, its in zip(nodes, holders, strict=True)]
        _require_left_over(sum(room), [name for its in holders for name in its], request)
        sizes = _gpu_counts(nodes, room, request)
    if (most := max(sizes, default=0) * (sharing := request.ranks_per_gpu)) > MAX_PER_NODE:
        raise HpcSessionError(f"{most} ranks on one machine are too many. Ask for at most {MAX_PER_NODE}.", "limit")
    placements: list[Placement] = []
    first = 0
    for node, size in zip(nodes, sizes, strict=False):
        if size:
            gpus = () if request.cpu_ranks else free_first([gpu for gpu in node.gpus if gpu.uuid not in taken], size)
            placements.append(Placement(node, len(placements), first, size * sharing, gpus, sharing))
            first += size * sharing
    require_distinct((gpu.uuid, place.node.host) for place in placements for gpu in place.gpus)
    slices = [gpu for place in placements for gpu in place.gpus if gpu.is_slice]
    if slices and first > sharing and request.backend == "nccl":
        raise HpcSessionError(
            f"{len(slices)} of these GPUs are MIG slices, and NCCL cannot connect slices. "
            "Use --gpus 1 for one slice, or ask for whole GPUs with --gpu-type or --partition.",
            "devices",
        )
    return placements


def spread(total: int, room: Sequence[int]) -> list[int]:
    """As even a split as the room allows, with the remainder first."""
    sizes = [0] * len(room)
    for level in range(max(room, default=0)):
        for index, most in enumerate(room):
            if total and most > level:
                sizes[index] += 1
                total -= 1
    return sizes


def _require_left_over(left: int, holders: list[str], request: Request) -> None:
    if holders and left < (request.gpus or 1):
        remedy = f"Use --gpus {left}, or give" if left else "Use --cpu-ranks 1, or give"
        raise HpcSessionError(
            f"This notebook has {len(holders)} of these GPUs in session {some(dict.fromkeys(holders))}, which leaves "
            f"{left or 'none'}. {remedy} that session fewer.",
            "devices",
        )


def _gpu_counts(nodes: Sequence[NodeReport], room: list[int], request: Request) -> list[int]:
    found = some(f"{node.host}: {size}" for node, size in zip(nodes, room, strict=True))
    if not any(room) and any(node.gpus for node in nodes):
        raise HpcSessionError(
            f"The job was granted none of the GPUs on {some(node.host for node in nodes)}. Check that --extra and the "
            "configuration's directives ask for some. If the site gives whole nodes, add --whole-nodes.",
            "devices",
        )
    if not any(room):
        raise HpcSessionError(
            f"No GPU is visible on {some(node.host for node in nodes)}. To run without GPUs, use "
            f"--cpu-ranks {min(request.gpus or 2, 8)}. If there should be some, `hpc-ddp doctor` says why not.",
            "no_gpus",
        )
    if request.nodes:
        largest = set(sorted(range(len(room)), key=lambda index: -room[index])[: request.nodes])
        room = [size if index in largest else 0 for index, size in enumerate(room)]
        if sum(map(bool, room)) < request.nodes:
            raise HpcSessionError(
                f"{request.nodes} nodes with GPUs were asked for, but found {found}. Ask for fewer.", "devices"
            )
    wanted = request.gpus or sum(room)
    if wanted > sum(room):
        raise HpcSessionError(
            f"{count(wanted, 'GPU')} were asked for, but only {sum(room)} can be used ({found}). "
            f"Use --gpus {sum(room)}, or --cpu-ranks {wanted} to rehearse.",
            "devices",
        )
    if each := request.gpus_per_node:
        capped = [min(size, each) for size in room]
        if sum(capped) >= wanted:
            room = capped
        elif wanted % each == 0:
            raise HpcSessionError(
                f"{each} GPUs on each node were asked for, but found {found}. Use --gpus alone.", "devices"
            )
    elif request.nodes:
        return spread(wanted, room)
    sizes = []
    for size in room:
        sizes.append(min(size, wanted))
        wanted -= sizes[-1]
    return sizes


def free_first(gpus: Sequence[Gpu], size: int) -> tuple[Gpu, ...]:
    chosen = sorted(range(len(gpus)), key=lambda index: gpus[index].busy)[:size]
    return tuple(gpus[index] for index in sorted(chosen))


def _natural(host: str) -> list[tuple[str, int]]:
    return [(text, int(digits or -1)) for text, digits in re.findall(r"([^0-9]*)([0-9]{0,18})", host)]


def require_distinct(gpus: Iterable[tuple[str | None, str]], ranks_per_gpu: int = 1) -> None:
    """Takes each rank's GPU and host, in rank order."""
    seen: dict[str, tuple[int, str]] = {}
    users = Counter[str | None]()
    for rank, (uuid, host) in enumerate(gpus):
        users[uuid] += 1
        if uuid and users[uuid] > ranks_per_gpu:
            raise HpcSessionError(
                f"Rank {seen[uuid][0]} ({seen[uuid][1]}) and rank {rank} ({host}) got the same GPU, {uuid}. Check "
                "that --setup and --env leave CUDA_VISIBLE_DEVICES alone, and that no host is launched on twice.",
                "devices",
            )
        if uuid:
            seen[uuid] = rank, host


def require_chosen(found: Sequence[str | None], placements: Sequence[Placement]) -> None:
    """`found` is the GPU that CUDA gave each rank. On a node that has others, it must be one of ours."""
    for place in placements:
        chosen = {gpu.uuid for gpu in place.gpus}
        for rank in place.ranks if len(chosen) < len(place.node.gpus) and chosen and None not in chosen else ():
            if found[rank] not in chosen:
                raise HpcSessionError(
                    f"Rank {rank} ({place.node.host}) got {found[rank]}, which is not one of the session's GPUs. CUDA "
                    "numbers them in another way than the driver does. Name them by UUID in CUDA_VISIBLE_DEVICES.",
                    "devices",
                )


def variables(place: Placement, rank: int, placements: Sequence[Placement], master: tuple[str, int]) -> dict[str, str]:
    """What torchrun would tell this rank."""
    world_size = placements[-1].ranks.stop
    values: dict[str, object] = {
        "RANK": rank,
        "LOCAL_RANK": place.local_rank(rank),
        "WORLD_SIZE": world_size,
        "LOCAL_WORLD_SIZE": place.size // place.ranks_per_gpu,
        "GROUP_RANK": place.group_rank(rank),
        "GROUP_WORLD_SIZE": len(placements) * place.ranks_per_gpu,
        "NODE_RANK": place.group_rank(rank),
        "ROLE_NAME": "default",
        "ROLE_RANK": rank,
        "ROLE_WORLD_SIZE": world_size,
        "MASTER_ADDR": master[0],
        "MASTER_PORT": master[1],
        "TORCHELASTIC_RUN_ID": "hpc-session",  # without it, Lightning believes a one-task Slurm job
        "TORCHELASTIC_RESTART_COUNT": 0,
        "TORCHELASTIC_MAX_RESTARTS": 0,
        "TORCHELASTIC_USE_AGENT_STORE": True,
    }
    if place.gpus and len(place.gpus) < len(place.node.gpus):
        # Not by UUID, since libraries read these as numbers. Ours are the driver's, which go by bus.
        values["CUDA_VISIBLE_DEVICES"] = tokens = ",".join(gpu.token for gpu in place.gpus)
        values |= {"HIP_VISIBLE_DEVICES": tokens} if place.node.amd else {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
    return {name: str(value) for name, value in values.items()}


def for_shared_gpus(nccl: str, group_rank: int) -> dict[str, str]:
    """What makes this version of NCCL accept several ranks on one GPU."""
    if versions.release(nccl) >= (2, 30):  # with many channels, the ranks' kernels may not fit on the GPU together
        return {"NCCL_MULTI_RANK_GPU_ENABLE": "1", "NCCL_MAX_CTAS": "4", "NCCL_NVLS_ENABLE": "0"}
    # It refuses two ranks with the same GPU and the same host, and connects different hosts through the network.
    return {"NCCL_HOSTID": f"hpc-session-{group_rank}", "NCCL_NET": "Socket", "NCCL_MNNVL_ENABLE": "0"}
