"""The messages between the processes, with one file for each link."""
