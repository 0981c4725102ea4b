"""A rank's process groups, and its part in a recovery."""
