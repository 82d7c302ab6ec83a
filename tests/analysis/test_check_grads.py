"""`check_grads` passes right gradients, and says what is wrong with the others."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from mpi4py import MPI

import tokenize_pass as tp
from analysis.programs import WORLD, shift

pytestmark = [pytest.mark.ranks(3), pytest.mark.filterwarnings("error:rounding")]
W = np.array([0.3, -0.7], np.float32)


def data():
    return np.array([1.0, 2.0], np.float32) + WORLD.rank


@functools.cache
def model(*, weights_marked, loss_marked):
    @tp.auto_order
    def loss(w, x):
        w = tp.replicate(w) if weights_marked else w
        return tp.allreduce(jnp.sin(w * x).sum(), replicated=loss_marked)

    return loss


def test_marks_are_found():
    tp.check_grads(model(weights_marked=True, loss_marked=True), W, data())


def test_ranks_may_differ_in_code_and_pytrees():
    @tp.auto_order
    def f(tree, label):
        if WORLD.rank == 0:
            tp.send(jnp.exp(1j * tree["a"]), 1)
            return label
        return {"z": tp.recv(W * 1j, 0) * tree} if WORLD.rank == 1 else jnp.cos(tree)

    tp.check_grads(f, data() if WORLD.rank else {"a": data()}, 4)


def test_unmarked_loss_is_too_large():
    f = model(weights_marked=True, loss_marked=False)
    with pytest.raises(AssertionError, match=r"(?s)args\[0\] is 3 times too large.*missing.*replicated=True"):
        tp.check_grads(f, W, data())
    tp.check_grads(f, W, data(), replicated_outputs=False)


def test_unmarked_weights_are_too_small():
    with pytest.raises(AssertionError, match=r"(?s)args\[0\] is 3 times too small.*missing.*tp.replicate"):
        tp.check_grads(model(weights_marked=False, loss_marked=True), W, data(), replicated_args=[0])


def test_two_missing_marks_do_not_cancel():
    with pytest.raises(AssertionError, match=r"(?s)differs between the ranks.*tp.replicate.*replicated=True"):
        tp.check_grads(model(weights_marked=False, loss_marked=False), W, data(), replicated_args=[0])


def test_replicated_sum_that_ranks_use_differently():
    with pytest.warns(tp.ScheduleWarning), pytest.raises(AssertionError, match="Drop that mark"):
        tp.check_grads(lambda x: x * tp.allreduce(x, replicated=True), W)


def test_replicated_argument_must_be_equal():
    with pytest.raises(ValueError, match=r"args\[0\] counts as replicated, but differs"):
        tp.check_grads(model(weights_marked=True, loss_marked=True), data(), data())


@pytest.mark.parametrize("right", [True, False])
def test_reverse_mode_alone(right):
    @jax.custom_vjp
    def shifted(x):
        return shift(x, WORLD.rank, 3)

    step = 1 if right else -1
    shifted.defvjp(
        lambda x: (shift(x, WORLD.rank, 3), None),
        lambda _, ct: (tp.sendrecv(ct, ct, (WORLD.rank + step) % 3, (WORLD.rank - step) % 3),),
    )
    if right:
        tp.check_grads(shifted, data())
    else:
        with pytest.raises(AssertionError, match=r"gradient of result by args\[0\] is wrong.*finite differences"):
            tp.check_grads(shifted, data())


def scaled_gradient(factor, offset):
    f = jax.custom_vjp(lambda x: jnp.sin(x).sum() + offset)
    f.defvjp(lambda x: (f(x), x), lambda x, ct: (factor * ct * jnp.cos(x),))
    return f


def test_an_infinite_gradient_is_wrong():
    with pytest.raises(AssertionError, match="is wrong"):
        tp.check_grads(scaled_gradient(np.inf, 0), W[:1], comm=MPI.COMM_SELF)


@pytest.mark.parametrize(("x", "offset"), [(W * 1e-5, 1), (W, 1e4)], ids=["small argument", "large result"])
def test_a_comparison_that_rounding_blinds_says_so(x, offset):
    with pytest.warns(RuntimeWarning, match=r"too coarse.*result by args\[0\]"):
        tp.check_grads(scaled_gradient(2, offset), x)


def test_marks_are_found_around_a_custom_rule():
    sine = jax.custom_vjp(lambda x: jnp.sin(tp.allreduce(x)))
    sine.defvjp(lambda x: (sine(x), tp.allreduce(x)), lambda total, ct: (tp.allreduce(ct * jnp.cos(total)),))
    loss = tp.auto_order(lambda w, x: tp.allreduce(sine(tp.replicate(w) * x).sum(), replicated=True))
    tp.check_grads(loss, W, data())


def test_forward_mode_alone_with_a_fault_on_one_rank():
    def f(x):
        x = x * (lax.stop_gradient(x) if WORLD.rank == 2 else x)
        return lax.while_loop(lambda x: tp.allreduce(x[0]) < 50, tp.allreduce, x)

    with pytest.raises(AssertionError, match="forward mode gives a tangent"):
        tp.check_grads(f, data())


def test_a_gradient_that_would_hang_is_not_run():
    def f(x):
        return tp.allreduce(x if WORLD.rank else lax.stop_gradient(x))

    with pytest.raises(tp.ScheduleError, match="transformation"):
        tp.check_grads(f, data())


@pytest.mark.parametrize("factor", [2, 3])
def test_no_mark_is_blamed_for_a_wrong_rule(factor):
    """Not even if it is wrong by the number of ranks."""
    wrong = scaled_gradient(factor, 0)
    loss = tp.auto_order(lambda w, x: tp.allreduce(wrong(tp.replicate(w) * x), replicated=True))
    with pytest.raises(AssertionError, match="No choice of marks would mend this"):
        tp.check_grads(loss, W, data())
