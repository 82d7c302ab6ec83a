"""What the tests of the pass share: the ranks, a one-process reference, and a view of the calls that really ran."""

import contextlib
import os
import re
import tempfile

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import jaxprs_in_params
from mpi4py import MPI

import tokenize_pass as tp
from tokenize_pass.backend import library

WORLD = MPI.COMM_WORLD
RANK, SIZE = WORLD.rank, WORLD.size
LEFT, RIGHT = (RANK - 1) % SIZE, (RANK + 1) % SIZE


def everyones(*shape, seed=0):
    """Data for all ranks, the same on each: row r belongs to rank r."""
    return jnp.asarray(np.random.default_rng(seed).uniform(0.5, 1.5, (SIZE, *shape)), jnp.float32)


def assert_close(actual, expected, rtol=2e-4):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=rtol, atol=rtol / 10), actual, expected)


def assert_same_gradient(local, whole, xs, rtol=2e-4):
    """`local` is this rank's scalar function, and `whole` gives the sum over ranks from all ranks' data."""
    value, gradient = jax.value_and_grad(local)(xs[RANK])
    expected, gradients = jax.jit(jax.value_and_grad(whole))(xs)
    assert_close(gradient, gradients[RANK], rtol)
    tp.flush()
    assert_close(WORLD.allreduce(float(value)), expected, rtol)


def assert_same_hessian_product(local, whole, xs, rtol=1e-3):
    vs = everyones(*xs.shape[1:], seed=1)
    expected = jax.jit(lambda xs: jax.jvp(jax.grad(whole), (xs,), (vs,))[1])(xs)[RANK]
    assert_close(jax.jit(lambda x: jax.jvp(jax.grad(local), (x,), (vs[RANK],))[1])(xs[RANK]), expected, rtol)
    assert_close(jax.jit(jax.grad(lambda x: jnp.vdot(jax.grad(local)(x), vs[RANK])))(xs[RANK]), expected, rtol)


@contextlib.contextmanager
def executed():
    """Yields a list, filled at the end with (op, bytes in, bytes out) of each call that the native layer logged."""
    calls = []
    tp.flush()
    with tempfile.TemporaryFile("w+") as log:
        stderr = os.dup(2)
        os.dup2(log.fileno(), 2)
        library.set_logging(True)
        try:
            yield calls
            tp.flush()
        finally:
            library.set_logging(False)
            os.dup2(stderr, 2)
            os.close(stderr)
        log.seek(0)
        found = re.findall(r" ran (?:derivative )?(\w+).*: (\d+) bytes in, (\d+) bytes out", log.read())
        calls += [(op, int(sent), int(received)) for op, sent, received in found]


def equations(jaxpr):
    for eqn in jaxpr.eqns:
        yield eqn
        for inner in jaxprs_in_params(eqn.params):
            yield from equations(inner)


def mpi_equations(jaxpr):
    return [eqn for eqn in equations(jaxpr) if eqn.primitive.name.startswith("mpi_")]
