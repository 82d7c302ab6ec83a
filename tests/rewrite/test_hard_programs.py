"""Ordinary programs whose gradients go wrong or hang when each rank decides alone what to differentiate."""

import jax
import jax.numpy as jnp
import pytest
from harness.support import LEFT, RANK, RIGHT, SIZE, WORLD, assert_close, assert_same_gradient, everyones
from jax import lax
from mpi4py import MPI

import tokenize_pass as tp

pytestmark = pytest.mark.ranks(3)
with_and_without_the_pass = pytest.mark.parametrize("compile_", [jax.jit, tp.auto_order])


@with_and_without_the_pass
def test_ring_with_the_rank_as_its_tag(compile_):
    local = compile_(lambda x: jnp.sum(tp.sendrecv(x, x, LEFT, RIGHT, sendtag=RANK, recvtag=LEFT) ** 2 * x))
    assert_same_gradient(local, lambda xs: jnp.sum(jnp.roll(xs, 1, 0) ** 2 * xs), everyones(2))


@with_and_without_the_pass
def test_heat_equation_with_walls_in_a_checkpointed_scan(compile_):
    below, above = RANK - 1 if RANK else MPI.PROC_NULL, RANK + 1 if RANK + 1 < SIZE else MPI.PROC_NULL

    def energy(u, pad):
        @jax.checkpoint
        def step(u, _):
            padded = pad(u)
            return u + 0.2 * (padded[:-2] - 2 * u + padded[2:]), None

        return jnp.sum(lax.scan(step, u, length=5)[0] ** 2)

    def with_halo(u):
        return jnp.concatenate([tp.sendrecv(u[-1:], u[:1], below, above), u, tp.sendrecv(u[:1], u[:1], above, below)])

    local = compile_(lambda u: energy(u, with_halo))
    assert_same_gradient(local, lambda us: energy(us.ravel(), lambda u: jnp.pad(u, 1)), everyones(4))


@with_and_without_the_pass
def test_global_norm_has_the_same_derivative_in_both_modes(compile_):
    xs, weights, vs = everyones(3), everyones(3, seed=1), everyones(3, seed=2)
    local = compile_(lambda x: (x / jnp.sqrt(tp.allreduce(jnp.sum(x**2)))) @ weights[RANK])

    def whole(xs):
        return jnp.vdot(xs / jnp.linalg.norm(xs), weights)

    assert_same_gradient(local, whole, xs)
    forward = float(jax.jvp(local, (xs[RANK],), (vs[RANK],))[1])
    assert_close(WORLD.allreduce(forward), jnp.vdot(jax.grad(whole)(xs), vs), rtol=1e-3)


def test_sendrecv_with_a_zeros_template():
    local = tp.auto_order(lambda x: jnp.sum(tp.sendrecv(x, jnp.zeros(2), LEFT, RIGHT) ** 2 * x))
    assert_same_gradient(local, lambda xs: jnp.sum(jnp.roll(xs, 1, 0) ** 2 * xs), everyones(2))


def test_sendrecv_whose_result_one_rank_ignores():
    @tp.auto_order
    def local(x):
        received = tp.sendrecv(x, x, LEFT, RIGHT)
        return jnp.sum(received**2) if RANK else 0.0

    assert_same_gradient(local, lambda xs: jnp.sum(xs[:-1] ** 2), everyones(2))


def test_sendrecv_of_unequal_shapes():
    local = tp.auto_order(lambda x: jnp.sum(tp.sendrecv(x[: RANK + 1], x[: LEFT + 1], LEFT, RIGHT) ** 3))
    assert_same_gradient(local, lambda xs: jnp.sum(jnp.tril(xs) ** 3), everyones(3))


def test_sendrecv_of_a_constant_on_one_rank():
    local = tp.auto_order(lambda x: jnp.sum(tp.sendrecv(x if RANK else jnp.ones(2), x, LEFT, RIGHT) ** 2 * x))
    assert_same_gradient(local, lambda xs: jnp.sum(jnp.roll(xs.at[0].set(1), 1, 0) ** 2 * xs), everyones(2))


def test_sendrecv_of_integers_one_way_and_floats_the_other():
    @tp.auto_order
    def local(x):
        if RANK == 2:
            return 0.0
        return jnp.sum(tp.sendrecv(x, 3, 1, 1) * x) if RANK == 0 else jnp.sum(tp.sendrecv(3, x, 0, 0) ** 2)

    assert_same_gradient(local, lambda xs: jnp.sum(3 * xs[0] + xs[0] ** 2), everyones(2))


@pytest.mark.parametrize("source", [1, MPI.ANY_SOURCE], ids=["named", "wildcard"])
@pytest.mark.parametrize("answers_first", [False, True])
def test_sendrecv_with_a_peer_that_takes_one_direction_at_a_time(source, answers_first, monkeypatch):
    monkeypatch.setenv("TOKENIZE_PASS_OPTIMISE", "")

    @tp.auto_order
    def local(x):
        message = x, jnp.full(x.shape, RANK + 2)
        if RANK == 0:
            floats, integers = tp.sendrecv(message, message, source, 1)
        elif RANK == 2:
            return 0.0
        elif answers_first:
            tp.send(message, 0)
            floats, integers = tp.recv(message, 0)
        else:
            floats, integers = tp.recv(message, 0)
            tp.send(message, 0)
        return jnp.mean(floats * integers)

    xs = everyones(100_000)
    assert_close(
        jax.jvp(local, (xs[RANK],), (xs[RANK],)), [(3 * xs[1].mean(),) * 2, (2 * xs[0].mean(),) * 2, (0, 0)][RANK]
    )
    assert_same_gradient(local, lambda xs: 2 * xs[0].mean() + 3 * xs[1].mean(), xs)


def test_one_jaxpr_evaluated_twice_in_a_row():
    shift = jax.jit(lambda x: tp.sendrecv(x, x, LEFT, RIGHT), inline=True)
    xs = everyones(2)
    assert_close(jax.jit(lambda x: shift(shift(x)))(xs[RANK]), xs[RIGHT])


def test_complex_message_under_checkpoint():
    local = tp.auto_order(jax.checkpoint(lambda x: jnp.sin((tp.allreduce(x * 1j) * 1j).real).sum()))
    assert_same_gradient(local, lambda xs: SIZE * jnp.sin(-xs.sum(0)).sum(), everyones(2))


def test_empty_leaf_between_two_others():
    tree = [jnp.ones(2), jnp.ones(0), jnp.ones(3)]
    assert_close(tp.replicate(tree), tree)
    assert_close(tp.allreduce([tree[1], tree[1]]), [tree[1], tree[1]])
    gradient = jax.grad(tp.auto_order(lambda tree: sum(x.sum() for x in tp.replicate(tree))))(tree)
    assert_close(gradient, [SIZE * x for x in tree])


@jax.custom_vjp
def send_with_its_own_rule(x):
    tp.send(x, 1)
    return x


send_with_its_own_rule.defvjp(lambda x: (send_with_its_own_rule(x), x), lambda x, g: (g + tp.recv(x, 1),))


@pytest.mark.parametrize("send", [lambda x: tp.send(x, 1), send_with_its_own_rule], ids=["automatic", "custom"])
@pytest.mark.parametrize(
    "outside",
    [lambda f: f, jax.checkpoint, lambda f: lambda x: lax.map(jax.checkpoint(f), x[None]).sum(), tp.auto_order],
    ids=["plain", "checkpoint", "checkpoint-in-scan", "ordered"],
)
def test_first_stage_of_a_pipeline_that_returns_nothing(send, outside):
    @tp.auto_order
    def stage(x):
        if RANK == 0:
            send(x)
        return tp.recv(x, 0) if RANK == 1 else None

    loss = outside(lambda x: 3 * stage(x) if RANK == 1 else (stage(x), 0.0)[1])
    assert jax.grad(loss)(jnp.float32(1)) == (0 if RANK else 3)
    assert jax.vmap(jax.grad(loss))(jnp.ones(2)).tolist() == [0 if RANK else 3] * 2
    assert len(tp.schedule(jax.grad(loss), 1.0)) == (0 if RANK == 2 else 2)


def test_unused_branch_in_a_checkpoint_keeps_its_backward_message():
    @tp.auto_order
    def stage(x, sending):
        if RANK == 0:
            jax.checkpoint(lambda x: lax.cond(sending, lambda: tp.send(2 * x, 1), lambda: None))(x)
        return tp.recv(x, 0) if RANK == 1 else None

    gradient = jax.grad(lambda x: 3 * stage(x, True) if RANK == 1 else (stage(x, True), 0.0)[1])
    assert gradient(jnp.float32(1)) == (0 if RANK else 6)
