"""Builds equations for the passes: an alias, an op, and the body of a helper in line."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from jax.extend.core import Literal, Var

from tokenize_pass.ir.call import Call
from tokenize_pass.jax_internals import jaxprs
from tokenize_pass.jax_internals.jaxprs import Equation, Jaxpr, new_equation
from tokenize_pass.primitives import chain
from tokenize_pass.primitives.communication import PRIMITIVES, joined_operands

_NO_TOKEN = Literal(chain.EMPTY_TOKEN, chain.TOKEN_TYPE)


def alias(like: Equation, source: Any, target: Var) -> Equation:
    return new_equation(like, chain.close_p, [_NO_TOKEN, source], [target])


def op_equation(like: Equation, call: Call, data: Any, envelope: Any, results: Sequence[Var] | None = None) -> Equation:
    """An op off the chain. Without `results`, it gets new variables."""
    primitive, operands = PRIMITIVES[call.name], joined_operands(call, data, envelope)
    outputs = [Var(aval) for aval in primitive.abstract_eval(call=call)[0]]
    return new_equation(like, primitive, operands, outputs if results is None else [outputs[0], *results], call=call)


def inlined(caller: Equation, body: Jaxpr, inputs: Sequence[Any], outputs: Sequence[Var]) -> Iterator[Equation]:
    """The equations of `body`, between the given variables."""
    constants, body = jaxprs.constants_of(body), jaxprs.unclosed(body)
    names = dict(zip(body.invars, inputs, strict=True))
    for var, constant in zip(body.constvars, constants, strict=True):
        names[var] = Var(var.aval)
        yield alias(caller, Literal(constant, var.aval), names[var])
    results = {var: output for var, output in zip(body.outvars, outputs, strict=True) if not isinstance(var, Literal)}

    def read(atom: Any) -> Any:
        return atom if isinstance(atom, Literal) else names[atom]

    for eqn in body.eqns:
        names.update({var: results.get(var) or Var(var.aval) for var in eqn.outvars})
        source = eqn.source_info.replace(name_stack=caller.source_info.name_stack + eqn.source_info.name_stack)
        yield eqn.replace(invars=list(map(read, eqn.invars)), outvars=list(map(read, eqn.outvars)), source_info=source)
    for atom, output in zip(body.outvars, outputs, strict=True):
        if read(atom) is not output:
            yield alias(caller, read(atom), output)
