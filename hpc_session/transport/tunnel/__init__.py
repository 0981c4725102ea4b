"""Carries a session's connections between the nodes and the notebook's host, through one port."""
