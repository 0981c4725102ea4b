"""Makes rank cells feel local: `auto` routing, completion and inspection."""

import inspect
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any

from hpc_session.client import frontend
from hpc_session.client.own_sessions import own
from hpc_session.errors import HpcSessionError, Interrupted
from hpc_session.protocol.request import flag
from hpc_session.ui import parser

_ALWAYS_LOCAL = re.compile(
    r"([\w, ]+=\s*)?%hpc_ddp(\s|$)|%(re)?load_ext\s+hpc_session\b|%debug[ \t]*(#.*)?$|%pdb\b", re.MULTILINE
)
# All ranks at once would write the same files.
_INSTALL = r"([%!](pip3?|uv|conda|mamba)|!\S*(python\S*|executable\S*) -m pip)\b"
_NEVER_AUTO = re.compile(rf"%%(local|writefile)\b|{_INSTALL}")
# The ranks follow the notebook into a folder, and not the other way round. A variable in its name is theirs.
_LOCAL_IN_AUTO = re.compile(rf"{_INSTALL}|%cd\b(?!.*[${{])")
_OWN_HELP = re.compile(r"\s*\?*%{0,2}(hpc_ddp|ddp|local)\?*\s*")
_CODE = re.compile(r"^[ \t]*(?!%hpc_ddp|%%local|%(re)?load_ext|%autoreload|%env|%cd|%debug)[^\s#]", re.MULTILINE)


def runs_on_ranks(cell: str, is_auto: bool | None = None) -> bool:
    head = cell.lstrip()
    if re.match(r"%%ddp\b", head):
        return True
    return (
        (own.auto is not None if is_auto is None else is_auto)
        and bool(head)
        and not _NEVER_AUTO.match(head)
        and not _OWN_HELP.fullmatch(cell)
    )


def is_local(code: str, is_auto: bool) -> bool:
    """Whether a rank cell's line runs in the notebook. `is_auto`: the cell has no `%%ddp`."""
    return bool(_ALWAYS_LOCAL.match(code) or (is_auto and _LOCAL_IN_AUTO.match(code)))


def segments(cell: str, first_line: int, is_auto: bool) -> Iterator[tuple[int, str]]:
    """Splits a rank cell at the lines that always run locally. Yields each part with its first line's number."""
    pending: list[str] = []
    local = continued = False
    for line in cell.splitlines(keepends=True):
        starts = is_local(line, is_auto) and not "".join(pending).count('"""') % 2
        if pending and not continued and (starts or local):
            yield from _part(pending, first_line, local)
            first_line, pending = first_line + len(pending), []
        local = starts or continued
        continued = local and line.rstrip("\n").endswith("\\")
        pending.append(line)
    yield from _part(pending, first_line, local)


def _part(lines: list[str], first_line: int, local: bool) -> Iterator[tuple[int, str]]:
    if any(line.strip() and not line.lstrip().startswith("#") for line in lines):
        yield first_line, "".join(lines).replace("\\\n", " ") if local else "".join(lines)


class Router:
    """Turns a plain cell into a `%%ddp` cell while `auto` is on."""

    def __init__(self, shell: Any) -> None:
        self.shell = shell
        self.first_line = 2  # of the code in the running cell, as the editor counts
        self.cell_number, self.is_auto_cell = 0, False
        self.error_before_ranks = id(None)  # the notebook's last one, when the latest rank cell began
        self.local_cells: list[str] = []  # those with code of the user's, for `export` to name
        self._depth, self._is_wrapped, self._cell = 0, False, ""
        shell.input_transformers_cleanup.insert(0, self._route)
        shell.events.register("pre_run_cell", self._enter)
        shell.events.register("post_run_cell", self._leave)

    def _enter(self, info: Any) -> None:
        self._depth, self._cell = self._depth + 1, info.raw_cell.replace("\\\n", " ")
        is_users = self._depth == 1 and not self._is_the_editors()
        if is_users and not runs_on_ranks(info.raw_cell) and _CODE.search(info.raw_cell):
            self.local_cells.append(f"cell {self.cell_number}")
        head = re.match(r"\s*(%%(?!ddp).*\n\s*)*%%ddp\b.*\n", info.raw_cell)
        if self._depth == 1 or not self._is_wrapped:  # %%capture runs the rest of its cell as another
            self.first_line, self._is_wrapped = 1 + (head[0].count("\n") if head else 0), bool(head and head[1])
        self.is_auto_cell = not head and runs_on_ranks(info.raw_cell)

    def target(self, line: str) -> str:
        """What the running cell assigns this `%hpc_ddp` line to, if it always does. IPython doesn't say."""
        found = re.findall(rf"(?m)^[ \t]*(?:([^#\n]+?)\s*=\s*)?%hpc_ddp\s+{re.escape(line.strip())}\s*$", self._cell)
        return "" if not found or not all(found) else found[0] if len(set(found)) == 1 else "several names"

    def note_rank_cell(self) -> None:
        self.error_before_ranks = id(getattr(sys, "last_value", None))

    def _leave(self, _: Any) -> None:
        self._depth = max(0, self._depth - 1)

    def _route(self, lines: list[str]) -> list[str]:
        if self._depth:  # a local cell's %time or %%capture transforms its code again
            return lines
        cell = "".join(lines)
        self.cell_number = self.shell.execution_count  # now, since some versions count on before the cell runs
        if head := re.match(r"\s*%%local\b.*\n?", cell):
            rest = cell[head.end() :]
            padding = "" if rest.lstrip().startswith("%%") else "#\n" * head[0].count("\n")
            return (padding + rest).splitlines(keepends=True)
        if not runs_on_ranks(cell) or cell.lstrip().startswith("%%ddp") or self._is_the_editors():
            return lines
        return [f"get_ipython().run_cell_magic('ddp', '', {cell!r})\n"]

    def _is_the_editors(self) -> bool:
        """Front ends run code of their own, as for a variable inspector. They keep it out of the history."""
        kernel = getattr(self.shell, "kernel", None)
        request = kernel.get_parent().get("content", {}) if kernel else {}
        return bool(request.get("silent") or not request.get("store_history", True))


def install_completion(shell: Any) -> None:
    if kernel := getattr(shell, "kernel", None):
        kernel.do_complete = _preferring(_complete, kernel.do_complete)
        kernel.do_inspect = _preferring(_inspect, kernel.do_inspect)
    else:
        shell.set_hook("complete_command", lambda _, event: _own_matches(event.text_until_cursor), str_key="%hpc_ddp")


def install_debugger(shell: Any, router: Router) -> None:
    """`%debug` and `%pdb` open the ranks' frames where the last error was theirs."""
    local = shell.debugger

    def is_theirs() -> bool:
        error, session = getattr(sys, "last_value", None), own.live(own.latest)
        if not session or isinstance(error, HpcSessionError | Interrupted):
            return bool(session)
        # A background cell's failure raises nothing here.
        return id(error) == router.error_before_ranks and session.snapshot().last_cell in ("error", "interrupted")

    def debugger(force: bool = False) -> None:
        if not is_theirs():
            local(force)
        elif force or shell.call_pdb:
            try:
                own.require(own.latest).session.debug()
            except (HpcSessionError, Interrupted) as error:  # under %pdb, IPython is still showing the earlier one
                frontend.say(str(error), "stderr")

    shell.debugger = debugger


def _preferring(ours: Callable[..., dict[str, Any] | None], theirs: Callable[..., Any]) -> Callable[..., Any]:
    async def answer(*args: Any, **kwargs: Any) -> Any:
        reply = ours(*args, **kwargs) or theirs(*args, **kwargs)
        return await reply if inspect.isawaitable(reply) else reply

    return answer


def _own_matches(line: str) -> list[str]:
    *words, typed = re.split(r"\s+", line.lstrip())
    if words[:1] == ["%%ddp"]:
        choices = [flag(key) for key in parser.CELL.options]
    else:
        choices = parser.completions(words[1:]) if words[:1] == ["%hpc_ddp"] else []
    return [choice for choice in choices if choice.startswith(typed)]


def _ask_rank_0(kind: str, code: str, cursor: int, **more: Any) -> dict[str, Any] | None:
    head, line = re.match(r"\s*%%ddp\b(?:.*--on[ =]+(\S+))?", code), code[:cursor].rpartition("\n")[2]
    session = own.live(own.slot_of(head[1] if head else own.auto or None))
    if not session or not runs_on_ranks(code) or line.startswith(("%hpc_ddp", "%%")):
        return None
    blanked = re.sub(r"\A\s*%%ddp.*", lambda head: re.sub(r".", "#", head[0]), code)  # keeps every position
    return session.consult(kind, {"code": blanked, "cursor_pos": cursor, **more})


def _complete(code: str, cursor_pos: int | None) -> dict[str, Any] | None:
    cursor = len(code) if cursor_pos is None else cursor_pos
    line = code[:cursor].rpartition("\n")[2]
    if (matches := _own_matches(line)) and not re.match(r"%hpc_ddp pu(sh|ll) ([^-]*)$", line):
        start = cursor - len(re.split(r"\s", line)[-1])
        return {"status": "ok", "matches": matches, "cursor_start": start, "cursor_end": cursor, "metadata": {}}
    return _ask_rank_0("complete_request", code, cursor)


def _inspect(code: str, cursor_pos: int, detail_level: int = 0, *_: Any, **__: Any) -> dict[str, Any] | None:
    return _ask_rank_0("inspect_request", code, cursor_pos, detail_level=detail_level)
