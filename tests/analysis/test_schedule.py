"""`schedule` reads one rank's communication without running it. Pretended ranks give it peers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from mpi4py import MPI

import tokenize_pass as tp
from analysis.programs import MILLION, X, line_of, repeat
from tokenize_pass.backend import resolve

pytestmark = pytest.mark.ranks(3)


@pytest.fixture(autouse=True)
def _as_rank_1_of_4():
    with resolve.as_rank(1, 4):
        yield


def ops(f, *args):
    return [node.op for node in tp.schedule(f, *args or (X,))]


def test_steps_describe_both_passes():
    @tp.auto_order
    def loss(x):
        tp.send(x[:2], 2, tag=7)
        return tp.reduce(x, MPI.SUM, 3).sum()

    send, reduce, bcast, recv = tp.schedule(jax.grad(loss), X)
    assert (send.op, send.shape, send.dtype, send.nbytes) == ("send", (2,), np.float32, 8)
    assert (send.dest, send.source, send.tag, send.root, send.backward) == (2, None, 7, None, False)
    assert (reduce.op, reduce.root, reduce.reduction, reduce.comm) == ("reduce", 3, "SUM", "default")
    assert (bcast.op, bcast.root, bcast.backward) == ("bcast", 3, True)
    assert (recv.op, recv.source, recv.dest, recv.tag, recv.backward, recv.derivative) == (
        "recv",
        2,
        None,
        7,
        True,
        True,
    )
    assert f"{send.file}:{send.line}" == f"{recv.file}:{recv.line}" == line_of(loss, "tp.send")


def test_tangents_and_batches():
    f = tp.auto_order(tp.allgather)
    assert [step.direction for step in tp.schedule(lambda x: jax.jvp(f, (x,), (x,)), X)] == ["forward", "tangent"]
    assert [step.shape for step in tp.schedule(jax.vmap(f), jnp.ones((5, 3)))] == [(5, 3)]


def test_table_keeps_loops_and_branches():
    def f(x):
        x = repeat(MILLION, tp.allreduce, x)
        x = lax.while_loop(lambda x: tp.allreduce(x[0], MPI.MAX) > 0, lambda x: tp.bcast(x, 0), x)
        return lax.cond(x[0] > 0, lambda x: tp.recv(x, MPI.ANY_SOURCE), lambda x: x, x)

    schedule = tp.schedule(f, X)
    counted, _, open_ended, branch = schedule
    assert (counted.rounds, open_ended.rounds) == (MILLION, None)
    assert [step.op for step in open_ended.body] == ["bcast", "allreduce"]
    assert [len(way) for way in branch.branches] == [0, 1]
    assert len(schedule.steps()) == 5
    assert [" ".join(line.split()[:-1]) for line in str(schedule).splitlines()] == [
        "op arrays bytes settings pass",
        "loop 1,000,000 rounds",
        "allreduce float32[3] 12 op=SUM forward",
        "allreduce float32[] 4 op=MAX forward",
        "loop rounds decided at run time",
        "bcast float32[3] 12 root=0 forward",
        "allreduce float32[] 4 op=MAX forward",
        "branch 0 taken or not at run time",
        "branch 1 taken or not at run time",
        "recv float32[3] 12 source=ANY_SOURCE, tag=0 forward",
    ]


def test_what_sends_nothing_is_left_out():
    assert str(tp.schedule(jnp.sin, X)) == "no communication"
    assert ops(lambda x: repeat(0, tp.allreduce, x)) == ops(tp.replicate) == []
    assert ops(jax.grad(lambda x: tp.replicate(x).sum())) == ["allreduce"]


def test_arguments():
    def f(x, *, peer, how):
        getattr(tp, how)(x["a"], peer)

    (step,) = tp.schedule(f, {"a": 1.0}, peer=2, how="send")
    assert (step.shape, step.dest) == ((), 2)
    (step,) = tp.schedule(tp.auto_order(f, static_argnames="how"), {"a": X}, peer=2, how="send")
    assert step.dest == "traced"

    class Model:
        @tp.auto_order(static_argnums=0)
        def apply(self, x):
            return tp.allreduce(x)

    assert ops(Model().apply) == ["allreduce"]


def test_only_what_runs_is_read_in_custom_rules():
    @jax.custom_vjp
    def gathered(x):
        return tp.allgather(x)

    gathered.defvjp(lambda x: (tp.allgather(x), None), lambda _, ct: (tp.alltoall(ct).sum(0),))
    loss = tp.auto_order(lambda x: jax.checkpoint(gathered)(x).sum())
    assert ops(loss) == ["allgather"]
    assert ops(jax.grad(loss)) == ["allgather", "alltoall"]

    def solved(b):
        return lax.custom_linear_solve(
            lambda v: tp.reduce(v, MPI.SUM, 0), b, lambda _, b: tp.scan(b), lambda _, b: tp.exscan(b)
        ).sum()

    assert ops(tp.auto_order(solved)) == ["scan"]
    assert [op for op in ops(jax.grad(tp.auto_order(solved))) if "scan" in op] == ["scan", "exscan"]


def test_constants_settle_peers_and_branches():
    @tp.auto_order
    def f(x):
        x = lax.cond(jnp.int32(1) == 0, tp.allreduce, tp.scan, x)
        return repeat(MILLION, lambda x: tp.recv(x, jnp.array([3, 2])[1] + 1), x).sum()

    steps = tp.schedule(jax.grad(f), X).steps()
    assert [(step.op, step.source, step.dest) for step in steps[:3]] == [
        ("scan", None, None),
        ("recv", 3, None),
        ("send", None, 3),
    ]


def test_short_loops_follow_their_counters():
    @tp.auto_order
    def f(x):
        return lax.fori_loop(0, 4, lambda i, x: tp.recv(x, i // 3), x).sum()

    same, last, last_back, same_back = tp.schedule(jax.grad(f), X)
    assert (same.rounds, same.body[0].source, last.source) == (3, 0, 1)
    assert (same_back.rounds, same_back.body[0].dest, last_back.dest) == (3, 0, 1)
    (loop,) = tp.schedule(lambda x: lax.while_loop(lambda i: i < 5, lambda i: (tp.barrier(), i + 2)[1], 0), X)
    assert loop.rounds == 3
    (loop,) = tp.schedule(lambda x: lax.fori_loop(0, MILLION, lambda i, x: tp.recv(x, i % 2), x), X)
    assert (loop.rounds, loop.body[0].source) == (MILLION, "traced")


def test_groups_and_fusion_show(monkeypatch):
    def f(x):
        return tp.sendrecv(x, x, 0, 2), tp.sendrecv(x, x, 2, 0), tp.allreduce(x), tp.allreduce(2 * x)

    schedule = tp.schedule(tp.auto_order(f, spmd=True), X)
    assert [(step.group, step.fused) for step in schedule] == [((0, 2), 1), ((1, 2), 1), ((0, 1), 2)]
    assert "[2 of a group of 2]" in str(schedule)
    assert "fused=2" in str(schedule)
    monkeypatch.setenv("TOKENIZE_PASS_OPTIMISE", "")
    assert [(step.group, step.fused) for step in tp.schedule(tp.auto_order(f, spmd=True), X)] == [((0, 1), 1)] * 4


def test_waits_find_their_requests_in_both_passes():
    @tp.auto_order
    def f(x):
        first, second = tp.iallreduce(x), tp.iallreduce(x[:2])
        return tp.wait(first).sum() + tp.wait(second).sum()

    started = {}
    for step in tp.schedule(jax.grad(f), X):
        if step.op == "wait":
            assert started.pop(step.request) == step.shape
        else:
            started[step.request] = step.shape
    assert ops(jax.grad(f)) == ["iallreduce", "iallreduce", "wait", "wait"] * 2
