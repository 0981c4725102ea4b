"""The user's models, optimizers and variables: finding, reading and copying their state."""
