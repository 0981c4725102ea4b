"""One cell, from its submission to its outcome."""
