"""Writes a program in plain primitives, loops and branches, once it will be differentiated no further.

Calls, custom rules and solves give way to what they compute. The chain goes too: the order of the equations is enough.
"""

from __future__ import annotations

import functools
import math
import weakref
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend.core import Literal

from tokenize_pass.jax_internals import jaxprs, source_lines
from tokenize_pass.jax_internals.constructs import (
    Branches,
    Checkpoint,
    CustomRule,
    Deferred,
    HighLevel,
    Inline,
    LinearSolve,
    Scan,
    While,
    construct_of,
)
from tokenize_pass.jax_internals.jaxprs import Equation, Jaxpr
from tokenize_pass.primitives import chain
from tokenize_pass.primitives.communication import call_of, communicate, split_operands
from tokenize_pass.view.evaluation import with_bodies_run_by

_flat: weakref.WeakKeyDictionary[Jaxpr, Jaxpr] = weakref.WeakKeyDictionary()


def flattened(jaxpr: Jaxpr) -> Jaxpr:
    if jaxpr not in _flat:
        _flat[jaxpr] = jax.make_jaxpr(lambda *args: _run(jaxpr, args))(*jaxpr.in_avals)
    return _flat[jaxpr]


def _run(jaxpr: Jaxpr, args: Sequence[Any], *, keeps_lines: bool = True) -> list[Any]:
    inner = jaxprs.unclosed(jaxpr)
    values = dict(zip(inner.constvars, jaxprs.constants_of(jaxpr), strict=True))
    values.update(zip(inner.invars, args, strict=True))

    def read(atoms: Sequence[Any]) -> list[Any]:
        return [atom.val if isinstance(atom, Literal) else values[atom] for atom in atoms]

    for eqn in inner.eqns:
        has_line = keeps_lines and source_lines.has_site_outside_libraries(eqn)
        with source_lines.standing_for(eqn) if has_line else eqn.ctx.manager:
            values.update(zip(eqn.outvars, _expanded(eqn, read(eqn.invars), has_line), strict=True))
    return read(inner.outvars)


def _traced(function: Any, eqn: Equation) -> Jaxpr:
    bound = functools.partial(function, **eqn.params)
    return jax.make_jaxpr(lambda *args: jax.tree.leaves(bound(*args)))(*(atom.aval for atom in eqn.invars))


def _expanded(eqn: Equation, inputs: list[Any], keeps_lines: bool) -> Sequence[Any]:
    if (call := call_of(eqn)) is not None:
        _, data, envelope = split_operands(call, inputs)
        return communicate(call, (), data, envelope)._replace(token=chain.EMPTY_TOKEN).flat()
    if eqn.primitive in (chain.open_p, chain.keep_p):
        return [chain.EMPTY_TOKEN]
    if eqn.primitive is chain.close_p:
        return inputs[1:]
    run = functools.partial(_run, keeps_lines=keeps_lines)
    match construct_of(eqn):
        case Checkpoint(body) if eqn.params["differentiated"] and eqn.params["prevent_cse"]:
            return run(body, lax.optimization_barrier(inputs))  # or XLA would keep what is to be recomputed
        case Inline(body) | CustomRule(body):
            is_cached = not body.effects and source_lines.is_from_jax(jaxprs.unclosed(body))
            return run(body, inputs, keeps_lines=not is_cached)
        case Deferred(body=body):
            return run(body, inputs)
        case LinearSolve() as solve:
            _, _, constants, _, vector = solve.split(inputs)
            return run(solve.solve, [*constants, *vector])
        case Branches(branches) if None in (platforms := eqn.params.get("branches_platforms") or ()):
            return run(branches[platforms.index(None)], inputs[1:])
        case Branches() | Scan() | While() as construct:
            return with_bodies_run_by(run, construct, inputs)
        case HighLevel():
            return run(_traced(eqn.primitive.to_lojax, eqn), inputs, keeps_lines=bool(eqn.effects))
    if eqn.primitive.name == "random_bits" and (draw := jaxprs.as_counter_based_bits(eqn)):
        return run(jax.make_jaxpr(draw)(eqn.invars[0].aval), inputs, keeps_lines=False)
    if eqn.primitive.name == "iota_2x32_shape" and math.prod(shape := eqn.params["shape"]) < 2**32:
        return [lax.full(shape, 0, np.uint32), lax.iota(np.uint32, math.prod(shape)).reshape(shape)]
    if (expansion := jaxprs.expansion_of(eqn)) is not None:
        return run(expansion, inputs)
    if jaxprs.is_from_equinox(eqn.primitive.impl):  # its primitives are written in JAX
        return run(_traced(eqn.primitive.impl, eqn), inputs, keeps_lines=False)
    return jaxprs.rebind(eqn, inputs)
