"""However a session ends, the user's code gets its chance to save."""

import gzip
import os
import re
import signal
import subprocess
import zipfile

import psutil
import pytest
from harness import BIN, until
from training import RESUMABLE, SAVE

# What a plain kernel finishes when it exits. The module holds its files beyond the notebook's variables.
LOOSE_ENDS = """
import atexit, concurrent.futures, ctypes, gzip, os, sys, threading, time, types, zipfile
me = os.environ.get('RANK', 'kernel')
os.makedirs(me, exist_ok=True)
def write(name, delay=0, me=me, time=time): time.sleep(delay); open(f'{me}/{name}', 'w').write('done')
atexit.register(write, 'handler')
plain = open(f'{me}/plain', 'w'); plain.write('done')
archive = zipfile.ZipFile(f'{me}/archive', 'w'); archive.writestr('inside', 'done')
sys.modules['held'] = held = types.ModuleType('held')
held.file = gzip.open(f'{me}/zipped', 'wt'); held.file.write('done')
libc = ctypes.CDLL(None); libc.fopen.restype = ctypes.c_void_p
libc.fputs(b'done', ctypes.c_void_p(libc.fopen(f'{me}/from-c'.encode(), b'w')))
pool = concurrent.futures.ThreadPoolExecutor(1); pool.submit(write, 'pool', 0.5)
threading.Thread(target=write, args=['thread', 0.5]).start()
"""


def finished(folder):
    found = {name: (folder / name).read_text() for name in ("handler", "plain", "from-c", "pool", "thread")}
    found["zipped"] = gzip.decompress((folder / "zipped").read_bytes()).decode()
    with zipfile.ZipFile(folder / "archive") as archive:
        return found | {"archive": archive.read("inside").decode()}


def is_gone(process):
    return not process.is_running() or process.status() == "zombie"


def agent(place):
    return next(process for process in place.processes("node") if "hpc_session.node" in process.cmdline())


def signal_the_job(place, number):
    """As PBS and LSF do it: every process gets the signal."""
    for process in [agent(place), *agent(place).children(recursive=True)]:
        process.send_signal(number)


def log_of(place, name):
    return "".join(path.read_text() for path in place.home.glob(f"sessions/*/{name}.log"))


def heard(nb, kind):
    """The text of such a notice, which may come with the latest cell or after it."""

    def among(result):
        found = [remark for each in result.of("hpc_spy") for remark in each.get("notices", [])]
        return next((remark["text"] for remark in found if remark["kind"] == kind), None)

    return until(lambda: among(nb.result) or among(nb.ok("pass")))


def kernel_with(place, process, module, **values):
    """In that one process, the module gets these values. Scaling all timeouts could lose a busy node."""
    (site := place.folder / "site").mkdir()
    change = f"vars(importlib.import_module('hpc_session.{module}')).update({values})"
    (site / "sitecustomize.py").write_text(
        f"import importlib, sys\nif 'hpc_session.{process}' in sys.orig_argv: {change}"
    )
    return place.kernel(PYTHONPATH=str(site))


def await_training(nb):
    until(lambda: nb.value("__import__('hpc_session').current().peek('step')") > 5)


# One rank waits for ever in a collective, and the other is in the middle of a checkpoint.
STUCK = """dist.barrier()
class Slow:
    def __reduce__(self):
        open('saving', 'w')
        while not os.path.exists('go'): time.sleep(0.05)
        return str, ('whole',)
torch.save(Slow(), 'slow.pt') if rank else dist.all_reduce(torch.ones(1, device=device)); time.sleep(600)"""


@pytest.mark.both(needs=2)
@pytest.mark.repeats("gloo")
def test_ranks_finish_a_checkpoint_and_exit_as_a_script_does_at_a_restart_and_after_a_signal(place, backend):
    subprocess.run([BIN / "python", "-c", LOOSE_ENDS], cwd=place.folder, env=place.env, check=True, timeout=60)
    expected = finished(place.folder / "kernel")
    nb = place.kernel()
    nb.ok(backend.start(2))
    nb.ok("%%ddp --before-end\nopen('overwritten', 'w')")
    orphan = "int(__import__('subprocess').check_output('setsid sleep 600 >/dev/null 2>&1 & echo $!', shell=True))"
    started = [psutil.Process(pid) for pid in nb.each(orphan)]
    nb.ok(f"%%ddp{LOOSE_ENDS}")
    nb.ok("%hpc_ddp restart")
    assert [finished(place.folder / rank) for rank in "01"] == [expected] * 2
    assert all(map(is_gone, started))
    heard(nb, "before_end_dropped")

    def get_stuck():
        for pattern in ("[01]/*", "slow.pt", "saving", "go"):
            for path in list(place.folder.glob(pattern)):
                path.unlink()
        nb.ok(f"%%ddp --background{LOOSE_ENDS}{STUCK}")
        until((place.folder / "saving").exists)

    def finish_after(transition, times):
        until(lambda: log_of(place, "events").count(transition) == times)
        (place.folder / "go").touch()
        nb.wait()
        assert [finished(place.folder / rank) for rank in "01"] == [expected] * 2
        with zipfile.ZipFile(place.folder / "slow.pt") as archive:
            assert b"whole" in archive.read("slow/data.pkl")
        assert not {"killed", "incomplete_save"} & {*nb.result.notices, *nb.result.remarks}

    get_stuck()
    nb.send("%hpc_ddp restart")
    finish_after("-> restarting", 2)

    # What a thread prints is in the cell's output only if the cell has waited for it.
    nb.ok("%%ddp --before-end --ranks 0\nimport threading\nthreading.Timer(1, print, ['from a thread']).start()")
    get_stuck()
    signal_the_job(place, signal.SIGINT)  # LSF's first
    nb.send("%hpc_ddp wait")
    finish_after("signal_handlers -> stopping", 1)
    assert (place.end_kind(), nb.result.kind, "from a thread" in nb.result.text) == ("signal", "session_ended", True)
    assert not (place.folder / "overwritten").exists()


def test_ranks_that_cannot_exit_are_killed_and_named_and_stop_now_runs_nothing(place):
    nb = kernel_with(place, "node", "protocol.timeouts", TO_EXIT=1)
    nb.ok("%hpc_ddp start --cpu-ranks 2")
    nb.ok("%%ddp --ranks 0\nimport atexit, time\natexit.register(time.sleep, 600)")
    nb.ok("%%ddp --ranks 1 --background\n__import__('ctypes').PyDLL(None).system(b'touch held; sleep 600')")
    until((place.folder / "held").exists)
    nb.ok("%hpc_ddp restart")
    assert "ranks 0, 1" in heard(nb, "killed")

    nb.ok("%%ddp\n__import__('atexit').register(open, 'skipped', 'w')")
    nb.ok("%%ddp --before-end\nopen('skipped', 'w')")
    nb.ok("%hpc_ddp stop --now")
    place.assert_nothing_left()
    assert not (place.folder / "skipped").exists()


@pytest.mark.both(needs=2)
@pytest.mark.repeats("gloo")
def test_stop_lands_the_training_on_a_step_and_the_before_end_cell_saves_it(place, backend):
    nb = place.kernel()
    nb.ok(backend.start(2))
    nb.ok(f"%%ddp{LOOSE_ENDS}{RESUMABLE}")
    assert "line 3" in nb.fails("%%ddp --before-end\nx = 1\nif x", kind="usage")
    nb.fails("%%ddp --before-end\n%hpc_ddp pull x", kind="usage")
    assert not nb.status()["before_end"]
    nb.ok("%%ddp --before-end\nopen('replaced', 'w')")
    resume = "(model, optimizer, scheduler), step = make(), 0; print('resumes at', resumes_exactly())"
    nb.ok(f"%%ddp --before-end\n{SAVE}\n{resume}")
    assert "before-end" in nb.ok("%hpc_ddp export train.py").text
    nb.ok("%%ddp --background\ntrain(10**9)")
    await_training(nb)
    said = nb.ok("%hpc_ddp stop").text
    step = int(said.partition("saved step ")[2].split()[0])
    assert set(re.findall(r"resumes at (\w+)", said)) == {str(step)}
    assert place.records()[0]["epilogue"] in said and f" {step} " in place.records()[0]["epilogue"]
    assert not (place.folder / "replaced").exists()
    assert {text for rank in "01" for text in finished(place.folder / rank).values()} == {"done"}
    place.assert_nothing_left()

    nb.restart()
    nb.fails("%hpc_ddp wait", kind="session_ended")
    assert (nb.result.remarks["stopped_on_step"]["step"], place.end_kind()) == (step, "stopped")
    assert f"saved step {step}" in nb.result.text


def test_a_run_that_finishes_at_night_is_saved_and_read_in_the_morning(place):
    nb = place.kernel()
    nb.ok("%hpc_ddp start --cpu-ranks 2")
    nb.ok("%%ddp --before-end --ranks 1\nopen('saved', 'w').write(str(result)); print('kept', result)")
    nb.ok(
        "%%ddp --background\nimport os, time\nwhile not os.path.exists('night'): time.sleep(0.05)\nresult = 42\nresult"
    )
    assert "--gpus" in nb.fails("%hpc_ddp set --gpus 2", kind="usage")
    assert "--linger 1 s" in place.shell("set", "--linger", "1s")
    nb.restart()
    (place.folder / "night").touch()
    assert place.end_kind() == "no_notebook"
    place.assert_nothing_left()
    assert (place.folder / "saved").read_text() == "42"
    (record,) = place.records()
    greeting = nb.restart().text
    assert all(text in greeting for text in (record["ended"], record["epilogue"], "%hpc_ddp wait"))
    for shown in (nb.ok("%hpc_ddp wait").text, place.shell("wait")):
        assert all(text in shown for text in ("] 42", record["ended"], "[1] kept 42"))


def test_a_before_end_cell_that_misses_a_rank_is_never_called_a_success(place):
    nb = place.kernel()
    nb.ok("%hpc_ddp start --cpu-ranks 2")
    nb.ok("%%ddp --before-end\nopen(f'saved{rank}', 'w')")
    nb.fails("%%ddp\nif rank == 0: __import__('os').kill(__import__('os').getpid(), 15)", kind="died")
    assert nb.result.culprits == [0]
    error = nb.fails("%hpc_ddp stop", kind="broken")
    assert ("rank 0" in error, "SIGTERM" in error, place.end_kind()) == (True, True, "stopped")
    assert [path.name for path in place.folder.glob("saved?")] == ["saved1"]
    assert "SIGTERM" in place.shell("wait", status=1)


@pytest.mark.both(needs=2)
@pytest.mark.repeats("gloo")
def test_signals_reach_each_handler_once_and_only_sigterm_ends_the_session(place, backend):
    nb = kernel_with(place, "coordinator", "coordinator.core.shutdown", _TO_ANSWER=60)
    nb.ok(backend.start(2))
    nb.ok("""%%ddp
import multiprocessing, os, signal, time
got, has_begun = [], multiprocessing.Event()
if rank == 0: signal.signal(signal.SIGUSR1, lambda number, _: got.append(number))
loader = iter(torch.utils.data.DataLoader(range(99), num_workers=1)); next(loader)
child = multiprocessing.Process(target=lambda: (has_begun.set(), time.sleep(600)))
child.start(); has_begun.wait(); child.terminate(); child.join()""")
    assert nb.each("child.exitcode") == [-signal.SIGTERM] * 2
    signal_the_job(place, signal.SIGUSR1)
    agent(place).send_signal(signal.SIGUSR2)
    until(lambda: all(name in log_of(place, "session") for name in ("SIGUSR1", "SIGUSR2")))
    assert nb.each("[got, [next(loader).item() for _ in range(8)][-1]]") == [[[signal.SIGUSR1], 8], [[], 8]]

    nb.ok("%%ddp --before-end\nopen(f'order{rank}', 'a').write(', before-end')")
    nb.send("""%%ddp
got = []
signal.signal(signal.SIGTERM, lambda *_: got.append(1))
dist.barrier(); print('begun')
while not got: time.sleep(0.05)
time.sleep(1.5); dist.barrier()  # without a handler, it would be stopped by now
open(f'order{rank}', 'a').write(f'handled {len(got)}')""")
    nb.wait(lambda result: "begun" in result.text)
    agent(place).terminate()
    assert (nb.wait().status, place.end_kind()) == ("ok", "signal")
    place.assert_nothing_left()
    assert [(place.folder / f"order{rank}").read_text() for rank in (0, 1)] == ["handled 1, before-end"] * 2
    assert "SIGTERM" in nb.fails("%%ddp\n1", kind="ended")


def test_a_time_limit_on_this_machine_sends_the_signal_and_then_saves(place):
    nb = kernel_with(place, "coordinator", "coordinator.core.shutdown", _FOR_HANDLERS=1)
    nb.ok("%hpc_ddp start --cpu-ranks 1 --time 1h --signal SIGUSR1@60s --end-margin 3599s --autosave off")
    nb.fails("%hpc_ddp set --end-margin 2h", kind="usage")
    handlers = "got = []\nfor number in (10, 15): __import__('signal').signal(number, lambda n, _: got.append(n))"
    nb.ok(f"%%ddp\n{RESUMABLE}\n{handlers}")
    nb.ok("%%ddp --background\ntrain(10**9)")
    await_training(nb)
    # The margin counts only once there is such a cell, so this brings the end on.
    nb.ok(f"%%ddp --before-end\n{SAVE}; print('got', got)")
    # The handlers don't end the training, so it is stopped for the before-end cell.
    nb.fails("%hpc_ddp wait", kind="session_ended")
    assert {f"saved step {nb.result.remarks['stopped_on_step']['step']}", "got [10, 15]"} <= set(nb.result.lines)
    assert place.end_kind() == "time_limit"


@pytest.mark.both(needs=2)
@pytest.mark.repeats("gloo")
@pytest.mark.repeats("nccl")
def test_ranks_save_even_when_the_coordinator_is_killed(place, backend):
    nb = place.kernel()
    nb.ok(backend.start(2))
    nb.ok(f"%%ddp\n{RESUMABLE}\n__import__('atexit').register(open, f'exited{{rank}}', 'w')")
    nb.ok("%%ddp --before-end\ntorch.save(model.module.state_dict(), f'alone{rank}.pt'); print('saved alone')")
    nb.ok("%%ddp --background\ntrain(10**9)")
    await_training(nb)
    os.kill(place.records()[0]["process"]["pid"], signal.SIGKILL)
    place.assert_nothing_left(90)
    assert all(zipfile.ZipFile(place.folder / f"alone{rank}.pt").testzip() is None for rank in (0, 1))
    assert all((place.folder / f"exited{rank}").exists() for rank in (0, 1))
    assert "[1] saved alone" in place.shell("logs")
    nb.fails("%hpc_ddp wait", kind="unknown")
