"""What the monitor shows: the snapshot, its findings and the history of readings."""
