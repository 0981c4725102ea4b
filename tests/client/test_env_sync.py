"""The ranks follow the notebook's modules, variables, folder and packages. A plain cell gives the right answer."""

import os
import re
import shutil
import sys
from pathlib import Path

import psutil
import pytest
import typing_extensions
from harness import until

pytestmark = [pytest.mark.both(needs=2), pytest.mark.repeats("gloo")]
STATE = "[os.environ.get('DATASET'), os.environ.get('GONE'), os.getcwd(), [p for p in sys.path if p.endswith('src')]]"


@pytest.fixture(scope="module")
def nb(shared_place, backend):
    boot = shared_place.folder / "boot"  # a site of our own, so that the environment is left alone
    (boot / "site").mkdir(parents=True)
    (boot / "sitecustomize.py").write_text(f"import site; site.addsitedir({str(boot / 'site')!r})")
    shutil.copy(typing_extensions.__file__, boot)
    path = os.pathsep.join(filter(None, [str(boot), shared_place.env.get("PYTHONPATH")]))
    kernel = shared_place.kernel(PYTHONPATH=path, GONE="soon")
    (shared_place.folder / "other").mkdir()
    (shared_place.folder / "other/python").symlink_to(sys.executable)
    kernel.start = f"{backend.start(2)} --env FIXED=ours --setup 'PATH=$PWD/other:$PATH'"
    kernel.started = kernel.ok(f"%env DATASET=first\nimport os, sys; sys.path.append('src')\n{kernel.start}")
    assert kernel.ok("%%ddp\nimport os, sys").text == ""
    return kernel


def edit(path, text):
    """Python takes a file of the same size and second for unchanged."""
    before = path.stat().st_mtime if path.exists() else 0
    path.write_text(text)
    os.utime(path, (moment := max(before + 2, path.stat().st_mtime), moment))


def test_variables_the_folder_and_the_path_follow_or_are_named(nb, shared_place):
    assert nb.each(STATE) == [nb.value(STATE)] * 2
    (shared_place.folder / "deeper").mkdir()
    nb.ok(
        "%env DATASET=second\n%cd deeper\ndel os.environ['GONE']; sys.path.remove('src'); sys.path.insert(0, 'a/src')"
    )
    assert nb.ok("%%ddp\npass").text == ""
    assert nb.each(STATE) == [["second", None, str(shared_place.folder / "deeper"), ["a/src"]]] * 2
    nb.ok("%%ddp\n%env DATASET=own")
    assert nb.each("os.environ['DATASET']") == ["own"] * 2
    nb.ok("%env DATASET=first\n%cd ..\n%env FIXED=theirs\n%env RANK=5\n%env TORCH_SHOW_CPP_STACKTRACES=0")
    kept, late = nb.ok("%%ddp\npass").lines
    assert re.match(r"\[0-1\] FIXED, RANK:.*start --env", kept)
    assert re.match(r"\[0-1\] TORCH_SHOW_CPP_STACKTRACES:.*%hpc_ddp restart", late)
    assert nb.ok("%%ddp\npass").text == ""
    assert nb.each("[os.environ[k] for k in ('DATASET', 'FIXED', 'RANK')]") == [["first", "ours", n] for n in "01"]
    nb.ok("del os.environ['FIXED'], os.environ['RANK'], os.environ['TORCH_SHOW_CPP_STACKTRACES']")
    nb.ok("%%ddp\npass")


def test_an_edited_module_is_named_once_or_reloaded(nb, shared_place):
    module, source = shared_place.folder / "losses.py", "class Loss:\n    def weight(self): return {}"
    edit(module, source.format(1))
    nb.ok("%%ddp\nfrom losses import Loss; loss = Loss()")
    edit(module, source.format(2))
    assert nb.ok("%%ddp\npass").text.startswith("[0-1] losses ")
    assert nb.ok("%%ddp\nprint(loss.weight())").text == "[0-1] 1"
    nb.ok("%load_ext autoreload\n%autoreload 2\nimport losses; losses.SEEN = [1]")
    assert nb.ok("%%ddp\nimport losses; losses.SEEN = [1]; print(loss.weight())").text == "[0-1] 2"
    edit(module, source.format(22))
    assert nb.each("getattr(losses, 'SEEN', 0)") == [nb.value("getattr(losses, 'SEEN', 0)")] * 2
    edit(module, "def broken(")
    assert re.search("losses.*SyntaxError", nb.ok("%%ddp\nassert loss.weight() == 22").text, re.DOTALL)
    edit(module, source.format(3))
    assert nb.ok("%%ddp\nprint(loss.weight())").text == "[0-1] 3"
    nb.ok("%autoreload 3")
    nb.ok("%%ddp\nrate = 'mine'")
    edit(module, "rate = 1\ndef added(): return rate")
    assert nb.each("[rate, added()]") == [["mine", 1]] * 2
    nb.ok("%autoreload 0")
    nb.ok("%%ddp\ndel rate")


def test_the_words_for_a_name_of_the_other_side_advise_push_import_or_pull(nb):
    nb.ok("import json; rate = 1\n%hpc_ddp auto off")
    assert "`%hpc_ddp push rate`" in nb.fails("%%ddp\nrate")
    assert "Import it in a rank cell" in nb.fails("%%ddp\njson")
    assert "%hpc_ddp push" not in nb.fails("%%ddp\nnowhere")
    nb.ok("%%ddp --ranks 1\nscore = 1")
    assert "`%hpc_ddp pull score --rank 1`" in nb.run("score").raw
    assert nb.run("nowhere").raw == ""


def test_a_traceback_has_the_editors_cell_number(nb):
    number = nb.ok("%%ddp\ndef divide(): 1 / 0").reply["execution_count"]
    error = nb.fails("%%ddp\n\ndivide()")
    assert re.findall(r'"<cell (\d+)>", line (\d)', error) == [(str(number + 1), "3"), (str(number), "2")]


def test_an_editors_own_request_stays_in_the_notebook(nb):
    nb.ok("%hpc_ddp auto on")
    nb.send("print([])", store_history=False)
    answer = nb.wait().raw
    nb.ok("%hpc_ddp auto off")
    assert answer == "[]\n"


@pytest.mark.parametrize("call", ["subprocess.Popen(['sleep', '600']).wait()", "while True: os.system('sleep 600')"])
def test_stop_reaches_a_cells_programs_and_spares_loader_workers(nb, call):
    def sleepers():
        return [child for pid in pids for child in psutil.Process(pid).children(True) if child.name() == "sleep"]

    pids = nb.each("os.getpid()")
    nb.send(f"""%%ddp
import subprocess
loader = torch.utils.data.DataLoader(range(4), num_workers=1, persistent_workers=True); list(loader)
{call}""")
    until(lambda: len(sleepers()) == 2)
    nb.interrupt()
    assert (nb.wait().kind, "stuck" in nb.result.remarks) == ("KeyboardInterrupt", False)
    until(lambda: all(child.status() == "zombie" for child in sleepers()))
    assert nb.each("sum(loader).item()") == [6, 6]


def test_a_collective_on_some_ranks_is_explained_as_that(nb):
    error = nb.fails("%%ddp --ranks 0\ndist.all_reduce(torch.ones(1, device=device))", kind="left_out")
    assert re.search("rank 1.*--ranks 0", error)
    nb.assert_sums()


@pytest.mark.packages("accelerate")
def test_a_leftover_launcher_runs_once_on_each_rank(nb):
    nb.ok("""%%ddp
import accelerate, torch.multiprocessing as mp
size = accelerate.PartialState().num_processes
def train(index=None):
    dist.init_process_group(rank=rank if index is None else index, world_size=2)
    total = torch.ones(1, device=device); dist.all_reduce(total); print('total', total.item())""")
    assert nb.each("size") == [2, 2]
    for call in ("accelerate.notebook_launcher(train, num_processes={})", "mp.spawn(train, nprocs={})"):
        assert nb.ok(f"%%ddp\n{call.format(2)}").lines == ["[0-1] total 2.0"]
        assert re.search("RuntimeError.* 44 ", nb.fails(f"%%ddp\n{call.format(44)}", kind="exception"))


@pytest.mark.packages("accelerate")
def test_each_launch_has_its_own_precision(nb):
    nb.ok("""%%ddp
from accelerate import Accelerator, notebook_launcher
used = []
for precision in ('bf16', 'no'):
    notebook_launcher(lambda: used.append(Accelerator().mixed_precision), (), world_size, precision)""")
    assert nb.each("used")[0] == ["bf16", "no"]


def test_the_words_for_a_process_that_joins_the_group_by_hand(nb):
    child = "__import__('multiprocessing').get_context('fork').Process(target=train)"
    nb.ok("%%ddp\ndef train(): dist.init_process_group(rank=rank, world_size=2)")
    by_hand = f"%%ddp\nchild = {child}; child.start(); child.join()"
    assert "call its function directly" in nb.ok(by_hand).text


def test_fresh_ranks_see_new_packages_and_a_bad_one_keeps_the_allocation(nb, shared_place):
    def forker_imported_at():
        return nb.each("__import__('typing_extensions').__dict__.get('AT')")[0]

    boot, source = shared_place.folder / "boot", shared_place.folder / "checkout"
    library, original = boot / "typing_extensions.py", Path(typing_extensions.__file__).read_text()
    edit(library, "raise ImportError('half installed')")
    assert "half installed" in nb.fails("%hpc_ddp restart", kind="start_failed")
    edit(library, f"{original}\nimport time; AT = time.time()")
    source.mkdir()
    (source / "myproject.py").touch()
    (boot / "site" / "__editable__.myproject.pth").write_text(str(source))
    nb.ok("%env TORCH_SHOW_CPP_STACKTRACES=0\n%hpc_ddp restart")
    assert nb.ok("%%ddp\nimport myproject, os, sys; assert os.environ['TORCH_SHOW_CPP_STACKTRACES']").text == ""
    assert (first := forker_imported_at())
    nb.ok("%hpc_ddp restart")
    assert forker_imported_at() == first  # nothing has changed, so nothing is imported again


def test_attach_keeps_the_ranks_as_they_are_and_a_reused_allocation_follows(nb, shared_place):
    (shared_place.folder / "third").mkdir()
    nb.ok("%env DATASET=second")
    nb.ok("%%ddp\nimport os, sys")
    nb.restart()
    nb.ok("%hpc_ddp attach")
    assert "DATASET" in nb.ok("%%ddp\nassert os.environ['DATASET'] == 'second'").text
    nb.restart()
    nb.ok(f"%env DATASET=third\n%cd third\nimport os, sys\n{nb.start}")
    assert len(shared_place.records()) == 1
    assert nb.ok("%%ddp\nimport os, sys").text == ""
    assert nb.each(STATE) == [nb.value(STATE)] * 2


def test_a_python_that_setup_activates_is_named(nb, shared_place):
    assert f"--python {shared_place.folder}/other/python" in nb.started.text
