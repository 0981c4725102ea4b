"""The live monitor in a notebook: one widget and one thread for each session, however often it is shown."""

import secrets
import threading
import time
from typing import Any

from msgspec.structs import replace

from hpc_session import records
from hpc_session.client import registry
from hpc_session.client.link import Ended, Link, NoAnswer
from hpc_session.client.output import frontend
from hpc_session.errors import HpcSessionError
from hpc_session.snapshot import Snapshot
from hpc_session.ui import html, text

PERIOD = 0.7
_monitors: dict[records.Process, "Monitor"] = {}


class Monitor:
    def __init__(self, record: records.Record, snapshot: Snapshot) -> None:
        import ipywidgets

        self.record = record
        self.saved = snapshot  # what a reader of the saved notebook sees
        self.display_id = f"hpc-monitor-{secrets.token_hex(8)}"
        self.body = ipywidgets.HTML(html.render(snapshot))
        self.box = ipywidgets.VBox([ipywidgets.HTML(html.STYLE, layout={"display": "none"}), self.body])
        self.thread = threading.Thread(target=self._follow, name="hpc-monitor", daemon=True)
        self._published = snapshot

    def bundle(self, live: bool = True) -> dict[str, Any]:
        """Readers without widgets, and the saved notebook, get a static table or text."""
        data: dict[str, Any] = {
            "text/plain": text.render(self.saved),
            "text/html": html.STYLE + html.render(self.saved),
        }
        return self.box._repr_mimebundle_() | data if live else data

    def _follow(self) -> None:
        try:
            with Link(self.record) as link:
                while True:
                    time.sleep(PERIOD)
                    try:
                        self._update(link.snapshot(10))
                    except NoAnswer:
                        self._update(registry.snapshot(self.record, 0))
        except HpcSessionError as error:
            ended = error if isinstance(error, Ended) else Ended(self.record.name, str(error))
            self._finish(registry.ended_snapshot(self.record, ended))

    def _update(self, snapshot: Snapshot) -> None:
        self.body.value = html.render(snapshot)
        # The moment worth keeping is the latest in which ranks were at work.
        at_work = snapshot.state == "running" and any(rank.active for rank in snapshot.ranks)
        if at_work or not self.saved.ranks or {snapshot.state, self.saved.state} & {"starting", "broken"}:
            self.keep(snapshot)

    def keep(self, snapshot: Snapshot) -> None:
        self.saved = replace(snapshot, notes=[*snapshot.notes, f"As it was at {time.strftime('%X')}."])

    def refresh_saved(self) -> None:
        """Redrawing a display rebuilds the widget's view, so this happens between cells only."""
        if self.saved is not self._published:
            self._published = self.saved
            frontend.publish(self.bundle(), None, self.display_id, update=True)

    def _finish(self, ended: Snapshot) -> None:
        _monitors.pop(self.record.process, None)
        if self.saved.ranks:
            ended.ranks, ended.unit = self.saved.ranks, self.saved.unit
            ended.notes = [f"An earlier moment: {self.saved.verdict}"]
        self.saved = ended
        self.body.value = html.render(ended)
        frontend.publish(self.bundle(live=False), None, self.display_id, update=True)
        for widget in (*self.box.children, self.box):
            for part in (widget.layout, getattr(widget, "style", None), widget):
                if part:
                    part.close()


def show(record: records.Record) -> None:
    snapshot = registry.snapshot(record)
    if not frontend.kernel() or not records.is_live(record):
        return frontend.say(text.render(snapshot))
    if not (monitor := _monitors.get(record.process)):
        monitor = _monitors[record.process] = Monitor(record, snapshot)
        monitor.thread.start()
    monitor.keep(snapshot)
    frontend.publish(monitor.bundle(), None, monitor.display_id)


def after_cell() -> None:
    for monitor in list(_monitors.values()):
        if records.is_live(monitor.record):
            monitor.refresh_saved()
        else:  # so that the final table is out before a headless run closes the notebook
            monitor.thread.join(2 * PERIOD)
