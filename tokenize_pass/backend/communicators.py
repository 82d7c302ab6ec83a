"""Gives each mpi4py communicator an id that compiled programs can hold.

MPI reuses the handle of a freed communicator, so the id hangs on the communicator as an MPI attribute, which MPI
deletes with it.
"""

from __future__ import annotations

import functools
import itertools
import threading
from collections.abc import Callable

from mpi4py import MPI

from tokenize_pass import settings
from tokenize_pass.backend import _native, library
from tokenize_pass.ir.call import Communicator

# Called before a communicator is freed and before MPI is finalised, to finish the calls that are under way.
before_release: list[Callable[[], None]] = []

_default: Communicator | None = None
_live: dict[Communicator, MPI.Intracomm] = {}
_numbers = itertools.count(1)
_registering = threading.Lock()


def resolve(comm: MPI.Intracomm | None) -> Communicator:
    """What tracing knows of `comm`. None is the default communicator."""
    if comm is None and _default in _live:
        return _default
    if comm is not None and not isinstance(comm, MPI.Intracomm):
        if isinstance(comm, MPI.Comm) and comm == MPI.COMM_NULL:
            raise ValueError("comm is MPI.COMM_NULL, which has no ranks")
        raise TypeError(f"comm must be an mpi4py intracommunicator or None, not {type(comm).__name__}")
    if MPI.Is_finalized():
        raise RuntimeError("MPI has been finalized, so nothing more can be sent or received")
    if comm is None:
        raise RuntimeError(
            "there is no default communicator, because MPI was not initialised when tokenize_pass was imported; "
            "call MPI.Init_thread() before the import, or pass comm="
        )
    if not MPI.Is_initialized():
        raise RuntimeError("MPI is not initialised; call MPI.Init_thread() first")
    if not comm:
        raise ValueError("comm is MPI.COMM_NULL: it has been freed, or this rank is not part of it")
    known = comm.Get_attr(_keyval())
    return known if isinstance(known, Communicator) else _register(comm)


def mpi_comm(comm: Communicator) -> MPI.Intracomm:
    """The mpi4py communicator behind `comm`."""
    if not _live.get(comm):
        raise ValueError(f"communicator {comm.name} has been freed")
    return _live[comm]


def world_ranks(comm: Communicator) -> tuple[int, ...]:
    """The rank in COMM_WORLD of each rank of `comm`."""
    group, world = mpi_comm(comm).Get_group(), MPI.COMM_WORLD.Get_group()
    try:
        return tuple(group.Translate_ranks(None, world))
    finally:
        group.Free()
        world.Free()


def wait_for_pending() -> None:
    """Finishes the calls that JAX has dispatched."""
    for hook in before_release:
        hook()


def _register(comm: MPI.Intracomm, *, private: bool = False) -> Communicator:
    with _registering:
        known = comm.Get_attr(_keyval())
        if isinstance(known, Communicator):
            return known
        name = comm.Get_name() or f"comm{next(_numbers)}"
        rank, size = comm.Get_rank(), comm.Get_size()
        identity = _native.add_communicator(comm.handle, name, rank, size, private)
        result = Communicator(identity, name, rank, size, _native.max_tag())
        _live[result] = comm
        comm.Set_attr(_keyval(), result)
        return result


@functools.cache
def _keyval() -> int:
    library.attach()
    # The first thing that MPI_Finalize does is to delete the attributes of COMM_SELF.
    MPI.COMM_SELF.Set_attr(MPI.Comm.Create_keyval(delete_fn=_on_finalize), True)
    return MPI.Comm.Create_keyval(delete_fn=_on_free)


def _on_free(_comm: MPI.Comm, _key: int, freed: Communicator) -> None:
    try:
        if freed in _live and not _native.inside_handler():
            wait_for_pending()
    finally:
        _native.mark_freed(freed.id)
        _live.pop(freed, None)


def _on_finalize(_comm: MPI.Comm, _key: int, _value: object) -> None:
    try:
        wait_for_pending()
    finally:
        _native.mark_finalized()
        _live.clear()


def make_default() -> None:
    """Collective over COMM_WORLD. Doing it at first use would make two ranks wait for all the others."""
    global _default  # noqa: PLW0603
    if not MPI.Is_initialized() or MPI.Is_finalized():
        return
    comm = MPI.COMM_WORLD.Dup()
    comm.Set_name("default")
    comm.Set_errhandler(MPI.ERRORS_RETURN)
    # Comparing changes what travels, so one rank that asks for it decides for all.
    _native.set_comparing(comm.allreduce(bool(settings.switch("TOKENIZE_PASS_DEBUG")), MPI.LOR))
    _default = _register(comm, private=True)
