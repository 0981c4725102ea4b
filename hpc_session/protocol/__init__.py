"""Every message between the processes, and the sockets and addresses that carry them."""
