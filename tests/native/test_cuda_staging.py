"""The real CUDA handler on real ranks, against a double of the driver."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from mpi4py import MPI
from ops.catalogue import RANK

import tokenize_pass as tp
from native import every_call
from native.driver_double import ON_GPU, run
from native.every_call import LEFT, RIGHT
from native.test_errors import failure_of
from tokenize_pass.backend import _native

pytestmark = pytest.mark.ranks(3)

PROGRAM = jax.jit(lambda xs, ys: every_call.both_ways(xs, ys))  # a function with its own cache


def test_every_call_through_the_host_waits_at_most_once_and_reuses_its_buffers(double):
    for _ in range(2):
        every_call.check(PROGRAM)
    assert double.waits <= double.calls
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
