"""Reads one rank's communication from a jaxpr."""
