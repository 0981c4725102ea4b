"""`export`: rank cells as a script for torchrun, and a batch job that runs it."""
