"""Counts what is sent and received on each channel: a set of ops that can match only each other.

A channel is one tag from one rank to another, or the collectives of one communicator. Wildcards and traced
addresses merge channels. Unequal counts are an error whatever the order, and however long the loops.
"""

from __future__ import annotations

import collections
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from tokenize_pass.analysis.simulator.program import TRANSFERS, Part, Role


class Imbalance(NamedTuple):
    """One side posts more than the other."""

    more: list[Part]
    fewer: list[Part]
    other_rank: int | None  # that of `fewer`, unless any could be


def total(parts: Sequence[Part]) -> int:
    return sum(part.times or 0 for part in parts)


class Channels:
    def __init__(self, parts: Sequence[Part]) -> None:
        transfers = [part for part in parts if part.role is not Role.COLLECTIVE]
        self._any_dest = {part.mailbox[:2] for part in transfers if part.ends[1] is None}
        self._any_source = {part.mailbox for part in transfers if part.from_any}
        self._any_tag = {part.mailbox for part in transfers if part.tag is None}
        self._parts: dict[Hashable, list[Part]] = collections.defaultdict(list)
        for part in parts:
            self._parts[self._key(part)].append(part)

    def _key(self, part: Part) -> Hashable:
        comm = part.comm.number
        if part.role is Role.COLLECTIVE:
            return comm
        if (comm, part.step.derivative) in self._any_dest:
            return comm, part.step.derivative
        source = None if part.mailbox in self._any_source else part.ends[0]
        return part.mailbox, source, None if part.mailbox in self._any_tag else part.tag

    def undecided(self) -> set[Part]:
        """The parts on channels whose traffic only the run can tell, or that are open to any source."""
        unsure = (parts for parts in self._parts.values() if any(one.times is None or one.from_any for one in parts))
        return {part for parts in unsure for part in parts}

    def without_partner(self) -> list[Part]:
        """One part of each channel on which only the run can tell what is posted, though nothing could match it."""
        unsure = (parts for parts in self._parts.values() if all(part.times is None for part in parts))
        return [parts[0] for parts in unsure if not all(_sides(parts).values())]

    def imbalance(self, part: Part) -> Imbalance | None:
        """That of the channel of `part`."""
        return _imbalance(self._parts[self._key(part)])

    def imbalances(self) -> list[Imbalance]:
        return [found for parts in self._parts.values() if (found := _imbalance(parts))]


def _sides(parts: Sequence[Part]) -> dict[Hashable, list[Part]]:
    """The parts by rank for a collective, and otherwise by direction."""
    collective = parts[0].role is Role.COLLECTIVE
    sides: dict[Hashable, list[Part]] = {key: [] for key in (parts[0].comm.members if collective else TRANSFERS)}
    for part in parts:
        sides[part.rank if collective else part.role].append(part)
    return sides


def _imbalance(parts: Sequence[Part]) -> Imbalance | None:
    if any(part.times is None for part in parts):
        return None
    sides = _sides(parts)
    most, least = (pick(sides, key=lambda key: total(sides[key])) for pick in (max, min))
    if total(sides[most]) == total(sides[least]):
        return None
    if isinstance(least, int):
        return Imbalance(sides[most], sides[least], least)
    peers = {part.peer for part in sides[most]}
    return Imbalance(sides[most], sides[least], peers.pop() if len(peers) == 1 else None)
