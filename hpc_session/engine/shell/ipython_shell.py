"""Fits the engine's IPython shell to a rank, and runs code in it."""

import asyncio
import contextlib
import os
import re
import sys
import textwrap
from collections.abc import Coroutine, Iterator
from typing import Any, NoReturn

import torch
from ipykernel import zmqshell
from ipykernel.compiler import XCachingCompiler
from ipykernel.displayhook import ZMQShellDisplayHook
from traitlets import Type

from hpc_session.engine import frames
from hpc_session.engine.groups.group import Group
from hpc_session.engine.interrupts.injector import Aborted
from hpc_session.errors import HpcSessionError
from hpc_session.protocol import cell_link
from hpc_session.values import functions

_AROUND_PYTHON = re.compile(r"(%%(time|capture)\b.*\n)+")


def _not_here(line: str) -> NoReturn:
    raise HpcSessionError(
        "%hpc_ddp works in the notebook, not on the ranks. Put it at the start of a line, unindented.", "usage"
    )


class _Compiler(XCachingCompiler):
    """Names a cell's file after the cell."""

    _cell = _body = _file = ""

    def begin_cell(self, name: str, text: str, body: str) -> None:
        """`text` has the editor's lines. `body` is what a cell magic at its top will compile, with the same numbers."""
        self._cell, self._body = name, body
        self._file = self._register(text) if body else ""

    def _register(self, text: str) -> str:
        name, turn = f"<{self._cell}>", 1
        while name in frames.user_files:
            turn += 1
            name = f"<{self._cell}.{turn}>"
        return frames.register(name, text)

    def cache(self, transformed_code: str, number: int = 0, raw_code: str | None = None) -> str:
        text = raw_code or transformed_code
        return self._file if self._body and text.rstrip().endswith(self._body.rstrip()) else self._register(text)

    def __call__(self, source: Any, filename: str, *args: Any, **kwargs: Any) -> Any:
        is_timed = self._body and filename.startswith("<timed")
        return super().__call__(source, self._file if is_timed else filename, *args, **kwargs)


class _DisplayHook(ZMQShellDisplayHook):
    is_quiet, _last = False, id("")

    def quiet(self) -> bool:
        """IPython's own looks in the history, which is off."""
        return self.is_quiet

    def update_user_ns(self, result: Any) -> None:
        """Only `_`, unless the user has that name: `Out` would hold every result's GPU memory."""
        assert self.shell
        if id(self.shell.user_ns.get("_", "")) in (id(""), self._last):
            self.shell.user_ns["_"], self._last = result, id(result)


class ZMQInteractiveShell(zmqshell.ZMQInteractiveShell):
    """IPython's tracebacks are slow to format, and its copy of all output would grow without bound."""

    __module__ = zmqshell.__name__  # rich and many others know a notebook by this class's name and module
    compiler_class = Type(_Compiler)
    displayhook_class = Type(_DisplayHook)
    caught: list[BaseException] | None = None  # while a cell runs: errors that may be its own

    def showtraceback(self, *_: Any, **__: Any) -> None:
        """IPython also catches errors that don't fail the cell: in %run, %%capture, a repr or a plot."""
        if (error := sys.exception()) is None:
            return
        if self.caught is None or frames.place():
            _show(error)
        else:
            self.caught.append(error)

    showsyntaxerror = showindentationerror = showtraceback

    def _tee(self, *_: Any, **__: Any) -> Any:
        return contextlib.nullcontext()


def _show(error: BaseException) -> None:
    if not isinstance(error, KeyboardInterrupt | Aborted | asyncio.CancelledError):  # the outcome tells of those
        os.write(2, f"{frames.describe_error(error)[0]}\n".encode())  # past %%capture, as in a plain kernel


class Shell:
    def __init__(self, shell: Any, group: Group) -> None:
        self.shell, self._displayhook, self._publisher = shell, shell.displayhook, shell.display_pub
        self._loop = asyncio.new_event_loop()
        spec = group.spec
        shell.user_ns.update(
            torch=torch,
            dist=torch.distributed,
            DDP=torch.nn.parallel.DistributedDataParallel,
            rank=spec.rank,
            local_rank=spec.local_rank,
            world_size=spec.world_size,
            device=group.device,
            exit=sys.exit,
            quit=sys.exit,
        )
        sys.argv = [""]  # as in an interactive Python, so that argparse finds nothing of ours
        shell.register_magic_function(_not_here, "line", "hpc_ddp")
        shell.loop_runner = self.run_awaiting
        shell.set_custom_exc((SystemExit,), lambda *_, **__: None)

    def run(self, cell: cell_link.Code) -> BaseException | None:
        hook = self._displayhook
        hook.is_quiet, text = False, textwrap.dedent(cell.source)
        body = text.lstrip("\n")
        # IPython drops leading blank lines; comments keep the editor's line numbers.
        padding = "#\n" * (cell.first_line - 1 + len(text) - len(body))
        code, inner = body if body.startswith("%%") else padding + body, ""
        if (head := _AROUND_PYTHON.match(body)) and not body[head.end() :].lstrip().startswith("%%"):
            inner = padding + "#\n" * head[0].count("\n") + body[head.end() :]
            code = head[0] + inner
        self.shell.compile.begin_cell(cell.name, padding + body, inner)
        with contextlib.suppress(Exception):  # running the code says what is wrong with it
            hook.is_quiet = ";" in code and hook.semicolon_at_end_of_expression(self.shell.transform_cell(code))
        # The engine's own loop is paused meanwhile, so cells may run theirs, as scripts do.
        outer = asyncio.get_running_loop()
        asyncio._set_running_loop(None)
        self.shell.caught = caught = list[BaseException]()
        try:
            result = self.shell.run_cell(code, store_history=False)
        finally:
            self.shell.caught = None
            asyncio._set_running_loop(outer)
            asyncio.set_event_loop(outer)
        self.shell.last_execution_result = None  # its traceback would keep the failed cell's tensors alive
        self.shell.payload_manager.clear_payload()
        functions.forget_replaced()
        error: BaseException | None = (
            result.error_in_exec if result.error_before_exec is None else result.error_before_exec
        )
        while caught:
            if (other := caught.pop(0)) is not error:
                _show(other)
        return error

    @contextlib.contextmanager
    def set_aside(self, engine_loop: asyncio.AbstractEventLoop) -> Iterator[None]:
        """A paused cell, which may be running an event loop of its own."""
        shell, hook, running = self.shell, self._displayhook, None
        with contextlib.suppress(RuntimeError):  # there is none
            running = asyncio.get_running_loop()
        kept = shell.caught, hook.is_quiet, shell.displayhook, shell.display_pub, sys.displayhook, self._loop
        shell.caught, shell.displayhook, shell.display_pub, sys.displayhook = None, hook, self._publisher, hook
        self._loop = own = asyncio.new_event_loop()
        asyncio._set_running_loop(engine_loop)
        try:
            yield
        finally:
            asyncio._set_running_loop(running)
            own.close()
            shell.caught, hook.is_quiet, shell.displayhook, shell.display_pub, sys.displayhook, self._loop = kept

    def run_awaiting(self, cell: Coroutine[Any, Any, Any]) -> Any:
        task = self._loop.create_task(cell)
        try:
            return self._loop.run_until_complete(task)
        except (KeyboardInterrupt, Aborted):
            task.cancel()  # or it would resume during the next cell
            self._loop.run_until_complete(asyncio.wait([task], timeout=1))
            raise
