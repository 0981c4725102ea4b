"""`run` and `export`, against torchrun and against the notebook's own results."""

import json
import re
import subprocess
import sys

import pytest
from harness import until
from training import assert_quiet, printed, repeats_gloo

both = pytest.mark.both(needs=2)
PROJECT = """
import atexit, gzip, json, logging, os, sys, threading, time, weakref
import torch, torch.distributed as dist, torch.multiprocessing as mp
from accelerate import Accelerator
from . import settings
name, precision = sys.argv[1:]
def path(kind): return f'{name}-{os.environ["RANK"]}.{kind}'
logging.basicConfig(filename=path('log'), level=logging.INFO, format='%(message)s')
logging.getLogger('trainer').addHandler(logging.FileHandler(path('own')))
logging.getLogger('trainer').info('run %s', name)
mp.set_start_method('spawn')
dist.init_process_group('nccl' if torch.cuda.is_available() else 'gloo')
accelerator = Accelerator(mixed_precision=precision, cpu=not torch.cuda.is_available())
subgroup = dist.new_group([0, 1])
seen = [settings.RATE, torch.is_grad_enabled(), str(torch.get_default_dtype()), os.environ.get('LEFT'), __name__,
        os.path.basename(sys.argv[0]), accelerator.mixed_precision, accelerator.num_processes, 'cells' in globals(),
        torch.is_autocast_enabled('cpu')]
table, packed = open(path('json'), 'w'), gzip.open(path('gz'), 'wt')
json.dump(seen, table); packed.write(name); atexit.register(packed.close)
threading.Thread(target=lambda: (time.sleep(0.2), open(path('late'), 'w').close())).start()
torch.set_grad_enabled(False); torch.set_default_dtype(torch.float64); os.environ['LEFT'] = 'over'
weights = torch.ones(3); torch.probe = weakref.ref(weights); torch.held = [lambda: weights]
torch.autocast('cpu').__enter__()
dist.destroy_process_group()
"""
CELLS = [
    "%env RATE=0.05\n%env MY_TOKEN=hush\n%cd data\nimport sys\nsys.path.append('src')",
    """%%ddp
import json, os
dist.init_process_group()
torch.manual_seed(0)
model = DDP(torch.nn.Linear(8, 2).to(device))
optimizer = torch.optim.AdamW(model.parameters(), float(os.environ['RATE']))
for _ in range(5):
    optimizer.zero_grad(); model(torch.randn(4, 8)[rank::2].to(device)).pow(2).mean().backward(); optimizer.step()
alone = dist.new_group([0], backend='gloo')
count = torch.ones(1); dist.all_reduce(count)
import sys; sys.exit(0)""",
    "print('a plot')",
    "%%ddp\ndist.init_process_group('gloo'); dist.all_reduce(count); name = dist.get_backend(); rank = 'of a LoRA'",
    """%%ddp --ranks 1
import time; time.sleep(0.5); import helper
open('result', 'w').write(json.dumps([[p.tolist() for p in model.parameters()], helper.V, count.item(), name]))""",
    "%%ddp\nassert os.path.exists('result')",
]


@pytest.fixture(scope="module")
def nb(shared_place, backend):
    kernel = shared_place.kernel()
    kernel.ok(backend.start(2))
    return kernel


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def on_both(line):
    return {0: [line], 1: [line]}


def save_notebook(path, cells):
    made = [cell if isinstance(cell, dict) else {"source": cell.splitlines(keepends=True)} for cell in cells]
    path.write_text(json.dumps({"nbformat": 4, "cells": [{"cell_type": "code"} | cell for cell in made]}))


@pytest.mark.packages("accelerate")
@both
@repeats_gloo
def test_a_second_run_is_like_a_torchrun(nb, shared_place):
    def files(folder, name):
        found = {path.name[1:]: path.read_bytes() for path in folder.glob(f"{name}-*")}
        return {key: len(data) if key.endswith("gz") else data for key, data in found.items()}

    folder = shared_place.folder / "project"
    write(folder, {"pkg/__init__.py": "", "pkg/train.py": PROJECT, "pkg/settings.py": "RATE = 1"})
    nb.ok("%cd project")
    nb.ok("%%ddp\nimport pkg.settings; cells = 1")
    assert_quiet(nb.ok("%hpc_ddp run -m pkg.train a no"))
    assert nb.each("torch.probe() is None") == [True, True]
    first = files(folder, "a")
    write(folder, {"pkg/settings.py": "RATE = 222"})
    assert_quiet(nb.ok("%hpc_ddp run -m pkg.train b bf16"))
    ours = files(folder, "b")
    for path in folder.glob("b-*"):
        path.unlink()
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--rdzv-endpoint=127.0.0.1:0", "--rdzv-backend=c10d"]
    argv = [*torchrun, "--nproc-per-node=2", "-m", "pkg.train", "b", "bf16"]
    subprocess.run(argv, cwd=folder, env=shared_place.env, check=True, timeout=150)
    assert (ours, len(ours)) == (files(folder, "b"), 10)
    assert files(folder, "a") == first
    assert nb.each("[pkg.settings.RATE, torch.is_grad_enabled()]") == [[1, True]] * 2
    nb.ok("%cd ..")
    nb.assert_sums()


@both
@repeats_gloo
def test_a_scripts_helpers_end_with_it_and_its_modules_come_first(nb, shared_place):
    script = """
import comm, concurrent.futures, multiprocessing, os, threading, time
pool = concurrent.futures.ProcessPoolExecutor(1); print(pool.submit(abs, comm.V).result())
multiprocessing.Process(target=lambda: (time.sleep(0.3), open(f'child{os.environ["RANK"]}', 'w'))).start()
multiprocessing.Process(target=time.sleep, args=[600], daemon=True).start()
def spin():
    while not STOP: time.sleep(0.01)
STOP = False; threading.Thread(target=spin, name='spin', daemon=True).start()"""
    write(shared_place.folder, {"helpers/comm.py": "V = -3", "helpers/main.py": script})
    assert printed(nb.ok("%hpc_ddp run helpers/main.py")) == on_both("3")
    assert len(list(shared_place.folder.glob("child?"))) == 2
    assert_quiet(nb.ok("%%ddp\nimport comm, multiprocessing, threading; comm.create_comm;"))
    left = "[len(multiprocessing.active_children()), 'spin' in str(threading.enumerate())]"
    until(lambda: nb.each(left) == [[0, False]] * 2)


@both
@repeats_gloo
def test_the_options_of_run(nb, shared_place):
    write(shared_place.folder, {"echo.py": "import sys; print(sys.argv[1:], 'given' in globals()); made = 1"})
    nb.ok("%%ddp\ngiven = 1")
    assert printed(nb.ok("%hpc_ddp run echo.py --help -i")) == on_both("['--help', '-i'] False")
    assert printed(nb.ok("%hpc_ddp run -i echo.py")) == on_both("[] True")
    assert nb.each("made") == [1, 1]
    write(shared_place.folder, {"patch.py": "import torch; torch.nn.Identity.forward = lambda self, x: 2 * x"})
    assert "torch.nn.modules.linear.Identity.forward" in nb.ok("%hpc_ddp run patch.py").text
    assert "--fresh  " in nb.ok("%hpc_ddp run --help").text
    assert "no.such" in nb.fails("%hpc_ddp run -m no.such")
    assert re.search("--nproc_per_node.*torchrun", nb.fails("%hpc_ddp run --nproc_per_node=2 echo.py", kind="usage"))
    assert printed(nb.ok("%hpc_ddp run --fresh -i echo.py")) == on_both("[] False")


@both
@repeats_gloo
@pytest.mark.repeats("nccl")
def test_an_exported_session_gives_the_notebooks_result_under_torchrun(nb, shared_place, backend):
    folder = shared_place.folder
    write(folder, {"data/src/helper.py": "V = 7", "helper.py": "V = 'beside the script'"})
    nb.ok("%hpc_ddp restart")
    nb.ok("%%ddp\nfirst = 1\n%hpc_ddp export plain.py")
    assert f'else "{backend.name}"' in (folder / "plain.py").read_text()
    for cell in CELLS:
        nb.ok(cell)
    failed = nb.run("%%ddp\nmodle").reply["execution_count"]
    nb.ok("%cd ..")
    expected = (folder / "data/result").read_text()
    assert json.loads(expected)[1:] == [7, 4, "gloo"]
    (folder / "data/result").unlink()
    said = nb.ok("%hpc_ddp export ran.py").text
    assert re.search(rf"cell {failed}\b.*modle", said) and said.count("MY_TOKEN") == 1
    assert [path.name for path in folder.glob("ran.*") if "hush" in path.read_text()] == ["ran.env"]
    subprocess.run(["bash", "ran.sh"], cwd=folder, env=shared_place.env, check=True, timeout=150)
    assert (folder / "data/result").read_text() == expected


@both
@repeats_gloo
def test_the_words_for_what_an_export_leaves_out(nb):
    nb.ok("%%ddp\nkept = 1")
    nb.fails("%%ddp\nlost")
    said = nb.ok("%hpc_ddp export told.py").text
    assert "the failed cell that starts with lost" in said and "in the notebook itself" in said


def test_a_saved_notebook_is_read_as_it_would_run(place):
    place.configure('[profiles.big]\npartition = "long"')
    failed = {"source": "%%ddp\nbroken", "outputs": [{"output_type": "error"}]}
    tagged = {"source": "1 / 0", "metadata": {"tags": ["raises-exception"]}}
    start = "n = 4\n%hpc_ddp start --gpus a100:$n --time 1h --scheduler slurm --profile big --auto"
    cells = [start, "first = 1\n%hpc_ddp push n\n!ls", "%%local\nplot()", tagged, failed, "%%ddp --before-end\nsave()"]
    save_notebook(place.folder / "a.ipynb", [*cells, "%%ddp --ranks 3\nlast = 1", "%hpc_ddp auto off", "local = 1"])
    said = place.shell("export", "a.ipynb", "a.py", "--gpus", "16", "--time", "12h")
    assert sorted(map(int, re.findall(r"cell (\d+)", said))) == [1, 2, 3, 4, 5, 6, 9]
    assert re.search(r"\bn\b", said) and re.search("!ls.*cell 2", said) and re.search("cell 4.*raises-exception", said)
    script, job = (place.folder / "a.py").read_text(), (place.folder / "a.sh").read_text()
    assert [script.count(text) for text in ("first = 1", "last = 1", "plot", "save()", "local = ")] == [1, 1, 0, 0, 0]
    assert all(text in job for text in ("a100:16", "12:00:00", "--partition=long"))
    assert "--force" in place.shell("export", "a.ipynb", "a.py", status=1)
    assert "rank 3" in place.shell("export", "a.ipynb", "a.py", "--force", "--gpus", "2", status=1)
    assert ".ipynb" in place.shell("export", "a.py", "b.py", status=1)
