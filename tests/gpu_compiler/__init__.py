"""XLA's real GPU compiler, which needs JAX's CUDA plugin but no GPU. `make test-gpu-compiler` runs these."""
