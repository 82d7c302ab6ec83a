"""The passes that run on a jaxpr when it is lowered, which is after all differentiation."""
