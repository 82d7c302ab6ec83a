"""Finds the inputs that reach `replicate`, and the outputs that come from `allreduce(replicated=True)`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from jax.extend.core import Literal

from tokenize_pass.ir.kinds import Kind
from tokenize_pass.jax_internals import jaxprs
from tokenize_pass.jax_internals.constructs import Branches, CustomRule, Inline, Scan, While, construct_of
from tokenize_pass.jax_internals.effect import EFFECT
from tokenize_pass.jax_internals.jaxprs import Equation, Jaxpr
from tokenize_pass.primitives import chain
from tokenize_pass.primitives.communication import call_of, split_operands

Sources = frozenset[int]  # the inputs that a value is computed from without communication, and perhaps _MARKED_RESULT
_MARKED_RESULT = -1
_NONE: Sources = frozenset()


class Marks(NamedTuple):
    inputs: list[bool]
    outputs: list[bool]


def marks_of(jaxpr: Jaxpr) -> Marks:
    positions = range(len(jaxprs.unclosed(jaxpr).invars))
    replicated: set[int] = set()
    outputs = _follow(jaxpr, [frozenset({position}) for position in positions], replicated)
    return Marks([position in replicated for position in positions], [_MARKED_RESULT in found for found in outputs])


def _follow(jaxpr: Jaxpr, inputs: Sequence[Sources], replicated: set[int]) -> list[Sources]:
    jaxpr = jaxprs.unclosed(jaxpr)
    sources = dict(zip(jaxpr.invars, inputs, strict=True))

    def look_up(atoms: Sequence[Any]) -> list[Sources]:
        return [_NONE if isinstance(atom, Literal) else sources.get(atom, _NONE) for atom in atoms]

    for eqn in jaxpr.eqns:
        sources.update(zip(eqn.outvars, _through(eqn, look_up(eqn.invars), replicated), strict=True))
    return look_up(jaxpr.outvars)


def _through(eqn: Equation, inputs: list[Sources], replicated: set[int]) -> list[Sources]:
    count = len(eqn.outvars)
    if (call := call_of(eqn)) is not None:
        if call.kind is Kind.REPLICATE:
            replicated |= split_operands(call, inputs).data
        marked = call.replicated and call.kind is Kind.ALLREDUCE
        return [_NONE, frozenset({_MARKED_RESULT})] if marked else [_NONE] * count
    if eqn.primitive is chain.close_p:
        return inputs[1:]
    if eqn.primitive is chain.open_p:
        return [_NONE]
    match construct_of(eqn):
        case Inline(body):
            return _follow(body, inputs, replicated)
        case CustomRule(body) if EFFECT in eqn.effects:
            return _follow(body, inputs, replicated)
        case Branches(branches):
            ways = [_follow(branch, inputs[1:], replicated) for branch in branches]
            return [_NONE.union(*column) for column in zip(*ways, strict=True)]
        case Scan(body, constants, carried):
            return _loop(body, inputs, constants, carried, replicated)
        case While() as loop:
            return _loop(loop.body, inputs[loop.condition_constants :], loop.body_constants, count, replicated)
    return [_NONE.union(*inputs)] * count


def _loop(body: Jaxpr, inputs: list[Sources], fixed: int, carried: int, replicated: set[int]) -> list[Sources]:
    carry = slice(fixed, fixed + carried)
    while True:
        outputs = _follow(body, inputs, replicated)
        joined = [old | new for old, new in zip(inputs[carry], outputs[:carried], strict=True)]
        if joined == inputs[carry]:
            return outputs
        inputs[carry] = joined
