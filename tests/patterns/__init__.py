"""Patterns that are built from the ops."""
