"""The real CUDA handler on real ranks, against a double of the driver (see driver_double.cc).

Rank 1 keeps the CPU handler throughout, so every test also has CPU and GPU ranks talk to each other.
"""

import ctypes
import inspect
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from mpi4py import MPI
from ops.catalogue import RANK, WORLD

import tokenize_pass as tp
from native import every_call
from native.every_call import LEFT, RIGHT
from native.test_errors import failure_of
from tokenize_pass.backend import _native, cuda, library

pytestmark = pytest.mark.ranks(3)

TARGET = "cuda_handler_on_the_double"
ON_GPU = RANK != 1
PROGRAM = jax.jit(lambda xs, ys: every_call.both_ways(xs, ys))  # a function with its own cache


class Double:
    """The library's int variables, as attributes."""

    def __init__(self, path):
        vars(self)["library"] = ctypes.CDLL(path)

    def __getattr__(self, name):
        return ctypes.c_int.in_dll(self.library, name).value

    def __setattr__(self, name, value):
        ctypes.c_int.in_dll(self.library, name).value = value


@pytest.fixture(scope="module")
def loaded(tmp_path_factory):
    if jax.default_backend() != "cpu":
        pytest.skip("the real driver is loaded")
    path = WORLD.bcast(str(tmp_path_factory.mktemp("driver") / "libcuda.so.1"))
    source = Path(__file__).with_name("driver_double.cc")
    command = ["c++", "-std=c++17", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-isystem", jax.ffi.include_dir()]
    assert WORLD.bcast(subprocess.call([*command, source, "-o", path]) if RANK == 0 else None) == 0
    double = Double(path)
    if ctypes.CDLL("libcuda.so.1")._handle != double.library._handle:
        pytest.skip("the real driver is loaded")
    unwrap = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    address = unwrap(("PyCapsule_GetPointer", ctypes.pythonapi))(_native.handlers()["CUDA"], None)
    ctypes.c_void_p.in_dll(double.library, "cuda_handler").value = address
    jax.ffi.register_ffi_target(TARGET, jax.ffi.pycapsule(double.library.handler))
    return double


@pytest.fixture
def double(loaded, monkeypatch):
    """Functions that are compiled during the test run through the CUDA handler."""
    if ON_GPU:
        monkeypatch.setattr(library, "TARGET", TARGET)
    _native.set_device_pointers(False)
    loaded.calls = loaded.waits = loaded.host_copies = loaded.allocations = 0
    yield loaded
    tp.flush()
    loaded.device_is_readable = loaded.waits_are_ignored = loaded.pinned_memory_is_full = 0
    cuda.apply_route()
    assert loaded.violations == 0
    assert (loaded.calls > 0) == ON_GPU


def run(function, *args):
    return jax.device_get(tp.auto_order(lambda *args: function(*args))(*args))  # compiled afresh


def test_every_call_through_the_host_waits_once_and_reuses_its_buffers(double):
    for _ in range(2):
        every_call.check(PROGRAM)
    assert double.waits == double.calls
    allocations = double.allocations
    for _ in range(4):
        every_call.check(PROGRAM)
    assert double.allocations == allocations


def test_every_call_with_a_cuda_aware_mpi(double):
    double.device_is_readable = 1
    _native.set_device_pointers(True)
    every_call.check(PROGRAM)


def test_a_cuda_aware_mpi_needs_no_copy_on_the_host(double):
    double.device_is_readable = 1
    _native.set_device_pointers(True)
    x = np.full(1 << 15, RANK, np.float32)
    result = run(lambda x: tp.allreduce(tp.sendrecv(x, x, LEFT, RIGHT)) + tp.bcast(x, 2), x)
    np.testing.assert_array_equal(result, 5)
    assert double.host_copies == 0


def test_ranks_on_three_routes_cut_an_allreduce_alike(double):
    """Rank 0 gives MPI device pointers, rank 2 stages, and only rank 1 may overwrite its operand."""
    double.device_is_readable = RANK == 0
    _native.set_device_pointers(RANK == 0)
    x = np.arange(1_000_003, dtype=np.float32)
    np.testing.assert_array_equal(run(lambda x: tp.allreduce(2 * x if RANK == 1 else x), x), 4 * x)


def test_our_own_reductions_never_touch_the_device(double):
    _native.set_device_pointers(True)
    x = np.full(1 << 16, RANK, np.float32)
    total, largest = run(lambda x: (tp.allreduce(x.astype(jnp.bfloat16)), tp.allreduce(x, MPI.MAX)), x)
    np.testing.assert_array_equal(total.astype(np.float32), 3)
    np.testing.assert_array_equal(largest, 2)


@pytest.mark.parametrize(("size", "waits"), [(8, 1), (1 << 18, 4)])
def test_a_group_waits_once_and_again_for_each_large_operand(double, size, waits):
    xs = [np.full(size, 10 * RANK + index, np.float32) for index in range(3)]
    results = run(lambda xs: [tp.sendrecv(x, x, LEFT, RIGHT) for x in xs], xs)
    for index, result in enumerate(results):
        np.testing.assert_array_equal(result, 10 * LEFT + index)
    assert (double.calls, double.waits) == ((1, waits) if ON_GPU else (0, 0))


def test_messages_travel_while_a_large_operand_is_copied(double):
    """Rank 0's copy ends only after rank 1 has finished a large exchange with it."""
    early, late = np.full(1 << 17, RANK, np.float32), np.full(1 << 18, RANK, np.float32)

    def end_copy():
        WORLD.recv(source=1)
        double.polling_is_in_vain = 0

    if RANK == 0:
        double.polling_is_in_vain = 1
        with ThreadPoolExecutor() as pool:
            pool.submit(end_copy)
            results = run(lambda xs: [tp.sendrecv(x, x, peer, peer) for peer, x in enumerate(xs, 1)], [early, late])
        assert double.calls == 1
        assert [set(result) for result in results] == [{1}, {2}]
    else:
        result = run(lambda x: tp.sendrecv(x, x, 0, 0), early if RANK == 1 else late)
        if RANK == 1:
            WORLD.send(None, 0)
        np.testing.assert_array_equal(result, 0)


def test_the_double_shows_a_missing_wait(double):
    double.waits_are_ignored = 1
    result = run(tp.allgather, np.full(2, 1234.5, np.float32))
    assert (result == 1234.5).all(axis=1).tolist() == [False, True, False]


@pytest.mark.parametrize("mode", [tp.auto_order, lambda function: function], ids=["compiled", "eager"])
def test_an_error_of_the_driver_names_the_op(double, mode):
    double.pinned_memory_is_full = 1
    if ON_GPU:
        line = inspect.currentframe().f_lineno + 1
        text = failure_of(mode(lambda: tp.send(jnp.ones(54321, jnp.float32), RIGHT, tag=5)))
        assert f"failed in send of float32[54321] to rank {RIGHT} with tag 5 on communicator default" in text
        assert f"test_cuda_staging.py:{line}: cuMemHostAlloc says: out of memory" in text
