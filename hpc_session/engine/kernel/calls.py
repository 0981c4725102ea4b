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
from hpc_session.values import functions, parcel

_BROADCAST = 64 << 20


class Calls:
    def __init__(self, namespace: dict[str, Any], group: Group) -> None:
        self.namespace, self.group = namespace, group
        self._incoming = bytearray()
        self._unpacked: tuple[dict[str, Any], dict[str, Any]] = {}, {}
        self._chunks: Iterator[bytes] = iter(())
        self._buffers: list[Any] = []

    def run_call(self, name: str, arguments: dict[str, Any], buffers: list[Any]) -> tuple[Any, list[Any]]:
        """A call reads its buffers from `_buffers`, and leaves those of its reply there."""
        self._buffers = list(buffers)
        try:
            if name in measure.CALLS:
                return measure.CALLS[name](self.group, **arguments), []
            return getattr(self, name)(**arguments), self._buffers
        finally:
            self._buffers = []

    def sees(self, path: str) -> bool:
        return os.path.exists(path)

    def take(self) -> None:
        self._incoming += self._buffers.pop()

    def unpack(self, sizes: list[int], path: str | None, broadcast: bool) -> None:
        """Assigns nothing yet: `assign` follows once every rank has succeeded."""
        data, self._incoming = self._incoming, bytearray()
        if self._buffers:
            data = bytearray(self._buffers.pop())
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

    def assign(self) -> None:
        values, needs = self._unpacked
        functions.supply(needs, values)
        self.namespace.update(values)
        self.discard()

    def discard(self) -> None:
        self._incoming, self._unpacked, self._chunks = bytearray(), ({}, {}), iter(())

    def pack(self, names: list[str], inline: int) -> list[int]:
        packed = parcel.pack(parcel.look_up(names, self.namespace, "on the ranks"))
        if parcel.total(packed.sizes) <= inline:
            self._buffers = [b"".join(packed.chunks())]
        else:
            self._chunks = packed.chunks()
        return packed.sizes

    def give(self) -> None:
        self._buffers = [next(self._chunks)]

    def save(self, path: str) -> None:
        with open(path, "r+b") as file:
            file.writelines(self._chunks)

    def script(self, source: str, argv: list[str], folder: str) -> None:
        """Runs it as Python would: as `__main__`, with its own variables and arguments."""
        module = types.ModuleType("__main__")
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
