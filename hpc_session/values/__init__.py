"""What `push` and `pull` carry."""
