"""A rank cell does what a plain cell does."""

import re

import pytest
from harness import until

pytestmark = [pytest.mark.both(needs=2), pytest.mark.repeats("gloo")]


@pytest.mark.parametrize("head", ["%%ddp\n%%time", "%%time\n%%ddp", "%%ddp\n%%capture", "%%capture\n%%ddp"])
def test_lines_are_counted_as_in_the_editor_beside_another_cell_magic(nb, head):
    assert re.search(r"barrier.*line 5", nb.run(f"{head}\nx = 1\n\nif rank == 0: dist.barrier()").text)
    assert nb.result.cause == "deadlock"
    if "time" in head:
        shown = nb.run(f"{head}\nx = 1\n\n1 / 0").text
        assert re.search("ZeroDivisionError.*line 5", shown), shown
        assert re.search(r"3 x = 1\n.*----> +5 1 / 0", shown), shown


def test_a_wait_names_the_line_in_the_users_module(nb, shared_place):
    (shared_place.folder / "meeting.py").write_text("import torch\n\ndef meet(): torch.distributed.barrier()")
    error = nb.fails("%%ddp\nimport meeting\n\nif rank == 0: meeting.meet()", kind="deadlock")
    assert re.search(r"line 4.*line 3.*meeting\.py", error), error


def test_the_last_result_is_the_underscore_unless_the_user_has_that_name(nb):
    nb.ok("%%ddp\nrank + 5")
    assert nb.each("_")[:2] == [5, 6]
    nb.ok("%%ddp\n_ = 'mine'\n1")
    assert nb.each("_")[0] == "mine"
    nb.ok("%%ddp\ndel _; import weakref; kept = torch.nn.ReLU(); probe = weakref.ref(kept); kept")
    assert nb.each("_ is kept")[0]
    nb.ok("%%ddp\ndel _, kept; __import__('gc').collect();")
    assert nb.each("probe() is None")[0]


@pytest.mark.packages("tqdm")
def test_a_text_bar_between_prints_leaves_no_empty_block(nb, shared_place, impatient):
    nb.send("""%%ddp
import os, time, tqdm
for n in tqdm.tqdm(range(3), mininterval=0):
    while not os.path.exists(f'bar{n}'): time.sleep(0.05)
    print(n)""")
    for n in range(3):
        nb.wait(lambda result, n=n: f"| {n}/3" in result.raw)
        (shared_place.folder / f"bar{n}").touch()
    result, blocks = nb.wait(), []
    for part in result.of("stream"):  # a front end joins neighbours of one stream
        blocks += [] if blocks and blocks[-1][0] == part["name"] else [[part["name"], ""]]
        blocks[-1][1] += part["text"]
    visible = [(name, "".join(line.rpartition("\r")[2] for line in text.split("\n")).strip()) for name, text in blocks]
    assert ("stderr", "") not in visible, blocks


def test_a_live_plot_does_not_pile_up_behind_a_late_rank(nb, shared_place, impatient):
    nb.send("""%%ddp
import os, time
from IPython.display import HTML, clear_output
for frame in range(4):
    clear_output(wait=True); display(HTML(f'frame {frame} of {rank}'))
    while rank == 1 and not os.path.exists('drawn'): time.sleep(0.05)""")
    nb.wait(lambda result: "frame 3 of 0" in str(result.displays))
    (shared_place.folder / "drawn").touch()
    result, shown = nb.wait(), []
    for content in result.of("clear_output", "display_data"):
        shown = [*shown, content["data"].get("text/html", "")] if "data" in content else []
    assert {text.split()[1] for text in shown if text.startswith("frame")} == {"3"}


def test_a_rank_that_clears_less_often_keeps_its_later_output(nb):
    code = "for _ in range(1 if rank else 3): clear_output(wait=True)\ndist.barrier(); print('final', rank)"
    assert "[1] final 1" in nb.ok(f"%%ddp\nfrom IPython.display import clear_output\n{code}").lines


def test_a_slider_and_a_button_act_on_every_rank(nb):
    result = nb.ok("""%%ddp
import ipywidgets as widgets
if rank == 0: extra = widgets.FloatSlider()
rate, button, clicks = widgets.FloatSlider(0.1), widgets.Button(), []
button.on_click(clicks.append); display(rate, button)""")
    names = [data["application/vnd.jupyter.widget-view+json"]["model_id"] for data in result.displays]
    actions = {"method": "update", "state": {"value": 0.5}}, {"method": "custom", "content": {"event": "click"}}
    for name, data in zip(names, actions, strict=True):
        nb.client.shell_channel.send(nb.client.session.msg("comm_msg", {"comm_id": name, "data": data}))
    until(lambda: (seen := nb.each("[rate.value, len(clicks)]")) == [[0.5, 1]] * len(seen))


def test_debug_opens_a_failed_background_cell_and_the_line_of_a_breakpoint_that_was_left(nb):
    nb.run("1 / 0")
    nb.ok("%%ddp --background\ndef f(secret): raise KeyError\nf(41)")
    until(lambda: nb.status()["last_cell"] == "error")
    nb.send("%debug", allow_stdin=True)
    nb.prompt()
    assert "42" in nb.type("p secret + 1")[1]
    nb.finish("q")
    nb.send("%%ddp --ranks 0\ndef g(other):\n    breakpoint()\n    print(1)\ng(6)", allow_stdin=True)
    nb.prompt()
    nb.finish("q")
    nb.send("%debug", allow_stdin=True)
    nb.prompt()
    assert "42" in nb.type("p other * 7")[1]
    nb.finish("q")


def test_auto_mode_keeps_in_the_notebook_what_belongs_there(nb, shared_place):
    (shared_place.folder / "inner").mkdir()
    nb.ok("%hpc_ddp auto on")
    try:
        for cell in ("# once\n%pip --version", "y = rank + 7\n%pip --version"):
            assert re.findall(r"(?m)^(.*)pip \d", nb.ok(cell).raw) == [""]
        nb.ok("x = %hpc_ddp peek y")
        assert nb.value("x") == 7
        nb.ok("%cd inner")
        nb.ok("%%writefile note.txt\nhere")
        nb.ok("assert open('note.txt').read().strip() == 'here'")
        assert (shared_place.folder / "inner/note.txt").exists()
        nb.fails("1 / 0")
        nb.send("%debug  # why?", allow_stdin=True)
        nb.prompt()
        nb.finish("q")
    finally:
        nb.ok(f"%hpc_ddp auto off\n%cd {shared_place.folder}")


@pytest.mark.parametrize(
    ("method", "place_of_code"),
    [
        ("spawn", "cell"),
        ("forkserver", "script"),
        pytest.param("spawn", "script", marks=pytest.mark.repeats("nccl")),
        pytest.param("forkserver", "cell", marks=pytest.mark.repeats("nccl")),
    ],
)
def test_a_loaders_new_process_knows_classes_from_cells_and_scripts(nb, shared_place, method, place_of_code):
    code = f"""import os, torch
class Square:
    def __init__(self, value): self.value = value
class Squares(torch.utils.data.Dataset):
    def __len__(self): return 4
    def __getitem__(self, n): return Square(n * n)
if __name__ == '__main__' and os.environ['RANK'] == '0':
    options = dict(num_workers=1, collate_fn=list, multiprocessing_context={method!r})
    (batch,) = torch.utils.data.DataLoader(Squares(), 4, **options)
    assert [(type(each), each.value) for each in batch] == [(Square, n * n) for n in range(4)]
"""
    (shared_place.folder / "squares.py").write_text(code)
    nb.ok(f"%%ddp\n{code}" if place_of_code == "cell" else "%hpc_ddp run squares.py")
