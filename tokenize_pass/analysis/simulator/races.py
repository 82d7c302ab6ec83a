"""Finds receives from any source that could take more than one rank's message.

A message that is sent after the match in the simulation still races, unless its sender has heard of that match
through a chain of messages. Each match has a bit, and requests carry the bits that they have heard of.
"""

from __future__ import annotations

import collections
import functools
import itertools
import operator
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from tokenize_pass.analysis.simulator.mailboxes import Posting, accepts
from tokenize_pass.analysis.simulator.program import Part
from tokenize_pass.ir.call import TRACED
from tokenize_pass.ir.kinds import Flow


class _Match(NamedTuple):
    bit: int
    taken: Part
    offered: set[int]


class Races:
    def __init__(self) -> None:
        self.found: dict[Part, tuple[Part, Part]] = {}  # a receive, and two sends that it could take
        self.all_were_offered = True  # so that trying each choice tries each outcome
        self.matches = 0
        self._latest: dict[Hashable, dict[Part, _Match]] = collections.defaultdict(dict)

    def note_match(self, receive: Posting, taken: Posting, offers: Sequence[Posting]) -> None:
        match = _Match(1 << self.matches, taken.part, {send.part.rank for send in offers})
        self.matches += 1
        receive.past |= match.bit
        self._latest[receive.part.mailbox][receive.part] = match
        if len(offers) > 1:
            self.found.setdefault(receive.part, (offers[0].part, offers[1].part))

    def note_send(self, send: Posting) -> None:
        for receive, match in self._latest.get(send.part.mailbox, {}).items():
            if send.part.rank not in match.offered and accepts(receive, send.part) and not send.past & match.bit:
                self.found.setdefault(receive, (match.taken, send.part))
                self.all_were_offered = False


def inherit_past(requests: Sequence[Posting]) -> None:
    """A rank may leave a collective once it has heard from those whose data it needs, and no others."""
    call = requests[0].part.step.call
    pasts = [request.past for request in requests]
    everyone = functools.reduce(operator.or_, pasts)
    if not everyone or call.root is TRACED:
        return
    if call.kind.spec.flow is Flow.FROM_ROOT:
        pasts = [pasts[call.root]] * len(pasts)  # type: ignore[index]
    elif call.kind.spec.flow is Flow.TO_ROOT:
        pasts[call.root] = everyone  # type: ignore[index]
    elif call.kind.spec.flow is Flow.PREFIX:
        order = -1 if call.reverse else 1
        pasts = list(itertools.accumulate(pasts[::order], operator.or_))[::order]
    else:
        pasts = [everyone] * len(pasts)
    for request, past in zip(requests, pasts, strict=True):
        request.past |= past
