"""Which values a loop or a branch hands to its bodies, and takes back."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from tokenize_pass.jax_internals import jaxprs
from tokenize_pass.jax_internals.constructs import Branches, Scan, While, construct_of
from tokenize_pass.jax_internals.jaxprs import Equation, Jaxpr


class Wire(NamedTuple):
    """Where one end has an axis more than the other, that is the first: a scan's rounds."""

    source: Any
    target: Any


class Wiring(NamedTuple):
    bodies: Sequence[Jaxpr]
    wires: Sequence[Wire]
    decider: Any  # the value that chooses the branch or ends the loop, or None


def _wires(*pairs: tuple[Sequence[Any], Sequence[Any]]) -> list[Wire]:
    return [Wire(*ends) for sources, targets in pairs for ends in zip(sources, targets, strict=True)]


def wiring_of(eqn: Equation) -> Wiring | None:
    match construct_of(eqn):
        case Branches(branches):
            bodies = list(map(jaxprs.unclosed, branches))
            wires = [_wires((eqn.invars[1:], body.invars), (body.outvars, eqn.outvars)) for body in bodies]
            return Wiring(branches, [wire for some in wires for wire in some], eqn.invars[0])
        case Scan() as scan:
            body = jaxprs.unclosed(scan.body)
            carry, end = scan.split(body.invars)[1], scan.carried
            pairs = (eqn.invars, body.invars), (body.outvars[:end], carry), (carry, eqn.outvars[:end])
            return Wiring([scan.body], _wires(*pairs, (body.outvars[end:], eqn.outvars[end:])), None)
        case While() as loop:
            condition, body = jaxprs.unclosed(loop.condition), jaxprs.unclosed(loop.body)
            for_condition, for_body, initial = loop.split(eqn.invars)
            carry = body.invars[loop.body_constants :]
            pairs = ([*for_body, *initial], body.invars), (body.outvars, carry), (carry, eqn.outvars)
            all_wires = _wires(*pairs, ([*for_condition, *carry], condition.invars))
            return Wiring([loop.condition, loop.body], all_wires, condition.outvars[0])
    return None


def equations(jaxpr: Jaxpr) -> Iterator[Equation]:
    """Those of a flattened program, at any depth."""
    for eqn in jaxpr.eqns:
        yield eqn
        if wiring := wiring_of(eqn):
            for body in wiring.bodies:
                yield from equations(body)
