"""`auto_order` is called as `jax.jit` is, and its calls stay in order with all others."""

import dataclasses
import gc
import threading
import time
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness.support import LEFT, RANK, RIGHT, WORLD, assert_close
from jax.errors import JaxRuntimeError

import tokenize_pass as tp


def test_static_arguments_pytrees_and_keywords():
    @tp.auto_order(static_argnames="power")
    def f(tree, power, *, shift=0.0):
        """Documented."""
        return {name: tp.allreduce(x ** len(range(power))) + shift for name, x in tree.items()}

    assert f({"a": 2.0}, 3) == {"a": 8}
    assert f(tree={"a": 2.0}, power=2, shift=1.0) == {"a": 5}
    assert jax.grad(lambda x: f({"a": x}, 3)["a"])(2.0) == 12
    assert (f.__name__, f.__doc__) == ("f", "Documented.")
    assert (
        f.trace({"a": 2.0}, 2).lower().compile()({"a": 3.0}) == f.lower({"a": 2.0}, 2).compile()({"a": 3.0}) == {"a": 9}
    )


def test_methods():
    @dataclasses.dataclass(frozen=True)
    class Model:
        scale: float

        @tp.auto_order(static_argnums=0)
        def apply(self, x):
            return tp.allreduce(x) * self.scale

        def plain(self, x):
            return x * self.scale

    model = Model(3.0)
    assert model.apply(2.0) == 6
    first, second = tp.auto_order(model.plain), tp.auto_order(model.plain)
    del first
    gc.collect()
    assert second(2.0) == 6


def test_donation():
    kept, given = jnp.ones(4), jnp.ones(4) * 2
    assert_close(tp.auto_order(lambda a, b: tp.allreduce(a + b), donate_argnames="b")(kept, given), np.full(4, 3))
    assert (kept.is_deleted(), given.is_deleted()) == (False, True)


def test_decorating_again_traces_once_and_keeps_nothing_alive():
    traces = []

    def f(x):
        traces.append(x.shape)
        return tp.allreduce(x)

    for _ in range(3):
        tp.auto_order(f)(jnp.ones(2))
    assert traces == [(2,)]
    alive = weakref.ref(f)
    del f
    gc.collect()
    assert alive() is None


@pytest.mark.ranks(2)
def test_repeated_calls_never_return_to_python_tracing():
    f, effectful = tp.auto_order(lambda x: tp.allreduce(x)), jax.jit(lambda x: tp.allreduce(x))
    x = jnp.ones(2)
    committed = jax.device_put(x, jax.devices()[0])
    f(x), f(committed), tp.sendrecv(x, x, LEFT, RIGHT), effectful(x)
    # JAX raises under this flag as soon as a call misses the C++ cache.
    with jax.no_tracing():
        for tag in range(3):
            f(committed)
            assert not f(x).committed
            tp.sendrecv(x, x, LEFT, RIGHT, sendtag=tag, recvtag=tag)


@pytest.mark.ranks(2)
def test_eager_ordered_and_plain_jit_calls_keep_program_order():
    def slowly(x):
        return jax.lax.fori_loop(0, 20, lambda _, m: m @ m, jnp.eye(150) + 0 * x)[0, 0] * x

    late = jax.jit(slowly)
    senders = [lambda x: tp.send(x, 1), tp.auto_order(lambda x: tp.send(x, 1)), jax.jit(lambda x: tp.send(x, 1))]
    pairs = [(first, second) for first in senders for second in senders] * 2
    for i, (first, second) in enumerate(pairs):
        if RANK == 0:
            first(late(jnp.float32(2 * i)))
            second(jnp.float32(2 * i + 1))
        else:
            assert (tp.recv(0.0, 0), tp.recv(0.0, 0)) == (2 * i, 2 * i + 1)


@pytest.mark.ranks(2)
def test_calls_from_several_threads_run_in_the_order_made():
    late = jax.jit(lambda x: jnp.linalg.matrix_power(jnp.eye(200) + 0 * x, 64)[0, 0] * x)
    for i in range(6):
        if RANK == 0:
            value = jnp.float32(i) if i % 2 else late(jnp.float32(i))
            thread = threading.Thread(target=tp.send, args=(value, 1))
            thread.start()
            thread.join()
        else:
            assert tp.recv(0.0, 0) == i


@pytest.mark.ranks(2)
def test_other_effects_and_disabled_jit():
    seen = []

    @tp.auto_order
    def f(x):
        y = tp.allreduce(x)
        jax.debug.callback(seen.append, y, ordered=True)
        return y

    assert f(1.0) == 2
    with jax.disable_jit():
        assert jax.value_and_grad(f)(2.0) == (4, 2)
        assert tp.auto_order(lambda x: tp.allreduce(x))(3.0) == 6
    jax.effects_barrier()
    assert seen == [2, 4]


@pytest.mark.ranks(2)
def test_mutable_references_as_arguments():
    @tp.auto_order
    def accumulate(total):
        total[...] += tp.allreduce(total[...])

    total = jax.new_ref(jnp.ones(2))
    accumulate(total)
    assert_close(total[...], np.full(2, 3))


@pytest.mark.ranks(2)
def test_after_a_caught_error_the_next_call_says_why_or_works():
    bad = tp.auto_order(lambda x, peer: tp.sendrecv(x @ x, x, peer, peer))
    with pytest.raises(JaxRuntimeError, match=r"test_calling\.py"):
        jax.block_until_ready(bad(jnp.ones((300, 300)), 7))
    with pytest.raises(RuntimeError, match=r"did not run.*test_calling\.py"):
        tp.allreduce(1)
    assert tp.allreduce(1) == WORLD.size


@pytest.mark.ranks(2)
def test_flush_waits_for_another_threads_call_that_has_other_effects():
    total, results = jax.new_ref(0.0), []

    @tp.auto_order
    def f(m):
        total[...] += 1
        return tp.allreduce(m @ m)

    f(jnp.eye(200))
    time.sleep(0.3 * RANK)
    thread = threading.Thread(target=lambda: results.append(f(jnp.eye(200))))
    thread.start()
    thread.join()
    tp.flush()
    assert results[0].is_ready()


@pytest.mark.parametrize("wait", [tp.flush, jax.effects_barrier])
def test_call_that_waits_while_it_is_traced_is_still_waited_for(wait):
    @tp.auto_order
    def f(x, root):
        wait()
        return tp.bcast(x @ x, root)  # enough work to run in the background

    def call_and_flush():
        try:
            f(jnp.ones((500, 500)), jnp.int32(99))
        finally:
            tp.flush()

    tp.allreduce(1.0)
    with pytest.raises(JaxRuntimeError, match="99"):
        call_and_flush()
