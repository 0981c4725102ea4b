"""Supervision itself under faults and odd input, through a real kernel with real ranks."""

import json
import os
import re

import psutil
import pytest
from harness import ROOT, lab, until

START = "%hpc_ddp start --cpu-ranks 2"
# Loaded by each of a session's processes. Files in the test's folder switch its faults on.
SABOTAGE = """
import os, socket, sys, threading, time
folder = os.path.dirname(__file__)

def reset_connections():
    import psutil
    while True:
        time.sleep(0.6)
        if os.path.exists(f"{folder}/resets"):
            for link in [each for each in psutil.net_connections("tcp") if each.pid == os.getpid()]:
                try:
                    with socket.fromfd(link.fd, link.family, link.type) as copy:
                        copy.shutdown(socket.SHUT_RDWR) if link.raddr else None
                except OSError:
                    pass

if {"hpc_session.node", "ipykernel_launcher"} & set(sys.orig_argv):
    threading.Thread(target=reset_connections, daemon=True).start()
if "hpc_session.engine.forkserver" in sys.orig_argv:
    os.register_at_fork(after_in_child=lambda: os.path.exists(f"{folder}/stillborn") and os._exit(3))
"""


@pytest.mark.both(needs=2)
@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("class E(Exception):\n  def __getattr__(self, key): return {}[key]\nraise E()", "E at line 4"),
        ("class E(Exception):\n  def __bool__(self): return False\nraise E('falsy')", "E at line 4: falsy"),
        ("class E(BaseException):\n  def __str__(self): raise SystemExit\nraise E()", "E at line 4"),
        (
            "g = dist.new_group(backend='gloo')\nif rank == 0: dist.monitored_barrier(g)",
            "rank 0 waits in monitored_barrier at line 3",
        ),
    ],
    ids=["unformattable", "falsy", "exiting", "monitored_barrier"],
)
def test_every_cell_gets_an_outcome(nb, code, expected):
    assert expected in nb.fails(f"%%ddp\n{code}", 60)
    nb.assert_sums()


def test_a_clock_that_steps_back_hides_no_deadlock(nb):
    code = "import time; real = time.time; time.time = lambda: real() - 3600\nif rank == 0: dist.barrier()"
    assert "finished the cell without it" in nb.fails(f"%%ddp\n{code}", 60)
    nb.ok("%%ddp\ntime.time = real")


def test_a_script_whose_name_is_not_utf_8_is_still_supervised(nb, shared_place):
    script = "import builtins, torch\nbuiltins.meet = lambda: torch.distributed.barrier()"
    (shared_place.folder / os.fsdecode(b"m\xfcller.py")).write_text(script)
    nb.ok("get_ipython().run_line_magic('hpc_ddp', 'run m\\udcfcller.py')")
    assert "waits in barrier at line 2 of" in nb.fails("%%ddp\nif rank == 0: meet()", 60)


@pytest.mark.parametrize(
    "code", ["%run fails.py", "%%capture\n1 / 0", "class R:\n  def __repr__(self): return 1 / 0\nR()"], ids=range(3)
)
def test_an_error_that_ipython_catches_is_shown_as_in_a_plain_kernel(nb, shared_place, code):
    (shared_place.folder / "fails.py").write_text("1 / 0")
    assert "ZeroDivisionError" in nb.run(code).text
    assert nb.run(f"%%ddp\n{code}").text.count("[0-3] ZeroDivisionError") == 1


def test_a_closed_stream_costs_no_rank(nb):
    close = "import os, sys\nwith open(os.devnull, 'w') as sys.stderr, open(os.devnull, 'w') as sys.stdout: pass"
    assert "ZeroDivisionError" in nb.fails(f"%%ddp\n{close}\n1 / 0")
    nb.ok(f"%%ddp\n{close}")
    assert nb.ok("%%ddp\nprint('still here')").lines == ["[0-3] still here"]


def test_transfers_from_several_threads_keep_apart(nb):
    nb.ok("""import hpc_session; from concurrent.futures import ThreadPoolExecutor
def there_and_back(n):
    hpc_session.current().push({f'v{n}': n}); return hpc_session.current().pull(f'v{n}', rank='all')
with ThreadPoolExecutor(3) as pool: found = list(pool.map(there_and_back, range(20)))""")
    assert nb.value("found") == [[number] * 4 for number in range(20)]


def test_the_next_kernel_hears_how_a_cell_ended_and_can_export_earlier_ones(place):
    nb = place.kernel()
    nb.ok(START)
    nb.ok("%%ddp\nfirst = 1")
    nb.send("%%ddp\nprint('begun')\nwhile not __import__('os').path.exists('free'): pass\nraise OSError('while away')")
    nb.wait(lambda result: "begun" in result.text)
    nb.restart()
    nb.ok("%hpc_ddp attach")
    nb.send("a = 1\n%hpc_ddp push a")
    nb.wait(lambda result: "This cell waits" in result.text)
    nb.interrupt()
    assert "never started" in nb.wait(seconds=30).error
    nb.restart()
    (place.folder / "free").touch()
    until(lambda: place.status()["state"] == "ready")
    said = nb.ok("%hpc_ddp attach").text + nb.ok("%%ddp\npass").text + nb.ok("%hpc_ddp export a.py").text
    assert said.count("has ended:\nranks 0, 1: OSError at line 4: while away") == 1
    assert "first = 1" in (place.folder / "a.py").read_text()


def test_odd_output_is_shown_or_said_to_be_dropped(nb):
    assert "caf\ufffd" in nb.ok("%%ddp\nclass A:\n  def __repr__(self): return 'caf\\udce9'\nA()").text
    nb.ok("%%ddp --ranks 0\nprint('\\n' * 300_000 + '\\x1b[A', end='')", 60)
    huge = "display({'text/html': 'x' * (65 << 20), 'text/plain': 'huge'}, raw=True); print('after')"
    lines = nb.ok(f"%%ddp --ranks 0\n{huge}").lines
    assert sorted(lines)[0].startswith("[0] A display of 65")
    assert "[0] after" in lines


def test_the_stop_button_tears_no_message(nb):
    code = "print('begun')\nwhile True: print('x' * 300_000); display({'text/plain': ''}, raw=True)"
    for _ in range(4):
        assert "interrupted" in nb.stop(f"%%ddp --show 0\n{code}").error
    assert nb.status()["state"] == "ready"
    assert "damaged message" not in nb.ok("%hpc_ddp logs").text


@pytest.mark.both(needs=2)
def test_a_typo_keeps_the_gradients_that_earlier_cells_accumulated(nb):
    nb.ok("""%%ddp
model = DDP(torch.nn.Linear(4, 1).to(device))
def accumulate():
    with model.no_sync(): model(torch.full((1, 4), rank + 1.0, device=device)).sum().backward()
accumulate()""")
    assert "cleared" not in nb.fails("%%ddp\nmodle")
    assert nb.each("model.module.weight.grad[0, 0].item()")[:2] == [1, 2]
    assert "cleared" not in nb.fails("%%ddp\naccumulate(); modle")
    assert nb.each("model.module.weight.grad[0, 0].item()")[:2] == [2, 4]
    assert "cleared" in nb.fails("%%ddp\nassert rank; accumulate()")
    assert nb.each("model.module.weight.grad")[:2] == [None, None]
    nb.ok("%%ddp\ndel model")


def test_a_late_recovery_says_what_it_found(nb, shared_place):
    nb.ok("%%ddp\nimport signal, time; model = DDP(torch.nn.Linear(4, 1))")
    stuck = """%%ddp
model(torch.ones(4)).sum().backward()
with torch.no_grad(): model.module.weight += rank == 1
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT] if rank == 1 else [])
dist.barrier(); print('begun')
while not __import__('os').path.exists('free'): time.sleep(0.1)
signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])"""
    assert "could not be freed" in nb.stop(stuck).error
    (shared_place.folder / "free").touch()
    until(lambda: shared_place.status()["state"] == "ready")
    assert nb.ok("%%ddp\ndel model").text.count("these differ: model.") == 1
    assert "differ" not in nb.ok("%%ddp\npass").text
    assert "ranks 0-3: running -> idle" in nb.ok("%hpc_ddp logs").text
    (events,) = shared_place.home.glob("sessions/*/events.log")
    until(lambda: "session: broken -> recovering" in events.read_text())


@pytest.mark.both(needs=2)
@pytest.mark.packages("lightning")
def test_the_manual_lists_every_patch_and_this_torch_takes_them_all(nb):
    nb.ok("%%ddp --ranks 0\nimport lightning; from hpc_session.engine.patches import applied\n%hpc_ddp pull applied")
    section = (ROOT / "docs/architecture.md").read_text().partition("## What is patched")[2]
    assert [name for name in nb.value("sorted(applied)") if not re.search(rf"[`.]{name}`", section)] == []
    assert [note for note in nb.status()["notes"] if "failed" in note or "is off" in note] == []


@pytest.mark.both(needs=2)
def test_faults_of_our_own_are_told_once_and_cells_still_end(place, backend):
    (place.folder / "lightning_fabric").mkdir()
    for name in ("__init__", "connector"):  # a version that has none of the names that we know
        (place.folder / "lightning_fabric" / f"{name}.py").touch()
    nb = place.kernel()
    nb.ok(f"{backend.start(2)} --stall-timeout 3s")
    said = nb.ok("%%ddp\nimport sys; sys.path.insert(0, '.'); import lightning_fabric.connector").text
    assert said.count("adapter for lightning_fabric failed") == 1
    spoil = "from hpc_session.engine.groups.tracing.tracer import Tracer; Tracer.trace = lambda *_: {}['a new format']"
    assert nb.ok(f"%%ddp\n{spoil}; dist.barrier()").text.count("Finding deadlocks is off") == 1
    waiting = "x = torch.ones(1, device=device); dist.all_reduce(x); x.item()"
    result = nb.run(f"%%ddp\nif rank == 1: raise ValueError('boom')\n{waiting}", 60)
    assert ("ValueError at line 2: boom" in result.error, "is off" in result.text) == (True, False)
    assert "No rank can go on" in nb.fails(f"%%ddp\nif rank == 0: {waiting}", 60)
    nb.ok("%%ddp\n__import__('time').sleep(4)")
    nb.assert_sums()
    assert sum("Finding deadlocks is off" in note for note in nb.status()["notes"]) == 1


@pytest.mark.both(needs=1)
def test_a_start_proves_the_tracer_and_takes_any_environment(place, backend):
    large = {f"SITE_PATH_{number}": "/opt/software/lib:" * 1500 for number in range(6)}
    nb = place.kernel(FULL_NAME=os.fsdecode(b"Ren\xe9e"), NCCL_ODD=os.fsdecode(b"\xff"), **large)
    off = "--env TORCH_FR_BUFFER_SIZE=0 --env TORCH_NCCL_TRACE_BUFFER_SIZE=0"
    said = nb.ok(f"{backend.start(1)} --env HPC_DDP_FORK=0 {off}").text
    has_recorder = backend.on_gpu or nb.each("torch.__version__ >= '2.8'")[0]
    assert ("flight recorder" in said) == (has_recorder and nb.each("torch.__version__ < '2.15'")[0])
    seen = "[list((e := __import__('os').environb)[b'FULL_NAME']), len(e[b'SITE_PATH_5']), b'HPC_DDP_HANDOVER' in e]"
    assert nb.each(seen) == [[list(b"Ren\xe9e"), 27_000, False]]


def test_reconnections_cost_only_time_and_a_failed_restart_keeps_the_session(place):
    (place.folder / "sitecustomize.py").write_text(SABOTAGE)
    nb = place.kernel(PYTHONPATH=str(place.folder))
    nb.ok(START)
    nb.ok("%%ddp\ntotal = torch.zeros(1)")
    (place.folder / "resets").touch()
    for _ in range(4):
        nb.ok("%%ddp\nx = torch.ones(1); dist.all_reduce(x); total += x; __import__('time').sleep(0.5)")
    assert "boom" in nb.fails("%%ddp\nif rank: raise ValueError('boom')\ndist.barrier()")
    (place.folder / "resets").unlink()
    assert nb.each("total.item()") == [8, 8]  # no cell was lost, and none ran twice

    (place.folder / "stillborn").touch()
    error = nb.fails("%hpc_ddp restart")
    assert all(text in error for text in ("exit status 3", "allocation is kept")), error
    assert "the restart failed" in nb.fails("%%ddp\npass")
    (place.folder / "stillborn").unlink()
    nb.ok("%hpc_ddp restart")
    nb.assert_sums()


def test_a_cell_does_not_wait_for_ever_on_a_frozen_coordinator(place):
    nb = place.kernel(HPC_DDP_TESTS_TIMEOUT_FACTOR="0.1")
    nb.ok("%hpc_ddp start --cpu-ranks 1\n__import__('hpc_session').current().run('pass')")
    coordinator = psutil.Process(place.records()[0]["process"]["pid"])
    coordinator.suspend()
    try:
        assert "does not answer" in nb.fails("%%ddp\npass", 60)
    finally:
        coordinator.resume()


def test_a_cancelled_start_leaves_nothing_and_an_old_handle_spares_a_newer_session(place):
    nb = place.kernel()
    nb.send(f"{START} --name train")
    until(lambda: (place.home / "sessions/train/session.log").exists())  # its coordinator is on its way
    nb.interrupt()
    assert "cancelled" in nb.wait().error
    place.assert_nothing_left()
    nb.ok(f"{START} --name train --no-wait\nold = __import__('hpc_session').current()")
    place.shell("stop", "train")
    place.kernel().ok(f"{START} --name train --no-wait")
    record = place.home / "sessions/train/record.json"
    nb.ok("old.stop()")
    assert "stopped by the user" in nb.fails("%%ddp\npass")
    assert json.loads(record.read_text())["ended"] is None
    assert place.status("train")["state"] in ("starting", "ready")


@pytest.mark.cluster
def test_a_job_that_was_queued_although_its_submission_failed_is_used(place):
    (place.folder / "sbatch").write_text('#!/bin/bash\n/usr/bin/sbatch "$@" >/dev/null\necho timed out >&2; exit 1\n')
    (place.folder / "sbatch").chmod(0o755)
    nb = place.kernel("login", PATH=f"{place.folder}:{place.env['PATH']}")
    nb.ok("%hpc_ddp start --gpus 1 --device cpu --scheduler slurm")
    assert lab("squeue", "-h", "-o", "%i") == nb.status()["job_id"]


@pytest.mark.cluster
def test_a_job_whose_submission_hangs_is_found_and_cancelled(place):
    (place.folder / "sbatch").write_text('#!/bin/bash\n/usr/bin/sbatch --hold "$@" >/dev/null\nsleep 600\n')
    (place.folder / "sbatch").chmod(0o755)
    nb = place.kernel("login", PATH=f"{place.folder}:{place.env['PATH']}", HPC_DDP_TESTS_TIMEOUT_FACTOR="0.1")
    nb.send("%hpc_ddp start --gpus 1 --device cpu --scheduler slurm")
    until(lambda: "hpc-ddp" in lab("squeue", "-h", "-o", "%j"))
    nb.interrupt()
    assert "and its job with it" in nb.wait().error
    assert "hpc-ddp" not in lab("squeue", "-h", "-o", "%j")
