"""Turns `comm=` into a `Communicator`: a real one, or that of a simulated rank in a job of any size.

The simulated rank is part of JAX's cache keys, so a trace that was made for it serves no other rank, real or not.
"""

from __future__ import annotations

import functools
from typing import Any

import jax
from mpi4py import MPI

from tokenize_pass.backend import communicators
from tokenize_pass.ir.call import Communicator

_role = jax.make_user_context(default_value=None)
_NEVER_REGISTERED = -1


def as_rank(rank: int, size: int) -> Any:
    """A context in which the default communicator and COMM_WORLD have this rank and size."""
    return _role((rank, size))


def resolve(comm: MPI.Intracomm | None) -> Communicator:
    """What tracing knows of `comm`, or of its stand-in."""
    real = communicators.resolve(comm)
    if _role.value is None:
        return real
    if comm is not None and comm != MPI.COMM_WORLD:
        require_stand_in(real)
    return _stand_in(real, *_role.value)


def members(comm: Communicator) -> frozenset[int]:
    """Its ranks, as those of COMM_WORLD."""
    return frozenset(range(comm.size) if comm.id == _NEVER_REGISTERED else communicators.world_ranks(comm))


def require_stand_in(comm: Communicator) -> None:
    if comm.id != _NEVER_REGISTERED:
        raise ValueError(
            f"check_ranks can stand in for the default communicator and MPI.COMM_WORLD, but an op uses the real "
            f"communicator {comm.name}. Call tp.check on real ranks instead."
        )


@functools.cache
def _stand_in(real: Communicator, rank: int, size: int) -> Communicator:
    return Communicator(_NEVER_REGISTERED, real.name, rank, size, real.max_tag, real.private)
