"""`map`: gives the next item to the next free rank, and collects the results.

All of it is one supervised cell. ipyparallel's task scheduler would make each item a request that no coordinator
knows of, and it notices a death only by the heartbeats that a session does without.
"""

import functools
import itertools
import os
import tempfile
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from hpc_session.client import frontend
from hpc_session.client.attachment import Attachment, CellRequest, Ranks
from hpc_session.client.cells.cell_run import CellRun
from hpc_session.client.commands import transfer
from hpc_session.client.engines import Event
from hpc_session.client.link import Ended
from hpc_session.client.output.cell_output import CellOutput
from hpc_session.client.output.map_bar import MapBar
from hpc_session.errors import CellError, ErrorKind, HpcSessionError, Interrupted, ItemError
from hpc_session.protocol import cell_link, client_link, map_link, messages
from hpc_session.storage import records
from hpc_session.util.units import format_bytes
from hpc_session.values import functions, parcels, sequences, serialization
from hpc_session.values.parcels import Dialogue, Turn
from hpc_session.views import map_text

MAX_ITEMS = 1_000_000
KEPT = "The session's `results`, as in `hpc_session.current().results`, has those that had finished."
_OVER_THE_LIMIT = (
    f"The results together are over the limit of {format_bytes(serialization.LIMIT)}. Have the function save them to "
    "files, and return their names."
)


class Dealer:
    """Knows which rank has which item, and what has become of each."""

    def __init__(self, items: list[Any], function: serialization.Serialized | None, folder: Path) -> None:
        self.items, self._function, self._folder = items, function, folder
        self._function_file = parcels.store(function, folder, "function") if function else ""
        self.results: dict[int, Any] = {}  # by the item's index, with errors
        self.errors: list[ItemError] = []
        self.held: dict[int, int] = {}  # by rank
        self.is_full = False
        self.is_stopped: Callable[[], bool] = bool
        self._waiting, self._size = deque(range(len(items))), 0
        self._dialogues: dict[int, Dialogue[None]] = {}

    def answer(self, rank: int, turn: Turn) -> Turn:
        if rank in self._dialogues:
            return self._dialogues[rank].send(turn)
        assert isinstance(turn[0], map_link.Ready)
        self._dialogues[rank] = self._dialogue(rank, self._folder if turn[0].sees_folder else None)
        return next(self._dialogues[rank])

    def fail(self, index: int, kind: ErrorKind, text: str, rank: int | None = None, traceback: str = "") -> None:
        self.results[index] = error = ItemError(text, kind, index, self.items[index], rank, traceback)
        self.errors.append(error)

    def _dialogue(self, rank: int, folder: Path | None) -> Dialogue[None]:
        if self._function:
            yield from parcels.send(self._function, self._function_file if folder else "")
        while self._waiting and not (self.is_full or self.is_stopped()):
            index = self._waiting.popleft()
            try:
                packed = serialization.pack({"the item": self.items[index]})
            except HpcSessionError as error:
                self.fail(index, error.kind, str(error))
                continue
            self.held[rank], file = index, parcels.store(packed, folder, f"item-{index}")
            move, buffers = yield from parcels.send(packed, file, index)
            del packed
            self._remove(file)
            if isinstance(move, map_link.Parcel):
                yield from self._take(index, rank, move, buffers)
            elif isinstance(move, map_link.ItemFailure):
                self.fail(index, move.kind, move.summary, rank, move.traceback)
            del self.held[rank], buffers
            if isinstance(move, map_link.ItemFailure) and move.is_last:
                break
        yield map_link.NoMoreItems(), []

    def _take(self, index: int, rank: int, parcel: map_link.Parcel, buffers: Any) -> Dialogue[None]:
        try:
            if self._size + serialization.total(parcel.sizes) > serialization.LIMIT:
                self.is_full = True
                raise HpcSessionError(_OVER_THE_LIMIT, "limit")
            self._size += serialization.total(parcel.sizes)
            data = yield from parcels.receive(parcel, buffers, self._folder)
            values, needs = serialization.unpack(data, parcel.sizes)
            functions.supply(needs, {})
            self.results[index] = values["its result"]
        except HpcSessionError as error:
            self.fail(index, error.kind, str(error), rank)
        self._remove(parcel.file)

    def _remove(self, file: str) -> None:
        if file:
            (self._folder / file).unlink(missing_ok=True)

    def close(self, dead: Iterable[int], why: str) -> list[Any]:
        """`why` the other items are unfinished. Returns the results, in the items' order."""
        for rank in self.held.keys() & dead:
            self.fail(self.held[rank], "died", "Its rank died.", rank)
        for index in range(len(self.items)):
            if index not in self.results:
                self.fail(index, "unfinished", why)
        return [self.results[index] for index in range(len(self.items))]


def _listed(items: Any) -> list[Any]:
    kind = type(items).__name__
    if sequences.is_table(items) or isinstance(items, str | bytes | Mapping):  # each would give a surprise
        raise HpcSessionError(
            f"map takes a list of items, and got a {kind}. Make a list of its rows or parts.", "usage"
        )
    try:
        iterator = iter(items)
    except TypeError:
        raise HpcSessionError(f"map takes a list of items, and got a single {kind}.", "usage") from None
    if len(listed := list(itertools.islice(iterator, MAX_ITEMS + 1))) > MAX_ITEMS:
        raise HpcSessionError(f"There are over {MAX_ITEMS:,} items. Make each item a batch of them.", "limit")
    return listed


def _find(given: Any) -> tuple[str, Any]:
    """Its name, if that was given, and the function, unless only the ranks can have it."""
    name, function = (given, None) if isinstance(given, str) else ("", given)
    if name and not functions.is_own(root := name.partition(".")[0]):
        return name, None
    try:
        function = functools.reduce(getattr, name.split(".")[1:], functions.namespace()[root]) if name else function
    except AttributeError as error:
        raise HpcSessionError(f"There is no function {name}: {error}.", "no_variable") from None
    if not callable(function):
        kind = type(function).__name__
        raise HpcSessionError(f"map takes a function and then the items, but the first is a {kind}.", "usage")
    return name, function


def run(session: Attachment, given: Any, items: Any, ranks: Ranks, show: Ranks, results: list[Any]) -> None:
    """`results` is filled however the map ends."""
    (name, function), listed = _find(given), _listed(items)
    packed = None if function is None else serialization.pack({"the function": function})
    label = messages.printable(name or str(getattr(function, "__name__", "a function")))
    targets, shown = session.select(ranks), session.select(show, "--show")
    if not listed:
        return
    parent = None if transfer.is_local(session) else records.folder(session.record.name)
    with tempfile.TemporaryDirectory(".map", dir=parent, ignore_cleanup_errors=True) as folder:
        dealer, bar = Dealer(listed, packed, Path(folder)), MapBar(label, len(listed))
        work = cell_link.Map(name, function is not None, os.fsencode(folder))
        order = CellRequest(work, targets, shown, client_link.UserAction("map", label), world=1)
        runs: list[CellRun] = []

        def connect(run: CellRun, output: CellOutput) -> None:
            def take_turn(event: Event) -> None:
                assert isinstance(event.own, map_link.MapTurn)
                move, buffers = dealer.answer(event.rank, (event.own.move, event.buffers))
                session.connection.send_turn(event.rank, map_link.MapTurn(event.own.cell, move), buffers)
                bar.update(len(dealer.results), len(dealer.errors))

            runs.append(run)
            run.on_map_turn, dealer.is_stopped, output.bars.are_hidden = take_turn, lambda: bool(run.interrupts), True

        order.before_sending, ending = connect, None
        try:
            session.run(order)
        except (CellError, Ended, Interrupted) as error:
            ending = error
        finally:
            outcome = runs[-1].outcome if runs else None
            dead = set(outcome.culprits) - set(outcome.finished) if outcome else set()
            bar.finish(len(dealer.results), len(dealer.errors))
            results[:] = dealer.close(dead, "The map ended before this item was finished.")
    _conclude(dealer, ending)


def _conclude(dealer: Dealer, ending: BaseException | None) -> None:
    """Raises for the stop button, and where there is no result to keep."""
    errors, total = sorted(dealer.errors, key=lambda error: error.index), len(dealer.items)
    if isinstance(ending, Interrupted):
        frontend.say(map_text.report(errors, total), "stderr")
        raise Interrupted(f"{ending}\n{KEPT}") from None
    if len(errors) == total and ending and all(error.kind == "unfinished" for error in errors):
        raise ending
    text = "\n".join(filter(None, [map_text.report(errors, total), str(ending or "")]))
    if len(errors) == total:
        first = next((error for error in errors if error.kind != "unfinished"), errors[0])
        raise CellError(text, {error.rank for error in errors if error.rank is not None}, first.kind)
    if text:
        frontend.say(text, "stderr")
