"""Two sessions in one notebook."""

import pytest
from harness import until
from training import RESUMABLE, repeats_gloo

from hpc_session.util.wording import for_session


def names(place):
    return {record["name"] for record in place.records() if not record["ended"]}


@pytest.mark.both(needs=3)
@repeats_gloo
def test_a_second_session_evaluates_a_paused_training_and_keeps_its_own_saves(place, backend):
    (place.folder / "two.ipynb").touch()
    nb = place.kernel(JPY_SESSION_NAME=str(place.folder / "two.ipynb"))
    first, second = backend.start(2), f"{backend.start(1)} --name eval"
    nb.ok(f"{first} --no-wait")
    assert nb.ok(second).views("monitor")
    nb.ok(f"import hpc_session\n{first}\n{second}")
    ranks = nb.value("[hpc_session.current(name).status()['ranks'] for name in (None, 'eval')]")
    assert list(map(len, ranks)) == [2, 1]
    if backend.on_gpu:
        assert len({rank["gpu"]["uuid"] for each in ranks for rank in each}) == 3
        assert "session" in nb.fails(f"{backend.start(2)} --name third", kind="start_failed")
    nb.fails("%%ddp --on evil\npass", kind="no_session")

    nb.ok(f"%%ddp\n{RESUMABLE}")
    nb.ok("%%ddp --background\ntrain(10**6)")
    nb.ok("%%ddp --on eval\nwho = 'eval'\n%hpc_ddp pull who\n%hpc_ddp save")
    nb.ok("%hpc_ddp pause\n%hpc_ddp pull model\n%hpc_ddp push model --on eval")
    score = "score = model.to(device)(torch.ones(8, device=device)).item()"
    nb.ok(f"%%ddp --ranks 0\n{score.replace('model', 'model.module')}\nexpected = %hpc_ddp pull score")
    nb.ok("%hpc_ddp resume\n%hpc_ddp auto on --on eval")
    nb.ok(f"{score}\n%hpc_ddp auto off\n%hpc_ddp pull score --on eval")
    assert nb.value("[who, score == expected]") == ["eval", True]
    assert "`%hpc_ddp restart --on eval --keep`" in nb.fails("%%ddp --on eval\nimport os; os._exit(1)", kind="died")
    nb.ok("%hpc_ddp restart --on eval\n%hpc_ddp interrupt")
    nb.run("%hpc_ddp wait")
    nb.ok("%hpc_ddp save")

    nb.restart()
    nb.ok("%hpc_ddp attach\n%hpc_ddp restore --on eval")
    nb.ok("%%ddp --on eval\nassert (who, world_size, 'optimizer' in globals()) == ('eval', 1, False)")
    assert nb.each("step > 0") == [True, True]
    nb.ok("%hpc_ddp stop")
    assert names(place) == {"eval"}
    nb.fails("%%ddp\npass", kind="ended")

    nb.restart()
    nb.ok("%hpc_ddp attach")
    nb.fails("%%ddp\npass", kind="no_session")
    nb.ok("%%ddp --on eval\nwho = 'newer'\n%hpc_ddp restore --on eval\nwho = 'newest'")
    nb.ok("%hpc_ddp restore")
    assert nb.each("step > 0") == [True, True]
    nb.ok("%%ddp --on eval\nassert who == 'newest'")

    nb.restart()
    nb.ok(f"{backend.start(1)} --name renamed\n%hpc_ddp pull world_size")
    nb.ok("assert world_size == 1\n%hpc_ddp attach\n%hpc_ddp pull world_size\nassert world_size == 2")
    assert len(names(place)) == 3
    nb.ok("%hpc_ddp stop --all")
    assert not names(place)


@pytest.mark.gpu
@pytest.mark.cluster
@pytest.mark.repeats("nccl")
def test_sessions_share_the_notebooks_job_until_it_is_full(place):
    nb = place.kernel("login", ["salloc", "-N2", "--gpus-per-node=1", "--cpus-per-gpu=1"])
    for name in ("a", "b", "c --no-wait"):
        nb.ok(f"%hpc_ddp start --gpus 1 --name {name}")
    jobs = until(lambda: all(found := [record["job_id"] for record in place.records()]) and found)
    assert jobs[0] == jobs[1] != jobs[2]
    assert len({place.status(name, host="login")["ranks"][0]["host"] for name in "ab"}) == 2


def test_advice_names_the_session_that_it_is_about():
    said = "`%hpc_ddp run x.py`, `%%ddp`, `%hpc_ddp start`, `%hpc_ddp stop`, `%hpc_ddp stop other`, `%hpc_ddp saves`"
    expected = (
        "`%hpc_ddp run --on b x.py`, `%%ddp --on b`, `%hpc_ddp start --name b`, `%hpc_ddp stop --on b`, "
        "`%hpc_ddp stop other`, `%hpc_ddp saves`"
    )
    assert for_session(said, "b") == for_session(expected, "b") == expected
    assert for_session(said, "") == said
