"""Says in words why a simulation failed, naming the cause rather than where it first shows."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from tokenize_pass.analysis.report import Finding, Place, Severity
from tokenize_pass.analysis.schedule.steps import counted
from tokenize_pass.analysis.simulator.channels import Channels, Imbalance, total
from tokenize_pass.analysis.simulator.engine import Simulation
from tokenize_pass.analysis.simulator.mailboxes import Posting
from tokenize_pass.analysis.simulator.mismatches import SAME_TRANSFORMATIONS, Mismatch
from tokenize_pass.analysis.simulator.program import Part, Role
from tokenize_pass.analysis.simulator.wait_graph import WaitPath

_MOST_LINES = 12
_NOUNS = {Role.SEND: "send", Role.RECEIVE: "receive", Role.COLLECTIVE: "collective"}


def _finding(
    kind: str,
    headline: str,
    lines: Sequence[str],
    places: Iterable[Place],
    advice: str = "",
    severity: Severity = "error",
) -> Finding:
    if len(lines) > _MOST_LINES:
        lines = [*lines[: _MOST_LINES - 2], f"... {len(lines) - _MOST_LINES + 1:,} more ...", lines[-1]]
    return Finding(severity, kind, "\n  ".join([headline, *lines, *filter(None, [advice])]), tuple(places))


def _part_line(part: Part) -> str:
    loops = "".join(
        f", in {counted(loop.rounds or 0, 'round')} of the loop at {loop.site}" for loop in part.loops[::-1]
    )
    return f"rank {part.rank}: {part.step}{loops}"


def _request_text(request: Posting) -> str:
    rounds = [
        f", in round {(loop.rounds or 0) - left + 1:,} of {loop.rounds:,}"
        for loop, left in zip(request.part.loops, request.rounds_left, strict=True)
    ]
    return f"{request.part.step}{''.join(reversed(rounds))}"


def _wait_lines(path: WaitPath) -> list[str]:
    return [f"rank {wait.part.rank} waits for rank {other} in {_request_text(wait)}" for wait, other in path.waits]


def _cycle(path: WaitPath) -> str:
    ranks = [str(wait.part.rank) for wait, _ in path.waits]
    if len(ranks) > _MOST_LINES:
        ranks[3:-1] = ["..."]
    return " -> ".join([*ranks, ranks[0]])


def _places(path: WaitPath) -> list[Place]:
    return [wait.part.place for wait, _ in path.waits]


def buffering(path: WaitPath) -> Finding:
    headline = f"unless MPI buffers a send, as it does only for small messages, ranks wait in a cycle: {_cycle(path)}"
    advice = "Use sendrecv or isend, or let one rank receive first."
    return _finding("buffering", headline, _wait_lines(path), _places(path), advice, "warning")


def race(receive: Part, sends: Sequence[Part]) -> Finding:
    headline = f"timing decides which message rank {receive.rank} gets in {receive.step}"
    places = [part.place for part in (receive, *sends)]
    return _finding("race", headline, list(map(_part_line, sends)), places, severity="warning")


def without_partner(part: Part) -> Finding:
    headline = f"a {_NOUNS[part.role]} has no partner, and it depends on run-time values whether it runs"
    return _finding("no partner", headline, [f"rank {part.rank}: {part.step}"], [part.place], severity="warning")


def unanswered(places: Sequence[Place]) -> Finding:
    headline = "the ranks hold different communicators with the same members: a collective on them got no answer"
    advice = "That collective cannot be taken back, so make these communicators anew before you use them."
    return _finding("communicator", headline, [f"rank {rank}: {step}" for rank, step in places], places, advice)


class Diagnosis:
    def __init__(self, simulation: Simulation, channels: Channels) -> None:
        self._simulation, self._channels = simulation, channels

    def error(self) -> Finding | None:
        simulation = self._simulation
        if simulation.mismatch is not None:
            return self._of_mismatch(simulation.mismatch)
        path = None if simulation.gave_up else simulation.wait_path()
        left_over = sorted(simulation.unmatched(), key=lambda request: request.number)
        for request in [*(wait for wait, _ in (path.waits[::-1] if path else ())), *left_over]:
            imbalance = self._channels.imbalance(request.part)
            # A cycle is a fault of its own, unless one of its ops has no partner at all.
            if imbalance and not (path and path.is_cycle and imbalance.fewer and request.meeting):
                return self._of_imbalance(imbalance, request.part, path)
        if path is not None and path.is_cycle:
            return _finding("deadlock", f"ranks wait in a cycle: {_cycle(path)}", _wait_lines(path), _places(path))
        if path is not None:
            lines = [*_wait_lines(path), self._whereabouts(path.waits[-1][1])]
            return _finding("no partner", "a rank waits for one that has ended", lines, _places(path))
        for imbalance in self._channels.imbalances():
            return self._of_imbalance(imbalance, imbalance.more[-1], None)
        if left_over and all(rank.ended for rank in simulation.ranks.values()):
            part = left_over[0].part
            return _finding("no partner", "a message is never received", [_part_line(part)], [part.place])
        return None

    def _parts_of(self, rank: int) -> list[Part]:
        return self._simulation.ranks[rank].program.parts

    def _whereabouts(self, number: int) -> str:
        rank = self._simulation.ranks[number]
        if waits := rank.blocked_on():
            return f"rank {number} waits in {_request_text(waits[0])}"
        parts = rank.program.parts
        return f"rank {number} ends with {parts[-1].step}" if parts else f"rank {number} does not communicate"

    def _of_mismatch(self, mismatch: Mismatch) -> Finding:
        requests = sorted(mismatch.requests, key=lambda request: request.part.rank)
        lines = [f"rank {request.part.rank}: {_request_text(request)}" for request in requests]
        places = [request.part.place for request in requests]
        for request, other in (requests, requests[::-1]):
            own, theirs = (self._equal_collectives(one.part.rank, request.part) for one in (request, other))
            if 0 < total(theirs) < total(own) and any(part.loops for part in (*own, *theirs)):
                headline = (
                    f"rank {request.part.rank} runs {request.part.step.op} {counted(total(own), 'time')} and rank "
                    f"{other.part.rank} {counted(total(theirs), 'time')}, so {mismatch.problem}"
                )
                return _finding("loop count", headline, [*lines, *map(_part_line, theirs)], places)
        return _finding(mismatch.kind, mismatch.problem, lines, places, mismatch.advice)

    def _equal_collectives(self, rank: int, model: Part) -> list[Part]:
        def sort(part: Part) -> tuple[object, ...]:
            step = part.step
            return part.role, part.comm.number, step.op, step.direction, step.root, step.reduction, step.block

        return [part for part in self._parts_of(rank) if part.role is Role.COLLECTIVE and sort(part) == sort(model)]

    def _near_miss(self, part: Part) -> Part | None:
        """An op that also lacks a partner, and would be that of `part` but for its tag or communicator."""
        for imbalance in self._channels.imbalances():
            for other in imbalance.more:
                if part.role is Role.COLLECTIVE:
                    fits = other.step.op == part.step.op and other.rank != part.rank
                    fits = fits and other.comm.number != part.comm.number and other.rank in part.comm.members
                else:
                    ends = zip(part.ends, other.ends, strict=True)
                    fits = {part.role, other.role} == {Role.SEND, Role.RECEIVE}
                    fits = fits and all(one == two or None in (one, two) for one, two in ends)
                if fits and other.step.direction == part.step.direction:
                    return other
        return None

    def _of_imbalance(self, imbalance: Imbalance, stuck: Part, path: WaitPath | None) -> Finding:
        more, fewer, other_rank = imbalance
        part = stuck if stuck in more else more[-1]
        waits = _wait_lines(path) if path is not None and len(path.waits) > 1 else []
        if (other := self._near_miss(part)) is not None:
            kind = "tag" if other.comm.number == part.comm.number else "communicator"
            lines = [_part_line(one) for one in sorted((part, other), key=lambda one: one.rank)]
            return _finding(kind, f"the {kind}s differ", lines, (part.place, other.place))

        shown = [*more, *fewer] if any(one.loops for one in (*more, *fewer)) else [part, *fewer[-1:]]
        lines = list(map(_part_line, shown))
        if other_rank is not None and not fewer:
            lines.append(self._whereabouts(other_rank))
        places = [one.place for one in shown]
        partner = "another rank" if other_rank is None else f"rank {other_rank}"
        counts = ""
        if fewer:
            sides = [counted(total(side), _NOUNS[side[0].role]) for side in (more, fewer)]
            counts = f"{sides[0]} on rank {part.rank} against {sides[1]} on {partner}"
        transformed = part.step.direction != "forward"
        if transformed and other_rank is not None and self._lacks_pass(other_rank, part):
            headline = f"rank {part.rank} has a {part.step.direction} pass and {partner} has none"
            return _finding("transformation", headline, lines + waits, places, SAME_TRANSFORMATIONS)
        if fewer and any(one.loops for one in shown):
            return _finding("loop count", f"the numbers of rounds differ: {counts}", lines + waits, places)
        headline = f"a {_NOUNS[part.role]} has no partner on {partner}{counts and ': '}{counts}"
        return _finding("no partner", headline, lines + waits, places, SAME_TRANSFORMATIONS * transformed)

    def _lacks_pass(self, rank: int, model: Part) -> bool:
        return all(part.step.direction != model.step.direction for part in self._parts_of(rank))
