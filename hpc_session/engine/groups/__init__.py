"""A rank's process groups: making, tracing and aborting them."""
