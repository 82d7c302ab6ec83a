"""Messages travel while the GPU is busy. A copy stalls until a peer has got something, so a test hangs without that."""

import contextlib
import time
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
from harness import launch
from mpi4py import MPI
from ops.catalogue import RANK, WORLD

import tokenize_pass as tp
from native.driver_double import NEVER, run
from native.every_call import LEFT, RIGHT
from native.test_errors import failure_of

on_three_ranks = pytest.mark.ranks(3)

MIB = 1 << 20
LARGE = np.arange(2 * MIB + 3, dtype=np.int32)  # four pieces and a bit


def wait_until(condition):
    while not condition():
        time.sleep(0.005)


@contextlib.contextmanager
def meanwhile(action):
    with ThreadPoolExecutor() as pool:
        done = pool.submit(action)
        yield
    done.result()


@pytest.fixture
def signal(tmp_path):
    """A file, because a thread that waits in MPI would itself move the messages."""
    return WORLD.bcast(tmp_path / "signal")


def stalled(double, after_bytes, signal):
    def resume():
        wait_until(signal.exists)
        double.stalls_after_bytes = NEVER

    double.stalls_after_bytes = after_bytes
    return meanwhile(resume)


def signalling_a_delivery(double, signal):
    return meanwhile(lambda: (wait_until(lambda: double.deliveries), signal.touch()))


@on_three_ranks
def test_a_group_sends_while_a_later_operand_is_copied(double, signal):
    early, late = np.full(MIB // 8, RANK, np.float32), np.full(MIB // 4, RANK, np.float32)
    if RANK == 0:
        with stalled(double, early.nbytes, signal):
            results = run(lambda xs: [tp.sendrecv(x, x, peer, peer) for peer, x in enumerate(xs, 1)], [early, late])
        assert double.calls == 1
        assert [set(result) for result in results] == [{1}, {2}]
    else:
        result = run(lambda x: tp.sendrecv(x, x, 0, 0), early if RANK == 1 else late)
        signal.touch()
        np.testing.assert_array_equal(result, 0)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="the real driver is loaded")
def test_a_large_message_arrives_while_its_end_is_copied(run_job):
    """In a job of its own: no message is cut for a rank on which an earlier test has left a failed op open."""
    source = """
        from pathlib import Path

        import tokenize_pass as tp
        from native import driver_double
        from native.test_cuda_overlap import LARGE, MIB, RANK, signalling_a_delivery, stalled
        from tokenize_pass.backend import library

        double, signal = driver_double.load(Path.cwd()), Path("signal")
        library.TARGET = driver_double.TARGET
        with signalling_a_delivery(double, signal) if RANK else stalled(double, 4 * MIB, signal):
            result = tp.recv(LARGE, 0) if RANK else tp.send(LARGE, 1)
            tp.flush()
        assert double.violations == 0
        assert RANK == 0 or (result == LARGE).all()
    """
    job = run_job(source, 2, env=launch.with_test_modules(), timeout=60)
    assert job.status == 0, job.stderr


@on_three_ranks
def test_a_large_allreduce_starts_while_its_end_is_copied(double, signal):
    with contextlib.ExitStack() as parts:
        if RANK != 1:
            parts.enter_context(signalling_a_delivery(double, signal) if RANK else stalled(double, 4 * MIB, signal))
        np.testing.assert_array_equal(run(tp.allreduce, LARGE + RANK), 3 * LARGE + 3)


@on_three_ranks
def test_a_receive_goes_on_while_its_wait_stands_behind_a_kernel(double, signal):
    """Rank 1's large message is sent only after the wait has begun, and the kernel ends only after it has been sent."""
    waiting = signal.with_name("waiting")
    if RANK == 0:
        with stalled(double, 0, signal), meanwhile(lambda: (wait_until(lambda: double.calls == 2), waiting.touch())):
            result = run(lambda x: tp.wait(tp.irecv(x, 1)), LARGE)
        np.testing.assert_array_equal(result, LARGE)
    elif RANK == 1:
        wait_until(waiting.exists)
        tp.send(LARGE, 0)
        tp.flush()
        signal.touch()
    else:
        run(lambda x: tp.send(x, MPI.PROC_NULL), 1.0)


@on_three_ranks
def test_large_messages_of_every_kind_keep_their_order(double):
    """Whether a message goes in pieces depends on timing, so the rounds take both ways."""

    def one_round(x):
        small, first, second = (tp.sendrecv(y, y, LEFT, RIGHT) for y in (x[:5], x, x + 1))
        posted = tp.irecv(x, RIGHT, tag=1)
        tp.send(first, LEFT, tag=1)
        returned = tp.wait(posted)
        last, status = tp.sendrecv(second, x, RIGHT, LEFT, sendtag=4, recvtag=MPI.ANY_TAG, return_status=True)
        return small, first, returned, last, status.tag

    program = tp.auto_order(one_round)
    for step in range(6):
        own, left = (LARGE + 10 * rank + step for rank in (RANK, LEFT))
        for result, expected in zip(program(own), (left[:5], left, own, own + 1, 4), strict=True):
            np.testing.assert_array_equal(result, expected)


@pytest.mark.parametrize(
    ("wrong", "cause"), [(LARGE[:3], "has 12 bytes"), (LARGE[:0], "has 0 bytes"), (LARGE.view(np.float32), "float32")]
)
@on_three_ranks
def test_a_wrong_message_for_a_large_receive_spoils_no_later_one(double, wrong, cause):
    if RANK == 2:
        run(lambda x, y: (tp.send(x, 0), tp.barrier(comm=MPI.COMM_SELF), tp.send(y, 0)), wrong, LARGE)
    elif RANK == 0:
        assert cause in failure_of(lambda: run(lambda x: tp.recv(x, 2), LARGE))
        np.testing.assert_array_equal(run(lambda x: tp.recv(x, 2), LARGE), LARGE)
