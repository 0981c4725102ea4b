"""A rank's part in a recovery: new process groups, and training state that is equal again."""
