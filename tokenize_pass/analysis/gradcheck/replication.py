"""Finds the inputs that reach `replicate`, and the outputs that come from `allreduce(replicated=True)`."""

from __future__ import annotations

from typing import NamedTuple

from tokenize_pass.ir.call import Call
from tokenize_pass.ir.kinds import Kind
from tokenize_pass.jax_internals.jaxprs import Equation, Jaxpr
from tokenize_pass.rewrite.dataflow import NOTHING, Dataflow, Facts

_MARKED_RESULT = "marked"  # the other facts are the inputs that a value is computed from without communication


class Marks(NamedTuple):
    inputs: list[bool]
    outputs: list[bool]


class _Sources(Dataflow):
    replicated = NOTHING

    def op(self, eqn: Equation, call: Call, operand: Facts) -> Facts:
        if call.kind is Kind.REPLICATE:
            self.replicated |= operand
        return frozenset({_MARKED_RESULT}) if call.replicated and call.kind is Kind.ALLREDUCE else NOTHING


def marks_of(jaxpr: Jaxpr) -> Marks:
    positions, sources = range(len(jaxpr.in_avals)), _Sources()
    outputs = sources.follow(jaxpr, [frozenset({position}) for position in positions])
    return Marks([one in sources.replicated for one in positions], [_MARKED_RESULT in found for found in outputs])
