"""Gives the engine one more kind of request: a cell that the coordinator supervises."""

import asyncio
import contextvars
import os
import time
from collections.abc import Callable
from typing import Any

import msgspec
import zmq

from hpc_session.engine import faults, framework_adapters, patches, user_threads
from hpc_session.engine.debugging.entries import Entries
from hpc_session.engine.output.publisher import Relay
from hpc_session.engine.scripts.runner import Scripts
from hpc_session.engine.shell import late_variables
from hpc_session.engine.shell.calls import Calls
from hpc_session.engine.shell.env_updater import Follower
from hpc_session.engine.shell.executor import Executor
from hpc_session.engine.shell.ipython_shell import Shell
from hpc_session.engine.shell.progress_bars import Bars
from hpc_session.engine.shell.reloader import Reloader
from hpc_session.protocol import cell_link, messages

RunCode = Callable[[cell_link.Code], BaseException | None]
_BEFORE_QUIET_END = 0.1
_decode = msgspec.json.Decoder(cell_link.ToRank).decode


class Requests:
    def __init__(self, kernel: Any, executor: Executor, followed: list[str]) -> None:
        self.executor = executor
        self.loop = asyncio.get_running_loop()
        self.relay = Relay(kernel, executor.output, executor.channel)
        self.bars = Bars(kernel.shell, self.relay)
        framework_adapters.after_import(self.bars.adapters())
        self.shell = Shell(kernel.shell, executor.group)
        self.follower, self.reloader = Follower(followed), Reloader(kernel.shell)
        self.scripts = Scripts(kernel.shell.user_ns, executor.group)
        self.calls = Calls(kernel.shell.user_ns, executor.group, executor.observer)
        self.debugging = Entries(executor.keyboard, executor.interrupts, executor.is_on_all_ranks)
        executor.keyboard.publish = self._publish_prompt
        self._cell, self._done = (
            0,
            cell_link.OutputEnd(0),
        )  # the latest, and its ending, in case that must be sent again
        self._result: tuple[cell_link.Result, list[Any]] | None = None
        self._kernel = kernel
        self._context = contextvars.copy_context()  # one for all cells, or numpy's and decimal's settings would be lost
        # An Output widget captures only under a request. The notebook puts in the real one.
        self._context.run(kernel.set_parent, [], {"header": kernel.session.msg_header(cell_link.REQUEST)})
        self._late_end: asyncio.TimerHandle | None = None
        patches.wrap(kernel.shell_stream, "_recv_callback", self._dispatch)
        for hook in ("pre_handler_hook", "post_handler_hook"):  # they would replace our SIGINT handler
            patches.replace(kernel, hook, lambda: None)
        executor.observer.variables.namespace = kernel.shell.user_ns
        executor.observer.variables.hidden = set(kernel.shell.user_ns_hidden)
        user_threads.begin()
        late_variables.watch()
        executor.on_main_thread = self.loop.call_soon_threadsafe
        executor.run_before_end = self._run_before_end
        executor.busy = False

    def _dispatch(self, to_kernel: Callable[[list[zmq.Frame]], Any], frames: list[zmq.Frame]) -> Any:
        """Ours skip the kernel's own dispatch, which takes longer than a short cell."""
        _, (_, header, _, _, content, *buffers) = self._kernel.session.feed_identities(frames, copy=False)
        if msgspec.json.decode(header)["msg_type"] != cell_link.REQUEST:
            return to_kernel(frames)
        if isinstance(request := _decode(content), cell_link.Run):
            self._context.run(self._run, request, [frame.buffer for frame in buffers])
        else:
            self.relay.publish(cell_link.Greeting())
        return None

    def _publish_prompt(self, prompt: cell_link.Prompt) -> None:
        self.executor.output.flush()
        self.relay.publish(prompt)

    def _run_before_end(self, order: messages.RunBeforeEnd) -> None:
        """It comes through the agent, since neither the notebook nor the controller need be there."""
        code, spec = order.code, self.executor.group.spec
        shown, _ = cell_link.shown_ranks(code.ranks, code.show, spec.world_size)
        work = cell_link.Code(code.source, "before-end cell", code.first_line)
        number = order.cell or self.executor.number + 1
        self.executor.has_begun_before_end = True
        request = cell_link.Run(number, work, code.ranks is None, cell_link.budget(spec.rank, shown), False)
        self._context.run(self._run, request, [], self.run_with_threads)

    def run_with_threads(self, code: cell_link.Code) -> BaseException | None:
        """A save in the background, such as `async_save`, is part of the cell, and gets the cell's time."""
        earlier = user_threads.awaited_at_exit()
        error = self.shell.run(code)
        while error is None and user_threads.awaited_at_exit() - earlier:
            time.sleep(0.02)
        return error

    def _run(self, request: cell_link.Run, buffers: list[Any], run_code: RunCode | None = None) -> None:
        def work() -> BaseException | None:
            self._begin(request)
            try:
                if isinstance(request.work, cell_link.Code):
                    if request.work.profile != "off":
                        self.executor.profiler.begin_whole_cell(request.cell, request.work.profile == "with trace")
                    return (run_code or self.shell.run)(request.work)
                self._result = cell_link.Result(None), []  # for a script that leaves by sys.exit
                self._call(request.work, buffers)
                return None
            finally:
                self.debugging.end_cell()
                self.bars.flush()

        if request.cell < self._cell:
            return
        if is_new := request.cell > self._cell:
            self._cell, self._result = request.cell, None
            if self._late_end:
                self._late_end.cancel()
            self.executor.run(request.cell, request.on_all_ranks, work, lambda: self._is_quiet(request.cell))
            self.relay.is_recorded = False
            if self.relay.cell != request.cell:  # it was cancelled before it arrived
                self.relay.begin_cell(request.cell, request.shows_widgets)
        with self.relay.lock:
            self._done = cell_link.OutputEnd(self.relay.sent) if is_new else self._done
            if is_new and self._is_quiet(request.cell):  # the outcome says so too, and is usually earlier
                self._late_end = self.loop.call_later(_BEFORE_QUIET_END, self.relay.publish, self._done)
                return
            if self._result:
                self.relay.publish(*self._result)
            self.relay.publish(self._done)

    def _is_quiet(self, cell: int) -> bool:
        return self.relay.cell == cell and not self.relay.sent and not self._result

    def _begin(self, request: cell_link.Run) -> None:
        self.executor.output.begin(request.budget)
        self.relay.begin_cell(request.cell, request.shows_widgets)
        self.executor.keyboard.begin_cell(request.cell, request.has_keyboard)
        self.relay.is_recorded = is_users = isinstance(request.work, cell_link.Code | cell_link.Script)
        if is_users:
            self.executor.remains.begin_cell(request.cell)
        if request.following:
            with faults.guard("following of the notebook", "The ranks may have other modules, variables or folders."):
                self.follow_notebook(request.following, request.work)

    def follow_notebook(self, following: messages.Following, work: cell_link.Code | cell_link.AnyCall) -> None:
        notes = self.follower.follow(following)
        if isinstance(
            work, cell_link.Code | cell_link.Unpack | cell_link.Pack
        ):  # a script imports the user's modules afresh
            notes += self.reloader.check(following.now.autoreload)
        os.write(2, messages.printable("".join(f"{note}\n" for note in notes)).encode())

    def _call(self, call: cell_link.AnyCall, buffers: list[Any]) -> None:
        if isinstance(call, cell_link.Debug):
            return self.debugging.post_mortem(self.executor.remains.error)
        if isinstance(call, cell_link.Script):
            return self.scripts.run_script(call, self.follower.cwd)
        value, parts = self.calls.run_call(call, buffers)
        self._result = cell_link.Result(value), parts
