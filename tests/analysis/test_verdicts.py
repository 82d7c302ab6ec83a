"""Right programs raise nothing, and are called proved only if nothing can go wrong."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from mpi4py import MPI

import tokenize_pass as tp
from analysis.programs import MILLION, WORLD, X, error_of, kinds, line_of, repeat, report_of, shift

pytestmark = pytest.mark.ranks(3)
ANY = MPI.ANY_SOURCE


def pipeline(rank, size, x):
    x = tp.recv(x, rank - 1 if rank else MPI.PROC_NULL) + x
    tp.send(x, rank + 1 if rank + 1 < size else MPI.PROC_NULL)
    return x


def overlapped(rank, size, x):
    requests = [tp.isend(x, (rank + 1) % size), tp.iallreduce(x), tp.irecv(x, (rank - 1) % size)]
    x = tp.scan(x)
    return x + sum(tp.wait(requests[:: -1 if rank else 1])[1])


def tags_out_of_order(rank, size, x):
    if rank == 0:
        tp.wait([tp.isend(x, 1, tag=1), tp.isend(x[0], 1, tag=2)])
    return tp.recv(x[0], 0, tag=2) + tp.recv(x, 0, tag=1) if rank == 1 else x


def loops_of_other_shapes(rank, size, x):
    if rank == 0:
        return repeat(MILLION, tp.allreduce, x)
    if rank == 1:
        return repeat(1000, lambda x: repeat(1000, tp.allreduce, x), x)
    return repeat(MILLION // 3, lambda x: [tp.allreduce(x) for _ in range(3)], tp.allreduce(x))


def uneven(rank, size, x):
    rows = tp.allgatherv(x[: rank + 1], [1, 2, 3])
    return tp.alltoallv(rows, [1, 2, 3], [rank + 1] * 3).sum() + tp.allreduce(x, MPI.MAX)


def branch_on_rank(rank, size, x):
    return lax.switch(jnp.int32(rank), [lambda x: (tp.send(x, 1), x)[1], lambda x: tp.recv(x, 0), jnp.sin], x)


def equal_branches(rank, size, x):
    return lax.cond(x[0] > 0, lambda x: 2 * tp.allreduce(x), lambda x: tp.allreduce(-x), x)


RIGHT = [
    lambda rank, size, x: repeat(MILLION, lambda x: pipeline(rank, size, x), x),
    lambda rank, size, x: repeat(MILLION, lambda x: overlapped(rank, size, x), x),
    tags_out_of_order,
    loops_of_other_shapes,
    uneven,
    branch_on_rank,
    equal_branches,
]


@pytest.mark.parametrize("f", RIGHT, ids=range(len(RIGHT)))
def test_right_programs_and_their_gradients_are_proved(f):
    loss = tp.auto_order(lambda x: f(WORLD.rank, WORLD.size, x).sum())
    report = tp.check(jax.grad(loss), X)
    assert report.proved
    assert str(report).startswith("proved: on 3 ranks")


def test_check_sends_nothing_and_disturbs_nothing():
    if WORLD.rank == 0:
        tp.send(5, 1)
    assert report_of(pipeline).proved
    if WORLD.rank == 1:
        assert tp.recv(0, 0) == 5


@pytest.mark.parametrize("source", [1, ANY])
def test_the_messages_of_one_sendrecv_are_posted_together(source):
    def f(rank, size, x):
        pair = x, x.astype(int)
        if rank == 0:
            tp.sendrecv(pair, pair, source, 1)
        if rank == 1:
            tp.send(tp.recv(pair, 0), 0)

    report = tp.check(tp.auto_order(f, static_argnums=(0, 1)), WORLD.rank, WORLD.size, X)
    assert report.proved == (source != ANY)
    assert not report.warnings


def test_branches_that_post_their_messages_differently_are_not_alike():
    @tp.auto_order(static_argnums=(0, 1))
    def f(rank, size, x):
        pair = x, x.astype(int)
        if rank == 0:
            one_by_one = lambda: tuple(tp.sendrecv(leaf, leaf, 1, 1) for leaf in pair)  # noqa: E731
            lax.cond(x[0] > 0, one_by_one, lambda: tp.sendrecv(pair, pair, 1, 1))
        if rank == 1:
            tp.send(tp.recv(pair, 0), 0)

    assert kinds(report_of(f)) == [("undecided", "deadlock"), ("undecided", "run time")]


@pytest.mark.parametrize("size", [None, 2])
def test_ranks_that_fuse_differently(size):
    @tp.auto_order(static_argnums=(0, 1, 3), spmd=True)
    def f(rank, size, x, odd_rank):
        first = tp.allreduce(x)
        return first + tp.allreduce(first if rank == odd_rank else 2 * x)

    assert report_of(f, X, -1, size=size).proved
    message = error_of(f, X, 1, size=size).message
    assert "fused=2" in message
    assert "spmd=True" in message


def send_first(rank, size, x):
    tp.send(x, (rank + 1) % size)
    return tp.recv(x, (rank - 1) % size)


def test_needing_buffers_warns_even_where_grouping_hides_it():
    grouped = tp.auto_order(lambda x: repeat(MILLION, lambda x: send_first(WORLD.rank, WORLD.size, x), x))
    assert tp.schedule(grouped, X).steps()[0].group == (0, 2)
    (warning,) = report_of(lambda rank, size, x: grouped(x)).findings
    assert (warning.severity, warning.kind) == ("warning", "buffering")
    assert "0 -> 1 -> 2 -> 0" in warning.message
    assert warning.message.count(line_of(send_first, "tp.send")) == 3


def test_a_backlog_too_long_to_follow_is_undecided():
    def f(rank, size, x):
        if rank == 0:
            repeat(MILLION, lambda x: tp.send(x, 1), x)
        tp.barrier()
        if rank == 1:
            repeat(MILLION, lambda x: tp.recv(x, 0), x)

    assert kinds(report_of(f)) == [("undecided", "too long"), ("warning", "buffering")]


def collect(rank, size, x):
    if rank:
        tp.send(x, 0)
    else:
        repeat(size - 1, lambda x: tp.recv(x, ANY), x)


def test_wildcards_race():
    (warning,) = report_of(lambda rank, size, x: repeat(MILLION, lambda x: collect(rank, size, x), x)).findings
    assert (warning.severity, warning.kind) == ("warning", "race")
    assert line_of(collect, "tp.recv") in warning.message
    assert [rank for rank, _ in warning.places] == [0, 1, 2]


def test_a_race_shows_in_a_gradient_too():
    loss = tp.auto_order(lambda x: (collect(WORLD.rank, WORLD.size, x), x.sum())[1])
    assert kinds(report_of(lambda rank, size, x: jax.grad(loss)(x))) == [("undecided", "run time"), ("warning", "race")]


@pytest.mark.parametrize("named", [1, 2])
def test_a_race_that_can_hang_is_still_a_warning(named):
    def f(rank, size, x):
        return tp.send(x, 0) if rank else (tp.recv(x, ANY), tp.recv(x, named))

    report = report_of(f)
    assert kinds(report) == [("warning", "race"), ("warning", "unlucky race")]
    assert f"with unlucky timing, a rank waits for one that has ended\n  rank 0 waits for rank {named}" in str(report)


def test_a_race_that_no_order_survives_is_an_error():
    def f(rank, size, x):
        return tp.send(x, 0) if rank else [tp.recv(x, ANY) for _ in range(3)]

    assert "3 receives on rank 0 against 2 sends" in error_of(f).message


@pytest.mark.parametrize(
    ("between", "races"),
    [(lambda x: tp.barrier(), False), (lambda x: tp.bcast(x, 0), False), (lambda x: tp.bcast(x, 2), True)],
    ids=["barrier", "bcast from the receiver", "bcast from the sender"],
)
def test_wildcards_race_unless_the_second_sender_hears_of_the_first_match(between, races):
    def f(rank, size, x):
        for sender in (1, 2):
            if rank == 0:
                tp.recv(x, ANY)
            if rank == sender:
                tp.send(x, 0)
            between(x)

    assert kinds(report_of(f)) == [("warning", "race")] * races


def test_wildcards_with_one_sender_are_proved():
    def f(rank, size, x):
        return repeat(
            MILLION, lambda x: tp.sendrecv(x, x, ANY, (rank + 1) % size, sendtag=rank, recvtag=MPI.ANY_TAG), x
        )

    assert report_of(f).proved


def test_no_wildcard_takes_a_derivative():
    def f(rank, size, x):
        if rank == 0:
            jax.grad(tp.auto_order(lambda x: tp.recv(x, 1).sum()))(x)
        if rank == 1:
            tp.auto_order(lambda x: tp.send(x, 0))(x)
            tp.recv(x, 0, tag=MPI.ANY_TAG)

    assert error_of(f).kind == "no partner"


def until_small(body, x):
    return lax.while_loop(lambda x: x[0] > 0, body, x)


OPEN = {
    "the number of rounds of the loop": lambda rank, size, x: until_small(tp.allreduce, x),
    "the branch": lambda rank, size, x: lax.cond(x[0] > 0, lambda: shift(x, rank, size), lambda: x),
    "the dest of sendrecv": lambda rank, size, x: tp.sendrecv(x, x, (rank - 1) % size, x[0].astype(int)),
    "the recvtag of sendrecv": lambda rank, size, x: shift(x, rank, size, sendtag=4, recvtag=x[0].astype(int)),
    "the root of bcast": lambda rank, size, x: tp.bcast(x, x[0].astype(int) if rank else 1),
    "the number of rounds": lambda rank, size, x: until_small(tp.allreduce, x) if rank else repeat(7, tp.allreduce, x),
}


@pytest.mark.parametrize("what", OPEN)
def test_run_time_values_are_undecided(what):
    report = report_of(OPEN[what], jnp.ones(3))
    assert not report.proved
    assert {finding.severity for finding in report.findings} == {"undecided"}
    assert what in report.undecided[0].message
    assert ".py:" in report.undecided[0].message


def test_a_mistake_in_an_open_loop_warns():
    (warning,) = report_of(lambda rank, size, x: until_small(lambda x: tp.bcast(x, rank), x)).warnings
    assert warning.kind == "root"
    assert warning.message.startswith("if each such loop runs once")


@pytest.mark.parametrize("rounds", [1, 2])
def test_an_open_loop_that_meets_a_counted_one_does_not_warn(rounds):
    def f(rank, size, x):
        until_small(tp.allreduce, x) if rank else repeat(rounds, tp.allreduce, x)
        return tp.bcast(x, 0)

    assert {finding.severity for finding in report_of(f).findings} == {"undecided"}


@pytest.mark.parametrize("op", [lambda x: tp.send(x, 1), tp.allreduce], ids=["send", "allreduce"])
def test_an_op_without_a_partner_that_hangs_on_an_input_warns(op):
    def f(rank, size, x):
        lax.cond(x[0] > 0, lambda: (rank or op(x), None)[1], lambda: None)

    (warning,) = report_of(f).warnings
    assert warning.kind == "no partner"
    assert "test_verdicts.py:" in warning.message


def local_cg(matvec, b):
    return jax.scipy.sparse.linalg.cg(matvec, b)[0]


LOOPS = {
    "halo": (True, lambda rank, size, x: local_cg(lambda v: 3 * v - shift(v, rank, size), x)),
    "blocks": (True, lambda rank, size, x: local_cg(lambda v: 5 * v + tp.allgather(v).sum(0), np.ones(3) + rank)),
    "scan": (True, lambda rank, size, x: until_small(tp.scan, x)),
    "whole vectors": (False, lambda rank, size, x: local_cg(lambda v: tp.allreduce((np.ones(3) + rank) * v), x)),
    "global test": (False, lambda rank, size, x: lax.while_loop(lambda u: tp.allreduce(u[0]) < 9, tp.scan, x)),
}


@pytest.mark.parametrize("name", LOOPS)
def test_a_loop_that_ends_on_a_value_of_its_own_rank_warns(name):
    warns, f = LOOPS[name]
    report = report_of(f, jnp.ones(3))
    assert [finding.kind for finding in report.warnings] == ["loop end"] * warns
    assert not report.proved


def test_a_constant_of_a_helper_in_a_loop_is_followed_to_an_end():
    helper = jax.jit(lambda x: x * np.arange(3.0))
    report = report_of(lambda rank, size, x: until_small(lambda x: helper(tp.scan(x)) + x, x), jnp.ones(3))
    assert [finding.kind for finding in report.warnings] == ["loop end"]


def test_derivatives_of_different_ops_that_would_meet_are_an_error():
    def f(rank, size, x):
        return jax.grad(lambda x: sum(tp.allreduce(x if rank == owner else 0.0) for owner in range(size)))(x[0])

    assert "differentiates an op that is a constant to rank" in error_of(f).message
