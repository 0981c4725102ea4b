"""Decides which of a rank's displays and widget messages leave it, and keeps them in order with its text."""

import os
import threading
from typing import Any

from hpc_session.engine import patches
from hpc_session.engine.kernel.capture import Capture
from hpc_session.protocol import cells, messages

WIDGET_VIEW = "application/vnd.jupyter.widget-view+json"
_DISPLAYS = ("display_data", "execute_result", "update_display_data", "clear_output")
_LARGEST = messages.MAX_MESSAGE - 1000  # a larger one would close the connection; encryption adds a little
_DISPLAY_COST = 500  # against the text budget, which so bounds the number of messages too


class Relay:
    def __init__(self, kernel: Any, output: Capture) -> None:
        self.cell = self.sent = 0  # and how many messages that cell has sent
        self.lock = threading.RLock()
        self._shows_widgets = False
        self._kernel, self._output = kernel, output
        self._shown: set[str] = set()  # the widgets that the notebook knows
        self._captures: dict[str, bool] = {}  # hidden Output widgets that are capturing, and `muted` before that
        self._pid = os.getpid()
        self._send = kernel.session.send
        patches.replace(kernel.session, "send", self._filter)
        output.publish = self.publish

    def begin_cell(self, cell: int, shows_widgets: bool) -> None:
        with self.lock:
            self.cell, self.sent, self._shows_widgets = cell, 0, shows_widgets

    def publish(self, event: cells.FromRank, buffers: list[Any] | None = None) -> None:
        self._forward(cells.EVENT, messages.encode(event), {}, buffers)

    def _forward(self, kind: str, content: bytes, metadata: dict[str, Any], buffers: list[Any] | None) -> None:
        if os.getpid() != self._pid:  # a data loader worker must not touch the sockets
            return
        if (size := max(memoryview(part).nbytes for part in (content, *(buffers or ())))) > _LARGEST:
            return self.publish(cells.TooLarge(size))
        with self.lock:
            metadata = metadata | {"cell": self.cell}
            self._send(self._kernel.iopub_socket, kind, content, metadata=metadata, buffers=buffers)
            self.sent += 1

    def _filter(self, stream: Any, message: Any, content: Any = None, *args: Any, **kwargs: Any) -> Any:
        if stream is not self._kernel.iopub_socket:
            return self._send(stream, message, content, *args, **kwargs)
        kind, content = (message, content) if isinstance(message, str) else (message["msg_type"], message["content"])
        if self._passes(kind, content):
            self._forward(kind, self._kernel.session.pack(content), kwargs.get("metadata") or {}, kwargs.get("buffers"))
        return None

    def _passes(self, kind: str, content: Any) -> bool:
        if os.getpid() != self._pid:
            return False
        if kind.startswith("comm_"):
            return self._passes_comm(kind, content)
        if kind not in _DISPLAYS or self._output.muted:
            return False
        if kind == "update_display_data":
            return True
        self._output.flush()
        if kind == "clear_output":
            self._output.cleared()
            return True
        view = content["data"].get(WIDGET_VIEW)
        if view and view["model_id"] not in self._shown:
            self.publish(cells.HiddenWidget())
            return False
        return self._output.spend(max(_DISPLAY_COST, len(str(content["data"].get("text/plain", "")))))

    def _passes_comm(self, kind: str, content: Any) -> bool:
        name = content["comm_id"]
        if kind == "comm_open" and self._shows_widgets:
            self._shown.add(name)
        shown = name in self._shown
        state = content.get("data", {}).get("state", {}) if kind == "comm_msg" else {}
        if "msg_id" in state:  # an Output widget starts or stops capturing
            self._output.flush()
            if not shown and state["msg_id"]:
                self._captures.setdefault(name, self._output.muted)
                self._output.muted = True
            elif name in self._captures:
                self._output.muted = self._captures.pop(name)
        if kind == "comm_close":
            self._shown.discard(name)
        return shown
