"""Makes sure that what meets a global array is the same on all of that array's ranks.

What comes from `block` or from a message is a rank's own until it passes `join` or a collective, and is refused.
Nothing is known of arguments and constants, so those that must be the same are listed, for the ranks to compare.
"""

from __future__ import annotations

import collections
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import Literal

from tokenize_pass.ir.call import Call, Communicator
from tokenize_pass.ir.kinds import VIEW_ENDS, Kind
from tokenize_pass.jax_internals import jaxprs
from tokenize_pass.jax_internals.constructs import is_callback
from tokenize_pass.jax_internals.jaxprs import Equation, Jaxpr
from tokenize_pass.jax_internals.source_lines import site_outside_libraries
from tokenize_pass.primitives.chain import has_tangent
from tokenize_pass.primitives.communication import call_of
from tokenize_pass.primitives.side_effect import side_effect_p
from tokenize_pass.view import layouts
from tokenize_pass.view.axis_rules import only_raises
from tokenize_pass.view.inference import Inference
from tokenize_pass.view.wiring import equations, wiring_of

Origins = Mapping[Communicator, str]  # over which ranks a value differs, and why


class Assumed(NamedTuple):
    """What must be the same on the ranks of one communicator."""

    inputs: list[Any]  # variables of the program: its arguments and constants
    literals: list[Any]  # and the counts of the partitions
    uses: list[str]  # the lines where the inputs are needed so


def _reach(edges: Mapping[int, Sequence[Any]], seeds: Iterable[tuple[Any, Any]]) -> dict[int, tuple[Any, Any]]:
    """The values that can be reached, by their ids, each with the note of its seed."""
    found: dict[int, tuple[Any, Any]] = {}
    for seed, note in seeds:
        pending = [seed]
        while pending:
            if id(atom := pending.pop()) not in found:
                found[id(atom)] = atom, note
                pending += edges.get(id(atom), ())
    return found


def _gives_differentiated_copy(call: Call) -> bool:
    is_copy = call.kind is Kind.REPLICATE or (call.kind.spec.same_on_all_ranks and not call.replicated)
    return is_copy and call.differentiated and not call.derivative


class Ownership:
    """With regard to one communicator. An array that is split over it is global, and takes no part in the flow."""

    def __init__(self, jaxpr: Jaxpr, inference: Inference, comm: Communicator, inputs: Sequence[Origins]) -> None:
        self._jaxpr, self._inference, self._comm = jaxprs.unclosed(jaxpr), inference, comm
        self._forwards: dict[int, list[Any]] = collections.defaultdict(list)
        self._backwards: dict[int, list[Any]] = collections.defaultdict(list)
        self._needed: list[tuple[Any, Equation]] = []
        self._reduced: list[tuple[Any, Equation]] = []
        self._copies: list[tuple[Any, Call]] = []  # the same on all ranks, and their cotangents are added over them
        self._counts: set[Any] = set()
        self._sources = [
            (var, origin)
            for var, origins in zip(self._jaxpr.invars, inputs, strict=True)
            for other, origin in origins.items()
            if layouts.overlap(comm, other)
        ]
        self._arguments = set(map(id, self._jaxpr.invars))
        self._read(self._jaxpr)
        self._own = _reach(self._forwards, self._sources)

    def origin(self, atom: Any) -> str | None:
        return self._own[id(atom)][1] if id(atom) in self._own else None

    def _is_global(self, atom: Any) -> bool:
        return self._comm in layouts.comms_of(self._inference.layout(atom))

    def _flow(self, sources: Iterable[Any], targets: Iterable[Any]) -> None:
        sources, targets = ([atom for atom in atoms if not self._is_global(atom)] for atoms in (sources, targets))
        for source in sources:
            self._forwards[id(source)] += targets
        for target in targets:
            self._backwards[id(target)] += sources

    def _read(self, jaxpr: Jaxpr) -> bool:
        """Says whether it computes with a global array."""
        return any([self._equation(eqn) for eqn in jaxpr.eqns])  # noqa: C419  (all must be read)

    def _equation(self, eqn: Equation) -> bool:
        if call_of(eqn) is not None:
            return self._op(eqn)
        if wiring := wiring_of(eqn):
            for source, target in wiring.wires:
                self._flow([source], [target])
            is_global = any([*map(self._read, wiring.bodies), *map(self._is_global, eqn.outvars)])
            if wiring.decider is not None:
                self._flow([wiring.decider], eqn.outvars)
                self._needed += [(wiring.decider, eqn)] * is_global
            return is_global
        if eqn.primitive.name in ("optimization_barrier", "device_put"):
            for source, target in zip(eqn.invars, eqn.outvars, strict=True):
                self._flow([source], [target])
            return False
        references = [atom for atom in eqn.invars if isinstance(atom.aval, jax.ref.AbstractRef)]
        self._flow(eqn.invars, [*eqn.outvars, *references])
        if eqn.primitive is side_effect_p or (is_callback(eqn) and not only_raises(eqn)):
            self._sources += [(var, f"the callback at {site_outside_libraries(eqn)}") for var in eqn.outvars]
        if not any(map(self._is_global, (*eqn.invars, *eqn.outvars))):
            return False
        self._needed += [(atom, eqn) for atom in eqn.invars if not self._is_global(atom)]
        self._reduced += [(var, eqn) for var in eqn.outvars if not self._is_global(var)]
        return True

    def _op(self, eqn: Equation) -> bool:
        call, results = eqn.params["call"], eqn.outvars[1:]
        if call.comm is self._comm and call.kind in VIEW_ENDS:
            self._counts.add(call.counts)
        elif layouts.overlap(call.comm, self._comm) and call.comm.size > 1 and _gives_differentiated_copy(call):
            self._copies += [(var, call) for var in results]
        if call.kind is Kind.REPLICATE or not layouts.overlap(call.comm, self._comm):
            self._flow(eqn.invars, results)
        elif not (call.kind.spec.same_on_all_ranks and layouts.covers(call.comm, self._comm)):
            self._sources += [(var, f"the {call.name} at {call.site}") for var in results]
        elif call.kind is Kind.JOIN and id(eqn.invars[0]) in self._arguments:
            self._sources.append((eqn.invars[0], f"an argument that is joined at {call.site}"))
        return call.kind is Kind.JOIN and call.comm is self._comm

    def _refuse_second_marks(self) -> None:
        floats = {key: [atom for atom in atoms if has_tangent(atom.aval)] for key, atoms in self._forwards.items()}
        copies = _reach(floats, self._copies)
        for atom, eqn in self._needed:
            if id(atom) in copies and id(atom) not in self._own:
                call = copies[id(atom)][1]
                remedy = (
                    "Use the value from before tp.replicate there, and the marked one only with blocks."
                    if call.kind is Kind.REPLICATE
                    else "Use tp.allreduce(replicated=True), or tp.passive() if the result is a constant."
                )
                raise NotImplementedError(
                    f"In a global view, the result of {call.name} at {call.site} meets a global array at "
                    f"{site_outside_libraries(eqn)}. Its gradient would be added over the ranks twice. {remedy}"
                )

    def refuse_mixtures(self) -> None:
        self._refuse_second_marks()
        for atom, eqn in self._needed:
            if origin := self.origin(atom):
                use = "decides a loop or branch over global arrays" if wiring_of(eqn) else "meets a global array"
                raise NotImplementedError(
                    f"In a global view, a value that differs between the ranks {use}, in `{eqn.primitive.name}` at "
                    f"{site_outside_libraries(eqn)}. It comes from {origin}. Pass it through `join` or "
                    "tp.allreduce(replicated=True). If it is a derivative, a shared value is used together with "
                    "blocks, and needs tp.replicate before that use."
                )
        reduced = _reach(self._forwards, self._reduced)
        for eqn in equations(self._jaxpr):
            if eqn.primitive.name == "add_any":  # which only derivatives make
                shared = [atom for atom in eqn.invars if id(atom) in reduced and id(atom) not in self._own]
                if shared and (origin := self.origin(eqn.outvars[0])):
                    raise NotImplementedError(
                        f"In a global view, the derivative of a shared value adds a part that differs between the "
                        f"ranks, at {site_outside_libraries(eqn)}, to one that counts once, from "
                        f"{site_outside_libraries(reduced[id(shared[0])][1])}. The first comes from {origin}. Pass "
                        "the value through tp.replicate before it is used together with blocks."
                    )

    def assumed(self) -> Assumed:
        reached = _reach(self._backwards, self._needed)
        inputs = [var for var in (*self._jaxpr.constvars, *self._jaxpr.invars) if id(var) in reached]
        literals = [atom.val for atom, _ in reached.values() if isinstance(atom, Literal)]
        uses = dict.fromkeys(str(site_outside_libraries(reached[id(var)][1])) for var in inputs if var.aval.size)
        return Assumed(inputs, [*literals, *self._counts], list(uses))
