"""How a rank runs a cell."""
