"""What the commands and the methods of `Session` do, one file for each."""
