"""The pass of `auto_order`: it threads a token through the communication of a jaxpr."""
