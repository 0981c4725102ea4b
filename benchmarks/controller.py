"""The real controller and the notebook's end of it, with simulated engines. They open a real engine's connections."""

import contextlib
import json
import multiprocessing
import subprocess
import sys
import time

import zmq
from jupyter_client.session import Session

from benchmarks.measure import cpu_percent, family, head, megabytes, new_place, row, typical
from hpc_session.client.engines import Engines
from hpc_session.protocol import cell_link, client_link
from hpc_session.transport import sockets

SIZES, PER_PROCESS = (64, 512, 4096), 256


def _simulate(info, identities):
    context, poller, session, peers = zmq.Context(), zmq.Poller(), Session(key=b""), {}
    context.max_sockets = 8 * PER_PROCESS

    def connect(kind, channel, identity):
        socket = sockets.client(context, info["curve_serverkey"], kind)
        socket.routing_id = identity.encode()
        socket.connect(f"tcp://127.0.0.1:{info[channel]}")
        return socket

    held = []
    for identity in identities:
        registration = connect(zmq.DEALER, "registration", identity)
        session.send(registration, "registration_request", {"uuid": identity})
        assert session.recv(registration, 0)[1]["content"]["status"] == "ok"
        held.append(registration)
        peers[connect(zmq.ROUTER, "mux", identity)] = connect(zmq.PUB, "iopub", identity), identity
    for socket in peers:
        poller.register(socket, zmq.POLLIN)
    while True:
        for socket, _ in poller.poll():
            frames, (answer, identity) = socket.recv_multipart(), peers[socket]
            session.send(answer, "echo", json.loads(frames[-1]), metadata={"engine": identity})


@contextlib.contextmanager
def _relay(size):
    identities = [f"rank-{rank}-1" for rank in range(size)]
    argv, pipe = [sys.executable, "-m", "hpc_session.coordinator.controller"], subprocess.PIPE
    with (
        new_place() as place,
        subprocess.Popen(argv, stdin=pipe, stdout=pipe, env=place.env, text=True, process_group=0) as controller,
        contextlib.ExitStack() as stack,
    ):
        info = json.loads(controller.stdout.readline())
        for first in range(0, size, PER_PROCESS):
            worker = multiprocessing.get_context("fork").Process(
                target=_simulate, args=(info, identities[first : first + PER_PROCESS])
            )
            worker.start()
            stack.callback(worker.kill)
        engines = stack.enter_context(contextlib.closing(Engines(client_link.EngineList(1, identities, info))))
        yield engines, family(controller.pid)


def _echo(engines, ranks, content, patience):
    """Returns the ranks that did not answer."""
    for rank in ranks:
        engines.send(rank, cell_link.PACKET, content)
    silent = set(ranks)
    while silent and engines.output.poll(1000 * patience):
        silent -= {event.rank for event in engines.receive(time.monotonic()) if event.content == content}
    return silent


def _measure(size):
    began = time.perf_counter()
    with _relay(size) as (engines, processes):
        silent = range(size)
        while silent := _echo(engines, silent, {}, 1):
            assert time.perf_counter() - began < 600, f"{len(silent)} engines never answered"
        ready = time.perf_counter() - began

        def cell():
            assert not _echo(engines, range(size), {"code": "#" * 1000, "sent": time.time()}, 60), "messages were lost"

        figures = f"{ready:.1f}", f"{typical(cell):.2f}", f"{cpu_percent(processes, lambda: time.sleep(20)):.1f}"
        row(size, *figures, f"{megabytes(processes):.0f}", max(process.num_fds() for process in processes))


def main():
    sockets.allow_many()
    head("engines", "all connected, s", "a cell to all and back, s", "idle, % of a core", "MB", "descriptors")
    for size in SIZES:
        _measure(size)
