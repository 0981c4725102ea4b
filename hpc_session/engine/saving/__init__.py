"""Saves the variables of all ranks, and brings them back."""
