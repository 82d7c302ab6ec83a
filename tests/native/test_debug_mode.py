"""TOKENIZE_PASS_DEBUG=1: a line for each op, and a comparison across ranks."""

import re

import jax
import numpy as np
import pytest
from mpi4py import MPI
from ops.catalogue import RANK, WORLD

import tokenize_pass as tp
from native import every_call
from native.test_errors import failure_of
from native.test_large_messages import PROGRAM
from tokenize_pass.backend import _native

ODD = RANK == 2  # the rank that makes the mistake
X = np.ones(4, np.float32)

MISTAKES = {
    "dtype": (lambda: tp.allreduce(X.astype(np.int32) if ODD else X), "of int32[4]", "of float32[4]"),
    "shape": (lambda: tp.allgather(X.reshape(2, 2) if ODD else X), "of float32[2,2]", "of float32[4]"),
    "reduction": (lambda: tp.allreduce(X, MPI.MAX if ODD else MPI.SUM), "allreduce MAX", "allreduce SUM"),
    "root": (lambda: tp.bcast(X, 1 if ODD else 0), "with root 1", "with root 0"),
    "kind": (lambda: tp.barrier() if ODD else tp.scan(X), "runs barrier", "runs scan"),
    "counts": (lambda: tp.allgatherv(X, [1, 7, 4] if ODD else [4, 4, 4]), "(1, 7, 4)", "(4, 4, 4)"),
}


@pytest.fixture
def comparing():
    tp.flush()
    _native.set_scrutiny("debug")
    yield
    tp.flush()
    _native.set_scrutiny("usual")


@pytest.mark.ranks(3)
def test_a_right_program_raises_no_alarm(comparing):
    every_call.check(PROGRAM)


@pytest.mark.ranks(3)
@pytest.mark.parametrize(("run", "odd", "usual"), MISTAKES.values(), ids=MISTAKES)
def test_every_rank_learns_of_a_collective_that_differs(comparing, run, odd, usual):
    text = failure_of(run)
    assert "the ranks disagree" in text
    assert odd in text
    assert usual in text
    assert text.count("test_debug_mode.py:") == 2


@pytest.mark.ranks(3)
def test_alltoallv_counts_that_do_not_meet(comparing):
    text = failure_of(lambda: tp.alltoallv(X, [2, 1, 1], [2, 1, 1]))
    assert re.search(r"rank \d sends \d bytes, but this rank expects \d", text)


@pytest.mark.ranks(3)
def test_a_message_of_another_dtype_and_the_same_size(comparing):
    text = failure_of(lambda: tp.sendrecv(X, X.astype(np.int32), every_call.LEFT, every_call.RIGHT))
    assert "of int32[4] from rank" in text
    assert re.search(rf"rank {every_call.LEFT} sent float32\[4\], at .*test_debug_mode.py:\d+", text)


@pytest.mark.ranks(3)
def test_messages_on_a_users_communicator_stay_plain(comparing):
    if RANK == 0:
        jax.block_until_ready(tp.send(X, 1, comm=WORLD))
    elif RANK == 1:
        received = np.zeros_like(X)
        WORLD.Recv(received, 0)
        np.testing.assert_array_equal(received, X)


def test_the_variable_logs_and_compares(run_job):
    job = run_job(
        """\
        import numpy as np, tokenize_pass as tp
        from mpi4py import MPI
        x = np.ones(3, np.float32)
        tp.allreduce(x)
        tp.bcast(x, MPI.COMM_WORLD.rank).block_until_ready()
        """,
        2,
        env={"TOKENIZE_PASS_DEBUG": "1"},
    )
    line = r"^tokenize_pass: rank (\d) ran allreduce of float32\[3\] .*job.py:4: 12 bytes in, 12 bytes out, [\d.]+ us$"
    assert sorted(re.findall(line, job.stderr, re.MULTILINE)) == ["0", "1"]
    assert job.status == 1
    assert re.search(r"job.py:5: the ranks disagree: this one runs bcast of float32\[3\] with root \d", job.stderr)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("comm", [None, WORLD], ids=["default", "user's"])
def test_the_leaves_of_a_collective_are_compared(comparing, comm):
    text = failure_of(lambda: tp.allreduce((X[:1], X) if ODD else (X, X[:1]), comm=comm))
    assert "leaves [1] [4]" in text
    assert "leaves [4] [1]" in text


@pytest.mark.ranks(3)
def test_the_leaves_of_a_message_are_compared(comparing):
    text = failure_of(lambda: tp.sendrecv((X[:1], X), (X, X[:1]), every_call.LEFT, every_call.RIGHT))
    assert re.search(
        r"sent float32\[5\] with leaves \[1\] \[4\], at .* expects float32\[5\] with leaves \[4\] \[1\]", text
    )


@pytest.mark.ranks(3)
def test_a_derivative_is_told_from_a_primal_on_a_users_communicator(comparing):
    f = tp.auto_order(lambda x: tp.allreduce(x, comm=WORLD))
    assert "runs derivative allreduce" in failure_of(
        lambda: tp.auto_order(jax.grad(f) if ODD else lambda x: f(f(x)))(1.0)
    )
