"""Each kind of mistake raises on every real rank, and names the lines at fault."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from mpi4py import MPI

import tokenize_pass as tp
from analysis.programs import MILLION, WORLD, X, error_of, line_of, repeat, report_of, shift

pytestmark = pytest.mark.ranks(3)


def test_cycle_of_receives():
    def f(rank, size, x):
        received = tp.recv(x, (rank + 1) % size)
        tp.send(received, (rank - 1) % size)

    error, where = error_of(f), line_of(f, "tp.recv")
    assert error.kind == "deadlock"
    assert error.message.splitlines() == [
        "ranks wait in a cycle: 0 -> 1 -> 2 -> 0",
        f"  rank 0 waits for rank 1 in recv(float32[3], source=1, tag=0) at {where}",
        f"  rank 1 waits for rank 2 in recv(float32[3], source=2, tag=0) at {where}",
        f"  rank 2 waits for rank 0 in recv(float32[3], source=0, tag=0) at {where}",
    ]
    assert [(rank, step.op) for rank, step in error.places] == [(0, "recv"), (1, "recv"), (2, "recv")]


def test_cycle_leaves_out_a_rank_that_only_waits_for_it():
    def f(rank, size, x):
        if rank:
            request = tp.irecv(x, 3 - rank)
            tp.wait(request)
            tp.send(x, 3 - rank)
        tp.barrier()

    assert "cycle: 1 -> 2 -> 1" in error_of(lambda rank, size, x: tp.auto_order(lambda x: f(rank, size, x))(x)).message


def test_collective_against_receive():
    def f(rank, size, x):
        if rank == 1:
            tp.recv(x, 0)
        tp.barrier()
        if rank == 0:
            tp.send(x, 1)

    error = error_of(f)
    assert error.kind == "deadlock"
    assert f"rank 0 waits for rank 1 in barrier() at {line_of(f, 'barrier')}" in error.message


@pytest.mark.parametrize(("op", "noun"), [(tp.send, "send"), (tp.recv, "receive")])
def test_no_partner(op, noun):
    def f(rank, size, x):
        tp.barrier()
        if rank == 2:
            op(x, 0)

    error = error_of(f)
    assert error.kind == "no partner"
    assert error.message.startswith(f"a {noun} has no partner on rank 0")
    assert line_of(f, "op(x") in error.message
    assert f"rank 0 ends with barrier() at {line_of(f, 'barrier')}" in error.message


def test_collective_that_a_rank_skips():
    error = error_of(lambda rank, size, x: tp.allreduce(x) if rank != 1 else x)
    assert error.kind == "no partner"
    assert "rank 1 does not communicate" in error.message


def test_wrong_tag():
    def f(rank, size, x):
        if rank == 0:
            tp.send(x, 2, tag=1)
        if rank == 2:
            tp.recv(x, 0, tag=2)

    assert error_of(f).message.splitlines() == [
        "the tags differ",
        f"  rank 0: send(float32[3], dest=2, tag=1) at {line_of(f, 'tp.send')}",
        f"  rank 2: recv(float32[3], source=0, tag=2) at {line_of(f, 'tp.recv')}",
    ]


@pytest.mark.parametrize("short", [10, MILLION - 1])
@pytest.mark.parametrize(
    "op", [lambda x, rank: tp.allreduce(x), lambda x, rank: shift(x, rank, 3)], ids=["all", "ring"]
)
def test_unequal_loop_counts(op, short):
    def f(rank, size, x):
        repeat(short if rank == 1 else MILLION, lambda x: op(x, rank), x)
        tp.barrier()

    error = error_of(f)
    assert error.kind == "loop count"
    assert f"{short:,} rounds" in error.message
    assert "1,000,000" in error.message


def test_a_million_sends_too_many():
    def f(rank, size, x):
        if rank == 0:
            repeat(MILLION, lambda x: (tp.send(x, 1), tp.send(x[0], 1, tag=1)), x)
        if rank == 1:
            repeat(2, lambda x: (tp.recv(x, 0), tp.recv(x[0], 0, tag=1)), x)
        tp.barrier()

    assert "1,000,000 sends on rank 0 against 2 receives on rank 1" in error_of(f).message


def summed(x):
    return tp.allreduce(x).sum()


def passively(x):
    with tp.passive():
        return summed(x)


def ring(x):
    return shift(x, WORLD.rank, WORLD.size).sum()


def tangent(f):
    return lambda x: jax.jvp(f, (x,), (x,))


def batched(f):
    return lambda x: jax.vmap(f)(jnp.stack([x, x]))


def started(x):
    return tp.wait(tp.iallreduce(x))


# What rank 2 does, what the others do, the kind of error, and words from its message.
DISAGREEMENTS = {
    "order": (lambda x: tp.scan(summed(x)), lambda x: summed(tp.scan(x)), "collective order", "scan(float32[3]"),
    "nonblocking": (tp.auto_order(started), tp.allreduce, "collective order", "iallreduce("),
    "root": (lambda x: tp.bcast(x, 1), lambda x: tp.bcast(x, 0), "root", "root=1"),
    "op": (lambda x: tp.allreduce(x, MPI.MAX), tp.allreduce, "op", "op=MAX"),
    "shape": (lambda x: tp.allgather(x[:2]), tp.allgather, "shape", "float32[2] -> float32[3,2]"),
    "dtype": (lambda x: tp.allreduce(x.astype(int)), tp.allreduce, "dtype", "int32[3]"),
    "replicated": (lambda x: tp.allreduce(x, replicated=True), tp.allreduce, "replicated", "replicated=True"),
    "counts": (lambda x: tp.allgatherv(x, [3, 2, 3]), lambda x: tp.allgatherv(x, [3, 3, 3]), "counts", "(3, 2, 3)"),
    "rows": (
        lambda x: tp.alltoallv(x, [2, 0, 1], [1, 1, 1]),
        lambda x: tp.alltoallv(x, [1, 1, 1], [1, 1, 1]),
        "counts",
        "rank 2 sends 2 rows where rank 0 expects 1",
    ),
    "message shape": (lambda x: ring(x[:2]), ring, "shape", "float32[2]"),
    "message dtype": (lambda x: ring(x.astype(int)), ring, "dtype", "int32[3]"),
    "grad": (jax.grad(summed), summed, "transformation", "rank 2 differentiates an op that is a constant to rank 0"),
    "no grad": (tp.auto_order(ring), jax.grad(ring), "transformation", "has a backward pass and rank 2 has none"),
    "jvp": (tangent(summed), jax.grad(summed), "transformation", "tangent allreduce"),
    "ring jvp": (tangent(ring), jax.grad(ring), "transformation", "tangent sendrecv"),
    "passive": (jax.grad(passively), jax.grad(summed), "transformation", "passive"),
    "vmap": (batched(summed), summed, "shape", "Rank 2 has one more axis. If it uses jax.vmap, all ranks must"),
    "ring vmap": (ring, batched(ring), "shape", "jax.vmap"),
}


@pytest.mark.parametrize("name", DISAGREEMENTS)
def test_disagreement(name):
    odd, usual, kind, words = DISAGREEMENTS[name]
    error = error_of(lambda rank, size, x: (odd if rank == 2 else usual)(x))
    assert error.kind == kind
    assert words in error.message
    assert "rank 2" in error.message
    assert error.message.count(f"{__file__}:") + error.message.count("programs.py:") >= 2


def test_folded_peer_out_of_range():
    error = error_of(lambda rank, size, x: tp.send(x, jnp.int32(rank) + 1))
    assert error.kind == "invalid argument"
    assert "on rank 2" in error.message
    assert "`dest` is 3" in error.message


def test_errors_before_and_beside_an_open_loop_are_certain():
    def iterate(x):
        return lax.while_loop(lambda x: tp.allreduce(x[0]) > 0, jnp.sin, x)

    assert error_of(lambda rank, size, x: iterate(tp.bcast(x, rank))).kind == "root"
    assert error_of(lambda rank, size, x: shift(iterate(x), rank, size, sendtag=1)).kind == "tag"
    assert error_of(lambda rank, size, x: tp.bcast(x[rank:], x[0].astype(int))).kind == "shape"


def test_a_rank_that_cannot_trace_leaves_none_waiting():
    def f(rank, size, x):
        return tp.allreduce(x) / (1 // (rank - 1))

    with pytest.raises(ZeroDivisionError if WORLD.rank == 1 else RuntimeError, match="by zero"):
        report_of(f)


def test_check_refuses_to_run_in_a_trace():
    with pytest.raises(RuntimeError, match="cannot run while JAX traces"):
        jax.make_jaxpr(lambda x: tp.check(tp.allreduce, x))(X)


@pytest.mark.parametrize(
    "op", [tp.allreduce, lambda tree: tp.sendrecv(tree, tree, (WORLD.rank - 1) % 3, (WORLD.rank + 1) % 3)]
)
def test_leaves_in_another_order(op):
    with pytest.raises(tp.ScheduleError, match="the pytrees' leaves differ"):
        tp.check(op, [X, jnp.ones(2)][:: 1 if WORLD.rank else -1])
