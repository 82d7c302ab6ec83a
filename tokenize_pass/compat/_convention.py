"""How the allreduce of mpi4jax transposes in this process. `install` sets it."""

counts_once = True
