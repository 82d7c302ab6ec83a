"""The JAX primitives of the ops and of the token chain, with their rules for differentiation, batching and lowering."""
