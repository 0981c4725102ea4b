"""Shows the progress bars of tqdm and rich as displays that are updated, where they would use widgets.

A widget lives only as long as its kernel. A display is saved with the notebook, and kept for `wait` and the panel.
"""

import secrets
import threading
import time
from html import escape, unescape
from typing import Any

from hpc_session.engine import patches
from hpc_session.engine.framework_adapters import Adapter
from hpc_session.engine.output.publisher import Publisher
from hpc_session.protocol import cell_link

_EVERY = 0.1
_COLOURS = {"success": "#23a05a", "danger": "#e5484d"}
_NOTHING = {"text/plain": ""}


class Bars:
    def __init__(self, shell: Any, relay: Publisher, world_size: int) -> None:
        self._every = _EVERY * max(1, world_size / 16)  # all ranks send theirs, and the notebook shows the slowest
        self._publisher, self._relay = shell.display_pub, relay
        self._lock = threading.RLock()
        self._pending: dict[str, dict[str, Any]] = {}
        self._drawn = 0.0

    def adapters(self) -> dict[str, Adapter]:
        return {"tqdm.notebook": self._adapt_tqdm, "rich.live": self._adapt_rich}

    def show(self, data: dict[str, Any], kind: str) -> str:
        """Returns the display's id."""
        name = f"hpc-bar-{secrets.token_hex(8)}"
        self._publisher.publish(data, {cell_link.BAR: kind}, transient={"display_id": name})
        return name

    def redraw(self, name: str, data: dict[str, Any]) -> None:
        if not name or not self._relay.is_own_process():
            return
        with self._lock:
            is_due, self._pending[name] = bool(self._pending), data
            if (wait := self._drawn + self._every - time.monotonic()) <= 0:
                self.flush()
            elif not is_due:
                timer = threading.Timer(wait, self.flush)
                timer.name, timer.daemon = "hpc-bar", True
                timer.start()

    def flush(self) -> None:
        with self._lock:
            pending, self._pending, self._drawn = self._pending, {}, time.monotonic()
            for name, data in pending.items():
                self._relay.update_display(name, data)

    def _adapt_tqdm(self, module: Any) -> None:
        def show(box: Any) -> None:
            box.hpc_display = self.show(_of_tqdm(box), "tqdm")
            self._relay.forget_widgets(part.model_id for part in (box, *box.children))

        def redraw(original: Any, bar: Any, *args: Any, **kwargs: Any) -> None:
            original(bar, *args, **kwargs)
            self.redraw(getattr(bar.container, "hpc_display", ""), _of_tqdm(bar.container))

        module.TqdmHBox._ipython_display_ = show
        patches.wrap(module.tqdm_notebook, "display", redraw)

    def _adapt_rich(self, module: Any) -> None:
        def refresh(original: Any, live: Any) -> None:
            live.ipy_widget = live.ipy_widget or _RichFrame(self, self._publisher)
            original(live)

        patches.wrap(module.Live, "refresh", refresh)


def _of_tqdm(box: Any) -> dict[str, Any]:
    if box.comm is None:  # it has been closed
        return _NOTHING
    left, bar, right = box.children
    colour = escape(bar.style.bar_color or _COLOURS.get(bar.bar_style, "#2196f3"))
    value = "" if bar.bar_style == "info" else f' value="{bar.value:g}" max="{bar.max:g}"'  # info: there is no total
    style = f"width:min(300px,30%);height:18px;vertical-align:middle;accent-color:{colour}"
    return {
        "text/html": f'<div>{left.value} <progress{value} style="{style}"></progress> {right.value}</div>',
        "text/plain": unescape(f"{left.value} {right.value}").replace("\u2007", " ").strip(),
    }


class _RichFrame:
    """Takes the place of the Output widget that rich draws each frame into."""

    def __init__(self, bars: Bars, publisher: Any) -> None:
        self._bars, self._publisher = bars, publisher
        self._name: str | None = None
        self._frames: list[dict[str, Any]] = []

    def __enter__(self) -> None:
        self._publisher.register_hook(self._take)  # for this thread only

    def _take(self, message: dict[str, Any]) -> None:
        self._frames.append(message["content"].get("data", _NOTHING))

    def __exit__(self, *_: object) -> None:
        self._publisher.unregister_hook(self._take)
        frames, self._frames = self._frames, []
        if frames and self._name is None:
            self._name = self._bars.show(frames[-1], "rich")
        elif frames:
            self._bars.redraw(self._name or "", frames[-1])

    def clear_output(self, wait: bool = False) -> None:
        pass

    def close(self) -> None:
        self._bars.redraw(self._name or "", _NOTHING)
