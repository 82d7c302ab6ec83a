"""What a careless program does round its calls still gives the right value."""

from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness.support import RANK, SIZE, WORLD, executed
from mpi4py import MPI

import tokenize_pass as tp
from tokenize_pass.jax_internals import patches
from tokenize_pass.ops import bind

pytestmark = pytest.mark.ranks(3)
COMPILERS = pytest.mark.parametrize("compiler", [tp.auto_order, jax.jit], ids=["auto_order", "jit"])


@jax.jit
def late_ones(rounds):
    """JAX returns at once, and whatever takes the result has to wait."""
    return jax.lax.fori_loop(0, rounds, lambda _, m: jnp.tanh(m @ m), jnp.ones((128, 128)))[0, :2]


total = tp.auto_order(tp.allreduce)
TRANSFORMED = {
    "plain": total,
    "jit": jax.jit(total),
    "vmap": lambda x: jax.vmap(total)(x[None])[0],
    "grad": jax.grad(tp.auto_order(lambda x: jnp.sum(tp.replicate(x) ** 2) / 2)),
}


@pytest.mark.parametrize(("first", "second"), [("plain", "grad"), ("plain", "vmap"), ("jit", "plain"), ("grad", "jit")])
def test_calls_from_two_threads_keep_their_order(first, second):
    with ThreadPoolExecutor(1) as pool:
        for rounds in (1, 1 if RANK else 2000):
            early = TRANSFORMED[first](late_ones(rounds))
            late = pool.submit(TRANSFORMED[second], jnp.full(2, 100.0)).result()
            assert (early[0], late[0]) == (SIZE, 100 * SIZE)


@pytest.mark.parametrize("op", [tp.allreduce, total, lambda x: total({"x": x})["x"]], ids=["eager", "ordered", "tree"])
def test_a_numpy_buffer_may_be_refilled_at_once(op):
    memory = np.zeros(1016, np.float32)
    buffer = memory[-memory.ctypes.data % 64 // 4 :][:1000]  # aligned, so that JAX need not copy it
    op(buffer)
    total(late_ones(1000))
    results = []
    for value in range(3):
        buffer[:] = value
        results.append(op(buffer))
    assert [result[0] for result in results] == [0, SIZE, 2 * SIZE]


@pytest.mark.parametrize("check", [jax.debug_nans, jax.debug_infs])
@pytest.mark.parametrize(
    "compiler",
    [
        tp.auto_order,
        jax.jit,
        lambda f: jax.vmap(tp.auto_order(f)),
        lambda f: tp.auto_order(f).lower(*np.ones((2, 2), "f")).compile(),
    ],
    ids=["auto_order", "jit", "vmap", "compiled"],
)
def test_a_nan_on_one_rank_raises_there_and_sends_nothing_twice(compiler, check):
    step = compiler(lambda x, d: (tp.allreduce(x) if check is jax.debug_infs else tp.allreduce(x) * d) / d)
    x, d = jnp.ones(2), jnp.full(2, RANK, float)
    step(x, x)
    with executed() as calls, check(True):
        if RANK:
            step(x, d)
        else:
            with pytest.raises(FloatingPointError, match="not run again"):
                step(x, d)
    assert len(calls) == 1


@COMPILERS
def test_a_compiled_function_is_called_again_and_in_order(compiler):
    step = compiler(lambda x, scale: scale * tp.allreduce(x), static_argnums=1).lower(jnp.ones(2), 2).compile()
    results = [step(late_ones(300 * (turn == RANK)) * turn) for turn in range(3)]
    assert [result[0] for result in results] == [0, 2 * SIZE, 4 * SIZE]
    assert isinstance(step, jax.stages.Compiled)
    assert "tokenize_pass_mpi" in step.as_text()
    assert jax.tree.leaves(step.args_info)[0].shape == (2,)


def test_a_compiled_auto_order_function_takes_the_fast_dispatch():
    x = jnp.ones(2)
    step = total.lower(x).compile()
    step(x), step(x)
    patches.reached.clear()
    result = step(x)
    assert "execution of a program" not in patches.reached
    assert result[0] == SIZE


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16, np.float16])
def test_extremes_of_subnormal_numbers(dtype):
    rows = np.array([[2, -5, 0], [5, -2, 1], [3, -3, -1]], np.float64) * float(jnp.finfo(dtype).smallest_subnormal)
    for op, reference in ((MPI.MIN, np.min), (MPI.MAX, np.max)):
        assert (
            np.asarray(tp.allreduce(rows[RANK].astype(dtype), op)).tobytes()
            == reference(rows, 0).astype(dtype).tobytes()
        )


@pytest.mark.parametrize("duplicate", [MPI.Intracomm.Dup, tp.private], ids=["Dup", "private"])
def test_eager_ops_on_new_communicators_share_one_program(duplicate):
    programs = []
    for _ in range(3):
        comm = duplicate(WORLD)
        assert tp.allreduce(1, comm=comm) == SIZE
        tp.flush()
        comm.Free()
        programs.append(bind._run_eager_op._compiled._cache_size())
    assert len(set(programs)) == 1


@pytest.mark.parametrize("shape", [(-1,), (2**40, 2**40), (0, 2**70), jax.export.symbolic_shape("n")], ids=str)
def test_an_impossible_shape_gets_our_error(shape):
    with pytest.raises((TypeError, ValueError), match="`like` has the shape"):
        tp.recv(jax.ShapeDtypeStruct(shape, np.float32), 0)


def test_a_receive_without_a_template_warns():
    with pytest.warns(tp.ScheduleWarning, match="`like` is None") as caught:
        tp.recv(None, 0)
    assert caught[0].filename == __file__


@pytest.mark.parametrize(("value", "error"), [({"name": "a", "w": 1.0}, TypeError), (2**70, OverflowError)])
def test_an_eager_op_names_what_is_no_array(value, error):
    with pytest.raises(error, match="^`x` "):
        tp.bcast(value, 0)


@pytest.mark.parametrize("compiler", [tp.auto_order, lambda f: jax.jit(tp.auto_order(f))])
def test_an_error_in_tracing_names_the_users_function(compiler):
    def branches(x):
        return x if x > 0 else -x

    def sized(n):
        return jnp.zeros(n)

    for function in (branches, sized):
        with pytest.raises(TypeError, match=rf"{function.__name__} at \S*test_slips.py") as caught:
            compiler(function)(1)
        assert "tokenize_pass/" not in str(caught.value)
    with pytest.raises(TypeError, match="at path n\\b"):
        compiler(sized)("three")
