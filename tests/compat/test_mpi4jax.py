"""The stand-in for mpi4jax's current interface. These tests need no mpi4jax."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from mpi4py import MPI

import tokenize_pass as tp
from compat.programs import (
    EVERYONES,
    LEFT,
    RANK,
    RIGHT,
    ROOT,
    ROOTED_JACOBIAN,
    X,
    assert_same,
    every_op,
    every_result,
    gradients_of_every_op,
    loss_of,
    rooted_ops,
    transpose,
)
from tokenize_pass.compat import mpi4jax

WRAPPERS = pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, tp.auto_order], ids=["eager", "jit", "auto_order"])
program = functools.partial(every_op, mpi4jax)


@pytest.mark.ranks(3)
@WRAPPERS
def test_every_op(wrap):
    assert_same(wrap(program)(X), every_result(EVERYONES, RANK))


@pytest.mark.ranks(3)
def test_every_op_has_a_batched_gradient():
    gradient = jax.jit(jax.vmap(jax.grad(tp.auto_order(lambda x: loss_of(program(x), RANK)))))
    expected = np.stack([gradients_of_every_op(scale * EVERYONES)[RANK] for scale in (1, 2)])
    assert_same(gradient(np.stack([X, 2 * X])), expected)


@pytest.mark.ranks(3)
def test_ranks_off_the_root_take_part_in_gradients_outside_auto_order():
    def loss(x):
        row = mpi4jax.scatter(x if RANK == ROOT else x[0], ROOT)
        return jnp.sum(mpi4jax.gather(row, ROOT) ** 2) * (RANK == ROOT)

    assert_same(jax.jit(jax.grad(loss))(X), 2 * X * (RANK == ROOT))


@pytest.mark.ranks(3)
@pytest.mark.parametrize("wrap", [lambda f: f, tp.auto_order(spmd=True)], ids=["plain", "spmd"])
def test_ranks_that_get_their_input_back_take_part_in_a_jacobian(wrap):
    jacobian = jax.jacrev(wrap(functools.partial(rooted_ops, mpi4jax)))
    assert tp.check(jacobian, 1.0).proved
    assert_same(jax.jit(jacobian)(1.0), ROOTED_JACOBIAN)


@pytest.mark.ranks(3)
def test_gradient_of_a_shift_between_walls():
    source, dest = (MPI.PROC_NULL if RANK == 0 else LEFT), (MPI.PROC_NULL if RIGHT == 0 else RIGHT)
    gradient = jax.grad(lambda x: jnp.sum(mpi4jax.sendrecv(x, x, source, dest) ** 2))
    assert_same(jax.jit(gradient)(X), 2 * X * (RIGHT != 0))


@pytest.mark.ranks(3)
@WRAPPERS
def test_allreduce_transposes_to_the_identity_and_back(wrap):
    total = wrap(lambda x: mpi4jax.allreduce(x, MPI.SUM))
    assert_same(transpose(total)(X), X)
    assert_same(transpose(transpose(total))(X), EVERYONES.sum(0))


@pytest.mark.ranks(3)
@WRAPPERS
def test_status_is_filled_in_on_every_call(wrap):
    status = MPI.Status()
    shift = wrap(lambda x: mpi4jax.sendrecv(x, x, LEFT, RIGHT, sendtag=10 + RANK, status=status))
    for _ in range(2):
        status.source = status.tag = 99
        shift(X).block_until_ready()
        assert (status.Get_source(), status.Get_tag(), status.Get_count(MPI.FLOAT)) == (LEFT, 10 + LEFT, X.size)


@pytest.mark.ranks(3)
def test_status_under_grad():
    status = MPI.Status()

    @tp.auto_order
    def loss(x):
        if RANK == 2:
            mpi4jax.send(x, 0, tag=4)
        return jnp.sum(mpi4jax.recv(x, status=status) ** 2) if RANK == 0 else 0.0

    assert_same(jax.jit(jax.grad(loss))(X), 2 * X * (RANK == 2))
    jax.effects_barrier()
    assert (status.source, status.tag) == ((2, 4) if RANK == 0 else (MPI.ANY_SOURCE, MPI.ANY_TAG))


def test_status_of_a_message_from_nowhere():
    status = MPI.Status()
    mpi4jax.recv(X, MPI.PROC_NULL, status=status)
    assert (status.source, status.tag, status.count) == (MPI.PROC_NULL, MPI.ANY_TAG, 0)


@pytest.mark.parametrize(
    ("call", "error", "text"),
    [
        (lambda: mpi4jax.barrier(token=None), TypeError, "import mpi4jax_tokens as mpi4jax"),
        (lambda: mpi4jax.recv(X, 0, status=True), TypeError, "must be an MPI.Status"),
        (lambda: jax.jit(mpi4jax.gather)(X, 0), TypeError, "`root` is traced"),
        (lambda: mpi4jax.scatter(X, 1), ValueError, "`root` is 1"),
    ],
)
def test_bad_arguments(call, error, text):
    with pytest.raises(error, match=text):
        call()


def test_environment_variables_and_no_import_of_mpi4jax(run_job):
    source = """
        import sys
        import jax
        from mpi4py import MPI
        from tokenize_pass.backend import cuda
        from tokenize_pass.compat import mpi4jax

        mpi4jax.allreduce(1.0, MPI.SUM)
        jax.effects_barrier()
        assert cuda.route() == (True, "MPI4JAX_USE_CUDA_MPI is 1")
        assert "mpi4jax" not in sys.modules
    """
    job = run_job(source, 1, env={"MPI4JAX_DEBUG": "1", "MPI4JAX_USE_CUDA_MPI": "1"})
    assert job.status == 0, job.stderr
    assert "allreduce" in job.stdout + job.stderr
