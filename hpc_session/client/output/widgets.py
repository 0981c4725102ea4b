"""Connects the ranks' widgets to the notebook's front end, in both directions."""

from collections.abc import Callable
from typing import Any

from hpc_session.client import frontend
from hpc_session.client.engines import Event
from hpc_session.protocol import cell_link, messages
from hpc_session.util.units import format_bytes

ToRank = Callable[[int, str, dict[str, Any], list[Any]], None]


def too_large(size: int) -> str:
    limit = format_bytes(messages.MAX_MESSAGE)
    return (
        f"A display of {format_bytes(size)} was dropped, since the limit is {limit}. Show less, or save it to a file."
    )


class Widgets:
    def __init__(self, to_rank: ToRank) -> None:
        self.comms: dict[str, Any] = {}
        self._to_rank = to_rank
        self._parent: dict[str, Any] = {}  # the front end's message that the ranks are now answering
        self._captors: list[str] = []  # the Output widgets that are capturing between cells, innermost last
        self._outputs: dict[str, list[dict[str, Any]]] = {}  # what each Output widget shows

    def begin_cell(self, parent: dict[str, Any]) -> None:
        self._parent, self._captors = parent, []

    @staticmethod
    def switches_capture(event: Event) -> bool:
        """Whether an Output widget starts or stops capturing, so that earlier output must be shown first."""
        return event.kind == "comm_msg" and "msg_id" in event.content["data"].get("state", {})

    def take(self, event: Event) -> None:
        if not frontend.kernel():
            return
        from comm import create_comm

        name, data = event.content["comm_id"], event.content.get("data", {})
        if event.kind == "comm_open":
            target, metadata = event.content["target_name"], {"version": event.metadata.get("version")}
            comm = create_comm(target_name=target, data=data, metadata=metadata, buffers=event.buffers, comm_id=name)
            comm.on_msg(lambda message: self._from_frontend(event.rank, event.metadata[cell_link.ALIAS], message))
            self.comms[name] = comm
        elif event.kind == "comm_close" and name in self.comms:
            self.comms.pop(name).close()
            self._outputs.pop(name, None)
        elif name in self.comms:
            if self.switches_capture(event):
                data["state"]["msg_id"] = data["state"]["msg_id"] and self._parent.get("header", {}).get("msg_id", "")
            self._note_outputs(name, data)
            self._publish("comm_msg", {"comm_id": name, "data": data}, event.buffers)

    def _note_outputs(self, name: str, data: dict[str, Any]) -> None:
        if isinstance(outputs := data.get("state", {}).get("outputs"), list):
            self._outputs[name] = outputs

    def take_between_cells(self, event: Event) -> None:
        """Output from a callback appears only where an Output widget captures it. The logs have the rest."""
        content = event.content
        if self.switches_capture(event):
            starts = content["data"]["state"]["msg_id"]
            self._captors = [*self._captors, content["comm_id"]] if starts else self._captors[:-1]
            if not starts and content["comm_id"] in self._outputs:
                self._show(content["comm_id"])
        elif event.kind.startswith("comm_"):
            self.take(event)
        elif event.kind == "update_display_data":
            self._publish(event.kind, content)
        elif isinstance(event.own, cell_link.TooLarge):
            frontend.say(too_large(event.own.size), "stderr")
        elif self._captors:
            self._capture(self._captors[-1], event)

    def _capture(self, name: str, event: Event) -> None:
        """A front end captures only until the kernel is idle, and that is before the rank has answered."""
        outputs, kind, content = self._outputs.setdefault(name, []), event.kind, event.content
        if kind == "clear_output":
            outputs.clear()
            if content["wait"]:
                return
        elif kind in ("display_data", "execute_result"):
            outputs.append({"output_type": "display_data", "data": content["data"], "metadata": content["metadata"]})
        elif isinstance(event.own, cell_link.Text) and event.own.lines:
            text = "".join(f"{line}\n" for line in event.own.lines)
            outputs.append({"output_type": "stream", "name": event.own.stream, "text": text})
        else:
            return
        self._show(name)

    def _show(self, name: str) -> None:
        data = {"method": "update", "state": {"outputs": self._outputs[name]}, "buffer_paths": []}
        self._publish("comm_msg", {"comm_id": name, "data": data})

    def _publish(self, kind: str, content: dict[str, Any], buffers: list[bytes] | None = None) -> None:
        if kernel := frontend.kernel():
            kernel.session.send(kernel.iopub_socket, kind, content, parent=self._parent, buffers=buffers)

    def _from_frontend(self, rank: int, alias: str, message: dict[str, Any]) -> None:
        self._parent = message
        self._note_outputs(message["content"]["comm_id"], message["content"]["data"])
        self._to_rank(rank, alias, message["content"], message.get("buffers") or [])
