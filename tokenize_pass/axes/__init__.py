"""Runs JAX's own collectives on communicators, for `auto_order(f, axes=...)`."""
