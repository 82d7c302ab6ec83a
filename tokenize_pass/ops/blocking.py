"""The blocking ops.

`x` is a pytree of arrays, which travels as one message for each dtype. `like` is a pytree that gives only shapes
and dtypes. `comm` is any mpi4py intracommunicator; the default is a private copy of `MPI.COMM_WORLD`. Peers, tags
and roots may be traced. n is the size of the communicator.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal, overload

import jax
from mpi4py import MPI

from tokenize_pass.backend.resolve import resolve
from tokenize_pass.ir.kinds import Kind
from tokenize_pass.ops import flax_state
from tokenize_pass.ops.bind import Status, run_op
from tokenize_pass.ops.signatures import BecomesArray, Tree, keeps_type
from tokenize_pass.ops.validation import checked_counts, checked_reduction, warn_of_missing_template
from tokenize_pass.primitives import contexts

Comm = MPI.Intracomm | None
Index = int | jax.Array


def send(x: Any, dest: Index, *, tag: Index = 0, comm: Comm = None) -> None:
    """Sends `x` to rank `dest`. Its transpose is `recv`."""
    run_op(Kind.SEND, resolve(comm), x, {"dest": dest, "sendtag": tag}, needs_chain=True)


@overload
def recv(
    like: BecomesArray, source: Index, *, tag: Index = 0, return_status: Literal[False] = False, comm: Comm = None
) -> jax.Array: ...
@overload
def recv(
    like: BecomesArray, source: Index, *, tag: Index = 0, return_status: Literal[True], comm: Comm = None
) -> tuple[jax.Array, Status]: ...
@overload
def recv(
    like: Tree, source: Index, *, tag: Index = 0, return_status: Literal[False] = False, comm: Comm = None
) -> Tree: ...
@overload
def recv(
    like: Tree, source: Index, *, tag: Index = 0, return_status: Literal[True], comm: Comm = None
) -> tuple[Tree, Status]: ...
@overload
def recv(like: Any, source: Index, *, tag: Index = 0, return_status: bool, comm: Comm = None) -> Any: ...
def recv(like: Any, source: Index, *, tag: Index = 0, return_status: bool = False, comm: Comm = None) -> Any:
    """The message from rank `source`, or zeros from `MPI.PROC_NULL`. Its transpose is `send`.

    With `return_status=True` the result is `(message, Status(source, tag))`.
    """
    warn_of_missing_template(like, source)
    addresses = {"source": source, "recvtag": tag}
    return run_op(Kind.RECV, resolve(comm), None, addresses, like, needs_chain=True, status=bool(return_status))


@overload
def sendrecv(
    x: Any,
    like: BecomesArray,
    source: Index,
    dest: Index,
    *,
    sendtag: Index = 0,
    recvtag: Index = 0,
    return_status: Literal[False] = False,
    comm: Comm = None,
) -> jax.Array: ...
@overload
def sendrecv(
    x: Any,
    like: BecomesArray,
    source: Index,
    dest: Index,
    *,
    sendtag: Index = 0,
    recvtag: Index = 0,
    return_status: Literal[True],
    comm: Comm = None,
) -> tuple[jax.Array, Status]: ...
@overload
def sendrecv(
    x: Any,
    like: Tree,
    source: Index,
    dest: Index,
    *,
    sendtag: Index = 0,
    recvtag: Index = 0,
    return_status: Literal[False] = False,
    comm: Comm = None,
) -> Tree: ...
@overload
def sendrecv(
    x: Any,
    like: Tree,
    source: Index,
    dest: Index,
    *,
    sendtag: Index = 0,
    recvtag: Index = 0,
    return_status: Literal[True],
    comm: Comm = None,
) -> tuple[Tree, Status]: ...
@overload
def sendrecv(
    x: Any,
    like: Any,
    source: Index,
    dest: Index,
    *,
    sendtag: Index = 0,
    recvtag: Index = 0,
    return_status: bool,
    comm: Comm = None,
) -> Any: ...
def sendrecv(
    x: Any,
    like: Any,
    source: Index,
    dest: Index,
    *,
    sendtag: Index = 0,
    recvtag: Index = 0,
    return_status: bool = False,
    comm: Comm = None,
) -> Any:
    """Sends `x` to `dest` while it receives as `recv` does. Its transpose swaps the peers and the tags."""
    addresses = {"source": source, "recvtag": recvtag, "dest": dest, "sendtag": sendtag}
    return run_op(Kind.SENDRECV, resolve(comm), x, addresses, like, status=bool(return_status))


def _collective(kind: Kind, x: Any, comm: Comm, **details: Any) -> Any:
    addresses = {"root": details.pop("root")} if "root" in details else {}
    known = resolve(comm)
    if "counts" in details:
        details["counts"] = checked_counts(details["counts"], "counts", known)
    return run_op(kind, known, x, addresses, **details)


@keeps_type
def allreduce(x: Any, op: MPI.Op = MPI.SUM, *, replicated: bool = False, comm: Comm = None) -> Any:
    """The reduction of all ranks' `x`, on every rank. It is its own transpose.

    With `replicated=True`, derivatives count the result once instead of n times, as a global loss needs. Every
    rank must then use it in the same way, and the transpose is `replicate`.
    """
    return _collective(
        Kind.ALLREDUCE, x, comm, replicated=bool(replicated) and contexts.marks_count(), **checked_reduction(op)
    )


@keeps_type
def replicate(x: Any, *, comm: Comm = None) -> Any:
    """`x`, marked as one variable that all ranks hold, as shared weights are. Its cotangent is summed over ranks."""
    if not contexts.marks_count():
        return x
    return flax_state.marked_by(lambda tree: _collective(Kind.REPLICATE, tree, comm, replicated=True), x)


@keeps_type
def bcast(x: Any, root: Index, *, comm: Comm = None) -> Any:
    """The root's `x`, on every rank. Its transpose is `reduce`."""
    return _collective(Kind.BCAST, x, comm, root=root)


@keeps_type
def reduce(x: Any, op: MPI.Op, root: Index, *, comm: Comm = None) -> Any:
    """The reduction of all ranks' `x` on the root, and zeros elsewhere. Its transpose is `bcast`."""
    return _collective(Kind.REDUCE, x, comm, root=root, **checked_reduction(op))


@keeps_type
def gather(x: Any, root: Index, *, comm: Comm = None) -> Any:
    """All ranks' `x` stacked to `[n, ...]` on the root, and zeros elsewhere. Its transpose is `scatter`."""
    return _collective(Kind.GATHER, x, comm, root=root)


@keeps_type
def scatter(x: Any, root: Index, *, comm: Comm = None) -> Any:
    """This rank's row of the root's `[n, ...]`. Every rank passes that shape. Its transpose is `gather`."""
    return _collective(Kind.SCATTER, x, comm, root=root)


@keeps_type
def allgather(x: Any, *, comm: Comm = None) -> Any:
    """All ranks' `x` stacked to `[n, ...]`, on every rank. Its transpose is `reduce_scatter`."""
    return _collective(Kind.ALLGATHER, x, comm)


@keeps_type
def reduce_scatter(x: Any, op: MPI.Op = MPI.SUM, *, comm: Comm = None) -> Any:
    """This rank's row of the reduction of all ranks' `[n, ...]`. Its transpose is `allgather`."""
    return _collective(Kind.REDUCE_SCATTER, x, comm, **checked_reduction(op))


@keeps_type
def alltoall(x: Any, *, comm: Comm = None) -> Any:
    """Row i of the result is the row that rank i holds for this rank in its `[n, ...]`. It is its own transpose."""
    return _collective(Kind.ALLTOALL, x, comm)


@keeps_type
def scan(x: Any, op: MPI.Op = MPI.SUM, *, comm: Comm = None) -> Any:
    """The reduction of `x` over the ranks up to this one. Its transpose scans from the last rank down."""
    return _collective(Kind.SCAN, x, comm, **checked_reduction(op))


@keeps_type
def exscan(x: Any, op: MPI.Op = MPI.SUM, *, comm: Comm = None) -> Any:
    """As `scan`, without this rank's own `x`. Rank 0 gets the identity of `op`."""
    return _collective(Kind.EXSCAN, x, comm, **checked_reduction(op))


def barrier(*, comm: Comm = None) -> None:
    """Holds this rank's later communication until all ranks have come here. Python waits only in `flush`."""
    _collective(Kind.BARRIER, None, comm)


@keeps_type
def allgatherv(x: Any, counts: Sequence[int], *, comm: Comm = None) -> Any:
    """All ranks' `x` joined along axis 0, on every rank. Rank i gives `counts[i]` rows."""
    return _collective(Kind.ALLGATHERV, x, comm, counts=counts)


@keeps_type
def gatherv(x: Any, counts: Sequence[int], root: Index, *, comm: Comm = None) -> Any:
    """As `allgatherv` on the root, and zeros elsewhere. Its transpose is `scatterv`."""
    return _collective(Kind.GATHERV, x, comm, counts=counts, root=root)


@keeps_type
def scatterv(x: Any, counts: Sequence[int], root: Index, *, comm: Comm = None) -> Any:
    """This rank's `counts[rank]` rows of the root's `[sum(counts), ...]`. Every rank passes that shape."""
    return _collective(Kind.SCATTERV, x, comm, counts=counts, root=root)


@keeps_type
def alltoallv(x: Any, sendcounts: Sequence[int], recvcounts: Sequence[int], *, comm: Comm = None) -> Any:
    """Sends rank i the next `sendcounts[i]` rows of `x`, and joins the `recvcounts[i]` rows that each rank sends."""
    known = resolve(comm)
    sent, received = checked_counts(sendcounts, "sendcounts", known), checked_counts(recvcounts, "recvcounts", known)
    if sent[known.rank] != received[known.rank]:
        raise ValueError(
            f"alltoallv sends {sent[known.rank]} rows to this rank itself, but expects {received[known.rank]} from it"
        )
    return run_op(Kind.ALLTOALLV, known, x, {}, counts=sent, recvcounts=received)
