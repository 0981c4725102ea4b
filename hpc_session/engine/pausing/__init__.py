"""Pauses a training loop, and runs other cells meanwhile."""
