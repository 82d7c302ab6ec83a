"""Every rank of a test runs this first. Collecting garbage would take a quarter of the time of importing JAX."""

import gc

gc.set_threshold(100_000)
