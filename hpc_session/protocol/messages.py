"""Every message between clients, the coordinator, agents and ranks, as versioned JSON.

The messages that carry a cell to the ranks, and its output back, are in `cells`.
"""

from typing import Any, Generic, Literal, TypeVar

import msgspec
from msgspec import Struct

from hpc_session.snapshot import Finding, GpuStatus, Level, Sample, Snapshot
from hpc_session.util.devices import Gpu

VERSION = b"hpc-session/7"
BASIC_VERSION = b"hpc-session/1"  # of the messages in `Basic`
MAX_MESSAGE = 64 << 20
UNSEEN = "a collective"  # the name of one that a rank can only count, since CUDA doesn't answer
SHORT_CELL = 3.0  # seconds; a longer one gets a line that sums it up
T = TypeVar("T")


class Message(Struct, tag=True, omit_defaults=True):
    pass


class Packet(Message, Generic[T]):
    """One step of a `Stream`. Without a message it is a heartbeat."""

    number: int  # its message's; in a heartbeat, the latest message's
    acknowledged: int  # the sender has all messages up to this one
    has_gap: bool = False  # and knows of later ones that it lacks
    message: T | None = None


class Ticket(Struct):
    """What an agent needs to join. It holds the key, so it travels by a private file or standard input."""

    key: str
    addresses: list[str]
    port: int
    cwd: bytes  # paths and variables need not be UTF-8
    env: dict[str, str]  # the user's; these win
    inherited: dict[str, bytes]  # the notebook's network settings, and what its cells have set; a node's own win
    ranks_per_node: int | None = None  # a guess, for sizing thread pools before the ranks are known
    port_range: tuple[int, int] | None = None
    is_relayed: bool = False  # the port is a gateway's, and the only one


class Variable(Struct, frozen=True, array_like=True):
    """An environment variable that has changed in the notebook."""

    value: bytes | None  # None: it is unset
    at_launch: str  # a digest of its value when the session began, by which a node knows the notebook's from its own


class Autoreload(Struct):
    everything: bool
    modules: list[str]
    skipped: list[str]
    adds_names: bool
    patches_functions: bool  # if nothing else has changed, and so keeps the module's variables

    def covers(self, module: str) -> bool:
        return (self.everything or module in self.modules) and module not in self.skipped


class Surroundings(Struct, omit_defaults=True):
    """The notebook's, which the ranks follow."""

    cwd: bytes
    env: dict[str, Variable] = {}
    path_front: list[bytes] = []  # what was added to sys.path, before Python's own entries
    path_back: list[bytes] = []
    autoreload: Autoreload | None = None


class Following(Struct, omit_defaults=True):
    now: Surroundings
    kernel: str  # another than before has attached, and the ranks follow only what it has changed since then
    at_attach: Surroundings | None = None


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
    called: list[Op] = []  # in its place while CUDA doesn't answer, so that it is unknown which are over
    queued: bool = False  # the pending one is behind other work on the GPU, and waits for no rank yet
    gpu_side: str | None = None  # set while the main thread waits on the gloo side of an NCCL group
    sent: dict[int, int] = {}  # on NCCL, how many sends and receives were posted so far, by peer
    received: dict[int, int] = {}
    in_background: bool = False  # a thread of the user's made the pending call, or else the latest


class PeerWait(Struct):
    """A send or receive that has not completed."""

    name: str
    peer: int | None
    pending_for: float
    blocking: bool = False  # the main thread waits for it, as on gloo
    group: str | None = None  # on NCCL, where that group's counts show whether it has been matched
    queued: bool = False
    members: tuple[int, ...] = ()  # where it needs each of these, as monitored_barrier does


Failure = Literal["network", "timeout"]
PauseKind = Literal["breakpoint", "post-mortem", "input", "password"]


class Pause(Struct, frozen=True):
    """A rank waits for the user's keyboard."""

    kind: PauseKind
    place: str


class Pace(Struct, array_like=True):
    """Where a rank's time has gone since its cell began. On a GPU, a wait counts only while the GPU stands still."""

    seconds: float = 0
    data: float = 0  # of those, waiting for a data loader
    peers: float = 0  # and for other ranks
    waits: int = 0  # how many there were, of both kinds
    steps: int = 0
    stepped_at: float = 0
    is_loading: bool = False  # at this moment
    workers: int = 0  # of the latest loader
    trains_on_cpu: bool = False  # although the rank has a GPU
    gpu_memory: int = 0  # bytes in tensors, and
    host_memory: int = 0  # in the process, both right after
    measured_step: int = 0  # this step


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
    cell: int = 0  # the latest that has reached it
    threads: Literal["none", "busy", "communicating"] = "none"  # the user's, besides the main thread
    steps: int = 0  # its optimizers', in that cell
    is_saving: bool = False  # the main thread is writing a checkpoint. Known only once the session is ending
    is_compiling: bool = False
    pause: Pause | None = None
    pace: Pace | None = None


# What a rank knows of its training


class Training(Struct, omit_defaults=True):
    """In one cell."""

    steps: int = 0
    number: int = 0  # of the latest step, among all that its optimizer has made
    is_midway: bool = False  # in a forward pass, a backward pass or a step
    has_landed: bool = False  # the stop button has ended it where an iteration begins


class Holding(Struct):
    """An optimizer that has stepped."""

    name: str
    steps: int
    is_whole: bool  # this rank has all of its state and its weights
    is_torn: bool = False


class Fingerprint(Struct):
    """Of one rank's replica of a DDP model. Those with the same model, series and step must be equal."""

    model: str  # a key that is the same on the members of its group
    name: str
    series: str
    step: int | None  # after so many of the cell's steps; None: at its end
    weights: int = 0
    rates: int = 0
    was_reduced: bool = True


# What a rank's side thread can be asked, however busy the rank is. A new question is a class here, and a case in
# `engine.side_thread`.


class Stack(Message):
    """Where is the main thread? The answer is text."""


class Peek(Message):
    """What is this expression's value? The answer is a `Peeked`."""

    expression: str
    limit: int  # bytes
    as_text: bool = False


class Peeked(Struct):
    text: str = ""  # its repr, if that was asked for or the value can't travel
    sizes: list[int] = []  # otherwise a parcel
    data: bytes = b""


class Remains(Message):
    """What is left of the latest cell, for a debugger? The answer is a `Kept`."""


class Kept(Struct):
    cell: int
    what: Literal["nothing", "error", "interrupted", "out of memory"]


class Defines(Message):
    """Has the rank a variable of this name? The answer is a bool."""

    name: str


class BeginProfile(Message):
    """Of the cell that is running."""

    with_trace: bool


class EndProfile(Message):
    """The answer is a `Profile`."""


class Profile(Struct):
    cell: int
    pace: Pace  # of the profiled time alone
    lines: list[tuple[str, str, float]]  # the user's costliest: the place, the code, and the seconds
    trace: Literal["none", "pending", "ready", "shortened", "missed"] = "none"
    problem: str = ""  # why there is no trace
    cpu_percent: float | None = None  # with its child processes
    early_wait: float | None = None  # for other ranks, before its first step


class ReadTrace(Message):
    """The answer is the next part of the rank's compressed trace. After the last, it is empty."""

    offset: int


class CompareClocks(Message):
    """For one rank of each host. The answer is how many nanoseconds its clock is ahead of the first one's."""

    ranks: list[int]
    token: str


ProfileQuestion = BeginProfile | EndProfile | ReadTrace | CompareClocks
Question = Stack | Peek | Remains | Defines | ProfileQuestion


# From a rank, or from its agent on its behalf


class Spawned(Message):
    pid: int


class Progress(Message):
    stage: Literal["device", "store", "group", "ready"]
    uuid: str | None = None
    cpus: int | None = None  # how many it may run on, once it is ready


class Failed(Message):
    """The start or a recovery failed."""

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
    used_cpu_side: bool = False  # of an NCCL group, which an exported script then needs too
    training: Training | None = None
    holdings: list[Holding] | None = None  # None: as before
    is_quiet: bool = False  # it has sent the notebook nothing
    on_all_ranks: bool = False


class Landing(Message):
    """The answer to an interrupt that may wait for a step. Another follows if the rank gives that up."""

    cell: int
    step: int | None = None  # the earliest of the cell's steps that it can end on; None: it is interrupted now
    number: int = 0  # what the user calls that step
    period: float = 0  # seconds for each step


class Braced(Message):
    """The answer to `Brace`."""

    cell: int


class Fingerprints(Message):
    cell: int
    fingerprints: list[Fingerprint]


class Regrouped(Message):
    aborted_work: bool = False
    is_guarded: bool = True  # no optimizer can have stepped on its results


class Recovered(Message):
    trace: Trace
    notes: list[str]


class Answer(Message):
    query: int
    value: Any = None
    error: str = ""


class Fault(Message):
    """A part of hpc_session has failed, and the session goes on without it."""

    part: str  # each part is reported once
    text: str


class Log(Message):
    text: str


class Shown(Message):
    """A copy of one message of a cell's output, for its transcript."""

    cell: int
    kind: str  # Jupyter's name for it
    content: str  # JSON
    replaces: str = ""  # the rank's earlier message with this key, such as the last frame of a progress bar


class Heeded(Message):
    """The answer to `Signal`. Between cells, another follows when the handler has returned."""

    name: str
    is_handling: bool  # the user has a handler for it, which may be at work


class Leaving(Message):
    """The answer to `Leave`."""


class Died(Message):
    cause: str
    last_output: str


CellEvent = Traced | Finished | Landing | Braced | Fingerprints | Regrouped | Recovered | Shown
RankEvent = Spawned | Progress | Failed | CellEvent | Answer | Fault | Log | Heeded | Leaving | Died


# To a rank


class Probe(Message):
    closely: bool = False


class Interrupt(Message):
    cell: int
    only_unstarted: bool = False
    on_step: bool = False  # a rank that is training waits for `Land`
    patience: float = 0  # seconds more for its next step, in case it is saving a checkpoint


class Land(Message):
    cell: int
    step: int | None  # None: now


class Brace(Message):
    """Some rank is about to abort NCCL's work. Trust no collective that completes from now on."""

    cell: int


class Cut(Message):
    """Break the process group, which frees whoever waits in it."""

    cell: int


class Recover(Message):
    generation: int | None  # None keeps the group
    cell: int | None = None  # the one that failed, if any
    may_copy: bool = False  # from one rank to another


class Query(Message):
    number: int
    question: Question


class Signal(Message):
    """For the user's own handler."""

    name: str
    is_final: bool = False  # the session is ending
    has_arrived: bool = False  # the scheduler has signalled the rank itself


class BeforeEnd(Message):
    """The cell that runs before the session ends. A client registers it, and each agent keeps a copy."""

    source: str  # empty: none
    first_line: int = 1
    ranks: list[int] | None = None
    show: list[int] | None = None
    seconds: float = 0  # how long it may take where no coordinator is left


class RunBeforeEnd(Message):
    cell: int | None  # None: no coordinator is left to number it
    code: BeforeEnd


class Leave(Message):
    """Exit as a kernel does."""

    first: RunBeforeEnd | None = None


class Typed(Message):
    """The line that answers these ranks' prompts. It comes from the notebook, through the coordinator."""

    cell: int
    prompts: dict[int, int]  # each rank's, by its number
    line: str | None  # None: the keyboard is gone, for the rest of the cell


Order = Probe | Interrupt | Land | Brace | Cut | Recover | Query | Signal | RunBeforeEnd | Leave | Typed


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
    lockable_bytes: int | None = None  # where it has InfiniBand, and a limit on locked memory
    has_cwd: bool = True
    activated_python: str = ""  # one that --setup has put on PATH, and that the ranks don't use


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


class Disabled(Message):
    """The node has lost a process that the session can't do without."""

    job: str  # what that process does
    status: int


class Signalled(Message):
    """From an agent or its forker: this signal has come from outside."""

    name: str


class Reloading(Message):
    """From an agent or its forker: packages or variables have changed, so torch is imported again."""


class RanksEnded(Message):
    """The ranks that a `Spawn` has found are gone."""

    killed: list[int] = []  # those that didn't finish exiting in time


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
    step_guard: bool = True
    training_hooks: bool = True
    ranks_per_gpu: int = 1


class OpenStore(Message):
    address: str


class Spawn(Message):
    """Lets the node's ranks exit, and then starts these."""

    epoch: int
    specs: list[EngineSpec]
    controller: dict[str, object]  # ipyparallel's connection info
    defaults: dict[str, str] = {}  # variables to set unless the site or the user has
    env: dict[str, Variable] = {}


class Orders(Message):
    ranks: list[int] | None  # None: all of this node's
    order: Order


class Exit(Message):
    """Kills any ranks that are left."""


# Between an agent and its forker, the process that has imported torch


class Imported(Message):
    versions: dict[str, str]
    gpu_build: bool


class Refresh(Message):
    """Before a restart. Answered by `Imported`, or by `Failed`."""

    env: dict[bytes, bytes]
    version: str


class Fork(Message):
    """Comes with descriptors: a listening socket for the store, or a rank's link, output and stack file."""

    spec: EngineSpec | None  # None: the store
    controller: dict[str, object] = {}
    defaults: dict[str, str] = {}  # the forker has the node's variables itself
    followed: list[str] = []  # those among them that have the notebook's value
    problems: dict[str, str] = {}  # the forker adds why each capability that has failed its proof did so


class Forked(Message):
    identity: str
    pid: int


class Reaped(Message):
    pid: int
    code: int  # negative: the signal


ToForker = Refresh | Fork
FromForker = Imported | Failed | Reloading | Forked | Reaped | Signalled


# Between a client and the coordinator


class Owner(Struct, frozen=True):
    """Identifies a notebook through a restart of its kernel, and through a change of its name."""

    kernel: str  # its connection file, which Jupyter keeps through a restart
    file: str = ""  # the notebook's file, whatever its name is
    path: str = ""  # for messages


class Attach(Message):
    is_fresh: bool = False  # it will restart the ranks, so old news of them is of no use
    owner: Owner | None = None


class GetSnapshot(Message):
    pass


class GetEngines(Message):
    pass


class GetJournal(Message):
    pass


class Ask(Message):
    question: Question
    ranks: list[int] | None = None
    seconds: float = 2.5


class GetHistory(Message):
    pass


class GetTranscript(Message):
    cell: int | None = None  # None: the latest of the user's
    after: int = 0  # an entry's number


class SetTimeouts(Message):
    """Answered by `Timeouts`."""

    changes: dict[str, int | None] = {}


class Timeouts(Message):
    values: dict[str, int | None]


class Registered(Message):
    """The answer to `BeforeEnd`."""

    has_replaced: bool
    seconds: int  # that it may take
    due_in: int | None  # seconds until the time limit makes it run


class Deed(Struct):
    """What a user did to the ranks, as far as `export` must know."""

    kind: Literal["code", "push", "script", "sync"]
    text: str  # the code, the names with spaces between them, or the command
    name: str = ""  # such as "cell 7"
    following: Following | None = None


class Begin(Message):
    """Answered by `Begun` or `Refused`."""

    ranks: list[int] | None
    epoch: int
    deed: Deed | None = None
    show: list[int] | None = None
    in_background: bool = False
    is_post_mortem: bool = False  # which counts as idle


class InterruptCell(Message):
    cell: int | None = None  # None: whichever runs


class Restart(Message):
    env: dict[str, Variable] | None = None  # None: as at the last start


class Stop(Message):
    reason: str = "stopped by the user"
    now: bool = False


class Done(Message):
    pass


class Refused(Message):
    reason: str
    kind: Literal["final", "busy", "restarted"] = "final"


class Status(Message):
    snapshot: Snapshot
    queue_reason: str = ""  # without the estimated start, which keeps changing


class EngineList(Message):
    epoch: int
    identities: list[str | None]  # None: dead
    controller: dict[str, object]


class Answers(Message):
    values: dict[int, Any]
    missing: dict[int, str]  # why each other rank gave none


class Samples(Message):
    samples: list[Sample]


class Begun(Message):
    cell: int


class Undelivered(Message):
    """These ranks have not got the cell, so it must be sent again."""

    cell: int
    ranks: list[int]


class Notice(Message):
    cell: int  # 0: about the session
    text: str
    urgent: bool = False
    lasting: bool = False  # it must be seen, so between cells a notebook keeps it for the next


class Bar(Struct, array_like=True):
    rank: int
    load: float | None
    state: str  # as the monitor's table words it
    is_blamed: bool = False  # by a finding


class Glance(Struct):
    """A cell in one line: as it is now, or summed up at its end."""

    verdict: str
    level: Level
    bars: list[Bar]
    steps_per_second: float | None = None
    findings: list[Finding] = []
    usage: str = ""  # for a terminal, after a long cell


class Outcome(Message):
    cell: int
    status: Literal["ok", "error", "interrupted"]
    finished: list[int]  # the ranks whose output is complete
    text: str = ""
    culprits: list[int] = []
    remarks: list[str] = []
    glance: Glance | None = None  # unless it was short
    quiet: list[int] = []  # the finished ranks that have no output to wait for


class Entry(Struct, array_like=True):
    number: int
    time: float  # by the coordinator's clock
    rank: int | None  # None: the content is the text of a notice
    kind: str
    content: str


class Transcript(Message, kw_only=True):
    """A cell's output and outcome, or a page of them. It is also stored, in the session's folder."""

    format: int = 1
    cell: int = 0  # 0: there is none
    title: str = ""
    shown: list[int] = []
    is_labelled: bool = False
    entries: list[Entry] = []
    has_more: bool = False
    is_shortened: bool = False  # its oldest entries were dropped, for their size
    time: float = 0  # now, by the clock of its entries
    outcome: Outcome | None = None
    is_final: bool = False  # it was stored at the session's end, so no cell has run since


class JournalEntry(Struct):
    deed: Deed
    ranks: list[int] | None
    outcome: Outcome


class Journal(Message):
    """The cells that the present ranks have run."""

    entries: list[JournalEntry] = []
    dropped: int = 0  # the oldest, for their size
    before_restart: int = 0  # how many ran on earlier ranks
    used_cpu_side: bool = False
    has_before_end: bool = False


# These four travel in packets.
FromAgent = Hello | NodeReport | Readings | StoreOpen | Events | Fault | Disabled | Signalled | Reloading | RanksEnded
ToAgent = OpenStore | Spawn | Orders | BeforeEnd | Exit
FromNotebook = Begin | InterruptCell | Typed
ToNotebook = Begun | Refused | Undelivered | Notice | Outcome

# Any client may make a request, and gets one reply.
Get = GetSnapshot | GetEngines | GetJournal | GetHistory | GetTranscript | Ask
FromClient = Get | Attach | BeforeEnd | SetTimeouts | InterruptCell | Restart | Stop
ToClient = Done | Refused | Status | EngineList | Journal | Samples | Transcript | Answers | Registered | Timeouts
# These only ever gain fields, so that any release can list and stop any other's sessions.
Basic = GetSnapshot | Status | Stop | InterruptCell | Restart | Done | Refused

encode = msgspec.json.encode


def printable(text: str) -> str:
    """Text that JSON can carry: Python allows lone surrogates, and UTF-8 does not."""
    return text.encode(errors="backslashreplace").decode()
