"""`map`, and data that is split among the ranks and joined again."""

import pytest
from harness import until
from training import repeats_nccl

pytestmark = pytest.mark.both(needs=2)
KINDS = "[getattr(each, 'kind', each) for each in results]"
# Item 0 lasts until a file appears.
SLOW = """%%ddp
import os, time
def work(item):
    open(f'begun{item}', 'w').close()
    try:
        while item in held and not os.path.exists('go'): time.sleep(0.02)
    except KeyboardInterrupt:
        return 'a part'
    return item * 10
"""
UNSEEN_FOLDER = """import hpc_session.engine.shell.map_worker as _worker, pathlib
_worker.Path = lambda _: pathlib.Path('/nowhere')"""


@pytest.fixture
def nb(nb, shared_place):
    for path in [*shared_place.folder.glob("begun*"), *shared_place.folder.glob("go")]:
        path.unlink()
    return nb


def test_the_next_item_goes_to_the_next_free_rank_and_results_come_in_order(nb):
    nb.ok("""%%ddp
import os, time, tqdm.auto
def where(item):
    if item == 9: open('go', 'w').close()
    while item == 0 and not os.path.exists('go'): time.sleep(0.02)
    for _ in tqdm.auto.tqdm(range(3)): pass
    total = torch.tensor([item], device=device); dist.all_reduce(total)
    return total.item(), dist.get_world_size(), rank""")
    result = nb.ok("results = %hpc_ddp map where range(10)  # a comment")
    results = nb.value("results")
    assert [each[:2] for each in results] == [[item, 1] for item in range(10)]
    assert {each[2] for each in results[1:]} == {1 - results[0][2]}
    assert len(result.displays) == 1 and not result.lines
    assert 'value="10" max="10"' in result.of("update_display_data")[-1]["data"]["text/html"]
    nb.assert_sums()


@repeats_nccl
def test_the_function_is_the_notebooks_or_the_ranks_and_never_a_stale_one(nb):
    for factor in (2, 3):
        nb.ok(f"def helper(x): return {factor} * x\ndef mine(x): return helper(x), rank")
        nb.ok("results = %hpc_ddp map mine [1, 2] --ranks 1")
        assert nb.value("results") == [[factor, 1], [2 * factor, 1]]
    nb.ok("%hpc_ddp push mine\n%hpc_ddp map mine [1]\ndef mine(x): return -x")
    nb.fails("%hpc_ddp map mine [1]", kind="usage")
    assert nb.value("__import__('hpc_session').current().map(lambda x: x + 1, (n for n in (1, 2)))") == [2, 3]
    nb.ok("results = %hpc_ddp map len ['ab']\nnone = %hpc_ddp map len []")
    assert nb.value("[results, none]") == [[2], []]
    nb.fails("%hpc_ddp map absent [1]", kind="no_variable")
    for words in ("len", "len 3", "len 'ab'", "len {1: 2}", "len absent", "results [1]", "len [1] --ranks 5", "f( [1]"):
        nb.fails(f"%hpc_ddp map {words}", kind="usage")


def test_an_error_or_a_death_costs_only_its_item(nb):
    nb.ok("""%%ddp
import os, threading
own_groups = [dist.new_group([each]) for each in range(world_size)]
def risky(item):
    if item == 'dies': os.kill(os.getpid(), 9)
    if item == 'exits': exit(3)
    if item == 'gives up': raise KeyboardInterrupt
    if item == 'mixes': return dist.all_reduce(torch.ones(1, device=device), group=own_groups[rank])
    return threading.Lock() if item == 'locks' else 6 // item""")
    result = nb.ok("import threading\nresults = %hpc_ddp map risky [1, 0, 'exits', 'locks', threading.Lock(), 2]")
    assert nb.value(KINDS) == [6, "exception", "exception", "cannot_copy", "cannot_copy", 3]
    assert nb.value("[results[1].index, results[1].item]") == [1, 0] and "6 // item" in result.text
    nb.ok("results = %hpc_ddp map risky ['gives up', 'mixes', 'mixes', 1]")
    assert nb.value(KINDS) == ["exception", "other_world", "other_world", 6]
    nb.fails("%hpc_ddp map risky [0, 0]", kind="exception")
    result = nb.ok("results = %hpc_ddp map risky [1, 2, 3, 'dies'] + [6] * 20")
    assert nb.value(KINDS) == [6, 3, 2, "died"] + [1] * 20
    assert "'dies'" in result.text and "SIGKILL" in result.text


@repeats_nccl
def test_the_stop_button_keeps_what_has_finished(nb, shared_place):
    nb.ok(SLOW + "held = 2, 4")
    nb.send("results = %hpc_ddp map work range(7)\nresults = 'the rest of the cell'")
    until((shared_place.folder / "begun4").exists)
    shared_place.shell("pause", status=1)
    nb.interrupt()
    assert nb.wait().reply["ename"] == "KeyboardInterrupt"
    assert nb.value(KINDS) == [0, 10, "unfinished", 30, *["unfinished"] * 3]
    nb.assert_sums()


@repeats_nccl
@pytest.mark.parametrize("setup", ["pass", UNSEEN_FOLDER], ids=["through files", "in chunks"])
def test_large_values_travel_and_are_bounded(nb, setup):
    nb.ok(f"%%ddp\n{setup}")
    nb.ok("""import numpy
from hpc_session.values import serialization
table = numpy.arange(1_500_000)
def add(item): return item + table
items = [numpy.full(1_500_000, n) for n in range(3)]
results = %hpc_ddp map add items
assert all((result == item + table).all() for result, item in zip(results, items, strict=True))
limit, serialization.LIMIT = serialization.LIMIT, 30 << 20
results = %hpc_ddp map add range(6) --ranks 0
serialization.LIMIT = limit""")
    assert nb.value("[getattr(each, 'kind', '') for each in results]") == ["", "", "limit", *["unfinished"] * 3]


@repeats_nccl
def test_lost_messages_cost_only_time(nb):
    nb.ok("""from hpc_session.client.engines import Engines
from hpc_session.protocol.map_link import MapTurn
real, turns = (Engines._transmit, Engines._unpack), [0, 0]
def is_lost(way, message):
    turns[way] += isinstance(message, MapTurn)
    return isinstance(message, MapTurn) and turns[way] == 3 + 2 * way
Engines._transmit = lambda self, rank, p: is_lost(0, p.message and p.message[0]) or real[0](self, rank, p)
Engines._unpack = lambda self, rank, p, now: None if is_lost(1, p.message) else real[1](self, rank, p, now)
results = %hpc_ddp map abs range(-6, 0)
Engines._transmit, Engines._unpack = real""")
    assert nb.value("results") == [6, 5, 4, 3, 2, 1] and min(nb.value("turns")) > 8


@pytest.mark.packages("pandas")
def test_what_is_split_comes_back_whole_and_in_order(nb):
    nb.ok("""import numpy, pandas, torch
words, few, array, tensor = list('abcde'), [1], numpy.arange(3e6).reshape(-1, 3), torch.arange(14).view(7, 2)
frame = pandas.DataFrame({'n': range(5), 'w': words}, index=[9, 7, 5, 3, 1])
before = words, few, array, tensor, frame
%hpc_ddp push words few array tensor frame --split""")
    assert nb.each("[len(each) for each in (words, few, array, tensor, frame)]") == [
        [3, 1, 500_000, 4, 3],
        [2, 0, 500_000, 3, 2],
    ]
    nb.ok("%%ddp\ntensor = tensor.to(device)\nscore = 0.5")
    nb.ok("""after = %hpc_ddp pull words few array tensor frame --concat
assert after[:2] == before[:2] and (after[2] == array).all() and after[3].equal(tensor) and after[4].equals(frame)
assert after[4] is not frame""")
    nb.fails("%hpc_ddp pull score --concat", kind="cannot_copy")
    nb.fails("words, text = [], 'abc'\n%hpc_ddp push words text --split", kind="usage")
    assert nb.each("words") == [list("abc"), list("de")]


@repeats_nccl
def test_pull_takes_dotted_names_and_names_the_parts_that_can_be_copied(nb):
    nb.ok("""%%ddp
import threading, types
run = types.SimpleNamespace(lock=threading.Lock(), net=torch.nn.Linear(2, 1), state={'losses': [rank]})""")
    error = nb.fails("%hpc_ddp pull run", kind="cannot_copy")
    assert "run.net, run.state" in error and "run.lock" not in error
    nb.ok("losses = %hpc_ddp pull run.state.losses --concat")
    assert nb.value("[losses, 'run' in globals()]") == [[0, 1], False]
    assert nb.ok("%hpc_ddp pull run.state.losses --rank 1").text == "[1]"
    nb.fails("%hpc_ddp pull run.absent", kind="no_variable")


@repeats_nccl
def test_a_script_runs_in_the_background_and_shows_one_rank(nb, shared_place):
    waits = "import os, time\nwhile not os.path.exists('go'): time.sleep(0.02)\nprint('from', os.environ['RANK'])"
    (shared_place.folder / "waits.py").write_text(waits)
    nb.ok("%hpc_ddp run --background --show 1 waits.py")
    assert nb.status()["background"]
    (shared_place.folder / "go").touch()
    assert {line for line in nb.ok("%hpc_ddp wait").lines if "from" in line} == {"from 1"}


@repeats_nccl
def test_without_its_notebook_a_map_ends_after_the_items_that_have_begun(nb, shared_place):
    nb.ok(SLOW + "held = 0, 1")
    nb.send("%hpc_ddp map work range(5)")
    until(lambda: len(list(shared_place.folder.glob("begun*"))) == 2)
    nb.restart()
    assert shared_place.status()["state"] == "running"
    (shared_place.folder / "go").touch()
    until(lambda: shared_place.status()["state"] == "ready")
    nb.ok("%hpc_ddp attach")
    nb.assert_sums()


@repeats_nccl
def test_it_takes_what_plain_python_would_or_asks(nb):
    nb.ok("""items, k = [-9], 1
def inside(items):
    def twice(item): return 2 * item
    %hpc_ddp push items
    found = %hpc_ddp map twice items
    return found
def scaled(item): return item * k
%hpc_ddp push k""")
    assert (nb.value("inside([1, 2])"), nb.each("items")[0]) == ([2, 4], [1, 2])
    nb.fails("k = 7\n%hpc_ddp map scaled [1]")
    nb.ok("%hpc_ddp push k\nresults = %hpc_ddp map scaled [1]")
    assert nb.value("results") == [7]


@repeats_nccl
def test_parts_of_different_runs_are_not_joined(nb):
    nb.ok("%%ddp --independent\npart = ['old']")
    nb.fails("%%ddp --independent\npart = ['new' * (1 // rank)]")
    nb.fails("%hpc_ddp pull part --concat", kind="cannot_copy")
    nb.ok("%%ddp --ranks 0\npart = ['mended']")
    nb.ok("%hpc_ddp pull part --concat")
    assert nb.value("part") == ["mended", "new"]


@repeats_nccl
@pytest.mark.packages("tqdm")
@pytest.mark.parametrize("module", ["std", "notebook"])
def test_the_bar_that_is_shown_is_the_slowest_ranks(nb, shared_place, module):
    nb.send(f"""%%ddp --independent
import os, time, tqdm.{module}
with tqdm.{module}.tqdm(total=10, mininterval=0) as bar:
    bar.update([9, 2][rank])
    while not os.path.exists('{module}'): time.sleep(0.05); bar.refresh()
    bar.update(10 - bar.n)""")

    def drawn(result):
        shown = [each["data"].get("text/plain", "") for each in result.of("display_data", "update_display_data")]
        return "".join([each for each in [*result.raw.split("\r"), *shown] if "/10" in each][-1:])

    nb.wait(lambda result: "2/10" in drawn(result))
    (shared_place.folder / module).touch()
    assert "10/10" in drawn(nb.wait())
