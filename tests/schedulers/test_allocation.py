"""An allocation needs neither a shell nor a folder: a whole session runs on one that has only its four methods."""

import subprocess
import sys

from harness import until

from hpc_session.protocol.request import Request
from hpc_session.schedulers import node_script
from hpc_session.schedulers.choice import open_allocation
from hpc_session.schedulers.plan import Plan
from hpc_session.schedulers.status import JobEnd

COORDINATOR = """
import os, subprocess, sys, threading, time
from hpc_session.coordinator.server import Server
from hpc_session.protocol import messages
from hpc_session.protocol.request import Request
from hpc_session.schedulers.allocation import Allocation
from hpc_session.schedulers.plan import Plan
from hpc_session.schedulers.status import JobStatus, NodeLog
from hpc_session.storage import records

class InMemory(Allocation):
    def start(self, ticket):
        argv, self.lines = [sys.executable, '-m', sys.argv[1]], []
        self.agent = subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        self.agent.stdin.write(ticket); self.agent.stdin.close()
        self.reader = threading.Thread(target=lambda: self.lines.extend(self.agent.stdout)); self.reader.start()

    def status(self, thorough=False):
        return JobStatus('running' if self.reader.is_alive() else 'ended')

    def logs(self):
        status = None if self.reader.is_alive() else self.agent.wait()
        return [NodeLog('pod-0', 'the log of pod-0', b''.join(self.lines).decode(), status)]

    def cancel(self):
        self.agent.wait()
        return ''

request = Request(cpu_ranks=1)
records.create('pods')
record = records.Record(
    name='pods', created=time.time(), request=request, scheduler='local', process=records.Process.of(os.getpid()),
    protocol=messages.VERSION.decode(),
)
server = Server(record, Plan(request=request, scheduler='local', cwd=os.getcwd(), here=True), InMemory())
server.run(server.listen())
os._exit(0)
"""


def coordinator(place, module):
    return subprocess.Popen([sys.executable, "-c", COORDINATOR, module], cwd=place.folder, env=place.env)


def test_a_session_runs_and_is_stopped(place):
    with coordinator(place, "hpc_session.node") as process:
        try:
            until(lambda: place.home.exists() and place.records())
            nb = place.kernel()
            nb.ok("%hpc_ddp attach pods")
            nb.assert_sums()
            nb.ok("%hpc_ddp stop")
        finally:
            process.kill()
    assert place.end_kind() == "stopped"


def test_an_agent_that_fails_is_explained_by_its_log(place):
    with coordinator(place, "not_in_the_image") as process:
        assert process.wait(120) == 0
    (record,) = place.records()
    assert record["end_kind"] == "agent_exited"
    assert all(word in record["ended"] for word in ("the log of pod-0", "not_in_the_image"))


def test_an_agent_beside_a_notebook_in_its_own_job_still_hears_the_scheduler(tmp_path, monkeypatch):
    (tmp_path / "squeue").write_text("#!/bin/sh\necho 'PREEMPTED|x|0:00|g1|None'")
    (tmp_path / "squeue").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    plan = Plan(request=Request(), scheduler="slurm", cwd="/", job_id="7")
    node_script.run_here(plan)
    allocation = open_allocation(plan, tmp_path)
    assert (allocation.has_job, allocation.status().cause, allocation.cancel()) == (True, JobEnd.PREEMPTED, "")
