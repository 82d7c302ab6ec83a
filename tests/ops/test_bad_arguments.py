"""A bad argument raises while tracing, so nothing is sent, and the message names what is wrong."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from mpi4py import MPI

import tokenize_pass as tp
from ops.catalogue import RANK, WORLD, each_mode

pytestmark = pytest.mark.ranks(2)

X = np.ones((2, 3), np.float32)
OTHER = 1 - RANK

BAD_VALUES = {
    "dest too large": (lambda x: tp.send(x, 2), "dest"),
    "dest negative": (lambda x: tp.send(x, -77), "dest"),
    "dest a wildcard": (lambda x: tp.send(x, MPI.ANY_SOURCE), "dest"),
    "source too large": (lambda x: tp.recv(x, 2), "source"),
    "source beyond 32 bits": (lambda x: tp.recv(x, 2**32), "source"),
    "sendrecv source": (lambda x: tp.sendrecv(x, x, 5, OTHER), "source"),
    "sendrecv dest": (lambda x: tp.sendrecv(x, x, OTHER, 5), "dest"),
    "tag negative": (lambda x: tp.recv(x, OTHER, tag=-77), "tag"),
    "tag too large": (lambda x: tp.send(x, OTHER, tag=2**31 - 1), "tag"),
    "sent tag a wildcard": (lambda x: tp.send(x, OTHER, tag=MPI.ANY_TAG), "tag"),
    "root too large": (lambda x: tp.bcast(x, 2), "root"),
    "root negative": (lambda x: tp.gather(x, -77), "root"),
    "root null": (lambda x: tp.reduce(x, MPI.SUM, MPI.PROC_NULL), "root"),
    "root of another communicator": (lambda x: tp.bcast(x, 1, comm=MPI.COMM_SELF), "root"),
    "scatter rows": (lambda x: tp.scatter(x.T, 0), "scatter"),
    "scatter of a scalar": (lambda x: tp.scatter(1.0, 0), "scatter"),
    "alltoall rows": (lambda x: tp.alltoall(x.T), "alltoall"),
    "reduce_scatter rows in one leaf": (lambda x: tp.reduce_scatter([x, x.T]), "reduce_scatter"),
    "too few counts": (lambda x: tp.allgatherv(x, [2]), "counts"),
    "negative count": (lambda x: tp.scatterv(x, [3, -1], 0), "counts"),
    "allgatherv rows": (lambda x: tp.allgatherv(x, [1, 1]), "allgatherv"),
    "gatherv of a scalar": (lambda x: tp.gatherv(1.0, [1, 1], 0), "gatherv"),
    "scatterv rows": (lambda x: tp.scatterv(x, [2, 1], 0), "scatterv"),
    "alltoallv rows": (lambda x: tp.alltoallv(x, [2, 2], [2, 2]), "alltoallv"),
    "alltoallv counts for itself": (lambda x: tp.alltoallv(x, [1, 1], [2, 2]), "itself"),
}
BAD_KINDS = {
    "dest a float": (lambda x: tp.send(x, 1.0), "dest"),
    "dest None": (lambda x: tp.send(x, None), "dest"),
    "dest a traced float": (lambda x: tp.send(x, jnp.sum(x)), "dest"),
    "root an array": (lambda x: tp.bcast(x, jnp.zeros(2, int)), "root"),
    "tag a string": (lambda x: tp.recv(x, OTHER, tag="a"), "tag"),
    "fractional counts": (lambda x: tp.scatterv(x, [0.5, 1.5], 0), "counts"),
    "op a string": (lambda x: tp.allreduce(x, "sum"), "op"),
    "op MAXLOC": (lambda x: tp.allreduce(x, MPI.MAXLOC), "op"),
    "op null": (lambda x: tp.scan(x, MPI.OP_NULL), "op"),
    "op and root swapped": (lambda x: tp.reduce(x, 0, MPI.SUM), "op|root"),
    "comm a number": (lambda x: tp.allreduce(x, comm=0), "comm"),
    "comm null": (lambda x: tp.barrier(comm=MPI.COMM_NULL), "(?i)comm"),
    "operand a string": (lambda x: tp.allreduce([x, "text"]), "str"),
    "operand without data": (lambda x: tp.send(jax.ShapeDtypeStruct((2,), np.float32), OTHER), "ShapeDtypeStruct"),
    "like a string": (lambda x: tp.recv("text", OTHER), "str"),
}


def assert_refused(op, errors, match):
    """Under a compiled mode, the harness would find the first message left over if the program had run."""

    def program(x):
        tp.send(x, OTHER)
        return op(x)

    for attempt in op, jax.jit(program), tp.auto_order(program):
        with pytest.raises(errors, match=match):
            attempt(X)


@pytest.mark.parametrize(("op", "match"), BAD_VALUES.values(), ids=BAD_VALUES)
def test_a_bad_value(op, match):
    assert_refused(op, ValueError, match)


@pytest.mark.parametrize(("op", "match"), BAD_KINDS.values(), ids=BAD_KINDS)
def test_a_bad_kind_of_argument(op, match):
    assert_refused(op, (TypeError, ValueError), match)


def test_traced_counts():
    with pytest.raises(TypeError, match="counts"):
        jax.eval_shape(tp.allgatherv, X, np.int32([2, 2]))


def test_a_freed_communicator():
    comm = WORLD.Dup()
    assert tp.allreduce(1, comm=comm) == 2
    tp.flush()
    comm.Free()
    assert_refused(lambda x: tp.allreduce(x, comm=comm), ValueError, "(?i)comm")


def test_an_intercommunicator():
    bridge = MPI.COMM_SELF.Create_intercomm(0, WORLD, OTHER)
    assert_refused(lambda x: tp.allreduce(x, comm=bridge), (TypeError, ValueError), "(?i)int(er|ra)comm")
    bridge.Free()


@pytest.mark.parametrize("op", [MPI.MAXLOC, MPI.OP_NULL], ids=["MAXLOC", "OP_NULL"])
def test_an_op_that_no_array_has(op):
    assert_refused(lambda x: tp.allreduce(x, op), ValueError, "op")


@each_mode
def test_one_bad_leaf_sends_none_of_the_others(mode):
    with pytest.raises(TypeError):
        mode(lambda x: tp.send([x, "text"], OTHER))(X)
