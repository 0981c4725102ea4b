"""Messages arrive once and in order, and what is dropped says so."""

import socket
import threading

from hypothesis import given
from hypothesis import strategies as st

from hpc_session.coordinator import file_writer
from hpc_session.protocol import rank_link
from hpc_session.protocol.request import Request
from hpc_session.storage import records
from hpc_session.transport.channel import Channel
from hpc_session.transport.stream import Stream


@given(st.lists(st.tuples(st.sampled_from(["send", "lose", "deliver", "repeat"]), st.integers(0, 9)), max_size=80))
def test_a_stream_delivers_all_once_and_in_order(steps):
    ends, sent, received, flights = (Stream(), Stream()), ([], []), ([], []), []

    def deliver(to, packet, now):
        message, replies = ends[to].receive(packet, now)
        received[to].extend([message] if message else [])
        flights.extend((1 - to, reply) for reply in replies)

    for now, (step, index) in enumerate(steps):
        if step == "send":
            sent[index % 2].append(f"message {now}")
            flights.append((1 - index % 2, ends[index % 2].send(f"message {now}")))
        elif flights:
            flight = flights[index % len(flights)] if step == "repeat" else flights.pop(index % len(flights))
            if step != "lose":
                deliver(*flight, now)
    for now in range(100, 103):
        flights[:] = [(1 - side, ends[side].heartbeat()) for side in (0, 1)]
        while flights:
            deliver(*flights.pop(0), now)
    assert received == sent[::-1]
    assert not any(end.unacknowledged for end in ends)


def test_half_a_message_spoils_no_other(capsys):
    ours, theirs = socket.socketpair()
    with ours, theirs:
        theirs.sendall(b'\n{"type": "Log", "text": "caf\xc3')
        Channel(theirs, rank_link.Order).send(rank_link.Log("whole"))
        assert Channel(ours, rank_link.RankEvent).receive() == [rank_link.Log("whole")]
    assert "caf" in capsys.readouterr().err


def test_a_slow_disk_makes_a_marked_gap_instead_of_a_growing_queue(tmp_path, monkeypatch):
    monkeypatch.setenv("HPC_DDP_HOME", str(tmp_path))
    monkeypatch.setattr(file_writer, "MAX_BACKLOG", 50_000)
    folder, faults, disk = records.create("slow"), [], threading.Event()
    record = records.Record(name="slow", created=0, request=Request(), scheduler="local", process=records.Process.of(1))
    monkeypatch.setattr(records, "save", lambda _: disk.wait(60))
    writer = file_writer.FileWriter(record, "/", faults.append)
    writer.save_record()
    for _ in range(100):
        writer.log(0, "x" * 8000)
    disk.set()
    writer.close()
    kept, mark = (folder / "rank-0.log").read_text().splitlines()
    assert (kept, "752,000" in mark) == ("x" * 48_000, True)
    assert len(faults) == 1
