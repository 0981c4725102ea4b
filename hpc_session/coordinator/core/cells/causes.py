"""Why a cell failed, or a session is broken. These are data: code decides by them, and `explain` words them last."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from hpc_session.coordinator.core.cells.deadlock import Wait
from hpc_session.coordinator.core.membership.roster import Rank
from hpc_session.errors import CellErrorKind
from hpc_session.protocol import traces

# Why a cell failed, besides its ranks' own errors and deaths


@dataclass
class Deadlock:
    waits: Sequence[Wait]


@dataclass
class LeftOut:
    """A collective needs ranks that the cell does not run on."""

    waits: Sequence[Wait]
    targets: Collection[int]


@dataclass
class OutOfStep:
    """All ranks finished, but not with the same collectives."""

    difference: str


@dataclass
class Stall:
    """All ranks wait, and nothing proves that they always will."""

    waits: Sequence[Wait]
    hosts: Sequence[str]


@dataclass
class SilentRanks:
    stacks: Mapping[int, str]
    others: Sequence[Wait]
    finished: Collection[int]


@dataclass
class NoProgress:
    """Silent ranks have outlasted the stall timeout."""


@dataclass
class LateCudaError:
    rank: Rank
    error: str


@dataclass
class TransportError:
    kind: traces.Failure
    ranks: Sequence[Rank]


@dataclass
class NeverArrived:
    ranks: Sequence[int]


@dataclass
class NoGroup:
    """The cell itself went well, and the recovery after it failed."""


Diagnosis = (
    Deadlock | LeftOut | OutOfStep | Stall | NoProgress | LateCudaError | TransportError | NeverArrived | NoGroup
)
KINDS: Mapping[type, CellErrorKind] = {
    Deadlock: "deadlock",
    LeftOut: "left_out",
    OutOfStep: "out_of_step",
    Stall: "stalled",
    NoProgress: "stalled",
    LateCudaError: "cuda_error",
    NeverArrived: "never_arrived",
    NoGroup: "recovery_failed",
}

# Why a session is broken, besides its lost and stuck ranks


@dataclass
class GroupAborted:
    """The only one that a later recovery can end."""


@dataclass
class RecoveryRaised:
    rank: Rank
    error: str


@dataclass
class RegroupTimedOut:
    ranks: Sequence[Rank]


@dataclass
class RepairTimedOut:
    pass


@dataclass
class RestartFailed:
    problem: str


Breakage = GroupAborted | RecoveryRaised | RegroupTimedOut | RepairTimedOut | RestartFailed
