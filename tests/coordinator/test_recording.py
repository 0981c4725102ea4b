"""A user's failure can be replayed through the pure core."""

import os
import pickle
import zipfile

import pytest
from harness import until
from simulation import Simulation

from hpc_session import HpcSessionError, __version__
from hpc_session.coordinator import recording
from hpc_session.coordinator.core.event_log import Concluded
from hpc_session.protocol import client_link, rank_link, traces


def conclusions(replayed):
    return [entry.event.kind for entry in replayed.core.event_log.entries if isinstance(entry.event, Concluded)]


@pytest.mark.both(needs=2)
def test_a_real_failure_goes_the_same_way_again_and_its_recording_holds_no_secret(place, backend):
    (place.folder / "sitecustomize.py").write_text(
        "import sys\nif 'hpc_session.coordinator' in sys.orig_argv:\n"
        "    from hpc_session.coordinator import recording; recording.SEGMENT = 100_000"
    )
    nb = place.kernel(PYTHONPATH=os.pathsep.join([str(place.folder), *filter(None, [place.env.get("PYTHONPATH")])]))
    nb.ok(f"{backend.start(2)} --env A=hunter1 --setup 'true hunter2'")
    nb.ok("%env B=hunter3")
    nb.ok("%%ddp --before-end\n'hunter4'")
    for _ in range(2):  # so that both the copy of the state and the events after it have seen each secret
        nb.ok("%%ddp\nprint('hunter5' * 10_000); kept = 'hunter6'")
        nb.ok("%hpc_ddp peek kept")
    nb.send("%%ddp\nimport getpass; print(getpass.getpass('hunter7'))", allow_stdin=True)
    nb.prompt()
    nb.finish("hunter8")
    nb.fails("%%ddp\nif rank: dist.barrier()", kind="deadlock")
    (path,) = until(lambda: list(place.home.glob("sessions/*/failure.zip")))
    replayed = recording.replay(path)
    assert (replayed.is_faithful, conclusions(replayed)[-1]) == (True, "deadlock")
    with zipfile.ZipFile(path) as archive:
        assert b"TranscriptBuffer" in archive.read("state"), "it must begin in the middle of the session"
        content = b"".join(map(archive.read, archive.namelist()))
    assert [each for each in (b"hunter", path.with_name("key").read_bytes(), b"curve") if each in content] == []


class Recorded(Simulation):
    recorder = None

    def handle(self, event):
        self.recorder = self.recorder or recording.Recorder(self.core)
        self.recorder.add(event, self.now)
        super().handle(event)


def test_a_failure_late_in_a_long_cell_is_replayed_from_a_bounded_recording(tmp_path, monkeypatch):
    monkeypatch.setattr(recording, "SEGMENT", 200_000)
    simulation = Recorded(1, 2).register()
    simulation.begin(client_link.UserAction("code", "train()"))
    simulation.run(600, trace=lambda _: traces.Trace())
    simulation.tell(1, rank_link.Died("SIGKILL", "hunter1"))
    simulation.tell(0, rank_link.Finished(1, traces.Trace([]), kind="secondary"))
    simulation.run(1)
    (path := tmp_path / "failure.zip").write_bytes(simulation.recorder.freeze()())
    replayed = recording.replay(path)
    assert (replayed.is_faithful, conclusions(replayed), replayed.core.session.roster.lost) == (True, ["died"], {1})
    recorded = zipfile.ZipFile(path).read("events")
    assert (len(recorded) < 3 * recording.SEGMENT, b"hunter" in recorded) == (True, False)

    monkeypatch.setattr("hpc_session.coordinator.core.cells.failure.FailureReport._kind", lambda _: "broken")
    assert not recording.replay(path).is_faithful


def test_a_recording_runs_no_other_code(tmp_path):
    class Hostile:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    with zipfile.ZipFile(path := tmp_path / "failure.zip", "w") as archive:
        for name, content in {
            "version": __version__,
            "state": pickle.dumps(Hostile()),
            "events": "",
            "log": "",
        }.items():
            archive.writestr(name, content)
    with pytest.raises(HpcSessionError):
        recording.replay(path)
    assert not (tmp_path / "made").exists()
