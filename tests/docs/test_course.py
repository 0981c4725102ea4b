"""The course as students get it: copied out by `hpc-ddp tutorial`, and run with only its sizes changed."""

import json
import os
import shutil
import subprocess
import time

import pytest
from harness import ROOT, needs_fsdp2, until

from hpc_session.ui import classroom

# What each notebook's text promises, in the order in which it appears.
SHOWN = {
    "01": ["has no GPU", "All 2 replicas agree", "went on from step 500 to step 550"],
    "02": ["REHEARSAL", "[0-3] sum: 10.0", "[0-3] [0.0, 10.0, 20.0, 30.0]", "[0-3] mean brightness: 0.3053"],
    "03": ["750 samples", "[0-1] equal gradients", "[0-1] restored: "],
    "04": [
        "Only rank 0 is working",
        "ank 3 waits for data",
        "other ranks (w)",
        "ank 1 is slow",
        "emory grows by",
        "rank 1 finished the cell without it",
        "rank 1: ZeroDivisionError",
        "-1.]",
        "tensor([3.]",
        "tensor([6.]",
        "total: 6.0",
        "(SIGKILL)",
        "rescued: the work of rank 0",
        "mean loss: 1.5",
    ],
    "05": ["Lightning sees rank 1 of 2", "cube root of x. -> mathematics", "Delete a directory. -> system"],
    "06": [
        "4 of 4 CPU ranks confirmed",
        "[0-3] I hold 25%",
        "Run it with: bash train-",
        "on every rank",
        "[0] saved after step",
    ],
}
SHOWN_ON_GPUS = {
    "01": ["on cuda:1", "All 2 GPUs active", "All 2 replicas agree", "went on from step 600"],
    "02": ["with cuda:3", *SHOWN["02"][1:]],
}
TYPED = {"%debug": ["p batch", "q"], "breakpoint()": ["p total", "rank 3", "p total", "n", "n", "p total", "c"]}


def run_notebook(kernel, path):
    """Returns all that the cells and the live monitor showed."""
    shown, plots = [], 0
    for cell in json.loads(path.read_text())["cells"]:
        if cell["cell_type"] == "code":
            kernel.send(code := "".join(cell["source"]))
            for line in next((lines for word, lines in TYPED.items() if word in code), []):
                kernel.prompt()
                kernel.client.input(line)
            result = kernel.wait(seconds=300)
            fails = "raises-exception" in cell["metadata"].get("tags", [])
            assert result.status == ("error" if fails else "ok"), result.text
            shown += [*map(str, result.views("monitor") + result.views("line")), result.text]
            plots += sum("image/png" in data for data in result.displays)
    assert plots
    return "\n".join(shown)


def on_both(number):
    """06 asks for two nodes, so on GPUs it needs the cluster."""
    needs = {"01": 2, "02": 4, "03": 2, "04": 4, "05": 2}.get(number)
    return pytest.param(number, marks=[pytest.mark.both(needs=needs)] if needs else [needs_fsdp2])


@pytest.mark.timeout(400)
@pytest.mark.parametrize("number", [on_both(number) for number in SHOWN])
@pytest.mark.packages("matplotlib", "lightning")
def test_on_one_machine(place, number, request, backend):
    if number == "05":
        request.getfixturevalue("pretrained")
    place.shell("tutorial", ".")
    if number != "01" and not backend.on_gpu:
        shutil.copy(place.folder / "rehearse.toml", place.folder / "hpc-session.toml")
    place.env.pop("USE_HUB_KERNELS", None)  # a student doesn't have it
    kernel = place.kernel(HF_HUB_OFFLINE="1", **{} if backend.on_gpu else {"CUDA_VISIBLE_DEVICES": ""})
    notebook = next(place.folder.glob(f"{number}-*.ipynb"))
    if backend.gpus == "pretend":  # a CPU takes minutes over 01's steps, and seconds over each of 04's products
        smaller = notebook.read_text().replace("train(60 if", "train(6 if").replace("(4096, 4096)", "(256, 256)")
        notebook.write_text(smaller)
    rest = run_notebook(kernel, notebook)
    for text in (SHOWN | SHOWN_ON_GPUS if backend.on_gpu else SHOWN)[number]:
        _, found, rest = rest.partition(text)
        assert found, text
    place.assert_nothing_left()
    for script in place.folder.glob("train-*[0-9].sh"):
        (place.folder / "whole.pt").unlink()
        subprocess.run([script], cwd=place.folder, env=place.env, check=True, timeout=120)
        assert (place.folder / "whole.pt").exists()


@pytest.mark.both
@pytest.mark.cluster
@needs_fsdp2
def test_on_a_cluster(place, backend):
    if not backend.on_gpu:
        place.configure('[defaults]\ndevice = "cpu"')
    shown = run_notebook(place.kernel("login"), next(ROOT.glob("notebooks/06-*.ipynb")))
    assert all(text in shown for text in ("all_reduce across gpu01, gpu02", "#SBATCH --nodes=2", "I hold 25%"))


def test_the_tutorial_overwrites_nothing(place):
    (place.folder / "README.md").write_text("mine")
    assert "kept    README.md" in place.shell("tutorial", ".")
    assert (place.folder / "README.md").read_text() == "mine"
    assert sorted(path.name[:2] for path in place.folder.glob("*.ipynb")) == list(SHOWN)
    assert "Choose another folder" in place.shell("tutorial", "README.md", status=1)


def test_a_report_holds_status_only_and_goes_with_its_session(place):
    (place.folder / "reports").mkdir()
    place.configure('[defaults]\nreport_to = "reports"')
    nb = place.kernel(JUPYTERHUB_USER="ada")
    nb.ok("%hpc_ddp start --cpu-ranks 1 --name lesson --env PASSWORD=private")
    nb.fails("%%ddp\nprint('private'); __import__('os')._exit(1)")
    until(lambda: "broken" in place.shell("class", "reports", "--once"))
    assert "private" not in (place.folder / "reports/ada.lesson.json").read_text()
    nb.ok("%hpc_ddp stop")
    assert not os.listdir(place.folder / "reports")


def test_the_class_table_trusts_no_file(tmp_path):
    good = {"user": "ada", "name": "a", "updated": 0, "state": "queued", "reason": "Priority\x1b[2J\nfake row"}
    for name, text in {
        "good": json.dumps(good),
        "silent": json.dumps(good),
        "large": json.dumps(good | {"reason": "x" * 5000}),
        "number": json.dumps(good | {"idle_seconds": 10**400}),
        "cut": '{"user": "',
    }.items():
        (tmp_path / f"{name}.json").write_text(text)
    os.utime(tmp_path / "silent.json", (time.time() - 600,) * 2)
    os.mkfifo(tmp_path / "pipe.json")
    (tmp_path / "link.json").symlink_to(tmp_path / "good.json")
    lines = classroom.render(tmp_path, time.time()).splitlines()
    assert (lines[0], lines[-1]) == ("2 sessions, 1 queued", "5 files could not be read as a report.")
    assert lines[2].endswith("Priority [2J fake row")
    assert lines[3].endswith("no report for 10 min")
