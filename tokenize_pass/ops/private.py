"""A communicator of the user's that is checked as the default one is."""

from __future__ import annotations

from mpi4py import MPI

from tokenize_pass.backend import communicators
from tokenize_pass.jax_internals import effect
from tokenize_pass.ops.blocking import Comm, barrier
from tokenize_pass.runtime.dispatch import finish_calls


def private(comm: Comm) -> MPI.Intracomm:
    """A duplicate of `comm` whose ranks compare their ops, as those of the default communicator do.

    All ranks of `comm` call this, outside any trace. They must send and receive on the result through this package
    only. It keeps a grid's topology, and `Free` releases it.
    """
    if not effect.is_outermost():
        raise RuntimeError("tp.private communicates at once, so call it outside auto_order, jit and other traces")
    # Unlike a wait in MPI_Comm_dup, this one is watched, and names the user's line.
    barrier(comm=comm)
    finish_calls()
    return communicators.make_private(communicators.mpi_comm(communicators.resolve(None)) if comm is None else comm)
