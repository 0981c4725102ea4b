"""The supervision of a cell: who waits for whom, what went wrong, and the recovery."""
