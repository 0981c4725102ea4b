"""What a released version has stored opens whole. `data/format-1` is a session's folder, as 7e7f846 left it."""

import json
import shutil
import subprocess
import sys

import pytest
from harness import BIN, ROOT, TESTS

from hpc_session import HpcSessionError
from hpc_session.protocol import messages
from hpc_session.storage import records, transcripts

SAMPLE = TESTS / "data" / "format-1"


@pytest.fixture
def folder(place, monkeypatch):
    monkeypatch.setenv("HPC_DDP_HOME", str(place.home))
    return shutil.copytree(SAMPLE, place.home / "sessions" / "old")


def test_wait_shows_an_old_session_as_its_own_release_did(place, folder):
    shown = subprocess.run(
        [BIN / "hpc-ddp", "wait", "old"], env=place.env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    assert sorted(shown.stdout.splitlines()) == sorted((SAMPLE / "wait.txt").read_text().splitlines())


def test_an_old_transcript_keeps_its_remarks_and_its_summary_and_a_new_one_says_its_format(folder):
    record, stored = records.load("old"), json.loads((SAMPLE / records.LAST_CELL).read_text())
    loaded = transcripts.load(record, records.LAST_CELL)
    assert [remark.text for remark in loaded.outcome.remarks] == stored["outcome"]["remarks"] != []
    assert loaded.outcome.summary.verdict == stored["outcome"]["glance"]["verdict"]
    assert len(loaded.entries) == len(stored["entries"])
    (folder / records.LAST_CELL).write_bytes(messages.encode(loaded))
    assert transcripts.load(record, records.LAST_CELL) == loaded


@pytest.mark.parametrize(
    ("text", "kind"),
    [('{"format": 99}', "other_version"), ('{"cell": ', "file"), ('{"outcome": [1]}', "file"), ("[]", "file")],
)
def test_a_newer_or_damaged_transcript_is_refused(folder, text, kind):
    (folder / records.LAST_CELL).write_text(text)
    with pytest.raises(HpcSessionError) as refusal:
        transcripts.load(records.load("old"), records.LAST_CELL)
    assert refusal.value.kind == kind


def test_old_records_get_the_fields_that_they_lack(folder):
    assert records.load("old").end_kind == "stopped"
    first = json.loads((TESTS / "data" / "record-1.json").read_text()) | {"notebook": "/home/ada/train.ipynb"}
    (folder / "record.json").write_text(json.dumps(first))
    record = records.load("old")
    assert (record.owner.path, record.job_id, record.request.gpus) == ("/home/ada/train.ipynb", "4711", 8)


def test_a_live_session_of_another_release_is_listed_and_stopped_by_its_record_and_saves(place):
    archive = subprocess.run(["git", "archive", "7e7f846", "hpc_session"], cwd=ROOT, capture_output=True, timeout=60)
    if archive.returncode:
        pytest.skip("needs the repository's history")
    (released := place.folder / "released").mkdir()
    subprocess.run(["tar", "x"], cwd=released, input=archive.stdout, check=True, timeout=60)
    start = """import hpc_session as h; h.start(cpu_ranks=1, name='old').before_end("open('saved', 'w')")"""
    env = place.env | {"PYTHONPATH": str(released)}
    subprocess.run([sys.executable, "-c", start], cwd=place.folder, env=env, check=True, timeout=120)
    assert "protocol" not in place.records()[0]
    assert [(each["name"], each["state"]) for each in json.loads(place.shell("list", "--json"))] == [("old", "running")]
    place.kernel().fails("%hpc_ddp attach old", kind="other_version")
    place.shell("stop", "old")
    assert (place.processes(), place.end_kind(), (place.folder / "saved").exists()) == ([], "stopped", True)
