"""The default process group: forming it, proving it, and breaking it."""

import contextlib
import inspect
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable
from datetime import timedelta
from typing import Any, Literal

import torch
import torch.distributed as dist

from hpc_session.engine import patches, switches
from hpc_session.engine.compat import batches, cpu_side, gil, group_timeout, groups, recovery
from hpc_session.engine.groups import gloo_sockets, graphs, rendezvous
from hpc_session.engine.groups.abort import NcclAbort
from hpc_session.engine.groups.creation import Creation
from hpc_session.engine.groups.gloo_sockets import Descriptor
from hpc_session.engine.groups.point_to_point import Peers
from hpc_session.engine.threads import is_main_thread
from hpc_session.errors import HpcSessionError
from hpc_session.protocol import agent_link
from hpc_session.protocol.outcomes import Remark
from hpc_session.util import backends

# The coordinator decides when a wait has failed. Longer than this overflows a count of milliseconds.
PATIENCE = timedelta(days=20)
_SUBGROUPS_LOST = Remark(
    "groups_lost",
    "Changing the backend has ended the subgroups: call new_group or init_device_mesh again, and rewrap their models.",
)
_WORKSPACES_LOST = Remark(
    "groups_lost", "Symmetric memory belonged to the old process groups: allocate and rendezvous such tensors again."
)
_ALL_LOST = Remark(
    "groups_lost", "Subgroups have ended with the old process group: make them again, and rewrap their models."
)
_BACK_ON_NCCL = Remark(
    "back_on_nccl", "The backend that the cell asked for lasted until its end. The next cells use nccl again."
)


def _require_same_capabilities(store: Any) -> None:
    """Ranks that differ in them would make their groups in different ways, and wait for each other."""
    own = switches.summary()
    if (first := store.compare_set("capabilities", "", own).decode()) != own:
        raise HpcSessionError(
            f"The nodes' torch differs. These capabilities are off here: {own}; and on another node: {first}. Give "
            "all nodes the same environment, with --python or --container.",
            "unsupported",
        )


class Group:
    def __init__(self, spec: agent_link.EngineSpec) -> None:
        self.spec, self.on_gpu = spec, spec.backend == "nccl"
        self.device = torch.device("cuda", spec.local_rank) if self.on_gpu else torch.device("cpu")
        self.world: Any = None  # the group that `form` made
        self.store: Any = None  # this group's part of the rendezvous store, for our own use
        self.worlds: weakref.WeakSet[Any] = weakref.WeakSet()  # every default group that is still held somewhere
        self.turn = 0  # how often user code has made a default group since then
        self.is_aborted = self._had_subgroups = False
        self.is_damaged = False  # by an error that leaves NCCL unusable on this rank
        self.in_cell = False  # whether the main thread runs the user's code
        self.creation, self.peers = Creation(spec.rank, self.device), Peers()
        self.graphs = graphs.Graphs(self.peers)
        self.before_forming: Callable[[], None] = lambda: None
        self.before_destroying: Callable[[], None] = lambda: None
        self.after_replacing: Callable[[], object] = lambda: None
        self._store_sockets: set[Descriptor] = set()
        self._generation, self._backend = 0, spec.backend
        self._abort: NcclAbort | None = None
        self._sound_calls: int | None = None  # how many had completed when an abort was announced; -1: not all had
        self._numbers: Any = None
        self._pid = os.getpid()
        self._init, self._destroy = dist.init_process_group, dist.destroy_process_group
        self._is_destroying = False
        self._ending = threading.Lock()  # an abort and a destruction of one communicator must never overlap
        switches.install("timeouts", lambda: group_timeout.set_default(PATIENCE))
        switches.install("groups", groups.show_waits_in_stacks)
        switches.install("tracing", self.peers.watch)
        for module in (dist, groups.c10d):
            patches.wrap(module, "init_process_group", self._init_by_user)
            patches.wrap(module, "destroy_process_group", self._destroy_by_user)
        patches.wrap(dist.device_mesh, "init_process_group", self._init_by_user, optional=True)  # it has its own name
        switches.install("graphs", self.graphs.watch)
        switches.install("gil", gil.before_blocking_copies)
        # On gloo, a mismatch of all_gather_object with other collectives couldn't be seen. But another thread, such
        # as that of `async_save`, must not mix its collectives into the cell's.
        switches.install("cpu_side", lambda: cpu_side.prefer_gpu(lambda: self.in_cell and is_main_thread()))

    def claim_device(self) -> str | None:
        """Must come before anything else touches CUDA. Returns the UUID of the GPU that CUDA really gave."""
        if not self.on_gpu:
            return None
        torch.cuda.set_device(self.device)
        switches.install("gil", lambda: gil.prove_on_gpu(self.device))
        if torch.version.hip or (self.spec.uuid or "").startswith("MIG-"):
            return self.spec.uuid  # torch's UUID for these is not the one that the driver's library uses
        return f"GPU-{torch.cuda.get_device_properties(self.device).uuid}"

    def use_device(self) -> None:
        """For a new thread, which starts on GPU 0, where a call to CUDA could make a stray context."""
        if self.on_gpu:
            with contextlib.suppress(RuntimeError):  # a broken context, which the cell's ending reports
                gil.set_device(self.device)

    def prove_on_gpu(self) -> None:
        """Once the first group is formed."""
        if self.on_gpu:
            switches.install("recovery", recovery.prove_on_gpu)
            switches.install("batches", batches.prove_on_gpu)

    def form(self, generation: int, reached: Callable[[Literal["store", "group"]], None] = lambda _: None) -> None:
        self._generation, self.turn = generation, 0
        self._join(self.spec.backend, reached)
        reached("group")
        # Communicators connect lazily, so only a collective with a checked result proves anything.
        size, proof = self.spec.world_size, self.reduce(1, self.spec.rank)
        if proof != [size, size * (size - 1) // 2]:
            raise RuntimeError(f"an all_reduce over {size} ranks gave the wrong result, {proof}")
        if self.on_gpu:
            # NCCL connects each algorithm at its first use, inside a call that isn't safe to abort. This is the ring.
            self.finish(dist.broadcast(self._numbers, 0, async_op=True))
            self.creation.memory.end_measuring(self.spec.ranks_per_gpu)
        self.world = dist.group.WORLD

    def reduce(self, first: int, second: int, op: Any = dist.ReduceOp.SUM) -> list[int]:
        """An all_reduce of two numbers. Their tensor is kept from the start, so it works on a full GPU."""
        if self._numbers is None:
            self._numbers = torch.zeros(2, dtype=torch.int64, device=self.device)
        self._numbers.copy_(torch.tensor([first, second], device="cpu"))
        self.finish(dist.all_reduce(self._numbers, op, async_op=True))
        return list(self._numbers.tolist())

    def finish(self, work: Any) -> None:
        """Waits for one of our own collectives. After a network error, reading its result would block for ever."""
        while self.on_gpu and not work.is_completed():
            time.sleep(0.001)
        try:
            work.wait()
        except dist.DistBackendError as error:  # the newer backend names no cause
            if switches.is_on("recovery") and recovery.failure() == "network":
                raise RuntimeError("NCCL had a network error") from error
            raise

    def _join(self, backend: str, reached: Callable[[Literal["store", "group"]], None] = lambda _: None) -> None:
        spec = self.spec
        self.before_forming()
        self.creation.forget()
        if switches.is_on("recovery"):
            recovery.set_next_group_number(0)
        self.is_aborted, self.is_damaged, self._abort, self._backend = False, False, None, backend
        self._sound_calls = None
        before = gloo_sockets.open_sockets()
        connection = rendezvous.connect(spec.store, PATIENCE)
        self._store_sockets = gloo_sockets.connected(
            gloo_sockets.open_sockets() - before, {"{}:{}".format(*spec.store)}
        )
        reached("store")
        store = dist.PrefixStore(f"{spec.prefix}/{self._generation}/{self.turn}", connection)
        self.store = dist.PrefixStore("session", store)
        if self.world is None:
            _require_same_capabilities(self.store)
        self.make_default(backend, store, spec.rank, spec.world_size)
        self.worlds.add(dist.group.WORLD)

    def make_default(self, backend: str, store: Any, rank: int, size: int) -> None:
        device = self.device if "nccl" in backend else None
        self._init(backend, store=store, rank=rank, world_size=size, timeout=PATIENCE, device_id=device)

    def _init_by_user(self, original: Any, *args: Any, **kwargs: Any) -> None:
        """Code written for torchrun gets the session's group, or one like it with the backend that it asks for."""
        if os.getpid() != self._pid:
            raise RuntimeError(
                "A process that a rank has started can't make a process group. The ranks are the training's processes "
                "already: call its function directly in the cell, without starting others."
            )
        asked = inspect.signature(original).bind(*args, **kwargs).arguments
        size = self.creation.world or self.spec.world_size
        for name, own in (("rank", self.spec.rank if size > 1 else 0), ("world_size", size)):
            if asked.get(name, -1) not in (-1, own):
                raise ValueError(
                    f"init_process_group was given {name}={asked[name]}, but here it is {own}. "
                    "Leave it out, or read it from the RANK and WORLD_SIZE variables."
                )
        backend = backends.understand(asked.get("backend"), self.spec.backend)
        if self.creation.world:
            return
        if not self.on_gpu:
            if backend == "nccl":
                print(backends.NOT_ON_CPU, file=sys.stderr)
            backend = "gloo"
        if dist.is_initialized() and not backends.serves(groups.backends_of(dist.group.WORLD), backend):
            self._had_subgroups |= groups.has_subgroups()
            dist.destroy_process_group()
        if not dist.is_initialized():
            self.turn += 1
            self._join(backend)
            self.after_replacing()

    def _destroy_by_user(self, original: Any, group: Any = None) -> None:
        if self.creation.world and group in (None, dist.group.WORLD):  # torch would end the session's groups too
            return
        self.before_destroying()
        # torch would wait for unfinished work and for graphs while it holds a lock that an abort needs.
        if self.on_gpu and group != dist.GroupMember.NON_GROUP_MEMBER and dist.is_initialized():
            torch.cuda.synchronize(self.device)
            self.graphs.release(None if group in (None, dist.group.WORLD) else group.group_name)
        try:
            with self._ending:
                self._is_destroying = True
            if self._abort:
                self._abort.wait()
            original(group)
        finally:
            self._is_destroying = False

    def after_script(self, drops_subgroups: bool) -> None:
        """What a script has made of the groups ends with it, and needs no remark."""
        self._backend = self.spec.backend
        if drops_subgroups:
            self._had_subgroups = False
            self.is_damaged |= self.creation.drop_subgroups()  # so that they are ended with the default group

    def is_delicate(self) -> bool:
        """Whether an interrupt must wait. A rank that left in the middle of NCCL's start would strand the others."""
        return self.on_gpu and self.creation.underway is not None

    @property
    def intact(self) -> bool:
        """Only `turn` shows a group that the user has made: it replaces every handle, our own included."""
        is_own = self.turn == 0 and dist.is_initialized() and dist.group.WORLD is self.world
        return is_own and not (self.is_aborted or self.is_damaged)

    @property
    def is_nccl_aborted(self) -> bool:
        return self._abort is not None and not self._abort.is_alive()

    def prepare_abort(self, has_pending_work: Callable[[], bool]) -> None:
        """Called from a control thread, before any rank aborts."""
        calls = self.count_calls()  # first, so that the look covers all of these
        self._sound_calls = -1 if has_pending_work() else calls

    @property
    def is_tainted(self) -> bool:
        """Whether a collective here may have completed with the garbage that another rank's abort has left."""
        return self._sound_calls is not None and self._sound_calls != self.count_calls()

    def count_calls(self) -> int:
        """Not those on gloo, which no abort can spoil."""
        return sum(group.sequence for group in groups.known() if group.backend == "nccl") + self.peers.calls

    def abort(self) -> None:
        """Called from a control thread. Every pending and later collective fails."""
        self.is_aborted = True
        if not switches.is_on("recovery"):
            return
        gloo_sockets.shut_down(self.creation.sockets | self._store_sockets)
        with self._ending:
            if self.on_gpu and self._abort is None and not self._is_destroying:
                self._abort = NcclAbort(self.device, self.graphs)

    def regroup(self, generation: int) -> list[Remark]:
        """Returns what the user must know of it."""
        can_recover = switches.is_on("recovery")
        if not can_recover and (self.is_aborted or (dist.is_initialized() and self.turn == 0)):  # work may be pending
            raise HpcSessionError(f"ranks can't be freed with torch {torch.__version__}", "unsupported")
        self.abort()
        if self._abort:
            self._abort.wait()
            NcclAbort(self.device, self.graphs).wait()  # for groups that were still being made at the abort
            torch.cuda.empty_cache()  # the new communicator needs memory, and can't use torch's
        if dist.is_initialized():
            self._destroy()
        notes = {
            _SUBGROUPS_LOST: self._had_subgroups,
            _ALL_LOST: not can_recover,
            _WORKSPACES_LOST: recovery.forget_workspaces(),
            graphs.RELEASED: self.graphs.were_released,
            _BACK_ON_NCCL: self.on_gpu and self._backend == "gloo",
        }
        self._had_subgroups = self.graphs.were_released = False
        self.form(generation)
        return [note for note, applies in notes.items() if applies]

    def cuda_error(self) -> str:
        """An error that breaks the context, such as a bad index, fails even a query."""
        try:
            if self.on_gpu and not self.graphs.is_capturing:
                gil.is_idle(torch.cuda.default_stream(self.device))
        except RuntimeError as error:
            is_forbidden = "captur" in str(error)  # another library is capturing a graph
            return "" if is_forbidden else str(error).partition("\n")[0]
        return ""
