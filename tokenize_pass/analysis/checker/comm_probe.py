"""Identifies communicators from `Split` or `Create_cart` by one small nonblocking collective on each.

A collective that some member never joins cannot be taken back. So only those communicators are asked that all members
must hold if the program is to work, and then no answer is itself the error.
"""

from __future__ import annotations

import collections
import functools
import itertools
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from mpi4py import MPI

from tokenize_pass.analysis.comm_identity import Traits
from tokenize_pass.analysis.lockstep import Lockstep
from tokenize_pass.analysis.schedule.steps import Loop, Node, Schedule, Step
from tokenize_pass.backend import communicators
from tokenize_pass.ir.call import Communicator

# The ranks wait for both. A stalled rank holds up the rounds, so it cannot pass for a missing one.
_SECONDS = 2.0
_ROUNDS = 100

Uses = Mapping[int, Sequence["_Use"]]  # by rank in COMM_WORLD


class _Use(NamedTuple):
    """What one rank is sure to do on one communicator."""

    traits: Traits
    has_collective: bool
    dests: set[int]


def identified(
    lockstep: Lockstep, schedule: Schedule, traits: Mapping[Communicator, Traits]
) -> tuple[dict[Communicator, Traits], list[Step]]:
    """`traits` with the lineages that asking has shown, and a step on each communicator that did not answer."""
    steps: dict[Communicator, list[Step]] = collections.defaultdict(list)
    for step in _unconditional(schedule):
        steps[step.call.comm].append(step)
    uses = {comm: _use(own, steps[comm]) for comm, own in traits.items() if own.lineage is None}
    askable = lockstep.decide(lambda: (MPI.COMM_WORLD.rank, list(uses.values())), _askable)
    asked = [comm for comm in uses if traits[comm].likeness in askable]
    silent = _unanswered(lockstep, asked) if askable else []
    found = dict(traits)
    for comm in asked:
        lineage = ("silent", comm.rank, comm.id) if comm in silent else ("asked", int(_ask(comm)[1][0]))
        found[comm] = traits[comm]._replace(lineage=lineage)
    return found, [next(step for step in schedule.steps() if step.call.comm is comm) for comm in silent]


def _unconditional(nodes: Iterable[Node]) -> Iterator[Step]:
    for node in nodes:
        if isinstance(node, Step):
            yield node
        elif isinstance(node, Loop) and node.rounds is not None:
            yield from _unconditional(node.body)


def _use(traits: Traits, steps: Sequence[Step]) -> _Use:
    dests = {traits.members[step.dest] for step in steps if step.dest in range(len(traits.members))}
    return _Use(traits, any(not step.call.is_point_to_point for step in steps), dests)


def _askable(all_uses: list[tuple[int, list[_Use]]]) -> set[Any]:
    alike: dict[Any, dict[int, list[_Use]]] = collections.defaultdict(lambda: collections.defaultdict(list))
    for rank, uses in all_uses:
        for use in uses:
            alike[use.traits.likeness][rank].append(use)
    return {likeness for likeness, uses in alike.items() if _all_must_hold(uses)}


def _all_must_hold(uses: Uses) -> bool:
    every = [use for own in uses.values() for use in own]
    members = every[0].traits.members
    if len(uses) < len(members) or len(set(map(len, uses.values()))) > 1:
        return False
    if len(every) > len(members):
        return all(use.has_collective for use in every)
    return any(use.has_collective for use in every) or _is_connected(uses)


def _is_connected(uses: Uses) -> bool:
    neighbours = collections.defaultdict(set)
    for rank, (use,) in uses.items():
        for dest in use.dests:
            neighbours[rank].add(dest)
            neighbours[dest].add(rank)
    pending, unreached = [min(uses)], set(uses) - {min(uses)}
    while pending:
        reached = neighbours[pending.pop()] & unreached
        unreached -= reached
        pending += reached
    return not unreached


@functools.cache
def _ask(comm: Communicator) -> tuple[MPI.Request, np.ndarray[Any, Any]]:
    """For the id that the first member knows it by. Only once, so that a member may join in a later check."""
    answer = np.array([0 if comm.rank else comm.id], np.int64)
    return communicators.mpi_comm(comm).Iallreduce(MPI.IN_PLACE, answer), answer


def _unanswered(lockstep: Lockstep, comms: Sequence[Communicator]) -> list[Communicator]:
    lockstep.each(lambda: list(map(_ask, comms)))
    deadline = time.monotonic() + _SECONDS
    for rounds in itertools.count():
        comms = [comm for comm in comms if not _ask(comm)[0].Test()]
        if lockstep.comm.allreduce(not comms or (rounds > _ROUNDS and time.monotonic() > deadline), MPI.LAND):
            break
    return list(comms)
