"""A rank's text, displays and widgets, on their way to the notebook and the log."""
