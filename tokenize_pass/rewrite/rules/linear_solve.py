"""Reverse mode for a linear solve whose solver takes local dot products, as those of `jax.scipy` do.

Such a solver needs all ranks to hold the same vectors, and a matvec that ends in a collective keeps them so. The
transposed solve needs the same. The marks `replicate` and `replicated=True` give it that. Without them, a symmetric
solve gets a right-hand side that is equal on all ranks here, and any other is refused.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
from jax.extend.core import Literal, jaxprs_in_params
from jax.interpreters import ad

from tokenize_pass.ir.call import TOKEN, Block, Call, Reduction
from tokenize_pass.ir.kinds import Kind
from tokenize_pass.jax_internals import jaxprs
from tokenize_pass.jax_internals.constructs import LinearSolve
from tokenize_pass.jax_internals.effect import EFFECT
from tokenize_pass.jax_internals.jaxprs import Jaxpr
from tokenize_pass.primitives.chain import known, nonzero, open_chain
from tokenize_pass.primitives.communication import call_of, calls_in, communicate
from tokenize_pass.primitives.derivatives import linear_part
from tokenize_pass.rewrite.interpreter import Chain, Rule, RuleContext, Threaded, detached_if_passive, thread

_KEEPS_TERMS = {"add", "sub", "neg", "reshape", "squeeze", "convert_element_type", "split", "close_chain"}


def _size(atom: Any) -> int:
    return math.prod(atom.aval.shape)


def _collective_terms(jaxpr: Jaxpr, outputs: Sequence[Any]) -> Iterator[Call]:
    """The collectives whose results, scaled at most, are terms of `outputs`."""
    terms = {atom for atom in outputs if not isinstance(atom, Literal) and _size(atom)}
    for eqn in reversed(jaxpr.eqns):
        if terms.isdisjoint(eqn.outvars):
            continue
        call, name = call_of(eqn), eqn.primitive.name
        scales = name in ("mul", "div") and min(map(_size, eqn.invars)) == 1
        if call is not None and call.kind.spec.same_on_all_ranks:
            yield call
        elif name == "jit" and EFFECT in eqn.effects:
            body = jaxprs.unclosed(eqn.params["jaxpr"])
            yield from _collective_terms(
                body, [y for y, v in zip(body.outvars, eqn.outvars, strict=True) if v in terms]
            )
        elif name in _KEEPS_TERMS or scales:
            smallest = min(_size(var) for var in eqn.outvars if var in terms)
            terms.update(atom for atom in eqn.invars if not isinstance(atom, Literal) and _size(atom) >= smallest)


def _reductions(jaxpr: Jaxpr) -> set[Any]:
    """The sorts of local reduction in `jaxpr`. A `while_loop` counts, for its test of convergence."""
    found: set[Any] = set()
    for eqn in jaxpr.eqns:
        if eqn.primitive.name in ("dot_general", "reduce_sum", "reduce_max", "while"):
            found.add((eqn.primitive.name, *(atom.aval.shape for atom in eqn.invars if _size(atom))))
        found.update(*map(_reductions, jaxprs_in_params(eqn.params)))
    return found


def _takes_local_dot_products(solve: Jaxpr, matvec: Jaxpr) -> bool:
    def messages(jaxpr: Jaxpr) -> set[Any]:
        return {(call.site, call.operand) for call in calls_in(jaxpr)}

    return messages(solve) <= messages(matvec) and not _reductions(solve) <= _reductions(matvec)


def averaged(cotangents: Sequence[Any], operands: Sequence[Any], functions: LinearSolve) -> Sequence[Any]:
    matvec = jaxprs.unclosed(functions.matvec)
    calls = [call for call in calls_in(matvec) if call.comm.size > 1 and linear_part(call) is not None]
    call = next((call for call in calls if call.kind.spec.same_on_all_ranks), None)
    marked = any(call.kind is Kind.REPLICATE for call in calls)
    if call is None or marked or not _takes_local_dot_products(functions.solve, matvec):
        return cotangents
    symmetric = all(other.backward == call.backward for other in calls_in(functions.transpose_solve))
    if symmetric and call.replicated:
        return cotangents
    if not symmetric or call not in _collective_terms(matvec, matvec.outvars):
        raise NotImplementedError(
            f"The solver round {call.name} at {call.site} takes local dot products, so all ranks must hold the same "
            "vectors, and the transposed solve would not keep them the same. Mark both ends of the matvec, as in "
            "`lambda v: tp.allreduce(part @ tp.replicate(v), replicated=True)`. For vectors that are shared out, give "
            "lax.custom_linear_solve a solver with global dot products."
        )
    chain = [x for x in (*known(operands), *nonzero(cotangents)) if jax.typeof(x).shape == TOKEN.shape]
    averaged = list(cotangents)
    for index, var in enumerate(matvec.outvars):
        if _size(var):
            block = Block(var.aval.shape, var.aval.dtype)
            total = Call(Kind.ALLREDUCE, call.comm, call.site, block, block, reduction=Reduction.SUM)
            total = total.replace(derivative=True, backward=True)
            averaged[index] = communicate(total, chain, ad.instantiate_zeros(cotangents[index])).data / call.comm.size
    return averaged


@detached_if_passive
def _linear_solve(context: RuleContext, chain: Chain, inputs: list[Any]) -> Threaded:
    """The token is one more component of the right-hand side.

    It is also a constant of each function. JAX differentiates `matvec` only if one of its constants has a
    tangent, and that must be so on all ranks or none.
    """
    solve: LinearSolve = context.construct
    *all_constants, vector = solve.split(inputs)

    def threaded(function: Jaxpr, count: int) -> Jaxpr:
        def call(anchor: Any, constants: list[Any], token: Any, vector: list[Any]) -> list[Any]:
            end, outputs = thread(function, context.mode, Chain(open_chain(token, anchor)), [*constants, *vector])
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
