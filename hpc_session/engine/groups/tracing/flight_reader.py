"""Reads torch's flight recorder, which follows the collectives before torch 2.15."""

from collections import defaultdict
from collections.abc import Collection
from typing import Any

from hpc_session.engine import frames
from hpc_session.engine.compat import tracing
from hpc_session.engine.compat.groups import KnownGroup
from hpc_session.engine.groups.tracing import flight_recorder
from hpc_session.engine.groups.tracing.flight_recorder import GroupCounters, GroupSummary
from hpc_session.protocol.traces import Op


class FlightReader:
    def __init__(self, backends: Collection[str]) -> None:
        self._backends = backends
        self._floor: dict[str, int] = {}
        self._retired: dict[str, set[str]] = {}

    def watch(self, group: Any) -> None:
        """torch records every group by itself."""

    def forget(self) -> None:
        for backend in self._backends:
            dump = tracing.dump(backend, entries=True)
            self._floor[backend] = max((entry["record_id"] for entry in dump.get("entries", [])), default=-1)
            self._retired[backend] = set(dump.get("pg_status", {}))

    def counters(self) -> GroupCounters:
        statuses = [
            (status, backend == "nccl")
            for backend in self._backends
            for key, status in tracing.dump(backend, entries=False).get("pg_status", {}).items()
            if key not in self._retired.get(backend, ())
        ]
        # NCCL goes on enqueuing behind a stuck collective, so there only what the GPU does counts.
        progress = [
            (each["last_completed_collective"], gpu and each["last_started_collective"]) for each, gpu in statuses
        ]
        return GroupCounters(progress, any(flight_recorder.is_in_collective(*each) for each in statuses), statuses)

    def recent(self, group: KnownGroup) -> list[Op]:
        """None can be read without asking CUDA."""
        return []

    def summarize(self, known: list[KnownGroup]) -> dict[str, GroupSummary]:
        summaries, in_torch = {}, frames.is_in_torch()
        for backend in self._backends:
            dump, entries = tracing.dump(backend, entries=True), defaultdict(list)
            for entry in dump.get("entries", []):
                if entry["record_id"] > self._floor.get(backend, -1):
                    entries[entry["process_group"][0]].append(entry)
            for group in [group for group in known if group.backend == backend]:
                own = entries[group.name]
                status = dump["pg_status"].get(str(own[-1]["pg_id"])) if own else None
                summaries[group.key] = flight_recorder.summarize(own, status, backend == "nccl", in_torch)
        return summaries
