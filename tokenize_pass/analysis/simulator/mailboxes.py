"""MPI's rules for matching messages: in order between two ranks, and to the receive that was posted first."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Hashable, Iterator

from tokenize_pass.analysis.simulator.program import Part, Role


@dataclasses.dataclass(eq=False)
class Posting:
    """One posting of a part."""

    part: Part
    number: int  # later requests have higher ones
    rounds_left: tuple[int, ...]  # in each loop around it, with this one
    past: int  # a bit for each wildcard match that is sure to have come before
    done: bool = False  # its rank may go on; for a send that MPI buffers, before it is matched
    partner: Posting | None = None
    meeting: Meeting | None = None


@dataclasses.dataclass(eq=False)
class Meeting:
    """One collective, with the ranks that have come to it."""

    arrived: dict[int, Posting] = dataclasses.field(default_factory=dict)


def accepts(receive: Part, send: Part) -> bool:
    return receive.peer in (None, send.rank) and receive.tag in (None, send.tag)


class Mailbox:
    """The unmatched sends and receives for one rank on one communicator, by source."""

    def __init__(self) -> None:
        self.sends: dict[int | None, list[Posting]] = collections.defaultdict(list)
        self.receives: dict[int | None, list[Posting]] = collections.defaultdict(list)

    def _queues(self, request: Posting) -> dict[int | None, list[Posting]]:
        return self.sends if request.part.role is Role.SEND else self.receives

    def add(self, request: Posting) -> int:
        """Returns the length of its queue."""
        queue = self._queues(request)[request.part.ends[0]]
        queue.append(request)
        return len(queue)

    def remove(self, request: Posting) -> None:
        queues, source = self._queues(request), request.part.ends[0]
        queues[source].remove(request)
        if not queues[source]:
            del queues[source]

    def offer(self, receive: Posting, source: int | None) -> Posting | None:
        """The message from `source` that `receive` can take now."""
        send = next((send for send in self.sends.get(source, ()) if accepts(receive.part, send.part)), None)
        if send is not None:
            for queue in (self.receives.get(source, ()), self.receives.get(None, ())):
                earlier = next((other for other in queue if accepts(other.part, send.part)), receive)
                if earlier.number < receive.number:
                    return None
        return send

    def next_pair(self, source: int | None) -> tuple[Posting, Posting] | None:
        """A send and a receive from `source` that must match."""
        if source in self.sends:
            for receive in self.receives.get(source, ()):
                if (send := self.offer(receive, source)) is not None:
                    return send, receive
        return None

    def next_choice(self) -> tuple[list[Posting], Posting] | None:
        """The messages that a receive from any source could take, and that receive."""
        for receive in self.receives.get(None, ()):
            if offers := [send for source in self.sends if (send := self.offer(receive, source)) is not None]:
                return offers, receive
        return None

    def __iter__(self) -> Iterator[Posting]:
        for queues in (self.sends, self.receives):
            for queue in queues.values():
                yield from queue

    def state(self) -> Hashable:
        return tuple((request.part, request.done) for request in self)
