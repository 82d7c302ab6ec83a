"""Small programs whose messages are cut out of an array or written into one, which invites XLA to fuse them."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import tokenize_pass as tp

ROW = 128  # floats: XLA fuses slices that are aligned to 512 bytes
FIELD = np.ones((64, ROW), np.float32)


def cut_out(x):
    """The same values, as a slice of a larger array."""
    return lax.optimization_barrier(jnp.stack([x, x, x]))[1]


def written_back(x):
    """The same values, which pass through a larger array."""
    table = lax.optimization_barrier(jnp.stack([jnp.zeros_like(x)] * 3))
    return lax.optimization_barrier(lax.dynamic_update_index_in_dim(table, x, 1, 0))[1]


def last_row_sent(x):
    tp.send(x[-1], 0)
    return x


def row_summed(x):
    return tp.allreduce(x[3])


def row_replaced(x):
    return lax.dynamic_update_slice(x, tp.sendrecv(x[1:2], x[1:2], 0, 0), (0, 0))


def receives_stacked(x):
    return lax.scan(lambda _, row: (None, tp.recv(row, 0)), None, x)[1] * x


def rows_sent_in_turn(x):
    return lax.scan(lambda _, row: (None, tp.sendrecv(row, row, 0, 0)), None, x)[1]


@tp.auto_order
def row_in_flight(x):
    requests = tp.irecv(x[0], 0), tp.isend(x[-1], 0)
    return lax.dynamic_update_index_in_dim(jnp.sin(x), tp.wait(requests)[0], 0, 0)


def row_in_a_branch(x):
    return lax.cond(x[0, 0] > 0, lambda: tp.allreduce(x[2]), lambda: tp.bcast(x[4], 0))


PROGRAMS = [
    last_row_sent,
    row_summed,
    row_replaced,
    receives_stacked,
    rows_sent_in_turn,
    row_in_flight,
    row_in_a_branch,
]


def with_gradient(function):
    def both_ways(x):
        result, pull_back = jax.vjp(function, x)
        return result, pull_back(result)

    return tp.auto_order(both_ways)
