import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness.support import RANK, SIZE, assert_close, everyones
from mpi4py import MPI

import tokenize_pass as tp
from tokenize_pass.compat import mpi4jax

pytestmark = pytest.mark.ranks(3)


def as_op(combine, commute):
    def function(earlier, later, datatype):
        later = np.frombuffer(later, datatype.typechar)
        later[:] = combine(np.frombuffer(earlier, datatype.typechar), later)

    return MPI.Op.Create(function, commute=commute)


HYPOT, FIRST = as_op(np.hypot, True), as_op(lambda earlier, later: earlier, False)


def test_each_reducing_op():
    @tp.auto_order(spmd=True)
    def f(x):
        return (
            tp.allreduce(x, HYPOT),
            tp.allreduce((x, RANK + 5), FIRST),
            tp.reduce(x, HYPOT, 1),
            tp.scan(x, HYPOT),
            tp.reduce_scatter(x, HYPOT),
            tp.wait(tp.iallreduce(x, HYPOT)),
        )

    xs = everyones(SIZE)
    norms = np.hypot.accumulate(xs)
    norm = norms[-1]
    assert_close(f(xs[RANK]), (norm, (xs[0], 5), norm * (RANK == 1), norms[RANK], norm[RANK], norm))
    assert_close(mpi4jax.allreduce(xs[RANK], HYPOT), norm)


def test_only_a_constant_may_pass_through_a_gradient():
    with pytest.raises(NotImplementedError, match=r"test_user_reductions.py.*no derivative"):
        jax.grad(tp.auto_order(lambda x: tp.allreduce(x, HYPOT)))(1.0)
    scaled = tp.auto_order(lambda x: x * tp.allreduce(jax.lax.stop_gradient(x), HYPOT))
    assert_close(jax.grad(scaled)(1.0), SIZE**0.5)


def test_what_mpi_cannot_give_it_is_refused():
    with pytest.raises(TypeError, match="bfloat16 with a user-defined op"):
        tp.allreduce(jnp.bfloat16(1), HYPOT)
    with pytest.raises(ValueError, match="identity"):
        tp.exscan(1.0, HYPOT)


def test_freed_op():
    op = as_op(np.add, True)
    f = tp.auto_order(lambda x: tp.allreduce(x, op))
    assert f(1.0) == SIZE
    op.Free()
    with pytest.raises(jax.errors.JaxRuntimeError, match="has been freed"):
        f(1.0), tp.flush()
    with contextlib.suppress(jax.errors.JaxRuntimeError):
        tp.flush()
