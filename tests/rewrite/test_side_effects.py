"""The user's own side effects run in program order with the messages."""

import ctypes
import subprocess
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest
from harness.support import RANK, SIZE, WORLD
from jax import lax
from jax.experimental import io_callback

import tokenize_pass as tp

pytestmark = pytest.mark.ranks(3)
FLAG = jax.ShapeDtypeStruct((), bool)


@pytest.fixture
def path(tmp_path):
    return WORLD.bcast(tmp_path) / "written"


def slowly(path):
    return lambda *_: (time.sleep(0.2), path.touch())[1]


def in_bwd(effect):
    tap = jax.custom_vjp(lambda x: x)
    tap.defvjp(lambda x: (x, None), lambda _, g: (effect(), g)[1:])
    jax.grad(tap)(1.0)


WRITERS = {
    "ordered": lambda write: io_callback(write, None, ordered=True),
    "unordered": lambda write: io_callback(write, None, jnp.tanh(jnp.ones((64, 64)) @ jnp.ones((64, 64)))),
    "debug": lambda write: jax.debug.callback(write, ordered=True),
    "loop": lambda write: lax.while_loop(lambda i: i < 1, lambda i: (io_callback(write, None), i + 1)[1], 0),
    "backward pass": lambda write: in_bwd(lambda: io_callback(write, None)),
}


@pytest.mark.parametrize("name", WRITERS)
def test_barrier_waits_for_a_callback(name, path):
    @tp.auto_order
    def step():
        if RANK == 0:
            WRITERS[name](slowly(path))
        tp.barrier()
        return io_callback(path.exists, FLAG)

    assert step()


def test_call_without_messages_keeps_its_place(path):
    if RANK == 0:
        tp.auto_order(lambda: io_callback(slowly(path), None))()
    tp.barrier()
    tp.flush()
    assert path.exists()


def test_foreign_call_without_operands(path):
    source, library = Path(__file__).with_name("touch_file.cc"), path.with_name("touch_file.so")
    command = ["c++", "-shared", "-fPIC", "-isystem", jax.ffi.include_dir(), f'-DPATH="{path}"', source, "-o", library]
    assert WORLD.bcast(subprocess.call(command) if RANK == 0 else None) == 0
    jax.ffi.register_ffi_target("touch_file", jax.ffi.pycapsule(ctypes.CDLL(library).TouchFile))

    @tp.auto_order
    def step():
        if RANK == 0:
            jax.ffi.ffi_call("touch_file", (), has_side_effect=True)()
        tp.barrier()
        return io_callback(path.exists, FLAG)

    assert step()


@pytest.mark.parametrize("spmd", [False, True])
def test_mpi4py_in_a_callback_of_a_differentiated_loop(spmd):
    """Its collective shares the ops' communicator, so any other order would mismatch."""
    totals = []

    def step(x, _):
        y = tp.allreduce(x, comm=WORLD)
        io_callback(lambda: totals.append(WORLD.allreduce(len(totals))), None)
        return y + tp.allreduce(x, comm=WORLD), None

    assert jax.grad(tp.auto_order(lambda x: lax.scan(step, x, length=3)[0], spmd=spmd))(1.0) == (2 * SIZE) ** 3
    tp.flush()
    assert totals == [0, SIZE, 2 * SIZE]


def test_batched_callback_and_a_print_of_a_differentiated_value():
    seen = []

    @tp.auto_order
    def f(x):
        jax.debug.callback(lambda x: seen.append(float(x)), x, ordered=True)
        return tp.allreduce(x) * io_callback(lambda x: 2 * x, x, lax.stop_gradient(x))

    assert jax.vmap(jax.grad(f))(jnp.arange(2.0)).tolist() == [0, 2 * SIZE]
    jax.effects_barrier()
    assert seen == [0, 1]


def test_an_op_that_jax_hoists_past_a_callback_under_spmd_warns():
    @tp.auto_order(spmd=True)
    def loss(x):
        def step(x, _):
            io_callback(lambda: None, None)
            return x * tp.allreduce(1), None

        return lax.scan(step, x, length=2)[0]

    with pytest.warns(tp.ScheduleWarning, match="ahead of the side effects"):
        assert jax.grad(loss)(1.0) == SIZE**2
