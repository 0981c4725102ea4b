"""How the ranks' output reaches the notebook."""
