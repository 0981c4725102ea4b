"""Reads the user's keyboard for the ranks: Jupyter's input box, or the terminal."""

import getpass
import signal
import sys
import threading
import time
from collections.abc import Callable

from hpc_session.client import frontend, sigint
from hpc_session.client.output.cell_output import CellOutput
from hpc_session.client.stdin.prompts import Prompts, Reaction
from hpc_session.protocol import messages, rank_link

_LOOK_EVERY = 1.0


def is_there() -> bool:
    if threading.current_thread() is not threading.main_thread():
        return False
    if kernel := frontend.kernel():
        return bool(kernel.get_parent().get("content", {}).get("allow_stdin"))
    return bool(sys.stdin and sys.stdin.isatty())


class Keyboard:
    """For one cell."""

    def __init__(
        self,
        prompts: Prompts,
        send: Callable[[rank_link.InputReply], None],
        stop: Callable[[], None],
        is_over: Callable[[], bool],
        is_in_collective: Callable[[int], bool],
    ) -> None:
        self.prompts, self._cell = prompts, 0
        self._send, self._stop, self._is_over, self._is_in_collective = send, stop, is_over, is_in_collective
        self._typed: tuple[int, str] | None = None
        self._looked = 0.0
        self._is_stopped = False

    def on_stop(self) -> None:
        """From a signal's handler too. The ranks that wait get an interrupt, and no line."""
        self._is_stopped = True

    def take(self, rank: int, prompt: rank_link.Prompt, output: CellOutput) -> None:
        self._cell = prompt.cell
        if reaction := self.prompts.arrive(rank, prompt, time.monotonic()):
            self._react(reaction, output)

    def serve(self, output: CellOutput) -> bool:
        """Call it once all arrivals are taken. Returns whether to call it again at once, after those that are new.

        A line is acted on only then, so that it also reaches the ranks that have arrived while it was typed.
        """
        if self._is_stopped:
            self._is_stopped, self.prompts.waiting, self.prompts.holder = False, {}, None
        if self._typed:
            (rank, line), self._typed = self._typed, None
            self._react(self.prompts.type(rank, line), output)
        self._pass_on_if_stuck()
        if (turn := self.prompts.turn(time.monotonic())) is None or self._is_stopped or self._is_over():
            return False
        said, prompt = self.prompts.present(turn)
        output.make_way()
        output.screen.write(said, "stdout")
        output.screen.flush()
        if (typed := self._read(prompt, self.prompts.waiting[turn].pause.kind == "password")) is not None:
            self._typed = turn, typed
        elif not self._is_over():
            self._react(Reaction(stops_the_cell=True), output)
        return True

    def _react(self, reaction: Reaction, output: CellOutput) -> None:
        if reaction.says:
            output.make_way()
            output.screen.say(reaction.says)
        if reaction.prompts:
            self._looked = time.monotonic()
            self._send(rank_link.InputReply(self._cell, reaction.prompts, messages.printable(reaction.line)))
        if reaction.stops_the_cell:
            self._stop()

    def _pass_on_if_stuck(self) -> None:
        """The rank with the keyboard may have stepped into a collective, and wait there for one that is paused."""
        holder = self.prompts.holder
        if self.prompts.is_held_up and holder is not None and time.monotonic() - self._looked > _LOOK_EVERY:
            self._looked = time.monotonic()
            if self._is_in_collective(holder):
                self.prompts.holder = None

    def _read(self, prompt: str, is_secret: bool) -> str | None:
        """None after the stop button, or if the cell has ended meanwhile."""
        is_done = threading.Event()

        def break_off() -> None:
            if not is_done.is_set():
                is_done.set()
                raise KeyboardInterrupt

        def watch() -> None:
            while not is_done.wait(0.2):
                if self._is_over():
                    return signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)

        watcher = threading.Thread(target=watch, name="hpc-keyboard", daemon=True)
        with sigint.handled_by(break_off):
            try:
                watcher.start()
                return getpass.getpass(prompt) if is_secret else input(prompt)
            except (KeyboardInterrupt, EOFError):
                return None
            finally:
                is_done.set()
                watcher.join()
