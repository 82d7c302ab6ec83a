"""The rule for `custom_linear_solve`."""

from __future__ import annotations

import dataclasses
from typing import Any

import jax

from tokenize_pass.jax_internals.constructs import LinearSolve
from tokenize_pass.jax_internals.jaxprs import Jaxpr
from tokenize_pass.primitives.chain import open_chain
from tokenize_pass.rewrite.interpreter import Chain, Rule, RuleContext, Threaded, detached_if_passive, thread


@detached_if_passive
def _linear_solve(context: RuleContext, chain: Chain, inputs: list[Any]) -> Threaded:
    """The token is one more component of the right-hand side.

    It is also a constant of each function. JAX differentiates `matvec` only if one of its constants has a
    tangent, and that must be so on all ranks or none.
    """
    solve: LinearSolve = context.construct
    *all_constants, vector = solve.split(inputs)
    # JAX solves for a tangent with the primal's own functions, so a solve in a custom rule must send the same messages.
    mode = dataclasses.replace(context.mode, derivative=False, backward=False)

    def threaded(function: Jaxpr, count: int) -> Jaxpr:
        def call(anchor: Any, constants: list[Any], token: Any, vector: list[Any]) -> list[Any]:
            end, outputs = thread(function, mode, Chain(open_chain(token, anchor)), [*constants, *vector])
            return [end.token, *outputs]

        return jax.make_jaxpr(call)(chain.token, function.in_avals[:count], chain.token, function.in_avals[count:])

    functions, counts, operands = [], [], []
    for function, constants in zip(solve.functions, all_constants, strict=True):
        own = [] if function is None else [chain.token, *constants]
        functions.append(None if function is None else threaded(function, len(constants)))
        counts.append(len(own))
        operands += own
    token, *outputs = context.eqn.primitive.bind(*operands, chain.head, *vector, **solve.params_with(functions, counts))
    return chain.advanced(token), outputs


RULES: dict[Any, Rule] = {LinearSolve: _linear_solve}
