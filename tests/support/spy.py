"""Runs in each test's kernel, and publishes the kinds behind what the user is told. Tests then need no wording."""

import msgspec
from IPython import get_ipython

from hpc_session.client import frontend
from hpc_session.client.cells import cell_run
from hpc_session.client.connection import Connection
from hpc_session.client.output.cell_output import CellOutput
from hpc_session.protocol.client_link import Notice

kernel = get_ipython().kernel


def publish(**content):
    kernel.session.send(kernel.iopub_socket, "hpc_spy", msgspec.to_builtins(content), parent=kernel.get_parent())


def conclude(outcome, *args, conclude=cell_run.conclude, **kwargs):
    if outcome.remarks or outcome.kind:
        publish(remarks=outcome.remarks, cause=outcome.kind, culprits=outcome.culprits)
    conclude(outcome, *args, **kwargs)


def noting(method):
    def note(self, arrival):
        if isinstance(arrival, Notice):
            publish(notices=[arrival.remark])
        method(self, arrival)

    return note


def tell(remarks, tell=frontend.tell):
    publish(remarks=remarks)
    tell(remarks)


def after_cell(result):
    if (error := getattr(result, "error_in_exec", None)) is not None:
        publish(kind=getattr(error, "kind", type(error).__name__))


cell_run.conclude, frontend.tell = conclude, tell
CellOutput.notice, Connection._between_cells = noting(CellOutput.notice), noting(Connection._between_cells)
get_ipython().events.register("post_run_cell", after_cell)
