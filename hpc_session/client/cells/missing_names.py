"""The notebook and the ranks have separate variables. A NameError says so where the other side has the name."""

import contextlib
from types import ModuleType

from hpc_session.client import frontend, link
from hpc_session.errors import HpcSessionError
from hpc_session.protocol import client_link, rank_link
from hpc_session.storage import records
from hpc_session.values import functions


def hints_for_ranks(missing: list[str]) -> list[str]:
    here, hints = functions.namespace(), []
    shell = frontend.shell()
    for name in missing:
        if name in here and name not in (shell.user_ns_hidden if shell else ()):
            is_module = type(here[name]) is ModuleType
            remedy = "Import it in a rank cell too." if is_module else f"`%hpc_ddp push {name}` copies it to them."
            hints.append(f"{name} exists in the notebook, but the ranks have their own variables. {remedy}")
    return hints


def hint_for_notebook(record: records.Record, name: str) -> str:
    with contextlib.suppress(HpcSessionError):  # the user's own error is what matters
        answers = link.ask(
            record, client_link.Ask(rank_link.HasVariable(name), seconds=1), client_link.Answers, timeout=3
        ).values
        if owners := sorted(rank for rank, has_it in answers.items() if has_it):
            pull = f"%hpc_ddp pull {name}" + (f" --rank {owners[0]}" if owners[0] else "")
            return (
                f"{name} exists on the ranks, but the notebook has its own variables. Begin the cell with `%%ddp` to "
                f"run it there, or copy the value here with `{pull}`."
            )
    return ""
