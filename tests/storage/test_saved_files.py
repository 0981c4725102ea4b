"""Which saves are kept, the limit on logs, and a sample of each released format of saves."""

import os
import shutil
from pathlib import Path

import pytest
import torch
from harness import TESTS
from hypothesis import given
from hypothesis import strategies as st

import hpc_session
from hpc_session.protocol.request import Request
from hpc_session.protocol.save_format import Manifest, Omission
from hpc_session.storage import logs, records, saves

SAMPLE = TESTS / "data" / "save-1"
KINDS = {
    "trained": {"step": 5},
    "long": {"step": 1000},
    "untrained": {},
    "typed": {"step": 5, "is_automatic": False},
    "in doubt": {"step": 5, "doubt": "the ranks differ"},
    "unfinished": {"step": 5, "left_out": [Omission("data", "unfinished")]},
    "without shards": {
        "step": 5,
        "lost_ranks": [1],
        "left_out": [Omission("model", "rank_lost", is_training_state=True)],
    },
}


def after(history):
    """The saves that are left, as each is made and the surplus deleted."""
    kept = []
    for number, kind in enumerate(history):
        whole = [each for each in kept if each.manifest.is_whole and not each.manifest.doubt]
        base = str(whole[-1].folder) if whole and kind in ("unfinished", "without shards") else ""
        kept.append(saves.StoredSave(Path(str(number)), Manifest(created=number, base=base, **KINDS[kind])))
        surplus = saves.surplus(kept)
        kept = [each for each in kept if each not in surplus]
    return {int(each.folder.name): each.manifest for each in kept}


@given(st.lists(st.sampled_from(list(KINDS)), min_size=1, max_size=12))
def test_no_save_displaces_a_better_one(history):
    kept = after(history)

    def last(*kinds):
        return {max((number for number, kind in enumerate(history) if kind in kinds), default=len(history) - 1)}

    assert last(*KINDS) | last("trained", "long", "unfinished") | last("trained", "long", "untrained") <= kept.keys()
    assert {number for number, kind in enumerate(history) if kind == "typed"} <= kept.keys()
    assert all(int(each.base) in kept for each in kept.values() if each.base)
    assert sum(each.is_automatic for each in kept.values()) <= 8


def test_a_notebook_keeps_two_automatic_saves():
    assert list(after(["trained"] * 5)) == [3, 4]
    assert list(after(["long", *["trained"] * 4])) == [0, 3, 4]


def test_the_logs_of_all_sessions_have_one_limit(tmp_path, monkeypatch):
    monkeypatch.setenv("HPC_DDP_HOME", str(tmp_path))
    here = records.Process.of(os.getpid())
    for number, (name, ended) in enumerate({"old": "idle", "newer": "idle", "other": None, "own": None}.items()):
        folder = records.create(name)
        records.save(
            records.Record(name=name, created=number, request=Request(), scheduler="local", process=here, ended=ended)
        )
        (folder / "rank-0.log").write_text("line\n" * 200_000 + "the end\n")

    def shortened(limit):
        logs.enforce_limit("own", limit)
        paths = list(tmp_path.glob("sessions/*/rank-0.log"))
        assert sum(path.stat().st_size for path in paths) <= limit
        assert all(path.read_text().endswith("line\nthe end\n") for path in paths)
        return {path.parent.name for path in paths if path.stat().st_size < 10**6}

    assert shortened(5 * 10**6) == set()
    assert shortened(35 * 10**5) == {"old"}
    assert shortened(15 * 10**5) == {"old", "newer", "own"}


@pytest.mark.parametrize("is_same_python", [True, False])
def test_a_save_of_format_1_loads_without_a_session(monkeypatch, capsys, is_same_python):
    if not is_same_python:
        monkeypatch.setattr("hpc_session.engine.saving.makers.MAGIC_NUMBER", b"")
    loaded = hpc_session.load(SAMPLE, rank=1, trust=True)
    assert not capsys.readouterr().err
    assert (loaded["step"], loaded["mine"], loaded["array"].sum()) == (3, [1], 499500)
    for name in ("model", "sharded"):
        assert loaded[name](torch.ones(1, 4)).tolist() == [pytest.approx(loaded["outputs"][name])]
    assert loaded["optimizer"].state[loaded["model"].layer.weight]["step"] == 3


@pytest.mark.torch("2.8", "FSDP2 doesn't run on CPUs")
def test_a_save_of_format_1_goes_on_training(place):
    shutil.copytree(SAMPLE, place.folder / "sample")
    nb = place.kernel()
    assert not nb.ok("%hpc_ddp restore sample").remarks
    nb.ok("%%ddp\ntrain(2)")
    assert nb.each("step, type(model).__name__, mine") == [[5, "DistributedDataParallel", [rank]] for rank in (0, 1)]
    assert nb.each("model(torch.ones(4)).tolist()")[0] == pytest.approx(nb.each("outputs['later']")[0])
