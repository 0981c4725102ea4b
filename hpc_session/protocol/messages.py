"""Every message between clients, the coordinator, agents and ranks, as versioned JSON."""

from typing import Literal

import msgspec
from msgspec import Struct

from hpc_session.devices import Gpu
from hpc_session.snapshot import GpuStatus, Sample, Snapshot

VERSION = b"hpc-session/1"
MAX_MESSAGE = 64 << 20

# Cells travel through ipyparallel, under these message types.
RUN, EVENT = "hpc_request", "hpc_event"


class Message(Struct, tag=True, omit_defaults=True):
    pass


class Ticket(Struct):
    """What an agent needs to join. It holds the key, so it travels by a private file or standard input."""

    key: str
    addresses: list[str]
    port: int
    cwd: str
    env: dict[str, str]  # the user's; these win
    inherited: dict[str, str]  # the notebook's network settings; a node's own win
    ranks_per_node: int | None = None  # a guess, for sizing thread pools before the ranks are known
    port_range: tuple[int, int] | None = None


# What a rank knows of its collectives


class Op(Struct, frozen=True, array_like=True):
    number: int  # its position among its group's collectives, from 1
    name: str
    size: int | None = None  # only where all members must pass the same number of elements


class GroupTrace(Struct, omit_defaults=True):
    name: str
    members: tuple[int, ...] | None = None  # None: all ranks
    enqueued: int | None = 0  # None: not comparable between members
    exact: bool = True  # False: `enqueued` is an upper bound
    pending: Op | None = None  # the oldest
    pending_for: float = 0
    recent: list[Op] = []
    queued: bool = False  # the pending one is behind other work on the GPU, and waits for no rank yet
    gpu_side: str | None = None  # set while the main thread waits on the gloo side of an NCCL group
    sent: dict[int, int] = {}  # on NCCL, how many sends and receives were posted so far, by peer
    received: dict[int, int] = {}


class PeerWait(Struct):
    """A send or receive that has not completed."""

    name: str
    peer: int | None
    pending_for: float
    blocking: bool = False  # the main thread waits for it, as on gloo
    group: str | None = None  # on NCCL, where that group's counts show whether it has been matched
    queued: bool = False


Failure = Literal["network", "timeout"]


class Trace(Struct, omit_defaults=True):
    groups: list[GroupTrace] | None = None  # None: collectives are completing, so nobody looked closer
    peer_wait: PeerWait | None = None
    peer_ops: int = 0  # sends and receives so far, on gloo
    still: float = 0  # seconds without any communication
    place: str = ""  # the user's line, such as "line 7"
    in_collective: bool = False
    intact: bool = True  # whether the session's own process group is in place
    interrupted_in: int = 0  # the latest cell, if its code has received a KeyboardInterrupt
    failure: Failure | None = None  # of an NCCL collective, which then never ends by itself
    cuda_error: str = ""  # one that has broken the CUDA context for good
    unfinished: bool = False  # whether NCCL work is pending, or was aborted
    spare_cache: int = 0  # bytes of GPU memory that torch holds and has never needed


# From a rank, or from its agent on its behalf


class Spawned(Message):
    pid: int


class Progress(Message):
    stage: Literal["device", "store", "group", "ready"]
    uuid: str | None = None


class Failed(Message):
    """Starting or mending failed."""

    text: str


class Traced(Message):
    trace: Trace


class Finished(Message):
    cell: int
    trace: Trace
    error: str = ""  # the traceback
    summary: str = ""  # its last line, and the user's line
    kind: Literal["ok", "error", "secondary", "interrupted", "fatal"] = "ok"
    advice: str = ""


class Regrouped(Message):
    aborted_work: bool = False


class Recovered(Message):
    trace: Trace
    notes: list[str]


class Stack(Message):
    text: str


class Log(Message):
    text: str


class Died(Message):
    cause: str
    last_output: str


RankEvent = Spawned | Progress | Failed | Traced | Finished | Regrouped | Recovered | Stack | Log | Died


# To a rank


class Probe(Message):
    closely: bool = False


class Interrupt(Message):
    cell: int
    only_unstarted: bool = False


class Cut(Message):
    """Break the process group, which frees whoever waits in it."""

    cell: int


class Recover(Message):
    generation: int | None  # None keeps the group
    compare_replicas: bool


class DumpStack(Message):
    pass


Order = Probe | Interrupt | Cut | Recover | DumpStack


# Between an agent and the coordinator


class Interface(Struct, frozen=True):
    name: str
    address: str
    network: str


class Hello(Message):
    host: str


class NodeReport(Message, kw_only=True):
    host: str
    alias: str | None = None  # the scheduler's or the user's name for it
    gpus: list[Gpu] = []
    amd: bool = False
    cpus: int = 1
    interfaces: list[Interface] = []
    via: str = "127.0.0.1"  # its address towards the coordinator
    beside_coordinator: bool = False
    versions: dict[str, str] = {}
    gpu_build: bool = False  # whether its torch has CUDA or ROCm, and NCCL
    shm_bytes: int | None = None
    has_cwd: bool = True


class Reading(Struct, omit_defaults=True):
    rank: int
    cpu_percent: float | None = None  # with its child processes
    gpu: GpuStatus | None = None
    visitors: list[int] = []  # other ranks that hold a context on its GPU
    strangers: int = 0


class Readings(Message):
    readings: list[Reading]


class StoreOpen(Message):
    port: int


class Events(Message):
    epoch: int
    events: list[tuple[int, RankEvent]]


class Goodbye(Message):
    reason: str


class EngineSpec(Struct, kw_only=True):
    rank: int
    local_rank: int
    world_size: int
    backend: str
    threads: int
    uuid: str | None
    env: dict[str, str]
    identity: str
    store: tuple[str, int]
    prefix: str


class Ping(Message):
    pass


class OpenStore(Message):
    address: str


class Spawn(Message):
    epoch: int
    specs: list[EngineSpec]
    controller: dict[str, object]  # ipyparallel's connection info
    defaults: dict[str, str] = {}  # variables to set unless the site or the user has


class Orders(Message):
    ranks: list[int] | None  # None: all of this node's
    order: Order


class Exit(Message):
    pass


# Between an agent and its forker, the process that has imported torch


class Imported(Message):
    versions: dict[str, str]
    gpu_build: bool


class Fork(Message):
    """Comes with descriptors: a listening socket for the store, or a rank's link, output and stack file."""

    spec: EngineSpec | None  # None: the store
    controller: dict[str, object] = {}


class Forked(Message):
    identity: str
    pid: int


class Reaped(Message):
    pid: int
    code: int  # negative: the signal


# Between a client and the coordinator


class Attach(Message):
    pass


class GetSnapshot(Message):
    pass


class GetEngines(Message):
    pass


class GetStacks(Message):
    pass


class GetHistory(Message):
    pass


class Begin(Message):
    ranks: list[int] | None
    epoch: int


class InterruptCell(Message):
    pass


class Restart(Message):
    pass


class Stop(Message):
    reason: str = "stopped by the user"


class Done(Message):
    pass


class Refused(Message):
    reason: str
    kind: Literal["final", "busy", "restarted"] = "final"


class Status(Message):
    snapshot: Snapshot


class EngineList(Message):
    epoch: int
    identities: list[str | None]  # None: dead
    controller: dict[str, object]


class Stacks(Message):
    stacks: dict[int, str]


class Samples(Message):
    samples: list[Sample]


class Begun(Message):
    cell: int


class Notice(Message):
    cell: int
    text: str
    urgent: bool = False


class Outcome(Message):
    cell: int
    status: Literal["ok", "error", "interrupted"]
    finished: list[int]  # the ranks whose output is complete
    text: str = ""
    culprits: list[int] = []
    remarks: list[str] = []


FromAgent = Hello | NodeReport | Readings | StoreOpen | Events | Goodbye
ToAgent = Ping | OpenStore | Spawn | Orders | Exit
FromClient = Attach | GetSnapshot | GetEngines | GetStacks | GetHistory | Begin | InterruptCell | Restart | Stop
ToClient = Ping | Done | Refused | Status | EngineList | Stacks | Samples | Begun | Notice | Outcome

encode = msgspec.json.encode


def printable(text: str) -> str:
    """Text that JSON can carry: Python allows lone surrogates, and UTF-8 does not."""
    return text.encode(errors="backslashreplace").decode()
