"""A session's life on one machine: whose it is, when it is given back, and who can reach it."""

import json
import os
import re
import shutil
import signal
import stat
import subprocess
import sys
import time

import psutil
import pytest
import zmq
from harness import TESTS, until
from msgspec.structs import replace

from hpc_session import HpcSessionError
from hpc_session.client.link import Link
from hpc_session.protocol import client_link, messages
from hpc_session.protocol.request import Request
from hpc_session.storage import records
from hpc_session.transport import sockets
from hpc_session.ui import server_extension

START = "%hpc_ddp start --cpu-ranks 2"


def test_a_restarted_kernel_gets_its_variables_by_attach_and_fresh_ranks_by_start(place):
    nb = place.kernel()
    nb.ok(START)
    name = nb.status()["name"]
    nb.send(
        "%%ddp\nimport os, time\nkept = 5; print('begun')\n"
        "while not os.path.exists('on'): time.sleep(0.05)\nprint('alone')"
    )
    nb.wait(lambda result: "begun" in result.text)
    other = place.kernel()
    assert "Another running notebook" in other.fails("%hpc_ddp attach")
    assert f"name it: {name}" in other.fails("%hpc_ddp stop")
    nb.restart()
    assert "%hpc_ddp attach" in nb.fails("%%ddp\n1")
    nb.ok("%hpc_ddp attach")
    nb.send("%%ddp\nprint(kept)")
    nb.wait(lambda result: "still running an earlier cell" in result.text)
    (place.folder / "on").touch()
    assert nb.wait().lines[-1] == "[0-1] 5"
    assert "alone" in place.shell("logs", "--rank", "1")
    nb.restart()
    assert "Reusing the allocation" in nb.ok(START).text
    assert nb.status()["name"] == name
    assert nb.each("'kept' in globals()") == [False, False]
    other.ok(START)
    assert other.status()["name"] != name
    assert "several sessions" in place.shell("status", status=1)
    place.shell("stop", "--all")
    assert "stopped by the user" in nb.fails("%%ddp\n1")


def test_an_idle_session_warns_and_ends_but_never_in_a_cell(place):
    nb = place.kernel()
    nb.ok(f"{START} --idle-timeout 4s")
    nb.ok("%%ddp\n__import__('time').sleep(5)")
    until(lambda: "--idle-timeout" in nb.status()["warning"])
    place.assert_nothing_left()
    assert "it was idle for 4 s" in nb.fails("%%ddp\n1")
    assert "Run a cell on the ranks to keep it" in place.shell("logs")


def test_a_killed_kernels_session_ends_after_its_last_cell_although_a_monitor_watches(place):
    nb = place.kernel()
    nb.ok(f"{START} --linger 1s")
    nb.send("%%ddp\nprint('begun'); __import__('time').sleep(4); print('finished')")
    nb.wait(lambda result: "begun" in result.text)
    nb.kill()
    watched = place.shell("monitor")
    assert "Ended: no notebook was attached for 1 s" in watched
    assert "finished" in place.shell("logs", "--rank", "0")


@pytest.mark.parametrize(
    ("victim", "reason"),
    [
        ("coordinator", "(its coordinator) was killed.\nSome sites"),
        ("coordinator.controller", "controller) died.\nA login node"),
        ("node", "hpc_session's process on"),
        ("engine.forkserver", "starts the ranks was killed by signal 9.\nThat usually means too little memory"),
    ],
)
def test_whatever_is_killed_nothing_is_left(place, victim, reason):
    nb = place.kernel()
    nb.ok(START)
    nb.send("""%%ddp
workers = iter(torch.utils.data.DataLoader(range(9), num_workers=1))
print('begun'); __import__('time').sleep(600)""")
    nb.wait(lambda result: "[0-1] begun" in result.text)
    named = [process for process in place.processes(victim) if f"hpc_session.{victim}" in process.cmdline()]
    next(process for process in named if process.parent() not in named).send_signal(signal.SIGKILL)
    assert reason in nb.wait(seconds=60).error
    place.assert_nothing_left(60)
    assert "No sessions" in place.shell("list")
    assert not [*place.home.glob("sessions/*/key"), *place.home.glob("sessions/*/ticket.json")]


def test_a_broken_session_is_not_called_running_and_a_dead_ranks_children_end_with_it(place):
    nb = place.kernel()
    nb.ok(START)
    pids = nb.each("__import__('subprocess').Popen(['sleep', '600'], start_new_session=True).pid")
    nb.send("%%ddp\nprint('begun')\nwhile True: pass")
    nb.wait(lambda result: "begun" in result.text)
    nb.interrupt()
    nb.wait()
    assert "the interrupted cell that starts with print('begun')" in nb.ok("%hpc_ddp export train.py").text
    nb.fails("%%ddp\nif rank: __import__('os')._exit(3)")
    assert "%hpc_ddp restart" in nb.fails(START)
    assert "Broken" in nb.ok("%hpc_ddp monitor").text
    children = [psutil.Process(pid) for pid in pids]
    nb.ok("%hpc_ddp stop")
    until(lambda: all(not child.is_running() or child.status() == "zombie" for child in children))


def test_interrupting_the_start_leaves_nothing(place):
    nb = place.kernel()
    nb.send(f"{START} --setup 'sleep 600'")
    nb.wait(lambda result: "nodes 0/1" in result.raw)
    sleeper = until(
        lambda: [p for c in place.processes("coordinator") for p in c.children(True) if p.name() == "sleep"]
    )
    nb.interrupt()
    assert "cancelled" in nb.wait().error
    place.assert_nothing_left()
    until(lambda: not sleeper[0].is_running() or sleeper[0].status() == "zombie")


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        ("%%ddp\n1", "%hpc_ddp start"),
        ("%hpc_ddp start --gpsu 8", "Did you mean --gpus?"),
        ("%hpc_ddp start --gpus 8", "--cpu-ranks 8"),
        ("%hpc_ddp start --gpus 8 --nodes 2 --gpus-per-node 3", "makes 6 GPUs, but --gpus is 8"),
        ("n = 'a\\nb'\n%hpc_ddp start --cpu-ranks 1 --account {n}", "newline"),
        ("%hpc_ddp start --gpus 3 --env CUDA_VISIBLE_DEVICES=0,1", "3 GPUs were asked for, but only 2"),
        ("%hpc_ddp start --cpu-ranks 1 --setup 'echo no module; false'", "no module"),
        ("%hpc_ddp start --cpu-ranks 1 --scheduler pbs", "PBS does not answer"),
    ],
)
def test_bad_requests_name_the_cause_and_leave_nothing(shared_place, cell, expected):
    nb = shared_place.kernels[0] if shared_place.kernels else shared_place.kernel(CUDA_VISIBLE_DEVICES="")
    assert expected in nb.fails(cell.replace("--gpus 3 ", "--gpus 3 --device cpu "))
    shared_place.assert_nothing_left()


def test_more_ranks_than_the_limit_on_open_files_allows_are_refused_before_anything_starts(place):
    nb = place.kernel(inside=["prlimit", "--nofile=1024:4096"])
    assert "enough for 992 ranks, not 1000" in nb.fails("%hpc_ddp start --gpus 1000")
    assert place.records() == []


def test_the_python_api_with_fresh_processes_and_no_torch_in_the_caller(place):
    script = """
import hpc_session, sys
assert hpc_session.current() is None
with hpc_session.start(cpu_ranks=2, name='api', env={'HPC_DDP_FORK': '0'}) as session:
    assert hpc_session.current() is session
    session.push({'a': 1}, b=2)
    session.run('total = torch.tensor(a + b + rank); dist.all_reduce(total); total = total.item(); print(total)')
    session.run('forked = "hpc_session.engine.forkserver" in __import__("sys").orig_argv', ranks=[1])
    assert session.pull('total', 'rank', rank='all') == ([7, 7], [0, 1])
    assert session.pull('forked', rank=1) is False
    try:
        session.run('assert rank == 0')
    except hpc_session.CellError as error:
        print('culprits', error.ranks)
    assert {'time', 'rank', 'cpu_percent', 'utilization'} <= session.history()[0].keys()
assert session.status()['state'] == 'ended' and hpc_session.current() is None and 'torch' not in sys.modules
"""
    done = subprocess.run(
        [sys.executable, "-c", script], env=place.env, cwd=place.folder, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.splitlines()[-2:] == ["[0-1] 7", "culprits [1]"]


@pytest.mark.cluster  # for root's namespaces
def test_starting_and_recovering_ask_no_name_server(place):
    (place.folder / "resolv.conf").write_text("nameserver 127.0.0.1\noptions timeout:1 attempts:1\n")
    alone = 'ip link set lo up && mount --bind resolv.conf /etc/resolv.conf && exec "$@"'
    nb = place.kernel(inside=["unshare", "--net", "--mount", "sh", "-c", alone, "sh"])
    nb.ok("import select, socket; silent = socket.socket(type=socket.SOCK_DGRAM); silent.bind(('127.0.0.1', 53))")
    asked = "bool(select.select([silent], [], [], 0)[0])"
    try:
        nb.ok(START)
        assert "variables are kept" in nb.fails("%%ddp\nassert rank\ndist.barrier()")
        assert nb.value(asked) is False
        assert not re.search(r"\[c10d\]|heartbeat", nb.ok("%hpc_ddp logs").text)
        nb.fails("%%ddp --ranks 0\n__import__('socket').getaddrinfo('the-users-own.test', 1)")
        assert nb.value(asked) is True
    finally:
        nb.ok("%hpc_ddp stop")


def test_a_local_session_is_private(place):
    nb = place.kernel()
    nb.ok(START)
    assert nb.value("'torch' in __import__('sys').modules") is False
    (folder,) = place.home.glob("sessions/*")
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    processes = place.processes()
    pids = {process.pid for process in processes}
    listening = {c.laddr for c in psutil.net_connections() if c.pid in pids and c.status == psutil.CONN_LISTEN}
    assert {address.ip for address in listening} == {"127.0.0.1"}
    key = (folder / "key").read_text()
    assert not any(key in " ".join([*process.cmdline(), *process.environ().values()]) for process in processes)

    context = zmq.Context()
    address = place.records()[0]["address"]
    trusted = sockets.client(context, key)
    trusted.connect(address)
    trusted.send_multipart(sockets.frames(client_link.GetEngines(), b"1"))
    ports = json.loads(trusted.recv_multipart()[-1])["controller"]["client"]
    trusted.send_multipart([messages.VERSION, b"2", b'{"type": "Stop"}'.ljust(messages.MAX_MESSAGE + 1)])
    header = json.dumps({"msg_id": "1", "msg_type": "execute_request", "version": "5.3"}).encode()
    code = json.dumps({"code": "open('intruded', 'w')", "silent": False}).encode()
    strangers = []
    for make in (context.socket, lambda kind: sockets.client(context, zmq.curve_keypair()[0].decode(), kind)):
        asking, running, reading = make(zmq.DEALER), make(zmq.DEALER), make(zmq.SUB)
        asking.connect(address)
        asking.send_multipart(sockets.frames(client_link.Stop(), b"1"))
        running.connect(f"tcp://127.0.0.1:{ports['mux']}")
        running.send_multipart([b"rank-0-1", b"<IDS|MSG>", b"", header, b"{}", b"{}", code])
        reading.subscribe(b"")
        reading.connect(f"tcp://127.0.0.1:{ports['iopub']}")
        strangers += [asking, running, reading]
    nb.ok("%%ddp\n__import__('time').sleep(1); print('secret')")
    assert not any(stranger.poll(100) for stranger in strangers)
    assert not (place.folder / "intruded").exists()
    context.destroy(linger=0)
    nb.assert_sums()


def test_damaged_old_and_foreign_records_harm_no_other_session(place):
    released = json.loads((TESTS / "data" / "record-1.json").read_text())
    here = released["process"] | {"host": os.uname().nodename, "pid": os.getpid()}  # a reused pid
    for name, text in {
        "damaged": '{"format": 1, "na',
        "newer": '{"format": 2}',
        "foreign": json.dumps(released),
        "silent": json.dumps(released | {"job_name": None}),
        "forgotten": json.dumps(released),
        "old": json.dumps(released | {"process": here, "job_name": None}),
    }.items():
        (place.home / "sessions" / name).mkdir(parents=True)
        (place.home / "sessions" / name / "record.json").write_text(text)
        age = {"foreign": 60, "silent": 3600}.get(name, 15 * 86400)
        os.utime(place.home / "sessions" / name / "record.json", (time.time() - age,) * 2)
    place.kernel().ok(f"{START} --name mine")
    listed = place.shell("list")
    assert all(text in listed for text in ("mine ", "damaged is damaged", "newer hpc_session", "another host, login2"))
    assert "silent" not in listed
    assert "no sign of life" in place.status("silent")["reason"]
    assert not any((place.home / "sessions" / name).exists() for name in ("old", "forgotten"))
    assert place.status()["name"] == "mine"
    foreign = place.status("foreign")
    assert (foreign["job_id"], foreign["world_size"]) == ("4711", 8)
    shutil.rmtree(place.home / "sessions" / "foreign")


def test_a_client_that_arrives_while_the_coordinator_exits_learns_why(tmp_path, monkeypatch):
    monkeypatch.setenv("HPC_DDP_HOME", str(tmp_path))
    records.create("late")
    alive = records.Process.of(os.getpid())
    known = records.Record(name="late", created=0, request=Request(), scheduler="slurm", process=alive)
    records.save(replace(known, ended="the job was refused"))
    with pytest.raises(HpcSessionError, match="has ended: the job was refused"):
        Link(known)


def test_the_panel_lists_a_session_once_if_it_ends_during_the_listing(tmp_path, monkeypatch):
    monkeypatch.setenv("HPC_DDP_HOME", str(tmp_path))
    (records.create("late") / records.LAST_CELL).touch()
    process, why = records.Process.of(os.getpid()), "it reached its time limit"
    records.save(
        records.Record(name="late", created=0, request=Request(), scheduler="local", process=process, ended=why)
    )
    answers = iter([False])
    monkeypatch.setattr(records, "is_over", lambda record: next(answers, True))
    for here, not_here in (("sessions", "ended"), ("ended", "sessions")):
        listing = server_extension._sessions(tmp_path)
        assert ([each["name"] for each in listing[here]], listing[not_here]) == (["late"], [])


def test_a_full_disk_is_reported_and_the_session_goes_on(place):
    nb = place.kernel()
    nb.ok(f"{START} --name full")
    (place.home / "sessions/full/rank-0.log").unlink(missing_ok=True)
    (place.home / "sessions/full/rank-0.log").symlink_to("/dev/full")
    assert "[0-1] hello" in nb.ok("%%ddp\nprint('hello')").lines
    until(lambda: any("No space left on device" in note for note in nb.status()["notes"]))
    nb.assert_sums()
    (place.folder / "file").touch()
    assert "Cannot write" in place.shell("demo", "--cpu-ranks", "1", status=1, HPC_DDP_HOME=str(place.folder / "file"))
