"""What a rank knows of the training that its cells do: its objects, its steps, and their state."""
