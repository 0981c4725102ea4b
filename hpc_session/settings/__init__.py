"""The options of `start`, and the configuration files that preset them."""
