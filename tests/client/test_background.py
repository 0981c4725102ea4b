"""Cells that run while the notebook is free or gone, and whose session is whose."""

import json
import subprocess
import sys

import pytest
from harness import BIN, ROOT, until
from training import RESUMABLE

GATE = "import os, time\nwhile not os.path.exists({!r}): time.sleep(0.05)\n".format


@pytest.mark.both(needs=2)
def test_the_notebook_is_free_while_a_background_cell_runs(nb, shared_place, backend):
    everyone = f"[0-{backend.size - 1}]"
    first = nb.ok(f"%%ddp --background\nprint('begun')\n{GATE('one')}print('late'); display({{'x': 1}}); order = [1]")
    request = first.messages[-1]["parent_header"]["msg_id"]
    assert [nb.status()[key] for key in ("state", "background")] == ["running", True]
    assert "waits its turn" in nb.ok("%%ddp --background\ntime.sleep(0.5); order.append(2)").text
    nb.send("%%ddp\nnever = 1")
    nb.wait(lambda result: "waits its turn" in result.text)
    nb.interrupt()
    assert "never started" in nb.wait().error
    nb.send("%%ddp\nprint(order, 'never' in globals())")
    nb.wait(lambda result: "waits its turn" in result.text)
    (shared_place.folder / "one").touch()
    result = nb.wait()
    assert result.lines[-1] == f"{everyone} [1, 2] False"
    assert result.under(request).text.endswith(f"{everyone} late\n{everyone} {{'x': 1}}")

    nb.ok(f"%%ddp --background\n{GATE('two')}assert rank != 1, 'bad batch'\ndist.barrier()")
    nb.send("%hpc_ddp wait")
    nb.wait(lambda result: "The running cell: import os" in result.text)
    nb.interrupt()
    assert "The cell goes on" in nb.wait().error
    (shared_place.folder / "two").touch()
    until(lambda: shared_place.status()["last_cell"] == "error")
    assert "the last cell failed. rank 1: AssertionError at line 4: bad batch" in shared_place.status()["verdict"]
    until(lambda: "The background cell failed: rank 1: AssertionError" in nb.ok("1").text)
    nb.ok("%hpc_ddp pull order")
    assert "bad batch" in nb.fails("%hpc_ddp wait")
    nb.assert_sums()
    assert nb.status()["verdict"].startswith("Ready: ")

    nb.ok(f"%%ddp --background\n{GATE('never')}")
    nb.ok("%%ddp --background\nopen('overwritten', 'w')")
    nb.ok("%hpc_ddp restart")
    nb.assert_sums()
    assert not (shared_place.folder / "overwritten").exists()


@pytest.mark.both(needs=2)
def test_peek_shows_values_and_leaves_the_training_as_it_would_have_been(nb, backend):
    nb.ok(f"%%ddp\n{RESUMABLE}\ntrain(3)\ndef spin():\n    while True: pass\nlock = __import__('threading').Lock()")
    nb.ok("%%ddp --background\ntrain(10**9)")
    nb.ok("%%local\nseen = %hpc_ddp peek [loss.item() for loss in losses[:3]]  # the first")
    assert nb.ok("%hpc_ddp peek {'r': -rank}['r'] --rank all").text == str([-rank for rank in range(backend.size)])
    assert nb.ok("%hpc_ddp peek --rank 1 (rank := 7)").text == "7"
    assert nb.ok("%hpc_ddp peek lock").text.startswith("<unlocked")
    assert nb.ok("%hpc_ddp peek model.module[0].weight.shape, losses[-1].device.type").status == "ok"
    for expression, words in {
        "dist.all_reduce(torch.ones(1, device=device))": "calls a collective",
        "dist.barrier()": "calls a collective",
        "dist.group.WORLD.allreduce([torch.ones(1, device=device)])": "calls a collective",
        "model(torch.ones(8, device=device))": "would disturb",
        "optimizer.step()": "would disturb",
        "torch.empty(1, device=device).expand(10**10)": "over the limit of 32 MiB",
        "bytes(40 << 20)": "over the limit",
        "lossess": "NameError",
        "x = 1": "one expression",
        "step --rank 99": "there is no rank 99",
        **({} if backend.on_gpu else {"spin()": "took over 10 s"}),
    }.items():
        assert words in nb.fails(f"%hpc_ddp peek {expression}")
    nb.ok("%hpc_ddp interrupt")
    assert "Training stopped after step" in nb.fails("%hpc_ddp wait")
    assert nb.each("rank") == list(range(backend.size))
    nb.ok(f"%%ddp\npeeked = model, step\n{RESUMABLE}\ntrain(peeked[1], 0)")
    assert nb.each("all(map(torch.equal, peeked[0].parameters(), model.parameters()))") == [True] * backend.size
    assert nb.value("seen") == nb.each("[loss.item() for loss in losses[:3]]")[0]


@pytest.mark.both(needs=2)
def test_wait_shows_what_the_cell_itself_has_shown(nb):
    live = nb.ok("""%%ddp
import sys, time
from IPython.display import HTML, clear_output
for frame in range(3): clear_output(wait=True); print('frame', frame); dist.barrier()
print('same'); dist.barrier(); time.sleep(0.1)
for done in range(30): print(f'\\r{done}/29', end='', file=sys.stderr); time.sleep(0.02)
handle = display(HTML('<b>first</b>'), display_id='kept'); dist.barrier(); time.sleep(0.5)
handle.update(HTML('<b>last</b>'))
if rank == 1: print('only', rank)
'result'""")
    again = nb.ok("%hpc_ddp wait")
    assert again.lines[-1] == "The cell has finished."
    assert again.lines[-5:-1] == live.lines[-4:]
    assert again.displays == live.displays
    updates = [each["data"] for each in again.of("update_display_data") if each["transient"]["display_id"] == "kept"]
    assert updates[-1]["text/html"] == "<b>last</b>"


def test_a_killed_kernel_loses_no_output_and_start_spares_the_background_cell(place):
    start = "%hpc_ddp start --cpu-ranks 2"
    nb = place.kernel()
    nb.ok(start)
    nb.ok(f"%%ddp --background\nprint('before')\n{GATE('on')}print('after'); print('rank', rank); 1 / rank")
    follower = subprocess.Popen([BIN / "hpc-ddp", "logs", "-f"], env=place.env, stdout=subprocess.PIPE, text=True)
    assert any(line == "[0-1] before\n" for line in follower.stdout)
    greeting = nb.restart().text
    assert all(text in greeting for text in ("variables are still there", "A cell is running", "%hpc_ddp attach"))
    assert "background cell is still running" in nb.fails(start)
    assert place.shell("peek", "os.path.basename('a/b')", "--rank", "all") == "['b', 'b']\n"
    nb.ok("%hpc_ddp attach")
    nb.send("%hpc_ddp wait")
    nb.wait(lambda result: "[0-1] before" in result.text)
    (place.folder / "on").touch()
    result = nb.wait()
    assert [line for line in result.lines if line[0] == "["] == [
        "[0-1] before",
        "[0-1] after",
        "[0] rank 0",
        "[1] rank 1",
    ]
    assert "rank 0: ZeroDivisionError at line 5" in result.error
    nb.ok("%hpc_ddp stop")
    followed = follower.communicate(timeout=60)[0]
    assert all(text in followed for text in ("[0-1] after", "[1] rank 1", "ended: stopped by the user"))


def test_submit_returns_a_handle_in_a_script(place):
    script = """
import hpc_session, pytest
with hpc_session.start(cpu_ranks=2) as session:
    session.before_end('print("saved", n)')
    first = session.submit('import time\\nn = 0\\nwhile True: n += 1; time.sleep(0.01)')
    second, third = session.submit('print("never")'), session.submit('n = -1; assert rank == 0')
    with pytest.raises(TimeoutError):
        first.wait(0.3)
    assert session.peek('n', rank=[1])[0] > 0 and not first.done
    assert session.set(idle_timeout='12h', linger='off')['idle_timeout'] == 43200
    second.interrupt(); first.interrupt()
    for handle in (first, second):
        with pytest.raises(KeyboardInterrupt):
            handle.wait()
    for wait in (third.wait, session.wait):
        with pytest.raises(hpc_session.CellError) as failure:
            wait()
        assert failure.value.ranks == [1]
"""
    done = subprocess.run(
        [sys.executable, "-c", script], env=place.env, cwd=place.folder, capture_output=True, text=True, timeout=120
    )
    assert done.returncode == 0, done.stderr
    assert "never" not in done.stdout
    assert done.stdout.splitlines()[-1] == "[0-1] saved -1"


def test_a_session_follows_its_notebooks_file_through_new_kernels(place):
    def vs_code(path):
        nb = place.kernel()
        nb.ok(f"__vsc_ipynb_file__ = {str(path)!r}")
        return nb

    start, old, new = "%hpc_ddp start --cpu-ranks 1", place.folder / "Untitled.ipynb", place.folder / "train.ipynb"
    old.write_text("{}")
    first = vs_code(old)
    first.ok(start)
    name = first.status()["name"]
    first.kill()
    old.rename(new)
    old.write_text("{}")
    stranger = vs_code(old)
    assert f"name it: {name}" in stranger.fails("%hpc_ddp stop")
    assert f"`%hpc_ddp attach {name}` would get it back" in stranger.ok(f"{start} --no-wait").text
    assert stranger.status()["name"] != name
    stranger.ok("%hpc_ddp stop")
    assert f"Reusing the allocation of session {name}" in vs_code(new).ok(start).text


def test_the_manuals_ways_to_run_a_notebook_unattended_give_the_gpus_back_after_a_failure(place):
    text = (ROOT / "docs/long-runs.md").read_text()
    script = text.partition("```sh\n#!/bin/bash\n")[2].partition("```")[0].replace("papermill ", "jupyter execute ")
    script = script.replace(" result.ipynb", "")
    start = text.partition("```text\n%load_ext hpc_session\n")[2].partition("\n")[0]
    sources = [
        f"%load_ext hpc_session\n{start}",
        "%%ddp --before-end\nopen('saved', 'w')",
        "%%ddp\n1 / 0",
        "%hpc_ddp stop",
    ]
    cells = [
        {"cell_type": "code", "id": f"c{n}", "metadata": {}, "outputs": [], "execution_count": None, "source": source}
        for n, source in enumerate(sources)
    ]
    notebook = {"nbformat": 4, "nbformat_minor": 5, "metadata": {}, "cells": cells}
    (place.folder / "train.ipynb").write_text(json.dumps(notebook))
    place.configure("[defaults]\nrehearse = true")
    done = subprocess.run(["bash", "-c", script], env=place.env, cwd=place.folder, capture_output=True, timeout=120)
    assert (done.returncode, b"ZeroDivisionError" in done.stderr) == (1, True)
    assert (place.folder / "saved").exists()
    assert place.records()[0]["ended"]
