"""`%hpc_ddp`, `%%ddp` and `%%local`."""

import re
from pathlib import Path
from typing import Any

from IPython.core.magic import no_var_expand
from IPython.display import display

from hpc_session.client import api, frontend
from hpc_session.client.api import own
from hpc_session.client.attachment import Attachment, CellRequest
from hpc_session.client.cells import missing_names
from hpc_session.client.commands import ending, profiling, saving, wait
from hpc_session.errors import HpcSessionError
from hpc_session.protocol.request import flag
from hpc_session.storage import records
from hpc_session.ui import editing, monitor, parser, shared_commands
from hpc_session.ui.parser import Invocation
from hpc_session.util.wording import some
from hpc_session.values import functions


class Magics:
    def __init__(self, shell: Any) -> None:
        self.shell = shell
        self.router = editing.Router(shell)

    def hpc_ddp(self, line: str) -> Any:
        call = parser.parse_magic(line, self.shell.user_ns)
        return getattr(self, f"_{call.name}", _perform)(call)

    def ddp(self, line: str, cell: str) -> None:
        words = parser.split(line, self.shell.user_ns)
        call = parser.parse_options("ddp", parser.CELL, words, "%%ddp")
        segments = list(editing.segments(cell, self.router.first_line, is_auto := self.router.is_auto_cell))
        self.router.note_rank_cell()
        trace = Path(call.options["trace"]).expanduser() if "trace" in call.options else None
        is_profiled = "profile" in call.options or bool(trace)
        if later := [switch for switch in ("background", "before_end") if switch in call.options]:
            if is_profiled:
                raise HpcSessionError(
                    f"A {flag(later[0])} cell can't have --profile. While a cell runs, `%hpc_ddp profile` samples it.",
                    "usage",
                )
            if len(later) > 1:
                raise HpcSessionError("Give --background or --before-end, not both.", "usage")
            if any(editing.is_local(code, is_auto) for _, code in segments):
                raise HpcSessionError(
                    f"A {flag(later[0])} cell can't hold a %hpc_ddp line. Move it to another cell.", "usage"
                )
            attachment, order = self._prepare(call, cell, self.router.first_line)
            (Attachment.submit if later == ["background"] else ending.register)(attachment, order)
            return
        for first_line, code in segments:
            if editing.is_local(code, is_auto):
                self._run_here(re.sub(r"^(%debug)\s*#.*", r"\1", code.strip()))
                continue
            attachment, order = self._prepare(call, code, first_line)
            if is_profiled:
                profiling.run_profiled(attachment, order, trace)
            else:
                attachment.run(order)

    def _run_here(self, line: str) -> None:
        if not line.startswith("%"):  # an assignment, or a shell command
            return exec(self.shell.transform_cell(line), self.shell.user_ns)
        magic, *rest = line.split(maxsplit=1)
        if (value := self.shell.run_line_magic(magic[1:], "".join(rest))) is not None:
            display(value)

    def _prepare(self, call: Invocation, code: str, first_line: int) -> tuple[Attachment, CellRequest]:
        ranks, show, name = call.options.get("ranks"), call.options.get("show"), f"cell {self.router.cell_number}"
        attachment = own.require()[0]
        return attachment, attachment.prepare(code, ranks, show, name, first_line)

    def local(self, line: str, cell: str) -> None:
        """Runs this cell in the notebook itself. It is only needed after `%hpc_ddp auto on`."""
        # The router has removed the first line of any cell that the user ran, so this is a call from code.
        self.shell.run_cell(cell).raise_error()

    def _help(self, _: Invocation) -> None:
        frontend.say(parser.help_text("magic"))

    def _start(self, call: Invocation) -> None:
        if api.start(**call.options) and own.attachment:
            monitor.show(own.attachment.record)

    def _attach(self, call: Invocation) -> None:
        session = api.attach(call.first)
        frontend.say(f"Attached to session {session.name}, with its variables.")
        monitor.show(own.require()[0].record)

    def _monitor(self, call: Invocation) -> None:
        monitor.show(shared_commands.target(call, _own_record(call)))

    def _stop(self, call: Invocation) -> None:
        if not own.attachment and not call.first and "all" not in call.options:
            call.arguments = api.left_behind()
        try:
            shared_commands.perform(call, own.attachment.record if own.attachment else None)
        finally:
            if own.attachment and not own.live():
                own.attachment.close_if_ended()
                own.auto = False

    def _wait(self, call: Invocation) -> None:
        if own.attachment and call.first in (None, own.attachment.record.name):
            return wait.wait_for_own(own.attachment)
        _perform(call)

    def _peek(self, call: Invocation) -> Any:
        return own.require()[1].peek(call.arguments[0], rank=call.options.get("rank", 0))

    def _debug(self, call: Invocation) -> None:
        own.require()[1].debug(rank=call.options.get("rank"))

    def _restart(self, call: Invocation) -> None:
        if call.first and not (own.attachment and call.first == own.attachment.record.name):
            return shared_commands.perform(call)
        attachment = own.require()[0]
        if "keep" in call.options:
            return saving.restart_keeping(
                attachment.record, lambda: attachment.announce(attachment.restart(keeps=True))
            )
        attachment.announce(attachment.restart())

    def _save(self, call: Invocation) -> None:
        shared_commands.perform(call, None if "session" in call.options else _own_record(Invocation(call.name)))

    def _restore(self, call: Invocation) -> None:
        before = own.attachment
        api.restore(call.first, trust="trust" in call.options)
        if own.attachment is not before:
            monitor.show(own.require()[0].record)

    def _auto(self, call: Invocation) -> None:
        if (choice := call.arguments[0].lower()) not in ("on", "off"):
            raise HpcSessionError("Usage: %hpc_ddp auto on|off", "usage")
        if choice == "on":
            own.require()
        own.auto = choice == "on"
        frontend.say("Plain cells run on the ranks; `%%local` ones here." if own.auto else "Plain cells run here.")

    def _push(self, call: Invocation) -> None:
        own.require()[1].push(*_names(call))

    def _pull(self, call: Invocation) -> None:
        names = _names(call)
        values = own.require()[1].pull(*names, rank=call.options.get("rank", 0), gather="gather" in call.options)
        self.shell.user_ns.update(zip(names, values if len(names) > 1 else [values], strict=True))

    def _compare(self, call: Invocation) -> None:
        own.require()[1].compare(*_names(call))

    def _sync(self, call: Invocation) -> None:
        own.require()[1].sync(*_names(call), source=call.options.get("from", 0))

    def _check(self, _: Invocation) -> None:
        own.require()[1].check()

    def _export(self, call: Invocation) -> None:
        if len(call.arguments) > 1:
            return _perform(call)
        if others := call.options.keys() - {"force"}:
            option = flag(min(others))
            raise HpcSessionError(
                f"{option} needs the saved notebook: `%hpc_ddp export NOTEBOOK.ipynb FILE.py ...`.", "usage"
            )
        own.require()[1].export(call.arguments[0], force="force" in call.options)
        if local := self.router.local_cells:
            frontend.say(f"Not carried over: what ran in the notebook itself, in {some(local, 40)}")

    def _run(self, call: Invocation) -> None:
        if "help" in call.options:
            return frontend.say(parser.RUN_HELP)
        script, *arguments = call.arguments
        switches = {name: name in call.options for name in ("module", "interactive", "fresh")}
        own.require()[1].run_script(script, *arguments, **switches)


def _perform(call: Invocation) -> None:
    shared_commands.perform(call, _own_record(call))


def _own_record(call: Invocation) -> records.Record | None:
    """After a kernel's restart it is the session that this notebook had. Its output outlasts it."""
    if own.attachment:
        return own.attachment.record
    if call.first or call.name in ("list", "saves", "doctor", "export"):
        return None
    found = api.of_this_notebook()
    live = [record for record in found if not records.is_over(record)]
    if not (meant := live or (found if call.name in ("logs", "wait") else [])):
        raise api.no_session(call.name)
    return meant[-1]


def _names(call: Invocation) -> list[str]:
    return [name for word in call.arguments for name in word.split(",") if name]


def _tell_kept_news() -> None:
    if own.attachment:
        own.attachment.connection.tell_kept_news()


def _explain_missing_name(result: Any) -> None:
    error = getattr(result, "error_in_exec", None)
    if type(error) is not NameError or not error.name or not (session := own.live()):
        return
    if hint := missing_names.hint_for_notebook(session.record, error.name):
        frontend.say(hint, "stderr")


def load(shell: Any) -> None:
    if "hpc_ddp" in shell.magics_manager.magics["line"]:  # %reload_ext
        return
    magics = Magics(shell)
    Magics.hpc_ddp.__doc__ = "Many GPUs from this notebook.\n\n" + parser.help_text("magic")
    Magics.ddp.__doc__ = (
        f"%%ddp {parser.CELL.usage}\n\nRuns this cell on every rank, or on --ranks. --show chooses whose output "
        "appears.\n--background returns at once. --before-end keeps the cell, and runs it before the session ends."
        "\n--profile shows where its time goes, and --trace also writes a trace for Perfetto."
        "\nRanks begin with torch, dist, DDP, rank, local_rank, world_size and device."
    )
    for function, kind in ((Magics.hpc_ddp, "line"), (Magics.ddp, "cell"), (Magics.local, "cell")):
        no_var_expand(function)
        shell.register_magic_function(getattr(magics, function.__name__), kind, function.__name__)
    shell.events.register("pre_run_cell", lambda _: monitor.before_cell())
    shell.events.register("post_run_cell", lambda _: monitor.after_cell())
    shell.events.register("post_run_cell", lambda _: functions.forget_replaced())
    shell.events.register("post_run_cell", lambda _: _tell_kept_news())
    shell.events.register("post_run_cell", _explain_missing_name)
    editing.install_completion(shell)
    editing.install_debugger(shell, magics.router)
    if not own.attachment and (news := api.news_of_this_notebook()):
        frontend.say(news, "stderr")
