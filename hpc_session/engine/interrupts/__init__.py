"""How the stop button and a scheduler's signals reach the user's code."""
