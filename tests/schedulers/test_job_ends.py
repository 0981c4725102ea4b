"""How jobs wait, fail and end: the schedulers' replies go through the real allocation into the coordinator's core."""

import json
from collections import defaultdict
from types import SimpleNamespace

import pytest
from simulation import NOTEBOOK, Simulation, report

from hpc_session.coordinator.core import events, exit_reasons
from hpc_session.coordinator.core.coordinator import Coordinator
from hpc_session.errors import HpcSessionError
from hpc_session.protocol import agent_link, client_link, rank_link
from hpc_session.protocol.request import Request
from hpc_session.schedulers import batch_allocation
from hpc_session.schedulers.choice import make_plan, open_allocation
from hpc_session.schedulers.site import Site
from hpc_session.transport.stream import Stream
from hpc_session.util import commands
from hpc_session.util.commands import Reply

HOSTS = ("gpu01", "gpu02")


def qstat(state, **attributes):
    attributes |= {"job_state": state, "Resource_List.walltime": "00:10:00"}
    return Reply(0, "Job Id: 7.login\n" + "".join(f"    {name} = {value}\n" for name, value in attributes.items()))


def bjobs(**record):
    return Reply(0, json.dumps({"COMMAND": "bjobs", "JOBS": 1, "RECORDS": [{"JOBID": "7", **record}]}))


def grid_engine(state):
    row = f"<JB_job_number>7</JB_job_number><state>{state}</state><JAT_start_time>2026-12-29T03:05:00</JAT_start_time>"
    row += '<hard_request name="h_rt">600</hard_request>'
    return Reply(0, f"<job_info><job_list>{row}</job_list></job_info>\nasked about 7 at 2026-12-29T03:05:00")


# Each running job has one GPU on each host, for ten minutes.
REPLIES = {
    "slurm": {
        "accepted": Reply(0, "7\n"),
        "refused": Reply(1, err="sbatch: error: invalid partition specified: nope"),
        "queued": Reply(0, "PENDING|2026-12-29T04:05:00|10:00||BeginTime\n"),
        "never": Reply(0, "PENDING|N/A|3:00:00||PartitionTimeLimit\n"),
        "running": Reply(0, "RUNNING|x|10:00|gpu[01-02]|None\n"),
        "suspended": Reply(0, "SUSPENDED|x|10:00|gpu[01-02]|None\n"),
        "cancelled": Reply(0, "CANCELLED|x|9:00|gpu[01-02]|None\n"),
        "time_limit": Reply(0, "COMPLETING|x|0:00|gpu[01-02]|TimeLimit\n"),
        "preempted": Reply(0, "PREEMPTED|x|0:00|gpu[01-02]|None\n"),
        "failed": Reply(0, "FAILED|x|9:00|gpu[01-02]|NonZeroExitCode\n"),
        "vanished": Reply(1, err="slurm_load_jobs error: Invalid job id specified"),
        "down": Reply(1, err="slurm_load_jobs error: Unable to contact slurm controller (connect failure)"),
    },
    "pbs": {
        "accepted": Reply(0, "7.login\n"),
        "refused": Reply(170, err="qsub: Unknown queue"),
        "queued": qstat("Q", comment="Not Running: Insufficient amount of resource: ngpus"),
        "never": qstat("Q", comment="Can Never Run: Insufficient amount of resource: ngpus"),
        "running": qstat(
            "R", exec_host="gpu01/0+gpu02/0", exec_vnode="(gpu01:ncpus=1:ngpus=1)+(gpu02:ncpus=1:ngpus=1)"
        ),
        "suspended": qstat("S"),
        "cancelled": qstat("F", Exit_status=271),
        "time_limit": qstat("F", Exit_status=-29),
        "failed": Reply(153, err="qstat: Unknown Job Id 7.login"),  # by default it keeps no history
        "vanished": Reply(153, err="qstat: Unknown Job Id 7.login"),
    },
    "torque": {
        "accepted": Reply(0, "7.login\n"),
        "refused": Reply(170, err="qsub: Job exceeds queue resource limits"),
        "queued": qstat("Q", comment="Not Running: Insufficient amount of resource: ngpus"),
        "running": qstat("R", exec_host="gpu01/0+gpu02/0", exec_gpus="gpu01-gpu/0+gpu02-gpu/0"),
        "packed": qstat("R", exec_host="gpu01/0+gpu01/1", exec_gpus="gpu01-gpu/0+gpu01-gpu/1"),
        "cancelled": qstat("C", exit_status=271),
        "time_limit": qstat("C", exit_status=-11),
        "failed": qstat("C", exit_status=0),  # pbsdsh hides its tasks' status
        "vanished": Reply(153, err="qstat: Unknown Job Id Error 7.login"),
    },
    "lsf": {
        "accepted": Reply(0, "Project <4711> is charged.\nJob <7> is submitted to default queue <gpu>.\n"),
        "refused": Reply(255, err="nope: No such queue. Job not submitted."),
        "queued": bjobs(STAT="PEND", PEND_REASON="Insufficient amount of resource: ngpus;"),
        "running": bjobs(STAT="RUN", EXEC_HOST="4*gpu01:4*gpu02", TIME_LEFT="0:10 L"),
        "suspended": bjobs(STAT="SSUSP"),
        "cancelled": bjobs(STAT="EXIT", EXIT_REASON="TERM_OWNER: job killed by owner"),
        "time_limit": bjobs(STAT="EXIT", EXIT_REASON="TERM_RUNLIMIT: job killed after reaching LSF run time limit"),
        "preempted": bjobs(STAT="EXIT", EXIT_REASON="TERM_PREEMPT: job killed after preemption"),
        "failed": bjobs(STAT="EXIT", EXIT_REASON=""),
        "vanished": bjobs(ERROR="Job <7> is not found"),
    },
    "flux": {
        "accepted": Reply(0, "ƒXPpj2r3\n"),
        "refused": Reply(1, err="flux-batch: ERROR: 'nope' is not a valid queue"),
        "queued": Reply(0, "SCHED|SCHED||0.0|eta:1.313m||\n"),
        "never": Reply(0, "INACTIVE|FAILED||0.0||alloc|unsatisfiable request\n"),
        "running": Reply(0, "RUN|RUN|gpu[01-02]|600.0|gpu[01-02]||\n"),
        "cancelled": Reply(0, "INACTIVE|CANCELED|gpu[01-02]|0.0|gpu[01-02]|cancel|\n"),
        "time_limit": Reply(0, "INACTIVE|TIMEOUT|gpu[01-02]|0.0|gpu[01-02]|timeout|resource allocation expired\n"),
        "failed": Reply(0, "INACTIVE|FAILED|gpu[01-02]|0.0|gpu[01-02]||\n"),
        "vanished": Reply(1, err="JobID fXPpj2r3 unknown"),
    },
    "sge": {"accepted": Reply(0, "7\n"), "running": grid_engine("r"), "deleted": grid_engine("dr")},
}


def having(reply):
    return [name for name, replies in REPLIES.items() if reply in replies]


def cases(*replies):
    return [(name, reply) for reply in replies for name in having(reply)]


class Job(Simulation):
    """Does the server's part, on the simulated clock."""

    def __init__(self, name, folder, **options):
        self.replies, self.folder, self.now = REPLIES[name], folder, 0.0
        plan = make_plan(Request(scheduler=name, gpus=2, nodes=2, **options), Site({}), folder, "/", "n", dry_run=True)
        self.allocation, self.core = open_allocation(plan, folder), Coordinator("simulated", plan, "secret", self.now)
        self.session, self.view = self.core.session, self.core.view
        self.streams, self.received, self.effects = defaultdict(Stream), [], []
        self.connected, self.closed = set(), set()
        self.ask(client_link.Attach(), NOTEBOOK)

    def submit(self, reply="accepted"):
        self.reply = self.replies[reply]
        self.allocation.start(b"")
        self.handle(events.JobSubmitted(self.allocation.job_id))
        return self

    def poll(self, reply):
        self.reply = self.replies[reply]
        self.handle(status := self.allocation.status())
        return status

    def log(self, host, text="", status=None):
        (self.folder / f"node-{host}.log").write_text(text)
        if status:
            (self.folder / f"node-{host}.failed").write_text(f"{status}\n")

    def arrive(self, host, gpus=1):
        self.log(host)
        self.connected.add(peer := host.encode())
        self.send(peer, agent_link.Hello(host))
        self.send(peer, report(host, gpus))

    def start(self, reply="running", hosts=HOSTS, gpus=1):
        self.submit().poll(reply)
        for host in hosts:
            self.arrive(host, gpus)
        self.handle(events.ControllerStarted({"interface": ""}))
        self.send(b"gpu01", agent_link.StoreOpen(1))
        assert self.register().snapshot.state == "ready"
        return self

    def carry(self, peer, packet, to_coordinator):
        if peer in self.closed:
            self.handle(events.Unreachable(peer))
        elif peer in (NOTEBOOK, *self.connected):
            super().carry(peer, packet, to_coordinator)

    def close(self, *hosts):
        self.closed = {host.encode() for host in hosts}

    def wait(self, seconds):
        """Or until the end. Returns the kind of that."""
        deadline = self.now + seconds
        while self.now < deadline and not self.releases():
            self.now += 1
            for peer in self.connected - self.closed:
                self.carry(peer, self.streams[peer].heartbeat(), to_coordinator=True)
            self.handle(events.Tick(self.now))
        assert not self.core.event_log.unexpected
        return self.ending.kind if self.releases() else None

    @property
    def snapshot(self):
        return self.view.snapshot(self.core.clock(self.now))

    @property
    def ending(self):
        (ending,) = self.releases()
        if ending.is_failure:
            ending = exit_reasons.explained(ending, (self.allocation.status() for _ in range(8)))
            ending = exit_reasons.with_logs(ending, self.allocation.logs(), self.allocation.if_no_logs)
        return ending


@pytest.fixture
def job(tmp_path, monkeypatch):
    def make(name, **options):
        made = Job(name, tmp_path, **options)
        monkeypatch.setattr(commands, "run", lambda *_, **__: made.reply)
        monkeypatch.setattr(batch_allocation, "time", SimpleNamespace(monotonic=lambda: made.now))
        return made

    return make


@pytest.mark.parametrize("name", having("refused"))
def test_a_refusal_is_quoted_and_leaves_no_job(job, name):
    job = job(name)
    with pytest.raises(HpcSessionError) as refused:
        job.submit("refused")
    assert (refused.value.kind, job.allocation.job_id) == ("scheduler", None)
    assert job.replies["refused"].err in str(refused.value)


@pytest.mark.parametrize("name", having("queued"))
def test_a_queued_job_shows_the_schedulers_reason_and_waits_longer_than_a_start_may_take(job, name):
    job = job(name, start_timeout=10).submit()
    job.poll("queued")
    assert (job.wait(60), job.snapshot.state) == (None, "queued")
    values = {"slurm": ("BeginTime", "2026-12-29 04:05"), "flux": ("eta:1.313m",)}.get(name, ("resource: ngpus",))
    assert all(value in job.snapshot.reason for value in values)


@pytest.mark.parametrize(
    ("name", "value"), [("slurm", "PartitionTimeLimit"), ("pbs", "Can Never Run"), ("flux", "unsatisfiable")]
)
def test_a_job_that_can_never_run_is_withdrawn(job, name, value):
    job = job(name).submit()
    job.poll("never")
    assert (job.ending.kind, value in job.ending.reason) == ("never_starts", True)


@pytest.mark.parametrize("first", ["the log", "the scheduler"])
@pytest.mark.parametrize("name", having("failed"))
def test_a_failed_agent_is_named_with_its_log_whoever_tells_first(job, name, first):
    job = job(name).submit()
    job.poll("running")
    job.arrive("gpu01")
    job.log("gpu02", "no such module", status=1)
    if first == "the log":
        job.handle(events.AgentsExited([log for log in job.allocation.logs() if log.exit_status]))
    else:
        job.close("gpu01")
        job.wait(2)
    job.poll("failed")
    assert (job.ending.kind, job.ending.blamed) == ("agent_exited", ["gpu02"])
    assert "no such module" in job.ending.logs


def test_a_node_that_does_not_report_in_time_is_named_with_its_log(job):
    job = job("slurm", start_timeout=60).submit()
    job.poll("running")
    job.arrive("gpu01")
    job.log("gpu02", "loading modules")
    assert (job.wait(55), job.wait(10)) == (None, "start_timeout")
    assert (job.ending.blamed, "loading modules" in job.ending.logs) == (["gpu02"], True)


def test_an_interface_that_a_node_lacks_fails_the_start(job):
    job = job("slurm", interface="ib7").submit()
    job.poll("running")
    for host in HOSTS:
        job.arrive(host)
    assert job.ending.kind == "start_failed"
    assert all(value in job.ending.reason for value in ("gpu01", "ib7", "ib0"))


@pytest.mark.parametrize(("name", "reply"), cases("cancelled", "time_limit", "preempted", "vanished"))
def test_the_scheduler_explains_its_signal_and_the_ranks_save_until_they_are_killed(job, name, reply):
    job = job(name).start()
    job.ask(rank_link.BeforeEnd("save()"))
    job.send(b"gpu01", agent_link.Signalled("SIGTERM"))
    job.poll(reply)
    assert job.wait(4) is None
    assert rank_link.RunBeforeEnd in [type(orders.order) for orders in job.sent(agent_link.Orders)]
    job.close(*HOSTS)
    assert job.wait(30) == ("removed" if reply == "vanished" else reply)


@pytest.mark.parametrize(("name", "reply"), cases("cancelled", "time_limit"))
def test_the_scheduler_explains_a_kill_without_a_signal(job, name, reply):
    job = job(name).start()
    job.close(*HOSTS)
    job.reply = job.replies[reply]
    assert job.wait(60) == reply


@pytest.mark.parametrize("name", having("time_limit"))
def test_the_ranks_are_warned_and_save_before_the_time_limit(job, name):
    job = job(name, end_margin=500, signal=("SIGUSR1", 550)).start()
    job.ask(rank_link.BeforeEnd("save()"))

    def orders_within(seconds):
        job.received.clear()
        job.wait(seconds)
        return [orders.order for orders in job.sent(agent_link.Orders)]

    assert rank_link.Signal("SIGUSR1") not in orders_within(45)
    assert rank_link.Signal("SIGUSR1") in orders_within(10)
    assert rank_link.RunBeforeEnd not in map(type, orders_within(40))
    assert rank_link.RunBeforeEnd in map(type, orders_within(20))
    job.close(*HOSTS)
    assert job.wait(30) == "time_limit"


@pytest.mark.parametrize(
    ("name", "first", "seconds", "log", "then", "kind"),
    [
        ("pbs", "running", 601, "", "vanished", "time_limit"),
        ("pbs", "running", 10, "", "vanished", "removed"),
        ("pbs", "running", 10, "=>> PBS: job killed: mem 9gb exceeded limit 8gb", "vanished", "out_of_memory"),
        ("pbs", "queued", 10, "", "vanished", "withdrawn"),
        ("sge", "running", 601, "", "deleted", "time_limit"),
        ("sge", "running", 10, "", "deleted", "cancelled"),
    ],
)
def test_the_cause_of_an_end_is_named_without_job_history(job, name, first, seconds, log, then, kind):
    job = job(name).submit()
    if job.poll(first).state == "running":
        job.log("gpu01")
        (job.folder / "job.log").write_text(log)
    job.now += seconds
    assert exit_reasons.of_the_job(job.poll(then)).kind == kind


@pytest.mark.parametrize("name", having("vanished"))
def test_a_job_that_vanishes_while_its_nodes_answer_is_believed_gone_only_after_minutes(job, name):
    job = job(name, end_margin=30).start()
    for reply in ("vanished", "running", "vanished", "vanished"):  # the first is a mistake
        job.poll(reply)
        assert (job.wait(160), job.snapshot.state) == (None, "ready")
    job.poll("vanished")
    assert job.wait(60) == "removed"


def test_a_job_that_has_vanished_with_a_node_is_believed_gone_at_once(job):
    job = job("slurm").start()
    job.close("gpu02")
    job.wait(2)
    job.poll("vanished")
    assert job.ending.kind == "removed"


@pytest.mark.parametrize("is_closed", [True, False])
def test_a_node_may_return_after_20_s_also_while_the_scheduler_is_down_and_is_lost_if_it_stays_away(job, is_closed):
    job = job("slurm").start()

    def leave():
        job.close("gpu02") if is_closed else job.connected.remove(b"gpu02")

    leave()
    assert job.wait(20) is None
    assert events.PollJob() in job.effects
    assert job.poll("down").state == "unknown"
    job.close()
    job.connected.add(b"gpu02")
    assert (job.wait(120), job.snapshot.state) == (None, "ready")
    leave()
    assert job.wait(120) == ("agent_lost" if is_closed else "node_lost")
    assert job.ending.blamed == ["gpu02"]


@pytest.mark.parametrize("name", having("suspended"))
def test_no_silence_or_stall_is_counted_while_the_job_is_suspended(job, name):
    job = job(name, stall_timeout=30).start()
    job.begin()
    job.connected = set()
    job.wait(5)
    job.poll("suspended")
    assert (job.wait(300), job.snapshot.suspended) == (None, True)
    job.connected = {host.encode() for host in HOSTS}
    assert (job.wait(2), job.snapshot.suspended, job.snapshot.state) == (None, False, "running")


def test_nodes_that_torque_packs_onto_one_host_still_give_every_gpu(job):
    ranks = job("torque").start("packed", ["gpu01"], gpus=2).snapshot.ranks
    assert [(rank.host, rank.local_rank) for rank in ranks] == [("gpu01", 0), ("gpu01", 1)]


def test_the_words_for_a_start_and_for_what_the_site_does(job):
    assert "on 1 host instead of 2" in "".join(job("torque").start("packed", ["gpu01"], gpus=2).snapshot.notes)
    assert "doesn't hide other jobs' GPUs" in "".join(job("pbs").start(gpus=4).snapshot.notes)
    starting = job("slurm").submit()
    starting.poll("running")
    starting.arrive("gpu01")
    assert starting.snapshot.verdict == "Starting: nodes 1/2"
    starting.connected = set()
    starting.wait(5)
    starting.poll("suspended")
    assert starting.snapshot.verdict.startswith("Suspended")


@pytest.mark.parametrize(
    ("reply", "words"),
    [
        ("cancelled", "the job was cancelled"),
        ("time_limit", "the job reached its time limit\n--time"),
        ("preempted", "the job was preempted\nThe scheduler needed its nodes."),
        ("running", "a node was lost: gpu02 has not answered for 40 s\nStart again."),
    ],
)
def test_the_words_for_an_end(job, reply, words):
    job = job("slurm").start()
    job.connected.remove(b"gpu02")
    job.poll(reply)
    job.wait(120)
    assert str(job.ending).startswith(words)
