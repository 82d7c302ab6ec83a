"""Tests of the global view."""
