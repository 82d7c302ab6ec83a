"""JAX passes constants of over 1 KiB to a function by position, which no pass may disturb."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness.support import LEFT, RANK, RIGHT, SIZE, assert_close, everyones

import tokenize_pass as tp

LENGTH = 600
FACTORS, TERMS = np.linspace(2, 3, LENGTH, dtype="float32"), np.linspace(7, 5, LENGTH, dtype="float32")
scaled, raised = jax.jit(lambda x: x * FACTORS), jax.jit(lambda x: x + TERMS)


def shift(x):
    return tp.sendrecv(x, x, LEFT, RIGHT)


def rolled(xs):
    return jnp.roll(xs, 1, 0)


def reordered(x, shift):
    """Grouping puts `raised` before the messages, and `scaled` after them."""
    return scaled(shift(x)) * shift(raised(x))


def in_a_loop(x, shift):
    return jax.lax.scan(lambda x, _: (jnp.sin(reordered(x, shift)), None), x / 9, length=1)[0]


def in_a_rule(x, shift):
    @jax.custom_jvp
    def own(x):
        return shift(x * TERMS) * FACTORS

    own.defjvp(lambda primals, tangents: (own(*primals), shift(tangents[0] * TERMS) * FACTORS))
    return reordered(own(x), shift)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("f", [reordered, in_a_loop, in_a_rule])
@pytest.mark.parametrize("around", [jax.jit, tp.auto_order])
def test_each_constant_reaches_its_own_user(f, around):
    xs, local = everyones(LENGTH), tp.auto_order(lambda x: f(x, shift))
    assert_close(around(local)(xs[RANK]), f(xs, rolled)[RANK])
    gradient = around(jax.grad(lambda x: local(x).sum()))(xs[RANK])
    assert_close(gradient, jax.grad(lambda xs: f(xs, rolled).sum())(xs)[RANK])


@pytest.mark.ranks(3)
def test_constants_of_a_view():
    rows, xs = tp.Partition([LENGTH] * SIZE), everyones(LENGTH)

    @tp.global_view
    def spread(x):
        whole = rows.join(scaled(x) + TERMS)
        return jnp.std(whole * np.tile(FACTORS, SIZE))

    found = jax.jit(lambda x: (spread(x), raised(x)))(xs[RANK])
    assert_close(found, (jnp.std((scaled(xs) + TERMS) * FACTORS), raised(xs[RANK])))
