"""A program at the global shapes, whose inputs and outputs are nevertheless blocks."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax

from tokenize_pass.ir.call import Communicator, Site
from tokenize_pass.ir.kinds import VIEW_ENDS
from tokenize_pass.jax_internals import jaxprs
from tokenize_pass.jax_internals.jaxprs import Jaxpr
from tokenize_pass.primitives.communication import calls_in
from tokenize_pass.view import layouts
from tokenize_pass.view.axis_rules import shape_of
from tokenize_pass.view.comparison import compare
from tokenize_pass.view.flatten import flattened
from tokenize_pass.view.inference import Inference
from tokenize_pass.view.layouts import WHOLE, Layout
from tokenize_pass.view.on_blocks import run_on_blocks
from tokenize_pass.view.ownership import Origins, Ownership


class Port(NamedTuple):
    """An input or an output. Only a residual of a derivative has anything to say here."""

    layout: Layout = ()
    origins: Origins = {}  # noqa: RUF012  (never changed)

    def batched(self) -> Port:
        return self._replace(layout=(WHOLE, *self.layout)) if self.layout else self


@dataclasses.dataclass(frozen=True, eq=False)
class Program:
    jaxpr: Jaxpr
    inputs: Sequence[Port]
    outputs: Sequence[Port]
    site: Site

    def changed(self, jaxpr: Jaxpr, inputs: Sequence[Port], outputs: Sequence[Port]) -> Program:
        return Program(jaxpr, inputs, outputs, self.site)

    def _inferred(self) -> tuple[Jaxpr, Inference]:
        flat, inference = flattened(self.jaxpr), Inference()
        inner = jaxprs.unclosed(flat)
        inference.read(flat)
        _prescribe(inference, [*inner.invars, *inner.outvars], [*self.inputs, *self.outputs])
        inference.solve()
        return flat, inference

    def shared_inputs(self, comm: Communicator) -> list[bool]:
        """Which inputs meet an array that is split over ranks of `comm`."""
        flat, inference = self._inferred()
        ownerships = _ownerships(flat, inference, self.inputs).items()
        shared = {var for other, one in ownerships if layouts.overlap(comm, other) for var in one.assumed().inputs}
        return [var in shared for var in jaxprs.unclosed(flat).invars]

    @functools.cached_property
    def body(self) -> Jaxpr:
        """The same on this rank's blocks. It must not be differentiated, since the custom rules are gone."""
        flat, inference = self._inferred()
        inner = jaxprs.unclosed(flat)
        inference.refuse_what_needs_whole_arrays()
        self._refuse_global_results(inner, inference)
        ownerships = _ownerships(flat, inference, self.inputs)
        for ownership in ownerships.values():
            ownership.refuse_mixtures()

        def on_blocks(*args: Any) -> list[Any]:
            values = dict(zip([*inner.constvars, *inner.invars], [*jaxprs.constants_of(flat), *args], strict=True))
            for comm, ownership in ownerships.items():
                if comm.size > 1:
                    assumed = ownership.assumed()
                    compare(assumed, [values[var] for var in assumed.inputs], comm, self.site)
            blocks = map(self._as_needed, args, self.inputs, map(inference.layout, inner.invars))
            return run_on_blocks(flat, list(blocks), inference)

        return jax.make_jaxpr(on_blocks)(*map(layouts.own_type, flat.in_avals, (port.layout for port in self.inputs)))

    def _as_needed(self, value: Any, port: Port, needed: Layout) -> Any:
        """The caller may hold an array of the global shape."""
        given = port.layout or (WHOLE,) * len(needed)
        if any(have and have != need for have, need in zip(given, needed, strict=True)):
            raise NotImplementedError(
                f"In the global view at {self.site}, a derivative splits an axis in a second way."
            )
        return layouts.own_block(value, tuple(need - have for have, need in zip(given, needed, strict=True)))

    def _refuse_global_results(self, inner: Jaxpr, inference: Inference) -> None:
        for atom, port in zip(inner.outvars, self.outputs, strict=True):
            if inference.layout(atom) != port.layout:
                raise NotImplementedError(
                    f"The global view at {self.site} returns a global array of shape {list(shape_of(atom))}, or is "
                    "differentiated by one, but no rank holds it. Take blocks as arguments and `join` them, and "
                    "return the partition's `block` of a global array."
                )


def _prescribe(inference: Inference, atoms: Sequence[Any], ports: Sequence[Port]) -> None:
    for atom, port in zip(atoms, ports, strict=True):
        inference.prescribe(atom, port.layout)


def _ownerships(flat: Jaxpr, inference: Inference, inputs: Sequence[Port]) -> dict[Communicator, Ownership]:
    comms = {call.comm for call in calls_in(flat) if call.kind in VIEW_ENDS}
    comms |= layouts.comms_of(axis for port in inputs for axis in port.layout)
    return {comm: Ownership(flat, inference, comm, [port.origins for port in inputs]) for comm in layouts.by_age(comms)}


def residual_ports(first: Program, second: Program) -> list[Port]:
    """The residuals follow the outputs of `first` and precede the inputs of `second`, which have no ports for them.

    Both programs are read, because only its use may show that a residual such as an array of zeros is global.
    """
    flat, later, inference = flattened(first.jaxpr), flattened(second.jaxpr), Inference()
    one, other = jaxprs.unclosed(flat), jaxprs.unclosed(later)
    saved = one.outvars[len(first.outputs) :]
    inference.read(flat)
    inference.read(later)
    for source, target in zip(saved, other.invars, strict=False):
        inference.connect(source, target)
    _prescribe(inference, [*one.invars, *one.outvars[: len(first.outputs)]], [*first.inputs, *first.outputs])
    _prescribe(inference, [*other.invars[len(saved) :], *other.outvars], [*second.inputs, *second.outputs])
    inference.solve()
    ownerships = _ownerships(flat, inference, first.inputs).items()
    return [
        Port(inference.layout(atom), {comm: origin for comm, known in ownerships if (origin := known.origin(atom))})
        for atom in saved
    ]
