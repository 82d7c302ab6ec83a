"""Reads jaxprs to show and check communication without running it."""
