"""What could leak, mislead or reach another notebook under the default settings."""

import json
import os
import re
import stat
import subprocess
import sys

import pytest
from harness import BIN

from hpc_session.errors import HpcSessionError
from hpc_session.ui import parser, shared_commands


def both(test):
    return pytest.mark.both(needs=2)(pytest.mark.repeats("gloo")(test))


@pytest.fixture
def export(place, monkeypatch, capsys):
    """Saves a notebook, and exports it as the shell command does. Returns what that says."""

    def export(cells, *options):
        notebook = {"cells": [{"cell_type": "code", "source": cell} for cell in cells]}
        (place.folder / "a.ipynb").write_text(json.dumps(notebook))
        shared_commands.perform(parser.parse(["export", "a.ipynb", "a.py", "--force", *options], "shell"))
        return "".join(capsys.readouterr())

    monkeypatch.setattr(os, "environ", place.env)
    monkeypatch.chdir(place.folder)
    return export


@pytest.mark.repeats("gloo")
def test_an_export_keeps_values_private_and_its_job_gets_them_and_the_sessions_order_of_a_set(place):
    place.configure('[defaults]\nenv = {A = "hush-a"}\nsetup = ["export B=hush-b"]')
    (place.folder / "beside.py").touch()
    nb = place.kernel()
    nb.ok("%hpc_ddp start --cpu-ranks 1 --env C=hush-c")
    nb.ok("import os; os.umask(0o022); os.environ.update(D='hush-d \\n\"$(x)\\'', NCCL_E='hush-e')")
    nb.ok("""%%ddp
%env F=hush-f
!true --token hush-0
import beside, json, os
os.environ['G'] = 'hush-g'; first = os.environ['G']; os.environ.update(G='hush-h')
display('a plot', display_id=True).update('another')
seen = [[os.environ[name] for name in ('A', 'B', 'C', 'D', 'NCCL_E', 'F', 'G')], first, list(set('abcdefghij'))]
json.dump(seen, open(f'seen{rank}', 'w'))""")
    expected = nb.each("seen")
    said = nb.ok("%hpc_ddp export job.py\n%hpc_ddp stop").text
    assert {*"ACDFG", "NCCL_E", "--setup"} <= set(re.findall(r"[\w-]+", said))
    assert [path.name for path in place.folder.glob("job.*") if "hush" in path.read_text()] == ["job.env"]
    assert stat.S_IMODE((place.folder / "job.env").stat().st_mode) == 0o600
    (elsewhere := place.folder / "elsewhere").mkdir()
    torchrun = [BIN / "torchrun", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=1", "../job.py"]
    by_hand = {name: f"hush-{name[-1].lower()}" for name in ("A", "B", "C", "NCCL_E")}
    for argv, env, folder in ((["bash", "../job.sh"], {}, place.folder), (torchrun, by_hand, elsewhere)):
        for path in folder.glob("seen*"):
            path.unlink()
        subprocess.run(argv, cwd=elsewhere, env=place.env | env, check=True, timeout=120)
        assert [json.loads((folder / "seen0").read_text())] == expected
    (place.folder / "job.env").unlink()
    assert subprocess.run(["bash", "job.sh"], cwd=place.folder, env=place.env, timeout=120).returncode


@pytest.mark.parametrize(
    "change", ["if True: n = 3", "n += 1", "for n in [3]: pass", "def f():\n  global n; n = 3\nf()", "%%time\nn = 3"]
)
def test_an_export_takes_no_outdated_variable(place, export, change):
    cells = ["n = 2", change, "%hpc_ddp?", "%hpc_ddp start --cpu-ranks $n", "%%ddp\n1"]
    with pytest.raises(HpcSessionError, match="--cpu-ranks") as refusal:
        export(cells)
    assert refusal.value.kind == "usage"
    export(cells, "--cpu-ranks", "3")
    assert re.search(r"--nproc-per-node \S*3", (place.folder / "a.node.sh").read_text())


def test_an_exports_words_warn_only_of_a_variable_that_it_cannot_keep_private(export):
    for code, warns in {
        "os.environ['A'] = 'a'; os.environ.update(B='b')": False,
        "os.environ['A'] = f()": True,
    }.items():
        assert ("for secrets" in export([f"%%ddp\n{code}"], "--cpu-ranks", "1")) == warns


@pytest.mark.parametrize("line", ["stop --all=no", "status --json=0", "export a.py --force=no", "logs --follow=off"])
def test_a_switch_takes_no_value(line):
    with pytest.raises(HpcSessionError) as refusal:
        parser.parse(line.split(), "shell")
    assert refusal.value.kind == "usage"


@both
@pytest.mark.parametrize("handler", ["except KeyboardInterrupt", "finally"])
def test_a_save_that_fails_after_the_stop_button_fails_the_cell(nb, handler):
    result = nb.stop(f"""%%ddp
model = DDP(torch.nn.Linear(4, 1).to(device)); optimizer = torch.optim.SGD(model.parameters(), 0.01)
try:
    for step in range(10**9):
        model(torch.ones(4, device=device)).backward(); optimizer.step()
        if step == 5: print('begun')
{handler}:
    if rank == 0: torch.save(model.state_dict(), 'no' + 'where/last.pt')""")
    assert (result.status, result.cause, result.culprits) == ("error", "exception", [0]), result.text
    assert "nowhere" in result.error
    nb.assert_sums()


@pytest.mark.parametrize(("first", "expected"), [("pass", "nowhere"), ("dist.barrier()", "did not run")])
def test_a_rank_that_was_freed_by_the_stop_button_has_words_for_the_save_that_it_missed(nb, first, expected):
    result = nb.stop(f"""%%ddp
try: print('begun'); __import__('time').sleep(600) if rank else dist.barrier()
except KeyboardInterrupt: pass
if rank == 0: {first}; torch.save(1, 'no' + 'where/last.pt')""")
    assert expected in result.text
    nb.assert_sums()


@both
def test_a_mesh_after_a_destroyed_group_gets_the_sessions(nb):
    for _ in range(2):
        nb.ok("%%ddp\ndist.destroy_process_group(); dist.init_device_mesh(device.type, (world_size,));")
    nb.assert_sums()


@both
@pytest.mark.parametrize(
    "call",
    [
        "mp.spawn(fill, (torch.zeros(9).share_memory_(),), world_size)",
        "mp.spawn(fill, (torch.zeros(9),), world_size)",
        "mp.spawn(lambda index, box: None, ({'queue': mp.SimpleQueue()},), world_size)",
        "queue = mp.SimpleQueue(); mp.spawn(lambda index: queue.put(index), (), world_size)",
        "if rank == 0: mp.spawn(lambda index: None, nprocs=world_size)",
    ],
    ids=["shared tensor", "plain tensor", "queue", "global queue", "one rank"],
)
def test_a_spawn_that_real_processes_would_do_otherwise_fails(nb, call):
    nb.ok("%%ddp\nimport torch.multiprocessing as mp\ndef fill(index, scores): scores[index] = 1")
    if call.startswith("if rank"):
        nb.fails(f"%%ddp\n{call}", kind="deadlock")
    else:
        assert "--rank all" in nb.fails(f"%%ddp\n{call}", kind="exception")


@both
def test_gather_says_what_it_did_not_join(nb):
    nb.ok("%%ddp\nanswers, alike = [rank], [1]")
    assert "--rank all" in nb.ok("%hpc_ddp pull answers --gather").text
    assert nb.ok("%hpc_ddp pull alike --gather").text == ""


@both
def test_compare_tells_functions_and_a_layers_settings_apart(nb):
    nb.ok("""%%ddp
code = (lambda x: x + 1) if rank else (lambda x: x * 2)
closure, same = (lambda n: lambda: n)(rank), lambda x: x
rate, mode = torch.nn.Dropout(0.5 if rank else 0.1), torch.nn.Dropout().train(rank == 0)
layer = torch.nn.Sequential(torch.nn.ReLU() if rank else torch.nn.Tanh())""")
    nb.ok("found = __import__('hpc_session').current().compare('same', 'code', 'closure', 'rate', 'mode', 'layer')")
    assert nb.value("list(found.values())") == [True] + [False] * 5


@pytest.mark.cluster
def test_slurms_ranks_know_their_share_of_the_cpus(place):
    nb = place.kernel("login")
    nb.ok("%hpc_ddp start --gpus 2 --nodes 1 --device cpu --cpus-per-gpu 3")
    assert nb.each("__import__('os').environ['SLURM_CPUS_PER_TASK']") == ["3", "3"]


def test_a_rank_that_gets_no_thread_fails_the_start_with_words_on_the_limit(place):
    (place.folder / "sitecustomize.py").write_text("""import sys, threading
def start(thread, start=threading.Thread.start):
    if 'IOPub' in thread.name: raise RuntimeError("can't start new thread")
    start(thread)
if 'hpc_session.engine.forkserver' in sys.orig_argv: threading.Thread.start = start""")
    nb = place.kernel(PYTHONPATH=str(place.folder))
    assert "limit of processes" in nb.fails("%hpc_ddp start --cpu-ranks 1", kind="start_failed")


@pytest.mark.packages("jupyter_server")
def test_with_no_page_open_the_monitor_stops_filling_the_servers_buffer(place):
    """The server is Jupyter's own, and its buffer is read from inside it."""
    (place.folder / "away.py").write_text("""
import asyncio, json, os
from jupyter_server.serverapp import ServerApp
from tornado.httpclient import HTTPRequest
from tornado.websocket import websocket_connect
app = ServerApp.instance()
app.initialize(['--allow-root', '--ip=127.0.0.1', '--IdentityProvider.token=t', '--no-browser'], find_extensions=False)
async def main():
    name = await app.kernel_manager.start_kernel()
    url = f'ws://127.0.0.1:{app.port}/api/kernels/{name}/channels?token=t&session_id=s'
    async def next_update(page):
        while (message := json.loads(await page.read_message()))['msg_type'] != 'update_display_data': pass
        return message['parent_header']['msg_type']
    async def kept_after(looks):  # at each of which an update was due
        while not os.path.exists('looks') or os.path.getsize('looks') < looks: await asyncio.sleep(0.05)
        return len(app.kernel_manager._kernel_buffers[name]['buffer'])
    page = await websocket_connect(url)
    code = '''%load_ext hpc_session
from hpc_session.client import owner
from hpc_session.ui import monitor
def connections(ask=owner.connections):
    if (pages := ask()) == 0:
        with open('looks', 'a') as file: file.write('.')
    return pages
owner.connections, owner._ASK_EVERY, monitor.PERIOD, monitor._AT_REST = connections, 0, 0.05, 0
%hpc_ddp start --cpu-ranks 1 --setup 'sleep 600' --no-wait'''
    header = dict(msg_id='1', msg_type='execute_request', session='s', username='', version='5.3')
    page.write_message(json.dumps(dict(header=header, parent_header={}, metadata={}, channel='shell',
                                       content=dict(code=code, silent=False))))
    await next_update(page)
    page.close()
    early = await kept_after(2)
    kept = await kept_after(os.path.getsize('looks') + 10)
    page = await websocket_connect(url)
    print(json.dumps([kept - early <= 1, [await next_update(page) for _ in range(kept + 2)][-1]]))
    await app.kernel_manager.shutdown_all(now=True)
app.start_app = lambda: None
app.write_server_info_file()
app.io_loop.run_sync(main, timeout=120)
""")
    env = place.env | {"JUPYTER_RUNTIME_DIR": str(place.folder), "JUPYTER_CONFIG_DIR": str(place.folder)}
    done = subprocess.run([sys.executable, "away.py"], cwd=place.folder, env=env, capture_output=True, timeout=150)
    assert json.loads(done.stdout or "null") == [True, "execute_request"], done.stderr.decode()[-2000:]
