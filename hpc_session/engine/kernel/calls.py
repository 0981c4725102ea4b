"""What a client can ask of a rank besides running a cell."""

import os
import sys
import types
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

from hpc_session.engine.kernel import frames, measure
from hpc_session.engine.recovery.group import Group
from hpc_session.engine.training import inspection
from hpc_session.engine.training.observer import Observer
from hpc_session.protocol import cells
from hpc_session.values import functions, parcel

_BROADCAST = 64 << 20


class Calls:
    def __init__(self, namespace: dict[str, Any], group: Group, observer: Observer) -> None:
        self.namespace, self.group, self._observer = namespace, group, observer
        self._incoming = bytearray()
        self._unpacked: tuple[dict[str, Any], dict[str, Any]] = {}, {}
        self._chunks: Iterator[bytes] = iter(())

    def run_call(self, call: cells.AnyCall, buffers: list[Any]) -> tuple[Any, list[Any]]:
        """Returns its value, and the buffers that go with that."""
        match call:
            case cells.Sees(path):
                return os.path.exists(path), []
            case cells.Take():
                self._incoming += buffers[0]
            case cells.Unpack(sizes, path, broadcast):
                self._unpack(sizes, os.fsdecode(path or ""), broadcast, buffers)
            case cells.Assign():
                self._assign()
            case cells.Discard():
                self._discard()
            case cells.Pack(names, inline):
                return self._pack(names, inline)
            case cells.Give():
                return None, [next(self._chunks)]
            case cells.Save(path):
                with open(path, "r+b") as file:
                    file.writelines(self._chunks)
            case cells.Script(source, argv):
                _run_script(source, list(map(os.fsdecode, argv)))
            case cells.Load(seconds):
                return measure.load(self.group, seconds), []
            case cells.Bandwidth(teams):
                return measure.bandwidth(self.group, teams), []
            case cells.Fabric():
                return measure.fabric(self.group), []
            case cells.Summarize(names):
                return inspection.describe(names, self._observer.variables), []
            case cells.Sync(names, source):
                inspection.sync(names, source, self._observer.variables, self._observer.steps, self.group)
        return None, []

    def _unpack(self, sizes: list[int], path: str, broadcast: bool, buffers: list[Any]) -> None:
        data, self._incoming = self._incoming, bytearray()
        if buffers:
            data = bytearray(buffers[0])
        elif broadcast and self.group.spec.rank:
            data = bytearray(parcel.total(sizes))
        elif path and not broadcast:
            self._unpacked = parcel.unpack(parcel.map_file(path), sizes)
            return
        elif path:
            data = parcel.read(path, sizes)
        if broadcast:
            for part in torch.frombuffer(data, dtype=torch.uint8).split(_BROADCAST):
                staged = part.to(self.group.device)
                dist.broadcast(staged, 0)
                part.copy_(staged)
        self._unpacked = parcel.unpack(data, sizes)

    def _assign(self) -> None:
        values, needs = self._unpacked
        functions.supply(needs, values)
        self.namespace.update(values)
        self._discard()

    def _discard(self) -> None:
        self._incoming, self._unpacked, self._chunks = bytearray(), ({}, {}), iter(())

    def _pack(self, names: list[str], inline: int) -> tuple[list[int], list[bytes]]:
        packed = parcel.pack(parcel.look_up(names, self.namespace, "on the ranks"))
        if parcel.total(packed.sizes) <= inline:
            return packed.sizes, [b"".join(packed.chunks())]
        self._chunks = packed.chunks()
        return packed.sizes, []


def _run_script(source: str, argv: list[str]) -> None:
    """Runs it as Python would: as `__main__`, with its own variables and arguments."""
    module, folder = types.ModuleType("__main__"), os.path.dirname(argv[0])
    module.__file__ = argv[0]
    code = compile(source, frames.register(argv[0], source), "exec", dont_inherit=True)
    before, loaded = (sys.argv, list(sys.path), sys.modules["__main__"], os.getcwd()), set(sys.modules)
    sys.argv, sys.modules["__main__"] = argv, module
    sys.path.insert(0, folder)
    try:
        exec(code, vars(module))
    finally:
        sys.argv, sys.path[:], sys.modules["__main__"], cwd = before
        os.chdir(cwd)
        for name in set(sys.modules) - loaded:  # so that the next run sees edits to the script's own modules
            path = str(vars(sys.modules[name]).get("__file__"))
            if path.startswith(os.path.join(folder, name.partition(".")[0])):
                del sys.modules[name]
