"""The real mpi4jax: the same programs give the same results on it, and auto_order takes its primitives over."""

import functools
import inspect
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from mpi4py import MPI

import tokenize_pass as tp
from compat.programs import (
    EVERYONES,
    LEFT,
    RANK,
    RIGHT,
    ROOTED_JACOBIAN,
    SIZE,
    X,
    assert_same,
    every_op,
    every_result,
    gradients_of_every_op,
    loss_of,
    rooted_ops,
    transpose,
)
from tokenize_pass.compat import mpi4jax as stand_in
from tokenize_pass.jax_internals.effect import EFFECT
from tokenize_pass.primitives.communication import calls_in

with warnings.catch_warnings(action="ignore"):  # of a JAX that is newer than it knows
    mpi4jax = pytest.importorskip("mpi4jax")

program = functools.partial(every_op, mpi4jax)


def total(x):
    return mpi4jax.allreduce(x, MPI.SUM)


def shift(x):
    return mpi4jax.sendrecv(x, x, LEFT, RIGHT)


def relay(x, tag=MPI.ANY_TAG):
    """A shift that mpi4jax cannot differentiate."""
    if RANK == 0:
        mpi4jax.send(x, RIGHT)
        return mpi4jax.recv(x, LEFT, tag=tag)
    received = mpi4jax.recv(x, LEFT, tag=tag)
    mpi4jax.send(x, RIGHT)
    return received


def assert_taken_over(f, *args):
    jaxpr = jax.make_jaxpr(f)(*args)
    assert set(jaxpr.effects) == {EFFECT}
    assert "_mpi[" not in str(jaxpr)


def test_stand_in_has_the_same_signatures():
    def parameters(op):
        return [(p.name, p.kind, p.default) for p in inspect.signature(op).parameters.values() if p.name != "token"]

    assert sorted(mpi4jax.__all__) == stand_in.__all__
    for name in mpi4jax.__all__:
        assert parameters(getattr(stand_in, name)) == parameters(getattr(mpi4jax, name)), name


@pytest.mark.ranks(3)
@pytest.mark.parametrize("taken_over", [(), (0, 2), (1,), (0, 1, 2)], ids=str)
def test_every_op_matches_whichever_ranks_are_taken_over(taken_over):
    wrap = tp.auto_order if RANK in taken_over else jax.jit
    assert_same(wrap(program)(X), every_result(EVERYONES, RANK))


@pytest.mark.ranks(3)
def test_every_op_gains_a_batched_gradient():
    gradient = jax.jit(jax.vmap(jax.grad(tp.auto_order(lambda x: loss_of(program(x), RANK)))))
    expected = np.stack([gradients_of_every_op(scale * EVERYONES)[RANK] for scale in (1, 2)])
    assert_same(gradient(np.stack([X, 2 * X])), expected)
    assert_taken_over(gradient, np.stack([X, 2 * X]))


@pytest.mark.ranks(3)
def test_ranks_that_drop_a_result_take_part_in_a_jacobian_under_spmd():
    @jax.jacrev
    @tp.auto_order(spmd=True)
    def jacobian(x):
        # A constant must stay one on all ranks, or only some would differentiate this allreduce.
        return rooted_ops(mpi4jax, x) * tp.allreduce(mpi4jax.bcast(1.0, 0))

    assert tp.check(jacobian, 1.0).proved
    assert_same(jax.jit(jacobian)(1.0), SIZE * ROOTED_JACOBIAN)


@pytest.mark.ranks(3)
def test_python_scalars():
    def scalars():
        return mpi4jax.gather(RANK, 1), mpi4jax.reduce(2.0, MPI.SUM, 1), mpi4jax.bcast(RANK, 1)

    assert_same(tp.auto_order(scalars)(), jax.jit(scalars)())


@pytest.mark.ranks(3)
def test_the_gradients_that_mpi4jax_has_stay_the_same():
    def loss(ops, x):
        return jnp.sum(ops.allreduce(x * ops.sendrecv(x, x, LEFT, RIGHT), MPI.SUM) ** 2) * (RANK + 1)

    real, ours = functools.partial(loss, mpi4jax), functools.partial(loss, stand_in)
    expected = jax.jit(jax.grad(real))(X)
    for gradient in jax.grad(ours), jax.grad(tp.auto_order(real)), tp.auto_order(jax.grad(real)):
        assert_same(jax.jit(gradient)(X), expected)


@pytest.mark.ranks(3)
def test_equations_that_mpi4jax_has_transposed_or_differentiated():
    identity = tp.auto_order(transpose(total))
    assert_same(identity(X), X)
    assert_same(transpose(identity)(X), EVERYONES.sum(0))
    tangent = tp.auto_order(lambda x: jax.jvp(shift, (x,), (2 * x,))[1])
    assert_same(tangent(X), 2 * EVERYONES[LEFT])


@jax.custom_jvp
def relay_with_jvp(x):
    return relay(x)


relay_with_jvp.defjvp(lambda xs, dots: (relay(*xs), relay(*dots, tag=0)))  # a wildcard has no transpose


@jax.custom_vjp
def relay_with_vjp(x):
    return relay(x)


relay_with_vjp.defvjp(lambda x: (relay(x), None), lambda _, ct: (mpi4jax.sendrecv(ct, ct, RIGHT, LEFT),))

RELAYS = {
    "jit": jax.jit(relay),
    "scan": lambda x: lax.map(relay, x),
    "cond": lambda x: lax.cond(x.sum() > 0, relay, jnp.zeros_like, x),
    "checkpoint": jax.checkpoint(relay),
    "custom_jvp": relay_with_jvp,
    "custom_vjp": relay_with_vjp,
}


@pytest.mark.ranks(3)
@pytest.mark.parametrize("construct", RELAYS)
def test_gradient_inside(construct):
    both = jax.value_and_grad(tp.auto_order(lambda x: jnp.sum(RELAYS[construct](x) ** 2) * RANK))
    assert_same(jax.jit(both)(X), (np.sum(EVERYONES[LEFT] ** 2) * RANK, 2 * X * RIGHT))
    assert_taken_over(both, X)


@pytest.mark.ranks(3)
def test_while_loop_whose_condition_communicates():
    @tp.auto_order(spmd=True)
    def loop(x):
        return lax.while_loop(lambda state: total(state[0]) < 2 * SIZE, lambda s: (s[0] + 1, shift(s[1])), (0, x))[1]

    assert_same(jax.jvp(loop, (X,), (2 * X,)), (EVERYONES[RANK - 2], 2 * EVERYONES[RANK - 2]))
    assert_taken_over(loop, X)


@pytest.mark.ranks(3)
def test_loop_that_moves_only_integers_does_not_stop_a_gradient():
    @tp.auto_order
    def loss(x):
        return jnp.sum(x) * lax.while_loop(lambda count: count < 5, total, 1)

    assert_same(jax.jit(jax.grad(loss))(X), np.full_like(X, SIZE**2))


@pytest.mark.ranks(3)
def test_passive_reaches_into_a_compiled_library():
    library = jax.jit(relay)

    @tp.auto_order
    def loss(x):
        with tp.passive():
            constant = library(x)
            scale = lax.while_loop(lambda scale: scale < 5, total, 1.0)
        return jnp.sum(constant * library(x)) * scale

    assert_same(jax.jit(jax.grad(loss))(X), X * SIZE**2)


@pytest.mark.ranks(3)
def test_communication_in_a_backward_rule_alone():
    shared = jax.custom_vjp(lambda w: w)
    shared.defvjp(lambda w: (w, None), lambda _, ct: (total(ct),))
    gradient = jax.grad(tp.auto_order(lambda w: jnp.sum(shared(w) * X)))
    assert_same(jax.jit(gradient)(X), EVERYONES.sum(0))
    assert_taken_over(gradient, X)


@pytest.mark.ranks(3)
def test_linear_solve():
    @tp.auto_order
    def solve(b):
        # The shift is its own inverse after SIZE rounds.
        def undo(operator, y):
            return lax.fori_loop(1, SIZE, lambda _, y: operator(y), y)

        return lax.custom_linear_solve(lambda x: mpi4jax.sendrecv(x, x, LEFT, RIGHT, recvtag=0), b, undo, undo)

    both = jax.value_and_grad(lambda b: jnp.sum(solve(b) ** 2) * RANK)
    assert_same(jax.jit(both)(X), (np.sum(EVERYONES[RIGHT] ** 2) * RANK, 2 * X * LEFT))
    assert_taken_over(both, X)


@jax.jit
def slowly(x):
    """`x`, late enough for a later message to overtake it if nothing keeps the order."""
    square = jnp.full((128, 128), x[0, 0] / x[0, 0] / 128)
    return x * lax.fori_loop(0, 50, lambda _, power: power @ square, square)[0, 0] * 128


@pytest.mark.ranks(3)
def test_one_order_for_real_calls_taken_over_calls_and_our_ops():
    comm = MPI.COMM_WORLD

    @tp.auto_order
    def mixed(x):
        mpi4jax.send(slowly(2 * x), 1, comm=comm)
        tp.send(3 * x, 1, comm=comm)
        tp.send(slowly(4 * x), 1, comm=comm)
        mpi4jax.send(5 * x, 1, comm=comm)

    if RANK == 0:
        mixed.lower(X).compile()
        last = jnp.asarray(6 * X)
        mpi4jax.send(slowly(X), 1, comm=comm)
        mixed(X)
        mpi4jax.send(last, 1, comm=comm)
    elif RANK == 1:
        assert_same([mpi4jax.recv(X, 0, comm=comm) for _ in range(6)], [k * EVERYONES[0] for k in range(1, 7)])
    jax.effects_barrier()


@pytest.mark.ranks(3)
def test_status_is_what_mpi4jax_would_give():
    found = []
    for wrap in jax.jit, tp.auto_order:
        status = MPI.Status()
        op = functools.partial(mpi4jax.sendrecv, source=LEFT, dest=RIGHT, sendtag=10 + RANK, status=status)
        wrap(op)(X, X).block_until_ready()
        found.append((status.source, status.tag, status.count))
    assert found == [(LEFT, 10 + LEFT, X.nbytes)] * 2


def test_call_keeps_the_line_that_called_mpi4jax():
    (call,) = calls_in(jax.make_jaxpr(tp.auto_order(total))(X))
    assert call.site == (__file__, total.__code__.co_firstlineno + 1)


def test_refusal_names_the_cause_and_the_line():
    def with_location(x):
        return mpi4jax.allreduce(x, MPI.MAXLOC)

    line = with_location.__code__.co_firstlineno + 1
    with pytest.raises(NotImplementedError, match=f"`allreduce_mpi` at .*test_take_over.py:{line}: `op` must be one"):
        tp.auto_order(with_location)(X)


def test_reduction_of_the_user():
    def add_and_count(incoming, result, datatype):
        np.frombuffer(result, np.float32)[:] += np.frombuffer(incoming, np.float32) + 1

    own = MPI.Op.Create(add_and_count, commute=True)
    np.testing.assert_allclose(tp.auto_order(lambda x: mpi4jax.allreduce(x, own))(X), tp.allreduce(X) + SIZE - 1, 1e-6)


@pytest.mark.parametrize("ours", [tp.auto_order(total), tp.allreduce], ids=["taken over", "our op"])
def test_plain_jit_of_both_libraries_is_refused(ours):
    def mixed(x):
        return total(x), ours(x)

    with pytest.raises(NotImplementedError, match="allreduce at .*test_take_over.py:.* outside auto_order"):
        jax.jit(mixed)(X)
    assert_same(tp.auto_order(mixed)(X), (X, X))
