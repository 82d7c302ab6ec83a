"""`check_grads`: it holds derivatives against finite differences."""
