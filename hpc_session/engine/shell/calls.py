"""What a client can ask of a rank besides running a cell."""

import os
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist

from hpc_session.engine.groups.group import Group
from hpc_session.engine.shell import measure
from hpc_session.engine.training import inspection
from hpc_session.engine.training.observer import Observer
from hpc_session.protocol import cell_link
from hpc_session.values import functions, serialization

_BROADCAST = 64 << 20


class Calls:
    def __init__(
        self, namespace: dict[str, Any], group: Group, observer: Observer, on_pushed: Callable[[dict[str, Any]], None]
    ) -> None:
        self._on_pushed = on_pushed
        self.namespace, self.group, self._observer = namespace, group, observer
        self._incoming = bytearray()
        self._unpacked: tuple[dict[str, Any], dict[str, Any]] = {}, {}
        self._chunks: Iterator[bytes] = iter(())

    def run_call(self, call: cell_link.AnyCall, buffers: list[Any]) -> tuple[Any, list[Any]]:
        """Returns its value, and the buffers that go with that."""
        match call:
            case cell_link.CanRead(path):
                return os.path.exists(path), []
            case cell_link.PutChunk():
                self._incoming += buffers[0]
            case cell_link.Unpack():
                self._unpack(call, buffers)
            case cell_link.Assign():
                self._assign()
            case cell_link.Discard():
                self._discard()
            case cell_link.Pack():
                return self._pack(call)
            case cell_link.GetChunk():
                return None, [next(self._chunks)]
            case cell_link.WriteToFile(path):
                with open(path, "r+b") as file:
                    file.writelines(self._chunks)
            case cell_link.LoadGpu(seconds):
                return measure.load(self.group, seconds), []
            case cell_link.MeasureBandwidth(teams):
                return measure.bandwidth(self.group, teams), []
            case cell_link.MeasureFabric():
                return measure.fabric(self.group), []
            case cell_link.Summarize(names):
                return inspection.describe(names, self._observer.variables), []
            case cell_link.Sync(names, source):
                inspection.sync(names, source, self._observer.variables, self._observer.steps, self.group)
        return None, []

    def _unpack(self, call: cell_link.Unpack, buffers: list[Any]) -> None:
        sizes, path, broadcast = call.sizes, os.fsdecode(call.path or ""), call.broadcast
        data, self._incoming = self._incoming, bytearray()
        if buffers:
            data = bytearray(buffers[0])
        elif broadcast and self.group.spec.rank:
            data = bytearray(serialization.total(sizes))
        elif call.is_local:
            self._unpacked = serialization.unpack(serialization.map_file(path), sizes)
            return
        elif path:
            data = serialization.read(path, sizes)
        if broadcast:
            for part in torch.frombuffer(data, dtype=torch.uint8).split(_BROADCAST):
                staged = part.to(self.group.device)
                dist.broadcast(staged, 0)
                part.copy_(staged)
        self._unpacked = serialization.unpack(data, sizes)

    def _assign(self) -> None:
        values, needs = self._unpacked
        functions.supply(needs, values)
        self.namespace.update(values)
        self._on_pushed(values)
        self._discard()

    def _discard(self) -> None:
        self._incoming, self._unpacked, self._chunks = bytearray(), ({}, {}), iter(())

    def _pack(self, call: cell_link.Pack) -> tuple[list[int], list[bytes]]:
        keeps = call.gathers_for is None or self.group.spec.rank in call.gathers_for
        serialization.look_up([name.partition(".")[0] for name in call.names], self.namespace, "on the ranks")
        values, gather = {name: self._observer.variables.look_up(name) for name in call.names}, None
        if call.gathers_for is not None:
            from hpc_session.engine.compat import gathering

            gathering.require_same_order(values)
            gather = gathering.Gatherer(keeps).reduce
        packed = serialization.pack(values, gather=gather, names_parts=not gather)
        if not keeps:
            return [], []
        if serialization.total(packed.sizes) <= call.inline:
            return packed.sizes, [b"".join(packed.chunks())]
        self._chunks = packed.chunks()
        return packed.sizes, []
