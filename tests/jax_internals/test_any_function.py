"""The law: around an op, `auto_order` accepts whatever `jax.jit` accepts, with the same value and gradient.

The functions of a group are compiled together, which takes a fraction of the time. Each has an input of its own.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness.support import equations
from jax import lax
from jax.experimental import hijax
from jax.extend.core import Primitive

import tokenize_pass as tp

from .local_functions import ALL, DIFFERENTIABLE


def results(group, xs):
    return {name: ALL[group][name](x) for name, x in xs.items()}


def total(tree):
    floats = [leaf for leaf in jax.tree.leaves(tree) if jnp.issubdtype(leaf.dtype, jnp.floating)]
    return sum(jnp.sum(jnp.sin(leaf)) for leaf in floats)


def inputs(group):
    return dict.fromkeys(ALL[group], np.random.default_rng(0).normal(size=(4, 4)).astype(np.float32))


def sent_to_self(xs):
    return {name: tp.sendrecv(x, x, 0, 0) for name, x in xs.items()}


def assert_same(actual, expected):
    def plain(leaf):
        return jax.random.key_data(leaf) if jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key) else leaf

    assert jax.tree.map(jax.typeof, actual) == jax.tree.map(jax.typeof, expected)
    for name in expected:
        for ours, theirs in zip(jax.tree.leaves(actual[name]), jax.tree.leaves(expected[name]), strict=True):
            np.testing.assert_allclose(plain(ours), plain(theirs), 1e-3, 1e-4, equal_nan=False, err_msg=name)


@pytest.mark.slow
@pytest.mark.ranks(1)
@pytest.mark.parametrize("group", ALL)
def test_same_value_and_gradient(group):
    def loss(xs):
        ys = results(group, xs)
        return total(ys), ys

    def transformed(f):
        return jax.grad(f, has_aux=True) if group in DIFFERENTIABLE else lambda xs: ({}, f(xs)[1])

    xs, ordered = inputs(group), tp.auto_order(lambda xs: loss(sent_to_self(xs)))
    gradient, value = jax.jit(transformed(loss))(xs)
    assert_same(ordered(xs)[1], value)
    # Here the call is nested, in a plain jit or in an outermost auto_order.
    outer = tp.auto_order if list(ALL).index(group) % 2 == 0 else jax.jit
    nested_gradient, nested_value = outer(transformed(ordered))(xs)
    assert_same(nested_value, value)
    assert_same(nested_gradient, gradient)


# They need several devices or an accelerator, have no defined result, or come from no public function.
OUT_OF_REACH = """
    all_gather all_to_all axis_index pbroadcast pmax pmin ppermute psum ragged_all_to_all sharding_constraint
    rng_uniform random_gamma_grad select_and_scatter scaled_dot linear_call dce_sink eq_to le_to lt_to stage
"""


def test_the_table_reaches_every_public_primitive():
    used = set()
    for group in ALL:
        gradient = jax.grad(lambda xs, group=group: total(results(group, xs)))
        for f in (functools.partial(results, group), *[gradient] * (group in DIFFERENTIABLE)):
            used |= {eqn.primitive.name for eqn in equations(jax.make_jaxpr(f)(inputs(group)))}
    public = [value for module in (lax, lax.linalg, jax.random) for value in vars(module).values()]
    assert {one.name for one in public if isinstance(one, Primitive)} - used - set(OUT_OF_REACH.split()) == set()


@pytest.mark.ranks(1)
def test_unusual_arguments_and_settings():
    x = jnp.ones(3)
    assert tp.auto_order(lambda completion, token: tp.allreduce(completion + token))(completion=1, token=2) == 3
    on_host = tp.auto_order(lambda x: jax.device_put(tp.allreduce(x), jax.memory.Space.Host))
    assert jax.jit(on_host)(x).tolist() == [1] * 3
    inner = jax.checkpoint(lambda a, b: tp.allreduce(a * b) ** 2, prevent_cse=(True, False))
    assert jax.grad(tp.auto_order(jax.checkpoint(lambda x: inner(x, x).sum())))(x).tolist() == [4] * 3
    with jax.debug_key_reuse(True):
        draw = tp.auto_order(lambda key, i: tp.allreduce(jax.random.normal(jax.random.fold_in(key, i))))
        key = jax.random.key(0)
        assert draw(key, 1) != draw(key, 2)


def test_high_level_primitive_that_hides_an_op_is_refused():
    class Total(getattr(hijax, "HiPrim", None) or hijax.VJPHiPrimitive):
        def __init__(self, aval):
            self.in_avals, self.out_aval, self.params = (aval,), aval, {}
            super().__init__()

        def expand(self, x):
            return tp.allreduce(x)

    with pytest.raises(NotImplementedError, match=r"test_any_function\.py:\d+"):
        tp.auto_order(lambda x: Total(jax.typeof(x))(x))(jnp.ones(1))
