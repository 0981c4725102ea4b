"""Which nodes and ranks a session has, and how they are started."""
