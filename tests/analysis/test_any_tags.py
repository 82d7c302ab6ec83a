"""`check` on gradients of receives that take any tag, as mpi4jax's do by default."""

import jax
import jax.numpy as jnp
import pytest
from harness.support import LEFT, RANK, RIGHT, assert_same_gradient, everyones
from jax import lax
from mpi4py import MPI

import tokenize_pass as tp
from tokenize_pass.compat import mpi4jax

pytestmark = pytest.mark.ranks(3)


@tp.auto_order
def diffuse(u):
    def step(u, _):
        before = mpi4jax.sendrecv(u[-1], u[0], LEFT, RIGHT, sendtag=3)
        after = mpi4jax.sendrecv(u[0], u[0], RIGHT, LEFT, sendtag=RANK)
        return jnp.sin(jnp.hstack([before, u[:-1]]) + 2 * jnp.hstack([u[1:], after])), None

    return lax.scan(step, u, length=3)[0].sum()


def test_gradient_of_a_halo_code_is_proved():
    def whole(us):
        u = us.ravel()
        for _ in range(3):
            u = jnp.sin(jnp.roll(u, 1) + 2 * jnp.roll(u, -1))
        return u.sum()

    us = everyones(2)
    assert tp.check(jax.grad(diffuse), us[RANK]).proved
    assert tp.check(lambda u: jax.jvp(diffuse, (u,), (u,)), us[RANK]).proved
    assert_same_gradient(diffuse, whole, us, 1e-3)


def test_receive_that_matches_a_new_tag_each_round_stays_open():
    @tp.auto_order
    def f(x):
        if RANK == 0:
            tp.send(x, 1, tag=1), tp.send(x, 1, tag=2)
        if RANK == 1:
            return lax.scan(lambda y, _: (y * tp.recv(x, 0, tag=MPI.ANY_TAG), None), x, length=2)[0]
        return x

    assert not tp.check(jax.grad(f), 1.0).proved
