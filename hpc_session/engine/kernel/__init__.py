"""How a rank runs a cell, and what becomes of its output."""
