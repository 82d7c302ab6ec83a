"""The laws of the pass: one chain in program order, reversed by transposition, and unchanged by a second pass."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness.support import LEFT, RANK, RIGHT, SIZE, assert_close, equations, everyones, executed, mpi_equations
from jax import lax

import tokenize_pass as tp


def ignores_first(a, b):
    tp.allreduce(a)
    return tp.allreduce(b)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("compile_", [jax.jit, tp.auto_order])
def test_send_from_a_helper_with_its_result_ignored_arrives(compile_):
    @jax.jit
    def helper(x):
        tp.send(x + 1, 0)

    def program(x):
        if RANK == 0:
            return tp.recv(x, 1)
        helper(x)
        return x

    assert_close(compile_(program)(jnp.arange(3.0)), np.arange(3.0) + (RANK == 0))


@pytest.mark.ranks(1, 3)
@pytest.mark.parametrize("inner", [lambda f: f, tp.auto_order], ids=["plain", "ordered"])
@pytest.mark.parametrize("outer", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_transpose_runs_the_chain_backwards(inner, outer):
    a, b = jnp.ones(2), jnp.ones(3)
    transpose = outer(jax.linear_transpose(inner(ignores_first), a, b))
    assert [eqn.outvars[1].aval.shape for eqn in mpi_equations(jax.make_jaxpr(transpose)(b))] == [(3,), (2,)]
    with executed() as calls:
        cotangents = transpose(b * (RANK + 1))
    assert calls == [("allreduce", 12, 12), ("allreduce", 8, 8)]
    assert_close(cotangents, (np.zeros(2), np.full(3, SIZE * (SIZE + 1) / 2)))


def test_each_op_takes_the_token_of_the_one_before():
    (call,) = jax.make_jaxpr(tp.auto_order(ignores_first))(jnp.ones(2), jnp.ones(3)).eqns
    eqns = call.params["jaxpr"].eqns
    assert [eqn.primitive.name for eqn in eqns] == ["open_chain", "mpi_allreduce", "mpi_allreduce", "close_chain"]
    assert [eqn.invars[0] for eqn in eqns[1:]] == [eqn.outvars[0] for eqn in eqns[:-1]]


@pytest.mark.ranks(2)
def test_jaxprs_are_legible():
    f = tp.auto_order(lambda x: tp.sendrecv(x, x, LEFT, RIGHT, sendtag=3, recvtag=4).sum())
    text = re.sub(r"\s+", " ", str(jax.make_jaxpr(jax.grad(f))(jnp.ones(2))))
    assert f"source={LEFT} recvtag=4 dest={RIGHT} sendtag=3" in text
    assert f"source={RIGHT} recvtag=3 dest={LEFT} sendtag=4" in text
    assert "0x" not in text


def nested_constructs(x):
    def step(u, _):
        u = lax.cond(u[0] > 0, lambda u: tp.sendrecv(u, u, LEFT, RIGHT), tp.allreduce, u)
        return jax.checkpoint(lambda u: jnp.sin(jax.jit(tp.scan)(u)) + 2)(u), None

    return lax.scan(step, x, length=2)[0].sum()


@pytest.mark.ranks(3)
def test_ordering_twice_equals_ordering_once():
    once = tp.auto_order(nested_constructs)
    x = everyones(2)[RANK]
    seen = []
    for f in (once, tp.auto_order(once)):
        jaxpr = jax.make_jaxpr(f)(x)
        names = [eqn.primitive.name for eqn in equations(jaxpr)]
        assert names.count("open_chain") == names.count("close_chain") == 1
        assert {eqn.invars[0].aval.shape for eqn in mpi_equations(jaxpr)} == {(0,)}
        with executed() as calls:
            results = jax.value_and_grad(f)(x)
        seen.append(
            (
                [eqn.params for eqn in mpi_equations(jaxpr)],
                calls,
                jax.tree.map(np.ndarray.tolist, jax.device_get(results)),
            )
        )
    assert seen[0] == seen[1]


@pytest.mark.ranks(2)
def test_checkpoint_sends_nothing_again_and_backward_order_is_reversed():
    @tp.auto_order
    @jax.checkpoint
    def f(x):
        y = jnp.sin(tp.allreduce(x))
        return jnp.sin(tp.bcast(y[:2], 1)).sum()

    with executed() as calls:
        jax.grad(f)(jnp.ones(3))
    assert [(op, size) for op, size, _ in calls] == [("allreduce", 12), ("bcast", 8), ("reduce", 8), ("allreduce", 12)]


@pytest.mark.ranks(2)
def test_while_condition_communicates_once_a_round():
    f = tp.auto_order(lambda x: lax.while_loop(lambda u: tp.allreduce(u) < 7, lambda u: u + 1, x))
    with executed() as calls:
        assert f(1.0) == 4
    assert len(calls) == 4


@pytest.mark.ranks(2)
@pytest.mark.parametrize("outside", [True, False], ids=["vmap-outside", "vmap-inside"])
def test_batched_while_stops_each_member_in_its_own_round(outside):
    def f(x):
        return lax.while_loop(lambda u: tp.allreduce(u) < 7, lambda u: u + 1, x)

    batched = jax.vmap(tp.auto_order(f)) if outside else tp.auto_order(jax.vmap(tp.auto_order(f)))
    assert_close(batched(jnp.array([0.5, 3.0, 9.0])), np.array([3.5, 4.0, 9.0]))


@pytest.mark.ranks(2)
def test_passive_while_under_checkpoint_on_one_rank_is_not_sent_again():
    def f(x):
        with tp.passive():
            scale = lax.while_loop(lambda s: s < 9, tp.allreduce, 1.0)
        return jnp.sum(jnp.sin(x) * scale)

    with executed() as calls:
        gradient = jax.grad(tp.auto_order(jax.checkpoint(f) if RANK else f))(jnp.ones(2))
    assert len(calls) == 4
    assert_close(gradient, np.full(2, 16 * np.cos(1)))


@pytest.mark.ranks(2)
def test_passive_is_part_of_the_trace_cache():
    helper = jax.jit(tp.allreduce)

    @tp.auto_order
    def f(x):
        active = helper(x)
        with tp.passive():
            return active + 10 * helper(x)

    assert jax.grad(f)(1.0) == 2


@pytest.mark.ranks(2)
def test_integer_receive_stays_in_a_differentiated_scan():
    @tp.auto_order
    def f(x):
        if RANK == 0:
            for i in (1, 2, 3):
                tp.send(jnp.int32(i), 1)
            return x
        return lax.scan(lambda u, _: (u * tp.recv(jnp.int32(0), 0), None), x, length=3)[0]

    assert jax.grad(f)(1.0) == (6 if RANK else 1)


def test_closing_keeps_weak_types_and_negative_zero():
    weak, zero = tp.auto_order(lambda x: (tp.barrier(), 2.0, -x)[1:])(jnp.zeros(()))
    assert jax.typeof(weak).weak_type
    assert np.signbit(zero)


def test_stop_gradient_keeps_an_output_off_the_chain():
    f = tp.auto_order(lambda x: (tp.allreduce(x), lax.stop_gradient(jnp.zeros(()))))
    assert jax.vmap(tp.auto_order(f), out_axes=(0, None))(jnp.ones(2))[1].shape == ()
    assert jax.jvp(lambda x: jnp.sqrt(f(x)[1]), (1.0,), (1.0,))[1] == 0


@pytest.mark.ranks(2)
def test_rank_whose_only_output_is_stopped_takes_part_in_a_batched_pullback():
    @tp.auto_order
    def f(x):
        y = tp.allreduce(x)
        return lax.stop_gradient(jnp.zeros(2)) if RANK else y * jnp.array([1.0, 2.0])

    assert_close(jax.jacrev(f)(jnp.ones(2)), np.diag([1.0, 2.0]))


@pytest.mark.ranks(2)
def test_vmap_over_keys_batches_a_rank_that_ignores_them():
    @tp.auto_order
    def f(key):
        return tp.allreduce(jax.random.uniform(key) if RANK else 0.0)

    keys = jax.random.split(jax.random.key(0), 3)
    assert_close(jax.vmap(f)(keys), jax.vmap(jax.random.uniform)(keys))


@pytest.mark.ranks(2)
def test_closed_over_tracer_opens_the_chain():
    def f(x):
        return tp.auto_order(lambda: tp.allreduce(x**2) if RANK else x * 0 + tp.allreduce(1.0))()

    assert jax.grad(f)(3.0) == (12 if RANK else 0)


@pytest.mark.ranks(3)
def test_spmd_sends_no_tangent_for_a_constant_and_can_be_transposed():
    f = tp.auto_order(lambda v: v * tp.allreduce(jnp.float32(RANK)), spmd=True)
    assert jax.linear_transpose(f, 1.0)(2.0) == (6,)
    with executed() as calls:
        assert jax.grad(f)(1.0) == 3
    assert len(calls) == 1


@pytest.mark.ranks(3)
def test_spmd_still_chains_a_lone_send_and_receive():
    def f(x):
        tp.send(x**2, RIGHT)
        return tp.recv(jnp.zeros(()), LEFT) * (RANK + 1)

    assert jax.grad(tp.auto_order(f, spmd=True))(3.0) == 6 * (RIGHT + 1)
