"""`%hpc_ddp`, `%%ddp` and `%%local`."""

import os
import shlex
import tokenize
from pathlib import Path
from typing import Any

from IPython.core.magic import no_var_expand

from hpc_session.client import api
from hpc_session.client.api import own
from hpc_session.client.attachment import MAX_CODE
from hpc_session.client.check import check
from hpc_session.client.export import export
from hpc_session.client.output import frontend
from hpc_session.errors import HpcSessionError
from hpc_session.protocol import cells, messages
from hpc_session.ui import commands, editing, monitor, parser
from hpc_session.ui.parser import Call
from hpc_session.values import functions


class Magics:
    def __init__(self, shell: Any) -> None:
        self.shell = shell
        self.router = editing.Router(shell)

    def hpc_ddp(self, line: str) -> None:
        call = parser.parse(parser.split(line, self.shell.user_ns), "magic")
        if handler := getattr(self, f"_{call.name}", None):
            handler(call)
        else:
            frontend.say(commands.perform(call, own.attachment.record if own.attachment else None))

    def ddp(self, line: str, cell: str) -> None:
        words = parser.split(line, self.shell.user_ns)
        options = parser.parse_options(Call("ddp"), parser.CELL, words, "%%ddp").options
        for first_line, code in editing.segments(cell, self.router.first_line):
            if editing.ALWAYS_LOCAL.match(code):
                magic, *rest = code.strip().split(maxsplit=1)
                self.shell.run_line_magic(magic[1:], "".join(rest))
            else:
                name = f"cell {self.router.cell_number}"
                own.require()[0].run_code(code, options.get("ranks"), options.get("show"), name, first_line)

    def local(self, line: str, cell: str) -> None:
        """Runs this cell in the notebook itself. It is only needed after `%hpc_ddp auto on`."""
        # The router has removed the first line of any cell that the user ran, so this is a call from code.
        self.shell.run_cell(cell).raise_error()

    def _help(self, _: Call) -> None:
        frontend.say(parser.help_text("magic"))

    def _start(self, call: Call) -> None:
        if api.start(**call.options) and own.attachment:
            monitor.show(own.attachment.record)

    def _attach(self, call: Call) -> None:
        session = api.attach(call.first)
        frontend.say(f"Attached to session {session.name}, with its variables.")
        monitor.show(own.require()[0].record)

    def _monitor(self, call: Call) -> None:
        monitor.show(commands.target(call, own.attachment.record if own.attachment else None))

    def _stop(self, call: Call) -> None:
        if not own.attachment and not call.first and not call.options:
            call.arguments = api.left_behind()
        frontend.say(commands.perform(call, own.attachment.record if own.attachment else None))
        if own.attachment and not own.live():
            own.attachment.close()
            own.auto = False

    def _restart(self, call: Call) -> None:
        if call.first and not (own.attachment and call.first == own.attachment.record.name):
            return frontend.say(commands.perform(call))
        attachment = own.require()[0]
        attachment.announce(attachment.restart())

    def _auto(self, call: Call) -> None:
        if (choice := call.arguments[0].lower()) not in ("on", "off"):
            raise HpcSessionError("Usage: %hpc_ddp auto on|off")
        if choice == "on":
            own.require()
        own.auto = choice == "on"
        frontend.say("Plain cells run on the ranks; `%%local` ones here." if own.auto else "Plain cells run here.")

    def _push(self, call: Call) -> None:
        own.require()[1].push(*_names(call))

    def _pull(self, call: Call) -> None:
        names = _names(call)
        values = own.require()[1].pull(*names, rank=call.options.get("rank", 0))
        self.shell.user_ns.update(zip(names, values if len(names) > 1 else [values], strict=True))

    def _compare(self, call: Call) -> None:
        own.require()[1].compare(*_names(call))

    def _sync(self, call: Call) -> None:
        own.require()[1].sync(*_names(call), source=call.options.get("from", 0))

    def _check(self, _: Call) -> None:
        check(own.require()[0])

    def _export(self, call: Call) -> None:
        frontend.say(export(own.require()[0], Path(call.arguments[0]).expanduser()))

    def _run(self, call: Call) -> None:
        attachment, path = own.require()[0], Path(call.arguments[0]).expanduser().absolute()
        try:
            with tokenize.open(path) as file:
                source = file.read(MAX_CODE + 1)
        except (OSError, SyntaxError, UnicodeError) as error:
            raise HpcSessionError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.") from None
        if len(source) > MAX_CODE:
            raise HpcSessionError(f"{path} is over 8 MB. Is it the right file?")
        script = cells.Script(source, [*map(os.fsencode, (str(path), *call.arguments[1:]))])
        attachment.call(script, deed=messages.Deed("script", messages.printable(shlex.join(call.arguments))))


def _names(call: Call) -> list[str]:
    return [name for word in call.arguments for name in word.split(",") if name]


def _tell_kept_news() -> None:
    if own.attachment:
        own.attachment.connection.tell_kept_news()


def load(shell: Any) -> None:
    if "hpc_ddp" in shell.magics_manager.magics["line"]:  # %reload_ext
        return
    magics = Magics(shell)
    Magics.hpc_ddp.__doc__ = "Many GPUs from this notebook.\n\n" + parser.help_text("magic")
    Magics.ddp.__doc__ = (
        f"%%ddp {parser.CELL.usage}\n\nRuns this cell on every rank, or on --ranks. --show chooses whose output "
        "appears.\nRanks begin with torch, dist, DDP, rank, local_rank, world_size and device."
    )
    for function, kind in ((Magics.hpc_ddp, "line"), (Magics.ddp, "cell"), (Magics.local, "cell")):
        no_var_expand(function)
        shell.register_magic_function(getattr(magics, function.__name__), kind, function.__name__)
    shell.events.register("post_run_cell", lambda _: monitor.after_cell())
    shell.events.register("post_run_cell", lambda _: functions.forget_replaced())
    shell.events.register("post_run_cell", lambda _: _tell_kept_news())
    editing.install_completion(shell)
