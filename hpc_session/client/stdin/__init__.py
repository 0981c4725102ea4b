"""Passes the user's keyboard on to the ranks."""
