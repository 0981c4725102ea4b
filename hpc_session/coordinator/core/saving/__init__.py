"""When the ranks save and restore, and how that is followed."""
