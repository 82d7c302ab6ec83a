"""Patterns of communication that are built from the public ops."""
