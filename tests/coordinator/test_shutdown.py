"""However a session ends, the user's code gets its chance to save."""

import gzip
import os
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
pool = concurrent.futures.ThreadPoolExecutor(1); pool.submit(write, 'pool', 1.5)
threading.Thread(target=write, args=['thread', 1.5]).start()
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


@pytest.mark.both(needs=2)
def test_ranks_exit_as_a_script_does_at_restart_and_stop_but_not_at_stop_now(place, backend):
    subprocess.run([BIN / "python", "-c", LOOSE_ENDS], cwd=place.folder, env=place.env, check=True, timeout=60)
    expected = finished(place.folder / "kernel")
    nb = place.kernel()
    nb.ok(backend.start(2))
    nb.ok("%%ddp --before-end\nopen('overwritten', 'w')")
    orphan = "int(__import__('subprocess').check_output('setsid sleep 600 >/dev/null 2>&1 & echo $!', shell=True))"
    started = [psutil.Process(pid) for pid in nb.each(orphan)]
    nb.ok(f"%%ddp{LOOSE_ENDS}")
    assert "before-end cell went with the old ranks" in nb.ok("%hpc_ddp restart").text
    assert [finished(place.folder / rank) for rank in "01"] == [expected] * 2
    assert all(map(is_gone, started))

    # One rank waits for ever in a collective, and the other is in the middle of a checkpoint.
    slow = "class Slow:\n    def __reduce__(self): print('saving'); time.sleep(2); return str, ('whole',)"
    stuck = "torch.save(Slow(), 'slow.pt') if rank else dist.all_reduce(torch.ones(1, device=device)); time.sleep(600)"
    for command in ("restart", "stop"):
        for path in [*place.folder.glob("[01]/*"), *place.folder.glob("slow.pt")]:
            path.unlink()
        nb.ok(f"%%ddp --background{LOOSE_ENDS}{slow}\n{stuck}")
        until(lambda: "saving" in place.shell("logs", "--rank", "1") and (place.folder / "slow.pt").exists())
        assert "exit handlers" not in nb.ok(f"%hpc_ddp {command}").text
        assert [finished(place.folder / rank) for rank in "01"] == [expected] * 2
        assert zipfile.ZipFile(place.folder / "slow.pt").testzip() is None
    assert not (place.folder / "overwritten").exists()

    nb.ok(backend.start(1))
    nb.ok("%%ddp\n__import__('atexit').register(open, 'skipped', 'w')")
    nb.ok("%%ddp --before-end\nopen('skipped', 'w')")
    nb.ok("%hpc_ddp stop --now")
    assert not (place.folder / "skipped").exists()


def test_ranks_that_cannot_exit_are_killed_and_named(place):
    nb = place.kernel(HPC_DDP_TESTS_TIMEOUT_FACTOR="0.15")
    nb.ok("%hpc_ddp start --cpu-ranks 3 --end-margin 2s")
    nb.ok("%%ddp\nimport atexit, ctypes, time\natexit.register(time.sleep, 600 * (rank == 1))")
    nb.ok("%%ddp --ranks 2 --background\nctypes.PyDLL(None).system(b'touch held; sleep 600')")
    until((place.folder / "held").exists)
    assert "exit handlers of ranks 1, 2 did not finish" in nb.ok("%hpc_ddp restart").text

    nb.ok("%%ddp --before-end\nimport time\nprint('saving')\nwhile True:\n    try: time.sleep(9)\n    except: pass")
    result = nb.run("%hpc_ddp stop")
    assert all(text in result.text for text in ("[0-2] saving", "is stopped", "stopped after 2 s. Raise --end-margin"))
    assert "your work may not be saved" in result.error
    place.assert_nothing_left()


@pytest.mark.both(needs=2)
def test_stop_lands_the_training_on_a_step_and_the_before_end_cell_saves_it(place, backend):
    nb = place.kernel()
    nb.ok(backend.start(2))
    nb.ok(f"%%ddp\n{RESUMABLE}")
    assert "SyntaxError at line 3" in nb.fails("%%ddp --before-end\nx = 1\nif x")
    assert "can't hold a %hpc_ddp line" in nb.fails("%%ddp --before-end\n%hpc_ddp pull x")
    nb.ok("%%ddp --before-end\nopen('replaced', 'w')")
    assert "in place of the earlier one" in nb.ok(f"%%ddp --before-end\n{SAVE}").text
    assert "the before-end cell" in nb.ok("%hpc_ddp export train.py").text
    nb.ok("%%ddp --background\ntrain(10**9)")
    until(lambda: nb.value("__import__('hpc_session').current().peek('step')") > 20)
    said = nb.ok("%hpc_ddp stop").text
    step = int(said.partition("[0-1] saved step ")[2].split()[0])
    assert f"Training stopped after step {step} on every rank" in said
    assert not (place.folder / "replaced").exists()
    place.assert_nothing_left()

    nb.restart()
    result = nb.run("%hpc_ddp wait")
    assert f"[0-1] saved step {step}" in result.text
    assert "did not finish, since the session was ending: stopped by the user" in result.error
    nb.ok(backend.start(2))
    nb.ok(f"%%ddp\n{RESUMABLE}")
    assert nb.each("resumes_exactly()") == [step] * 2


@pytest.mark.parametrize(
    ("option", "reason"), [("--idle-timeout", "it was idle for 3 s"), ("--linger", "no notebook was attached for 3 s")]
)
def test_a_run_that_finishes_at_night_is_saved_and_read_in_the_morning(place, option, reason):
    nb = place.kernel()
    nb.ok("%hpc_ddp start --cpu-ranks 2")
    nb.ok("%%ddp --before-end --ranks 1\nopen('saved', 'w').write(str(result)); print('kept', result)")
    nb.ok(
        "%%ddp --background\nimport os, time\nwhile not os.path.exists('night'): time.sleep(0.05)\nresult = 42\nresult"
    )
    assert "Unknown option --gpus" in nb.fails("%hpc_ddp set --gpus 2")
    assert f"{option} 3 s" in place.shell("set", option, "3s")
    nb.restart()
    (place.folder / "night").touch()
    place.assert_nothing_left()
    assert (place.folder / "saved").read_text() == "42"
    assert all(text in nb.restart().text for text in (reason, "The before-end cell has run", "%hpc_ddp wait"))
    for shown in (nb.ok("%hpc_ddp wait").text, place.shell("wait")):
        assert all(text in shown for text in ("[0-1] 42", "The cell has finished", reason, "[1] kept 42"))


def test_a_before_end_cell_that_misses_a_rank_is_never_called_a_success(place):
    nb = place.kernel()
    nb.ok("%hpc_ddp start --cpu-ranks 2")
    nb.ok("%%ddp --before-end\nopen(f'saved{rank}', 'w')")
    assert "rank 0" in nb.fails("%%ddp\nif rank == 0: __import__('os').kill(__import__('os').getpid(), 15)")
    assert has_all(nb.fails("%hpc_ddp stop"), "It could not run on rank 0", "died (SIGTERM)")
    assert [path.name for path in place.folder.glob("saved?")] == ["saved1"]
    assert "your work may not be saved" in place.shell("wait", status=1)


def has_all(text, *parts):
    return all(part in text for part in parts)


@pytest.mark.both(needs=2)
def test_signals_reach_each_handler_once_and_only_sigterm_ends_the_session(place, backend):
    nb = place.kernel()
    nb.ok(backend.start(2))
    nb.ok("""%%ddp
import multiprocessing, signal, time
got = []
if rank == 0: signal.signal(signal.SIGUSR1, lambda number, _: got.append(number))
loader = iter(torch.utils.data.DataLoader(range(99), num_workers=1))
child = multiprocessing.Process(target=time.sleep, args=[600]); child.start(); time.sleep(0.3); child.terminate()
child.join()""")
    assert nb.each("child.exitcode") == [-signal.SIGTERM] * 2
    # As PBS does it: every process of the job gets the signal.
    for process in [agent(place), *agent(place).children(recursive=True)]:
        process.send_signal(signal.SIGUSR1)
    agent(place).send_signal(signal.SIGUSR2)
    until(lambda: all(f"The job got SIGUSR{number}" in place.shell("logs") for number in (1, 2)))
    assert nb.each("[got, [next(loader).item() for _ in range(9)][-1]]") == [[[signal.SIGUSR1], 8], [[], 8]]

    nb.ok("%%ddp --before-end\nopen(f'order{rank}', 'a').write(', before-end')")
    nb.send("""%%ddp
got = []
signal.signal(signal.SIGTERM, lambda *_: got.append(1))
print('begun')
while not got: time.sleep(0.05)
time.sleep(2); dist.barrier()
open(f'order{rank}', 'a').write(f'handled {len(got)}')""")
    nb.wait(lambda result: "[0-1] begun" in result.text)
    agent(place).terminate()
    assert nb.wait().status == "ok"
    place.assert_nothing_left()
    assert [(place.folder / f"order{rank}").read_text() for rank in (0, 1)] == ["handled 1, before-end"] * 2
    assert "got SIGTERM.\nThat is how a scheduler" in nb.fails("%%ddp\n1")


SLOW = """
import os, threading, time
class Slow:
    def __reduce__(self): print('begun'); time.sleep(4); return str, ('whole',)
"""


def test_sigterm_waits_for_a_checkpoint_under_way_and_for_one_in_a_thread(place):
    nb = place.kernel(HPC_DDP_TESTS_TIMEOUT_FACTOR="0.1")  # the exit's own wait for threads would be too short
    nb.ok("%hpc_ddp start --cpu-ranks 2")
    nb.ok("%%ddp --before-end --ranks 0\nthreading.Thread(target=torch.save, args=[Slow(), 'thread.pt']).start()")
    nb.send(f"%%ddp{SLOW}if rank == 0: torch.save(Slow(), 'main.pt')\ndist.barrier(); time.sleep(600)")
    nb.wait(lambda result: "begun" in result.text)
    # As LSF does it: SIGINT, to every process of the job.
    for process in [agent(place), *agent(place).children(recursive=True)]:
        process.send_signal(signal.SIGINT)
    assert "The before-end cell has run" in nb.wait().error
    assert [zipfile.ZipFile(place.folder / name).testzip() for name in ("main.pt", "thread.pt")] == [None] * 2


def test_a_time_limit_on_this_machine_sends_the_signal_and_then_saves(place):
    nb = place.kernel()
    assert "--time is only 60 s" in nb.fails("%hpc_ddp start --cpu-ranks 1 --time 1m --signal USR1@5m")
    nb.ok("%hpc_ddp start --cpu-ranks 1 --time 1h --signal SIGUSR1@60s")
    nb.ok(f"%%ddp\n{RESUMABLE}\nfrom signal import signal")
    nb.ok("%%ddp\nfor number in (10, 15): signal(number, lambda number, _: print('got', number))")
    assert "would end the session now" in nb.fails("%hpc_ddp set --end-margin 2h")
    nb.ok(f"%%ddp --before-end\n{SAVE}")
    nb.send("%%ddp\ntrain(10**9)")
    until(lambda: place.status()["state"] == "running")
    place.shell("set", "--end-margin", f"{place.status()['seconds_left'] - 6}s")
    # These handlers don't end the training, so it is stopped for the before-end cell.
    result = nb.wait()
    assert [line for line in result.lines if line.startswith("got")] == ["got 10", "got 15"]
    assert has_all(result.error, "it reached its time limit", "Training stopped after", "The before-end cell has run")


@pytest.mark.both(needs=2)
def test_ranks_save_even_when_the_coordinator_is_killed(place, backend):
    nb = place.kernel()
    nb.ok(backend.start(2))
    nb.ok(f"%%ddp\n{RESUMABLE}\n__import__('atexit').register(open, f'exited{{rank}}', 'w')")
    nb.ok("%%ddp --before-end\ntorch.save(model.module.state_dict(), f'alone{rank}.pt'); print('saved alone')")
    nb.ok("%%ddp --background\ntrain(10**9)")
    until(lambda: nb.value("__import__('hpc_session').current().peek('step')") > 5)
    os.kill(place.records()[0]["process"]["pid"], signal.SIGKILL)
    place.assert_nothing_left(60)
    assert all(zipfile.ZipFile(place.folder / f"alone{rank}.pt").testzip() is None for rank in (0, 1))
    assert all((place.folder / f"exited{rank}").exists() for rank in (0, 1))
    assert "[1] saved alone" in place.shell("logs")
    assert "is not known" in nb.fails("%hpc_ddp wait")
