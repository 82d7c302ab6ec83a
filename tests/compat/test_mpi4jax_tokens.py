"""The stand-in for mpi4jax's interface with explicit tokens."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from mpi4py import MPI

import tokenize_pass as tp
from compat.programs import EVERYONES, LEFT, RANK, RIGHT, SIZE, X, assert_same, every_op, every_result, transpose
from tokenize_pass.compat import mpi4jax_tokens as mpi4jax
from tokenize_pass.primitives.communication import calls_in

COMPILERS = pytest.mark.parametrize("wrap", [jax.jit, tp.auto_order], ids=["jit", "auto_order"])


class Threading:
    """Lets a program without tokens call ops that have them."""

    def __init__(self, token):
        self.token = token

    def __getattr__(self, name):
        def op(*args, **kwargs):
            returned = getattr(mpi4jax, name)(*args, **kwargs, token=self.token)
            result, self.token = (None, returned) if name in ("send", "barrier") else returned
            return result

        return op


@pytest.mark.ranks(3)
@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, tp.auto_order], ids=["eager", "jit", "auto_order"])
def test_every_op_takes_and_returns_a_token(wrap):
    def program(x, token):
        ops = Threading(token)
        return every_op(ops, x), ops.token

    results, token = wrap(program)(X, lax.create_token())
    token.block_until_ready()
    assert_same(results, every_result(EVERYONES, RANK))


@pytest.mark.ranks(3)
@COMPILERS
def test_transpose_with_the_token_dropped(wrap):
    def total(x):
        return mpi4jax.allreduce(x, op=MPI.SUM)[0]

    assert_same(wrap(transpose(total))(X), X)
    assert_same(transpose(transpose(wrap(total)))(X), EVERYONES.sum(0))


@pytest.mark.ranks(3)
@COMPILERS
def test_transpose_reverses_a_chain(wrap):
    @wrap
    def chain(x, y):
        x, token = mpi4jax.allreduce(x, op=MPI.SUM, token=lax.create_token())
        y, token = mpi4jax.allreduce(2 * y, op=MPI.SUM, token=token)
        return x, y

    def order(f, *args):
        return [(call.name, call.operand.shape) for call in calls_in(jax.make_jaxpr(f)(*args))]

    pair = X, X[0]
    once = jax.linear_transpose(chain, *pair)
    twice = jax.linear_transpose(once, pair)
    assert order(once, pair) == [("replicate", X[0].shape), ("replicate", X.shape)]
    assert order(twice, pair) == [("allreduce", X.shape), ("allreduce", X[0].shape)]
    assert_same(once(pair), (X, 2 * X[0]))
    assert_same(twice(pair), ((EVERYONES.sum(0), 2 * EVERYONES.sum(0)[0]),))


@pytest.mark.ranks(3)
@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
@pytest.mark.parametrize("first_token", [lambda: None, lax.create_token], ids=["none", "created"])
def test_transpose_of_a_function_that_returns_its_token(wrap, first_token):
    total = wrap(lambda x: mpi4jax.allreduce(x, op=MPI.SUM, token=first_token()))
    _, token = total(X)
    assert_same(jax.linear_transpose(total, X)((X, token)), (X,))
    assert_same(jax.jit(lambda y: jax.linear_transpose(total, X)((y, token)))(X), (X,))


@pytest.mark.ranks(3)
@COMPILERS
def test_gradient_of_a_loop_that_carries_a_real_token(wrap):
    def shift(_, state):
        x, token = state
        return mpi4jax.sendrecv(x, x, LEFT, RIGHT, token=token)

    @wrap
    def loss(x):
        x, token = lax.fori_loop(0, 2, shift, (x, lax.create_token()))
        return jnp.sum(x**2) * RANK, token

    (value, _), gradient = jax.jit(jax.value_and_grad(loss, has_aux=True))(X)
    assert value == np.sum(EVERYONES[RANK - 2] ** 2) * RANK
    assert_same(gradient, 2 * X * ((RANK + 2) % SIZE))


def test_an_array_is_no_token():
    with pytest.raises(TypeError, match="`token` must come from an op"):
        mpi4jax.barrier(token=X)
