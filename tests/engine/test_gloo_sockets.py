"""What a rank reads from gloo's sockets, on plain ones."""

import os
import socket

from hpc_session.engine.groups import gloo_sockets


def test_bytes_are_counted_until_the_connection_ends():
    with socket.create_server(("127.0.0.1", 0)) as server, socket.create_connection(server.getsockname()) as sender:
        before = gloo_sockets.open_sockets()
        with server.accept()[0] as receiver:
            links = gloo_sockets.open_sockets() - before
            traffic = gloo_sockets.Traffic()
            idle = traffic.total(links)
            sender.sendall(b"." * 1000)
            receiver.recv(1000, socket.MSG_WAITALL)
            assert traffic.total(links) == idle + 1000
            with socket.create_connection(server.getsockname()) as other:
                other.sendall(b"." * 5000)
                sender.shutdown(socket.SHUT_RDWR)  # as a cut does
                assert receiver.recv(1) == b""
                assert traffic.total(links) == idle + 1000
                os.dup2(other.fileno(), receiver.fileno())
                assert traffic.total(links) == idle + 1000
        assert traffic.total(links) == idle + 1000
