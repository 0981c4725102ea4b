"""What could leak, mislead or reach another notebook under the default settings."""

import json
import re
import stat
import subprocess
import sys

import pytest
from harness import BIN, until

from hpc_session.errors import HpcSessionError
from hpc_session.ui import parser

both = pytest.mark.both(needs=2)


def save_notebook(folder, *cells):
    notebook = {"cells": [{"cell_type": "code", "source": cell} for cell in cells]}
    (folder / "a.ipynb").write_text(json.dumps(notebook))


def test_an_export_keeps_values_private_and_its_job_gets_them_and_the_sessions_order_of_a_set(place):
    place.configure('[defaults]\nenv = {A = "hush-a"}\nsetup = ["export B=hush-b"]')
    (place.folder / "beside.py").touch()
    nb = place.kernel()
    nb.ok("%hpc_ddp start --cpu-ranks 2 --env C=hush-c")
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
    assert "Check" not in said
    assert {*"ACDFG", "NCCL_E", "--setup"} <= set(re.findall(r"[\w-]+", said))
    assert [path.name for path in place.folder.glob("job.*") if "hush" in path.read_text()] == ["job.env"]
    assert stat.S_IMODE((place.folder / "job.env").stat().st_mode) == 0o600
    (elsewhere := place.folder / "elsewhere").mkdir()
    torchrun = [BIN / "torchrun", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2", "../job.py"]
    by_hand = {name: f"hush-{name[-1].lower()}" for name in ("A", "B", "C", "NCCL_E")}
    for argv, env, folder in ((["bash", "../job.sh"], {}, place.folder), (torchrun, by_hand, elsewhere)):
        for path in folder.glob("seen*"):
            path.unlink()
        subprocess.run(argv, cwd=elsewhere, env=place.env | env, check=True, timeout=120)
        assert [json.loads((folder / f"seen{rank}").read_text()) for rank in (0, 1)] == expected
    (place.folder / "job.env").unlink()
    assert subprocess.run(["bash", "job.sh"], cwd=place.folder, env=place.env, timeout=120).returncode


@pytest.mark.parametrize(
    "change", ["if True: n = 3", "n += 1", "for n in [3]: pass", "def f():\n  global n; n = 3\nf()", "%%time\nn = 3"]
)
def test_an_export_takes_no_outdated_variable(place, change):
    save_notebook(place.folder, "n = 2", change, "%hpc_ddp?", "%hpc_ddp start --cpu-ranks $n", "%%ddp\n1")
    assert "--cpu-ranks" in place.shell("export", "a.ipynb", "a.py", status=1)
    place.shell("export", "a.ipynb", "a.py", "--cpu-ranks", "3")
    assert re.search(r"--nproc-per-node \S*3", (place.folder / "a.node.sh").read_text())


@pytest.mark.parametrize("line", ["stop --all=no", "status --json=0", "export a.py --force=no", "logs --follow=off"])
def test_a_switch_takes_no_value(line):
    with pytest.raises(HpcSessionError):
        parser.parse(line.split(), "shell")


def test_a_notebook_reaches_anothers_session_only_by_its_name(place):
    for name in "ab":
        (place.folder / f"{name}.ipynb").touch()
    a, b = (place.kernel(JPY_SESSION_NAME=str(place.folder / f"{name}.ipynb")) for name in "ab")
    a.ok("%hpc_ddp start --cpu-ranks 1 --name theirs")
    a.ok("%%ddp --background\nwhile not __import__('os').path.exists('free'): __import__('time').sleep(0.05)")
    a.kill()
    for command in ("interrupt", "set --linger 1s", "status", "monitor", "logs", "wait", "stacks", "attach", "stop"):
        assert "theirs" in b.fails(f"%hpc_ddp {command}", 30)
    (place.folder / "free").touch()
    b.ok("%hpc_ddp wait theirs")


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
    assert re.search("rank 0: RuntimeError.*nowhere", result.error), result.text
    nb.assert_sums()


@pytest.mark.parametrize(("first", "expected"), [("pass", "nowhere"), ("dist.barrier()", "did not run")])
def test_a_rank_that_was_freed_by_the_stop_button_says_that_it_did_not_save(nb, first, expected):
    result = nb.stop(f"""%%ddp
try: print('begun'); __import__('time').sleep(600) if rank else dist.barrier()
except KeyboardInterrupt: pass
if rank == 0: {first}; torch.save(1, 'no' + 'where/last.pt')""")
    assert expected in result.text
    nb.assert_sums()


def test_a_copy_replaces_no_name_by_an_older_or_undecorated_definition(nb):
    nb.ok("""import torch
@torch.no_grad()
def evaluate(): return torch.is_grad_enabled()
def run(): return evaluate()
hooks = {'eval': evaluate}
%hpc_ddp push run
%hpc_ddp push hooks""")
    assert not any(nb.each("run()"))


@both
def test_a_mesh_after_a_destroyed_group_gets_the_sessions(nb):
    for _ in range(2):
        nb.ok("%%ddp\ndist.destroy_process_group(); dist.init_device_mesh(device.type, (world_size,));", 60)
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
    assert re.search("--rank all|same collectives", nb.fails(f"%%ddp\n{call}", 60))


@both
@pytest.mark.packages("accelerate")
def test_each_launch_has_its_own_precision(nb):
    nb.ok("""%%ddp
from accelerate import Accelerator, notebook_launcher
used = []
for precision in ('bf16', 'no'):
    notebook_launcher(lambda: used.append(Accelerator().mixed_precision), (), world_size, precision)""")
    assert nb.each("used")[0] == ["bf16", "no"]


@both
def test_copies_keep_attributes_and_layout_and_can_be_saved(nb):
    nb.ok("""import dataclasses, io, torch
@dataclasses.dataclass
class Config:
    rate: float = 0.1
config, conv = Config(), torch.nn.Conv2d(3, 4, 2).to(memory_format=torch.channels_last)
conv.weight.no_decay, turned = True, torch.arange(24.0).view(2, 3, 4).permute(2, 0, 1)
%hpc_ddp push config conv turned""")
    facts = "[conv.weight.stride(), conv.weight.no_decay, conv.weight.tolist(), turned.stride(), turned.tolist()]"
    expected = nb.value(facts)
    assert nb.each(facts)[1] == expected
    nb.ok("""%%ddp
import io; torch.save(config, io.BytesIO())
class Net(torch.nn.Sequential): pass
net = Net(conv.to(device))
%hpc_ddp pull net conv turned""")
    nb.ok("torch.save(net, io.BytesIO())")
    assert nb.value(facts) == expected


def test_code_from_another_python_is_refused_and_data_is_not(nb):
    nb.ok("from unittest.mock import patch\ndef score(x): return x\nnumbers = [1]")
    as_another = "with patch('hpc_session.values.serialization.MAGIC_NUMBER', b'other'): get_ipython().run_line_magic"
    assert "compiled by Python" in nb.fails(f"{as_another}('hpc_ddp', 'push score')")
    nb.ok(f"{as_another}('hpc_ddp', 'push numbers')")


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


def test_a_rank_that_gets_no_thread_fails_the_start(place):
    (place.folder / "sitecustomize.py").write_text("""import sys, threading
def start(thread, start=threading.Thread.start):
    if 'IOPub' in thread.name: raise RuntimeError("can't start new thread")
    start(thread)
if 'hpc_session.engine.forkserver' in sys.orig_argv: threading.Thread.start = start""")
    assert "limit of processes" in place.kernel(PYTHONPATH=str(place.folder)).fails("%hpc_ddp start --cpu-ranks 1", 60)


@pytest.mark.packages("jupyter_server")
def test_with_no_page_open_the_monitor_stops_filling_the_servers_buffer(place):
    """The server is Jupyter's own, and its buffer is read from inside it."""
    (place.folder / "away.py").write_text("""
import asyncio, json, time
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
    page = await websocket_connect(url)
    code = '''%load_ext hpc_session
import hpc_session.client.owner as audience; audience._ASK_EVERY = 0
%hpc_ddp start --cpu-ranks 1'''
    header = dict(msg_id='1', msg_type='execute_request', session='s', username='', version='5.3')
    page.write_message(json.dumps(dict(header=header, parent_header={}, metadata={}, channel='shell',
                                       content=dict(code=code, silent=False))))
    await next_update(page)
    page.close()
    await asyncio.sleep(9)  # in which four updates would come
    kept = len(app.kernel_manager._kernel_buffers[name]['buffer'])
    page = await websocket_connect(url)
    print(json.dumps([kept <= 1, [await next_update(page) for _ in range(kept + 2)][-1]]))
    await app.kernel_manager.shutdown_all(now=True)
app.start_app = lambda: None
app.write_server_info_file()
app.io_loop.run_sync(main, timeout=120)
""")
    env = place.env | {"JUPYTER_RUNTIME_DIR": str(place.folder), "JUPYTER_CONFIG_DIR": str(place.folder)}
    done = subprocess.run([sys.executable, "away.py"], cwd=place.folder, env=env, capture_output=True, timeout=150)
    assert json.loads(done.stdout or "null") == [True, "execute_request"], done.stderr.decode()[-2000:]
    until(lambda: place.records())
