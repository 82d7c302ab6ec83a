"""Lets the ranks of a check reach one result. If one of them raises, all do, so that none is left waiting."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from mpi4py import MPI

from tokenize_pass.backend import communicators
from tokenize_pass.jax_internals import effect
from tokenize_pass.ops.blocking import barrier
from tokenize_pass.runtime.dispatch import finish_calls

T = TypeVar("T")
R = TypeVar("R")


class Lockstep:
    def __init__(self, comm: MPI.Intracomm | None) -> None:
        if not effect.is_outermost():
            raise RuntimeError("a check communicates, so it cannot run while JAX traces. Call it outside the function.")
        self.comm = communicators.mpi_comm(communicators.resolve(comm))
        self._given, self._have_met = comm, False

    def each(self, compute: Callable[[], T]) -> T:
        """`compute()`, once it has succeeded on all ranks."""
        failure: Exception | None = None
        try:
            result = compute()
            finish_calls()  # so that the collective below follows those of compiled calls on every rank
        except Exception as error:
            failure = error
        if not self._have_met:
            # Unlike a wait in mpi4py, this one is watched, and names the user's line if a rank does not take part.
            barrier(comm=self._given)
            finish_calls()
            self._have_met = True
        own = [] if failure is None else [f"rank {MPI.COMM_WORLD.rank} raised {type(failure).__name__}: {failure}"]
        failures = self.comm.allreduce(own)
        if failure is not None:
            raise failure
        if failures:
            raise RuntimeError(f"the check cannot go on, because {failures[0]}")
        return result

    def decide(self, contribute: Callable[[], T], conclude: Callable[[list[T]], R]) -> R:
        """`conclude` runs on one rank, with every rank's contribution."""
        contributions: Any = self.comm.gather(self.each(contribute))
        return self.comm.bcast(self.each(lambda: conclude(contributions) if self.comm.rank == 0 else None))
