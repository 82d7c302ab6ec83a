"""Finds the equations that communicate, and of what sort their communication is."""

from __future__ import annotations

import enum
import functools
import operator
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import jaxprs_in_params

from tokenize_pass.ir.call import Phase
from tokenize_pass.ir.kinds import Kind
from tokenize_pass.jax_internals import custom_rules, jaxprs
from tokenize_pass.jax_internals.constructs import CustomJvp, CustomRule, construct_of
from tokenize_pass.jax_internals.effect import EFFECT
from tokenize_pass.jax_internals.jaxprs import Equation, Jaxpr
from tokenize_pass.primitives import chain, contexts
from tokenize_pass.primitives.communication import call_of
from tokenize_pass.primitives.derivatives import linear_part


class Traffic(enum.Flag):
    NONE = 0
    ANY = enum.auto()
    ACTIVE = enum.auto()  # has tangent messages
    ONE_SIDED = enum.auto()  # needs the chain even if all ranks run the same code
    UNSETTLED = enum.auto()  # starts or ends a request that the pass has not seen
    TANGENT = enum.auto()  # some of it moves the tangents of a custom_jvp rule
    WHOLLY_TANGENT = enum.auto()  # all of this equation does


_known: weakref.WeakKeyDictionary[Any, tuple[Traffic, ...]] = weakref.WeakKeyDictionary()


def traffic_by_equation(jaxpr: Jaxpr, *, in_rule: bool = False) -> tuple[Traffic, ...]:
    jaxpr = jaxprs.unclosed(jaxpr)
    if (found := _known.get(jaxpr)) is None:
        found = tuple(_equation_traffic(eqn, in_rule) for eqn in jaxpr.eqns)
        if not in_rule:
            _known[jaxpr] = found
    return found


def record_traffic(jaxpr: Jaxpr, found: Sequence[Traffic]) -> None:
    _known[jaxprs.unclosed(jaxpr)] = tuple(found)


def jaxpr_traffic(jaxpr: Jaxpr, *, in_rule: bool = False) -> Traffic:
    return functools.reduce(operator.or_, set(traffic_by_equation(jaxpr, in_rule=in_rule)), Traffic.NONE)


def uses_mpi4jax(effects: Iterable[Any]) -> bool:
    return any(type(effect).__module__.partition(".")[0] == "mpi4jax" for effect in effects)


def _equation_traffic(eqn: Equation, in_rule: bool) -> Traffic:
    """`in_rule` stops the search at the next custom derivative, for a rule usually calls its own function."""
    if not eqn.params:
        return Traffic.ANY if eqn.primitive in (chain.open_p, chain.close_p, chain.keep_p) else Traffic.NONE
    found = Traffic.NONE
    if (call := call_of(eqn)) is not None:
        if linear_part(call) is not None:
            found |= Traffic.ACTIVE
        if call.kind in (Kind.SEND, Kind.RECV, Kind.BARRIER) or call.phase is not Phase.WHOLE:
            found |= Traffic.ONE_SIDED
        if call.unchained and call.phase is not Phase.WHOLE:
            found |= Traffic.UNSETTLED
        return found | Traffic.ANY
    for inner in jaxprs_in_params(eqn.params):
        found |= jaxpr_traffic(inner, in_rule=in_rule)
    if not found and EFFECT in eqn.effects:
        return Traffic.ANY | Traffic.ACTIVE | Traffic.ONE_SIDED
    if not found and uses_mpi4jax(eqn.effects):
        # For `compat/_takeover.py` to take over, which it can only do if the equation is on the chain.
        types: list[Any] = [atom.aval for atom in eqn.invars]
        integral = types and not any(chain.is_inexact(aval.dtype) for aval in types)
        constant = integral or contexts.traced_as_passive(eqn)
        return Traffic.ANY | Traffic.ONE_SIDED | (Traffic.NONE if constant else Traffic.ACTIVE)
    if Traffic.ACTIVE not in found and not in_rule and isinstance(construct_of(eqn), CustomRule):
        found |= _rule_traffic(eqn)
    return found


def _is_inexact(value: Any) -> bool:
    return chain.is_inexact(jax.typeof(value).dtype)


def _some_tangent(value: Any, symbolic_zeros: bool) -> Any:
    if _is_inexact(value):
        return value
    aval = jax.typeof(value).to_tangent_aval()
    return SymbolicZero(aval) if symbolic_zeros else np.zeros(aval.shape, aval.dtype)


def _run_jvp(eqn: Equation, *primals: Any) -> None:
    custom_rules.run_custom_jvp(eqn, primals, [_some_tangent(x, eqn.params["symbolic_zeros"]) for x in primals])


def _run_vjp(eqn: Equation, *primals: Any) -> None:
    perturbed = [i >= eqn.params["num_consts"] and _is_inexact(x) for i, x in enumerate(primals)]
    try:
        outputs, residuals = custom_rules.run_custom_fwd(eqn, primals, perturbed)
        custom_rules.run_custom_bwd(eqn, residuals, [_some_tangent(y, eqn.params["symbolic_zeros"]) for y in outputs])
    finally:
        custom_rules.forget_custom_fwd(eqn)


def _rule_traffic(eqn: Equation) -> Traffic:
    """A function may communicate in its derivative alone, and only tracing the rule shows that."""
    run = functools.partial(_run_jvp if isinstance(construct_of(eqn), CustomJvp) else _run_vjp, eqn)
    try:
        return jaxpr_traffic(jax.make_jaxpr(run)(*(var.aval for var in eqn.invars)), in_rule=True)
    except Exception:
        # The rule refuses to be differentiated, and will say so itself if it ever is.
        return Traffic.NONE
