"""How the axes of a global array are shared out among the ranks.

An axis is usually split as a whole. After `ravel` or `concatenate` it has split pieces, with stretches between them
that every rank holds. A rank's block keeps the order of the global array, and leaves out the other ranks' elements.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from tokenize_pass.backend.resolve import members
from tokenize_pass.ir.call import Communicator


class UnfitError(Exception):
    """An operation would take a split piece apart."""


@dataclasses.dataclass(frozen=True)
class Split:
    comm: Communicator
    counts: tuple[int, ...]

    def __hash__(self) -> int:
        return hash(self.comm)  # the counts are as many as the ranks


class Factor(NamedTuple):
    """One of the axes that have been ravelled into a piece."""

    size: int
    split: Split | None

    @property
    def own_size(self) -> int:
        return self.size if self.split is None else self.split.counts[self.split.comm.rank]

    @property
    def own_start(self) -> int:
        return 0 if self.split is None else sum(self.split.counts[: self.split.comm.rank])


class Piece(NamedTuple):
    """A stretch of an axis. Its first factor is split."""

    start: int
    factors: tuple[Factor, ...]

    @property
    def length(self) -> int:
        return math.prod(factor.size for factor in self.factors)

    @property
    def stop(self) -> int:
        return self.start + self.length

    @property
    def own_length(self) -> int:
        return math.prod(factor.own_size for factor in self.factors)

    @property
    def comms(self) -> list[Communicator]:
        return [factor.split.comm for factor in self.factors if factor.split]


class Run(NamedTuple):
    """A stretch of a block's axis, whose elements are split over the same communicators."""

    start: int
    stop: int
    comms: frozenset[Communicator]


Axis = frozenset[Piece]
Layout = tuple[Axis, ...]  # for each axis of an array; or () if none is split
WHOLE: Axis = frozenset()


def split_axis(comm: Communicator, counts: tuple[int, ...]) -> Axis:
    return frozenset({Piece(0, (Factor(sum(counts), Split(comm, counts)),))})


def in_order(axis: Axis) -> list[Piece]:
    return sorted(axis, key=lambda piece: (piece.start, piece.length))


def comms_of(axes: Iterable[Axis]) -> set[Communicator]:
    return {comm for axis in axes for piece in axis for comm in piece.comms}


def by_age(comms: Iterable[Communicator]) -> list[Communicator]:
    """An order on which the ranks agree."""
    return sorted(comms, key=lambda comm: (comm.id, comm.name))


@functools.lru_cache(maxsize=256)
def overlap(one: Communicator, other: Communicator) -> bool:
    """False for a row and a column of a grid of ranks, which share only this rank."""
    return one is other or len(members(one) & members(other)) > 1


@functools.lru_cache(maxsize=256)
def covers(outer: Communicator, inner: Communicator) -> bool:
    return members(inner) <= members(outer)


def own_offset(axis: Axis, position: int) -> int:
    """Where a position between the pieces lies in this rank's block."""
    return position - sum(piece.length - piece.own_length for piece in axis if piece.stop <= position)


def own_shape(shape: Sequence[int], layout: Layout) -> tuple[int, ...]:
    return tuple(map(own_offset, layout, shape)) if layout else tuple(shape)


def own_type(aval: Any, layout: Layout) -> Any:
    return aval.update(shape=own_shape(aval.shape, layout)) if layout else aval


def _stretches(axis: Axis, size: int) -> Iterator[Piece]:
    """The pieces, and what lies between them."""
    done = 0
    for piece in [*in_order(axis), None]:
        start = size if piece is None else piece.start
        if start > done:
            yield Piece(done, (Factor(start - done, None),))
        if piece is not None:
            yield piece
            done = piece.stop


def runs(axis: Axis, size: int) -> list[Run]:
    found: list[Run] = []
    for comms, pieces in itertools.groupby(_stretches(axis, size), lambda piece: frozenset(piece.comms)):
        start = found[-1].stop if found else 0
        found.append(Run(start, start + sum(piece.own_length for piece in pieces), comms))
    return found


def positions(axis: Axis, size: int) -> Any:
    """The place in the global axis of each element of this rank's block."""
    parts = []
    for piece in _stretches(axis, size):
        places: Any = jnp.zeros((), int)
        for factor in piece.factors:
            places = places[..., None] * factor.size + factor.own_start + jnp.arange(factor.own_size)
        parts.append(piece.start + places.ravel())
    return jnp.concatenate(parts)


def own_block(whole: Any, layout: Layout) -> Any:
    for number, axis in enumerate(layout):
        if axis:
            whole = jnp.take(whole, positions(axis, jax.typeof(whole).shape[number]), number)
    return whole


def shifted(axis: Axis, by: int) -> Axis:
    return frozenset(piece._replace(start=piece.start + by) for piece in axis) if by else axis


def window(axis: Axis, start: int, size: int) -> Axis:
    stop = start + size
    inside = frozenset(piece for piece in axis if start <= piece.start and piece.stop <= stop)
    if size and any(piece.start < stop and start < piece.stop for piece in axis - inside):
        raise UnfitError
    return shifted(inside, -start)


def united(one: Axis, other: Axis) -> Axis:
    both = one | other
    if any(first.stop > second.start for first, second in itertools.pairwise(in_order(both))):
        raise UnfitError
    return both


def _tidied(factors: Iterable[Factor]) -> tuple[Factor, ...]:
    """Neighbours that are not split become one, so that equal layouts compare equal."""
    kept: list[Factor] = []
    for factor in factors:
        if factor.split is None and kept and kept[-1].split is None:
            kept[-1] = Factor(kept[-1].size * factor.size, None)
        elif factor != (1, None):
            kept.append(factor)
    return tuple(kept)


def ravelled(axes: Sequence[Axis], sizes: Sequence[int]) -> Axis:
    first = next((number for number, axis in enumerate(axes) if axis), None)
    if first is None:
        return WHOLE
    inner: list[Factor] = []
    for axis, size in zip(axes[first + 1 :], sizes[first + 1 :], strict=True):
        only, *others = _stretches(axis, size)
        if others:
            raise UnfitError
        inner += only.factors
    stride = math.prod(sizes[first + 1 :])
    return frozenset(
        Piece((outer * sizes[first] + piece.start) * stride, _tidied([*piece.factors, *inner]))
        for outer in range(math.prod(sizes[:first]))
        for piece in axes[first]
    )


def _taken(factors: list[Factor], length: int) -> tuple[Factor, ...]:
    """Removes the first factors, whose sizes multiply to `length`."""
    taken = []
    while length > 1:
        factor = factors.pop(0)
        if factor.size > length and factor.split is None and factor.size % length == 0:
            factors.insert(0, Factor(factor.size // length, None))
            factor = Factor(length, None)
        if length % factor.size:
            raise UnfitError
        taken.append(factor)
        length //= factor.size
    return tuple(taken)


def unravelled(flat: Axis, sizes: Sequence[int]) -> list[Axis]:
    """The only axes that could ravel to `flat`. The caller checks that they do."""
    axes: list[set[Piece]] = [set() for _ in sizes]
    for piece in flat:
        first = max(number for number in range(len(sizes)) if math.prod(sizes[number:]) >= piece.length)
        stride, factors = math.prod(sizes[first + 1 :]), list(piece.factors)
        if piece.length % stride or piece.start % stride:
            raise UnfitError
        for number in range(first, len(sizes)):
            start = piece.start // stride % sizes[first] if number == first else 0
            part = Piece(start, _taken(factors, piece.length // stride if number == first else sizes[number]))
            if part.comms and (part.factors[0].split is None or part.stop > sizes[number]):
                raise UnfitError
            axes[number] |= {part} if part.comms else set()
    return [frozenset(axis) for axis in axes]
