"""The sockets and streams that carry messages between the processes."""
