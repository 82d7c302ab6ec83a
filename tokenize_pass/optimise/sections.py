"""Cuts a long run of ops into functions of their own.

On the CPU, XLA relates every op of a function to every other, since all of them write the token, and then takes a time
that grows as the cube of their number to drop the relations that it does not need.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from jax.extend.core import Primitive
from jax.interpreters import mlir

from tokenize_pass.jax_internals import effect, jaxprs
from tokenize_pass.jax_internals.effect import EFFECT
from tokenize_pass.jax_internals.jaxprs import Equation, Jaxpr, new_equation, variables

_OPS_IN_SECTION = 128
_MOST_UNCUT = 2 * _OPS_IN_SECTION

section_p = Primitive("section")
section_p.multiple_results = True
section_p.def_effectful_abstract_eval(lambda *operands, body: ([var.aval for var in body.outvars], {EFFECT}))
mlir.register_lowering(section_p, effect.lower_in_line)
mlir.register_lowering(section_p, effect.lower_as_function, platform="cpu")


def in_sections(whole: Jaxpr, eqns: Sequence[Equation]) -> Iterator[Equation]:
    """`eqns` are to be the equations of `whole`."""
    ops = [position for position, eqn in enumerate(eqns) if eqn.effects]
    if len(ops) <= _MOST_UNCUT or any(set(eqns[position].effects) != {EFFECT} for position in ops):
        yield from eqns
        return
    last_use = {var: position for position, eqn in enumerate(eqns) for var in variables(eqn.invars)}
    last_use |= dict.fromkeys(variables(whole.outvars), len(eqns))
    for start, end in itertools.pairwise([0, *ops[_OPS_IN_SECTION::_OPS_IN_SECTION], len(eqns)]):
        part = eqns[start:end]
        made: dict[Any, None] = dict.fromkeys(var for eqn in part for var in eqn.outvars)
        inputs = list(dict.fromkeys(var for eqn in part for var in variables(eqn.invars) if var not in made))
        outputs = [var for var in made if last_use.get(var, 0) >= end]
        if inputs:  # XLA fails on a call whose only operand is a token, if the callee holds an array constant
            yield new_equation(part[0], section_p, inputs, outputs, body=jaxprs.part_of(whole, inputs, part, outputs))
        else:
            yield from part
