"""A communicator of the user's that is checked as the default one is."""

from __future__ import annotations

from mpi4py import MPI

from tokenize_pass.backend import communicators
from tokenize_pass.jax_internals import effect
from tokenize_pass.ops.blocking import Comm, barrier
from tokenize_pass.runtime.dispatch import finish_calls


def private(comm: Comm) -> MPI.Intracomm:
    """Makes a duplicate of `comm` whose ranks compare their ops, as those of the default communicator do.

    All ranks of `comm` call this, outside any trace. The duplicate keeps a grid's topology, and `Free` releases it.

    Args:
        comm: An mpi4py intracommunicator, or None for all ranks.

    Returns:
        The duplicate.

    Trap:
        Use it for the ops of this package only. A message of plain mpi4py would not match them.

    Example:
        ```python
        grid = tp.private(MPI.COMM_WORLD.Create_cart([size]))
        assert tp.allreduce(1, comm=grid) == size
        ```
    """
    if not effect.is_outermost():
        raise RuntimeError("tp.private communicates at once, so call it outside auto_order, jit and other traces")
    # Unlike a wait in MPI_Comm_dup, this one is watched, and names the user's line.
    barrier(comm=comm)
    finish_calls()
    return communicators.make_private(communicators.mpi_comm(communicators.resolve(None)) if comm is None else comm)
