"""The package on JAX: its patches, and all that `jax.jit` accepts."""
