"""Derivatives that are taken inside `auto_order` need no second decorator."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness.support import RANK, assert_close, everyones
from jax import lax

import tokenize_pass as tp

pytestmark = pytest.mark.ranks(3)


def local(x):
    """A placeholder, a constant, a send and a receive: each rank sees other ops vary."""
    shared = tp.bcast(x if RANK == 0 else jnp.zeros(2), 0)
    total = tp.allreduce(x**2 if RANK == 1 else jnp.ones(2))
    if RANK == 0:
        tp.send(jnp.sin(x), 2)
        return 0.0
    return jnp.sum(shared * total * (tp.recv(jnp.zeros(2), 0) if RANK == 2 else x))


def whole(xs):
    return jnp.sum(xs[0] * (xs[1] ** 2 + 2) * (xs[1] + jnp.sin(xs[0])))


def with_aux(f):
    gradient, (name, value) = eqx.filter_grad(lambda x: (f(x), ("name", 2 * x)), has_aux=True)(everyones(2)[RANK])
    assert name == "name"
    return gradient + 0 * value


GRADIENTS = {
    "grad": lambda f, x: jax.grad(f)(x),
    "vjp": lambda f, x: jax.vjp(f, x)[1](1.0)[0],
    "jit in between": lambda f, x: jax.jit(jax.grad(jax.jit(f)))(x),
    "in a loop": lambda f, x: lax.map(jax.grad(f), jnp.stack([x, x]))[1],
    "batched": lambda f, x: jax.vmap(jax.grad(f))(jnp.stack([x, x]))[1],
    "equinox": lambda f, x: with_aux(f),
}


@pytest.mark.parametrize("name", GRADIENTS)
def test_reverse_mode(name):
    xs = everyones(2)
    assert_close(tp.auto_order(lambda x: GRADIENTS[name](local, x))(xs[RANK]), jax.grad(whole)(xs)[RANK])


def test_equinox_keeps_the_tangents_of_filter_jvp():
    """It tells them by the class of their tracers."""
    xs = everyones(2)

    @tp.auto_order
    def tangents(x):
        _, (sent, name, count) = eqx.filter_jvp(lambda x: (tp.allreduce(x**2), "name", jnp.arange(2)), (x,), (x,))
        _, (kept, constant) = eqx.filter_jvp(lambda x: (x**2, jnp.ones(2)), (x,), (x,))
        assert name is count is constant is None
        return sent, kept

    assert_close(tangents(xs[RANK]), (2 * jnp.sum(xs**2, 0), 2 * xs[RANK] ** 2))


def test_forward_mode_and_second_order():
    @tp.auto_order
    def derivatives(x, v):
        slopes = jax.jvp(local, (x,), (v,))[1], jax.linearize(local, x)[1](v)
        return tp.allreduce(slopes), jax.jvp(jax.grad(local), (x,), (v,))[1]

    xs, vs = everyones(2), everyones(2, seed=1)
    slope, curvature = jax.jvp(whole, (xs,), (vs,))[1], jax.jvp(jax.grad(whole), (xs,), (vs,))[1]
    assert_close(derivatives(xs[RANK], vs[RANK]), ((slope, slope), curvature[RANK]))


def test_a_gradient_that_was_traced_outside_is_traced_again():
    gradient = jax.jit(jax.grad(lambda x: tp.allreduce(x if RANK else 0.0) * x))
    gradient.trace(1.0)
    assert tp.auto_order(lambda x: gradient(x))(1.0) == (5 if RANK else 2)


CONSTANTS = {
    "loop": lambda c: lax.while_loop(lambda s: s < 9, tp.allreduce, c),
    "local loop": lambda c: lax.while_loop(lambda s: s < 9, lambda s: 3 * s, tp.allreduce(c)),
    "callback": lambda c: jax.pure_callback(np.square, jnp.float32(0), tp.allreduce(c)),
}


@pytest.mark.parametrize("name", CONSTANTS)
def test_what_has_no_derivative_still_takes_constants(name):
    def loss(x, c):
        return tp.allreduce(x if RANK else 0.0) * CONSTANTS[name](c)

    assert tp.auto_order(jax.grad(jax.jit(loss)))(1.0, 1.0) == (27 if RANK else 0)


def test_such_a_constant_keeps_its_outer_derivative():
    gradient = tp.auto_order(jax.grad(lambda x, c: x * CONSTANTS["loop"](c)))
    assert jax.jvp(lambda c: gradient(1.0, c), (1.0,), (1.0,)) == (9, 9)


def closing_over_a_mask(x, reduce):
    mask = (x > 0).astype(x.dtype)
    masked = jax.custom_vjp(lambda x: x)
    masked.defvjp(lambda x: (x, None), lambda _, g: (g * mask,))
    return reduce(masked(x).sum())


def test_a_rule_may_close_over_a_value_as_under_jit():
    x = jnp.array([1.0, -1.0])
    assert tp.auto_order(jax.grad(lambda x: closing_over_a_mask(x, jnp.negative)))(x).tolist() == [-1, 0]
    with pytest.warns(tp.ScheduleWarning, match="closes over a value"):
        assert tp.auto_order(jax.grad(lambda x: closing_over_a_mask(x, tp.allreduce)))(x).tolist() == [3, 0]


def test_batches_inside_may_still_be_uneven():
    f = tp.auto_order(jax.grad(lambda xs: jax.vmap(lambda x: x * tp.allreduce(2.0))(xs).sum()))
    assert f(jnp.ones(RANK + 1)).tolist() == [6] * (RANK + 1)
