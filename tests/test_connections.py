"""What a rank reads from gloo's sockets, on plain ones."""

import os
import socket

from hpc_session.engine.recovery import gloo_sockets


def test_bytes_are_counted_until_the_descriptor_is_reused():
    with socket.create_server(("127.0.0.1", 0)) as server, socket.create_connection(server.getsockname()) as sender:
        before = gloo_sockets.open_sockets()
        with server.accept()[0] as receiver:
            links = gloo_sockets.open_sockets() - before
            idle = gloo_sockets.bytes_moved(links)
            sender.sendall(b"." * 1000)
            receiver.recv(1000, socket.MSG_WAITALL)
            assert gloo_sockets.bytes_moved(links) == idle + 1000
            os.dup2(sender.fileno(), receiver.fileno())
            assert gloo_sockets.bytes_moved(links) == 0
        assert gloo_sockets.bytes_moved(links) == 0
