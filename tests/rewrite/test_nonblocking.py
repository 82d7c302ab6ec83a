import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness.support import (
    LEFT,
    RANK,
    RIGHT,
    assert_close,
    assert_same_gradient,
    assert_same_hessian_product,
    everyones,
    executed,
)
from jax import lax
from mpi4py import MPI

import tokenize_pass as tp

HERE = r"test_nonblocking\.py:\d+"


def overlapped(x):
    requests = tp.irecv(x, LEFT), tp.isend(jnp.sin(x), RIGHT), tp.iallreduce(x)
    interior = jnp.cos(x)
    received, _, total = tp.wait(requests)
    return received * total * interior


def overlapped_on_one_process(xs):
    return jnp.roll(jnp.sin(xs), 1, 0) * xs.sum(0) * jnp.cos(xs)


@pytest.mark.ranks(1, 3)
def test_derivatives_in_a_checkpointed_loop():
    def loss(step):
        return lambda x: jnp.sum(lax.scan(jax.checkpoint(lambda u, _: (step(u), None)), x, length=2)[0] ** 2)

    local, whole = tp.auto_order(loss(overlapped)), loss(overlapped_on_one_process)
    assert_same_gradient(local, whole, everyones(2))
    assert_same_hessian_product(local, whole, everyones(2))


@pytest.mark.ranks(3)
def test_batches_and_messages_too_large_to_buffer():
    xs = everyones(2, 100_000)
    local = tp.auto_order(jax.vmap(tp.auto_order(overlapped)))
    for batched in (local, tp.auto_order(jax.vmap(overlapped)), jax.vmap(tp.auto_order(overlapped))):
        assert_close(batched(xs[RANK]), overlapped_on_one_process(xs)[RANK])
    assert_same_gradient(lambda x: local(x).mean(), lambda xs: overlapped_on_one_process(xs).mean((1, 2)).sum(), xs)


@pytest.mark.ranks(2)
def test_transpose_of_a_wait_is_a_start():
    transpose = jax.linear_transpose(tp.auto_order(lambda x: tp.wait(tp.iallreduce(x))), 1.0)
    with executed() as calls:
        assert transpose(1.0 + RANK) == (3,)
    assert [op for op, *_ in calls] == ["iallreduce", "wait"]


@pytest.mark.ranks(2)
@pytest.mark.parametrize("second_blocks", [False, True])
def test_cotangents_do_not_cross_when_waits_are_out_of_order(second_blocks):
    @tp.auto_order
    def local(x):
        if RANK:
            return tp.recv(x[0], 0) + 10 * tp.recv(x[0], 0)
        first = tp.isend(x[0], 1)
        if second_blocks:
            tp.send(x[1], 1)
        else:
            tp.wait(tp.isend(x[1], 1))
        tp.wait(first)
        return 0.0

    assert_same_gradient(local, lambda xs: xs[0, 0] + 10 * xs[0, 1], everyones(2))


@pytest.mark.ranks(2)
def test_ranks_may_wait_for_collectives_in_different_orders():
    @tp.auto_order
    def local(x):
        a, b = tp.iallreduce(x[0]), tp.iallreduce(x[1])
        return tp.wait(a) + 10 * tp.wait(b) if RANK else 10 * tp.wait(b) + tp.wait(a)

    assert_same_gradient(local, lambda xs: 2 * jnp.sum(xs[:, 0] + 10 * xs[:, 1]), everyones(2))


@pytest.mark.ranks(3)
def test_pytrees_traced_peers_and_status():
    @tp.auto_order
    def f(x, right):
        tree = {"x": x, "rank": jnp.int32(RANK)}
        requests = [tp.irecv(tree, LEFT, tag=1), tp.isend(tree, right, tag=1), tp.isend(RANK, right, tag=5)]
        received = tp.wait(requests)[0]
        return received, tp.wait(tp.irecv(RANK, MPI.ANY_SOURCE, tag=MPI.ANY_TAG), return_status=True)

    xs = everyones(2)
    received, (rank, status) = f(xs[RANK], RIGHT)
    assert_close(received, {"x": xs[LEFT], "rank": LEFT})
    assert (rank, status.source, status.tag) == (LEFT, LEFT, 5)
    gradient = jax.grad(lambda x: f(x, RIGHT)[0]["x"].sum() * RANK)(xs[RANK])
    assert_close(gradient, np.full(2, RIGHT))


def never_waits(x):
    tp.iallreduce(x)


def waits_twice(x):
    request = tp.iallreduce(x)
    return tp.wait(request), tp.wait(request)


def waits_in_a_branch(x):
    request = tp.iallreduce(x)
    return lax.cond(x > 0, lambda: tp.wait(request), lambda: x)


@pytest.mark.parametrize(
    ("f", "cause"), [(never_waits, "never waited"), (waits_twice, "already"), (waits_in_a_branch, "never waited")]
)
def test_each_request_is_waited_for_once(f, cause):
    with pytest.raises(ValueError, match=f"{HERE}.*{cause}"):
        tp.auto_order(f).trace(1.0)


@pytest.mark.parametrize("compile_", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_requests_need_auto_order(compile_):
    with pytest.raises(NotImplementedError, match=HERE + ".*auto_order"):
        compile_(never_waits)(1.0)


def test_waits_out_of_order_on_a_channel_that_is_only_known_at_run_time():
    def f(x, peer):
        first, second = tp.isend(x, peer), tp.isend(x, peer)
        tp.wait([second, first])

    with pytest.raises(NotImplementedError, match=HERE + ".*could cross"):
        tp.auto_order(f).trace(1.0, 0)


def test_nonlinear_request_is_not_differentiated():
    with pytest.raises(NotImplementedError, match=HERE + ".*other than SUM"):
        jax.grad(tp.auto_order(lambda x: tp.wait(tp.iallreduce(x, MPI.MAX))))(1.0)
