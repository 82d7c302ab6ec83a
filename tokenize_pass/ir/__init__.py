"""Plain data that every layer reads: the description of one MPI call, and the table of its kinds."""
