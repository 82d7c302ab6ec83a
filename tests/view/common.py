"""Code that runs both in a global view and in one process."""

import jax
import jax.numpy as jnp
import numpy as np
from harness.support import RANK, SIZE

import tokenize_pass as tp

COUNTS = {1: [9], 2: [4, 5], 3: [4, 0, 5], 4: [3, 2, 0, 4]}[SIZE]
ROWS = tp.Partition(COUNTS)


def noise(*shape, seed=0):
    return np.random.default_rng(seed).uniform(0.5, 1.5, shape).astype(jnp.result_type(float))


def own(tree):
    return jax.tree.map(lambda leaf: leaf[ROWS.slice], tree)


def chain_laplacian():
    """The same operator on global arrays, and in one process."""
    start, stop = ROWS.slice.start, ROWS.slice.stop
    around = np.arange(start - 1, stop + 1) if COUNTS[RANK] else np.zeros(0, int)
    inside, ghosts = (around >= 0) & (around < ROWS.size), ROWS.ghosts(around.clip(0, ROWS.size - 1))

    def distributed(v):
        return ROWS.join(-jnp.diff(ghosts.gather(ROWS.block(v)) * inside, 2))

    return distributed, lambda v: -jnp.diff(jnp.pad(v, 1), 2)
