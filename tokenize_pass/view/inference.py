"""Finds the layout of every array, by spreading those of `join` and `block` along the axes that are one dimension.

They spread backwards as well, which finds the arrays that a library makes for itself, such as a Krylov basis.
"""

from __future__ import annotations

import collections
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from tokenize_pass.ir.kinds import VIEW_ENDS, Kind
from tokenize_pass.jax_internals import source_lines
from tokenize_pass.jax_internals.constructs import is_callback, is_custom_pullback
from tokenize_pass.jax_internals.jaxprs import Equation, Jaxpr
from tokenize_pass.primitives.communication import call_of
from tokenize_pass.view import layouts
from tokenize_pass.view.axis_rules import (
    MATRIX_FUNCTIONS,
    RULES,
    Place,
    Relation,
    Reshaped,
    Same,
    Within,
    relations,
    shape_of,
    size_of,
)
from tokenize_pass.view.layouts import WHOLE, Axis, Layout, UnfitError
from tokenize_pass.view.wiring import Wire, equations, wiring_of

_Key = tuple[int, int]  # a place, by its value's id, since a literal cannot be hashed

_BY_HAND = "Take this rank's rows with the partition's `block`, work on them with ordinary ops, and `join` the result."
_MATRIX_FREE = (
    "Use a method that needs only products with the matrix, such as CG, GMRES or L-BFGS. Solvers of lineax, optimistix "
    "and diffrax take a dense one unless they are given another. For a Jacobian by a few shared values, use jax.jacfwd."
)
_UNFIT = (
    "An array that every rank holds whole is split too, once it meets a global array. To read one element, sum "
    f"`jnp.where(jnp.arange(len(x)) == i, x, 0)`. {_BY_HAND}"
)


def _key(place: Place) -> _Key:
    return id(place[0]), place[1]


def _places(relation: Relation) -> Sequence[Place]:
    if isinstance(relation, Within):
        return relation.part, relation.whole
    return [*relation.before, *relation.after] if isinstance(relation, Reshaped) else relation.places


def _along(wire: Wire) -> Iterator[Same]:
    ends = [[(atom, axis) for axis in reversed(range(len(shape_of(atom))))] for atom in wire]
    return (Same(places) for places in zip(*ends, strict=False))


def _relations(eqn: Equation) -> list[Relation]:
    if wiring := wiring_of(eqn):
        return [same for wire in wiring.wires for same in _along(wire)]
    if (call := call_of(eqn)) is None or call.kind not in VIEW_ENDS:
        return relations(eqn)
    data, result = eqn.invars[0], eqn.outvars[1]
    others = [Same([(data, axis), (result, axis)]) for axis in range(1, len(shape_of(data)))]
    return [Same([(result if call.kind is Kind.JOIN else data, 0)]), *others]


def _refusal(eqn: Equation, problem: str, remedy: str = _BY_HAND) -> Exception:
    call = call_of(eqn)
    site = source_lines.site_outside_libraries(eqn) if call is None else call.site
    shapes = " and ".join(dict.fromkeys(str(list(shape_of(atom))) for atom in eqn.invars if shape_of(atom)))
    return NotImplementedError(
        f"In a global view, `{eqn.primitive.name if call is None else call.name}` at {site} {problem}. "
        f"{f'It has operands of shape {shapes}. ' * bool(shapes)}{remedy}"
    )


def _needs_all(eqn: Equation) -> Exception:
    if is_custom_pullback(eqn):
        site = source_lines.site_outside_libraries(eqn)
        return TypeError(f"Forward mode cannot be applied to the custom_vjp at {site}.")
    if call_of(eqn) is not None:
        return _refusal(eqn, "gets or gives a global array, but it is an op on blocks")
    if is_callback(eqn) or eqn.effects:
        return _refusal(eqn, "gets or gives a global array, which no rank holds")
    if eqn.primitive.name not in RULES:
        return _refusal(eqn, "gets or gives a global array, and the package knows no way to run it on blocks")
    if eqn.primitive.name in MATRIX_FUNCTIONS:
        return _refusal(eqn, "works on a whole matrix, which no rank holds", _MATRIX_FREE)
    by_row = " To pick one element of each row, use jnp.take_along_axis." * (eqn.primitive.name == "gather")
    return _refusal(eqn, "works along a split axis, so some rank would need the whole array", _BY_HAND + by_row)


class Inference:
    def __init__(self) -> None:
        self._axes: dict[_Key, Axis] = {}
        self._relations: dict[_Key, list[tuple[Relation, Any]]] = collections.defaultdict(list)
        self._named: list[tuple[Equation, set[_Key]]] = []
        self._ends: list[tuple[Place, Axis, Equation]] = []
        self._pending: collections.deque[tuple[Relation, Any]] = collections.deque()
        # A reshape waits for all else, since the split of a later axis changes what it makes of an earlier one.
        self._reshapes: dict[int, tuple[Relation, Any]] = {}

    def axis(self, place: Place) -> Axis:
        return self._axes.get(_key(place), WHOLE)

    def layout(self, atom: Any) -> Layout:
        axes = tuple(self._axes.get((id(atom), axis), WHOLE) for axis in range(len(shape_of(atom))))
        return axes if any(axes) else ()

    def read(self, jaxpr: Jaxpr) -> None:
        for eqn in equations(jaxpr):
            found = _relations(eqn)
            self._named.append((eqn, {_key(place) for relation in found for place in _places(relation)}))
            for relation in found:
                self._add(relation, eqn)
            if (call := call_of(eqn)) is not None and call.kind in VIEW_ENDS and call.counts is not None:
                self._ends.append((_places(found[0])[0], layouts.split_axis(call.comm, call.counts), eqn))

    def connect(self, source: Any, target: Any) -> None:
        for same in _along(Wire(source, target)):
            self._add(same, None)

    def prescribe(self, atom: Any, layout: Layout) -> None:
        for number, axis in enumerate(layout):
            self._extend((atom, number), axis)

    def _add(self, relation: Relation, eqn: Any) -> None:
        for place in _places(relation):
            self._relations[_key(place)].append((relation, eqn))

    def _extend(self, place: Place, axis: Axis) -> None:
        key = _key(place)
        if axis <= (known := self._axes.get(key, WHOLE)):
            return
        self._axes[key] = layouts.united(known, axis)
        for entry in self._relations[key]:
            if isinstance(entry[0], Reshaped):
                self._reshapes[id(entry[0])] = entry
            else:
                self._pending.append(entry)

    def solve(self) -> None:
        """After all has been read, connected and prescribed."""
        eqn: Any = None
        try:
            for place, axis, eqn in self._ends:  # noqa: B007  (the handler names it)
                self._extend(place, axis)
            while self._pending or self._reshapes:
                relation, eqn = self._pending.popleft() if self._pending else self._reshapes.popitem()[1]
                self._apply(relation)
        except UnfitError:
            problem = "cuts across a split axis, or joins axes that are split in different ways"
            raise _refusal(eqn, problem, _UNFIT) from None

    def _apply(self, relation: Relation) -> None:
        if isinstance(relation, Within):
            part, whole, start = relation
            self._extend(whole, layouts.shifted(self.axis(part), start))
            self._extend(part, layouts.window(self.axis(whole), start, size_of(part)))
        elif isinstance(relation, Reshaped):
            for source, target in (relation, relation[::-1]):
                axes = layouts.unravelled(self._ravelled(source), list(map(size_of, target)))
                for place, axis in zip(target, axes, strict=True):
                    self._extend(place, axis)
            if self._ravelled(relation.before) != self._ravelled(relation.after):
                raise UnfitError
        else:
            axis = WHOLE.union(*map(self.axis, relation.places))
            for place in relation.places:
                self._extend(place, axis)

    def _ravelled(self, places: Sequence[Place]) -> Axis:
        return layouts.ravelled(list(map(self.axis, places)), list(map(size_of, places)))

    def refuse_what_needs_whole_arrays(self) -> None:
        for eqn, named in self._named:
            for atom in (*eqn.invars, *eqn.outvars):
                layout = self.layout(atom)
                if any(axis and (id(atom), number) not in named for number, axis in enumerate(layout)):
                    raise _needs_all(eqn)
                if _is_split_twice(layout):
                    problem = "has an array with two axes that are split over the same ranks, such as a dense matrix"
                    raise _refusal(eqn, problem, _MATRIX_FREE)


def _is_split_twice(layout: Layout) -> bool:
    within = (pair for axis in layout for piece in axis for pair in itertools.combinations(piece.comms, 2))
    by_axis = [layouts.comms_of([axis]) for axis in layout if axis]
    across = (pair for one, other in itertools.combinations(by_axis, 2) for pair in itertools.product(one, other))
    return any(itertools.starmap(layouts.overlap, itertools.chain(within, across)))
