"""Follows who waits for whom, until the waits form a cycle or lead to a rank that has ended."""

from __future__ import annotations

from collections.abc import Container, Iterator, Mapping, Sequence
from typing import NamedTuple

from tokenize_pass.analysis.simulator.mailboxes import Meeting, Posting
from tokenize_pass.analysis.simulator.program import Role


class WaitPath(NamedTuple):
    waits: list[tuple[Posting, int]]  # a request, and a rank that it waits for
    is_cycle: bool


def find_wait_path(blocked: Mapping[int, Sequence[Posting]], ended: Container[int]) -> WaitPath | None:
    """None if all waits lead to ranks that may yet go on."""
    explored: set[int | Meeting] = set()

    def is_sending(rank: int) -> bool:
        return any(request.part.role is Role.SEND for request in blocked.get(rank, ()))

    def waits_of(rank: int) -> Iterator[tuple[Posting, int]]:
        for request in blocked[rank]:
            members, meeting = request.part.comm.members, request.meeting
            if meeting is not None:
                if meeting not in explored:
                    yield from ((request, member) for member in members if member not in meeting.arrived)
                    explored.add(meeting)
            elif request.part.peer is not None:
                yield request, request.part.peer
            else:
                # A wildcard is stuck only when all ranks are, so the likeliest sender can stand for the rest.
                yield request, max(members, key=lambda one: (one != rank, one not in ended, is_sending(one)))

    for start in blocked:
        if start in explored:
            continue
        path: list[tuple[Posting, int]] = []
        pending, depth = [(start, waits_of(start))], {start: 0}
        while pending:
            rank, waits = pending[-1]
            wait = next(waits, None)
            del path[len(pending) - 1 :]
            if wait is None:
                explored.add(rank)
                del depth[rank]
                pending.pop()
                continue
            path.append(wait)
            awaited = wait[1]
            if awaited in depth:
                return WaitPath(path[depth[awaited] :], is_cycle=True)
            if awaited in ended:
                return WaitPath(path, is_cycle=False)
            if awaited not in explored:
                depth[awaited] = len(pending)
                pending.append((awaited, waits_of(awaited)))
    return None
