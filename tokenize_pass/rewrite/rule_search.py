"""Traces the rule of a custom derivative ahead of time, so that the pass can see whether it communicates.

A rule may refuse some of its inputs or all of them, in which case it raises. That is no error yet, since the function
may never be differentiated in that way. But nothing then shows that the rule is silent, so an op in it is refused.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.custom_derivatives import SymbolicZero

from tokenize_pass.jax_internals import custom_rules, jaxprs, source_lines
from tokenize_pass.jax_internals.constructs import CustomJvp, construct_of
from tokenize_pass.jax_internals.effect import EFFECT
from tokenize_pass.jax_internals.jaxprs import Equation, Jaxpr
from tokenize_pass.primitives import contexts
from tokenize_pass.primitives.chain import has_tangent

_MOST_SINGLE_INPUTS = 8  # each try traces the rule
# How JAX rejects what a rule returns, or the way in which it is differentiated.
_JAX_REFUSALS = (TypeError, ValueError, NotImplementedError, custom_rules.ClosureError)

_being_traced: contextvars.ContextVar[frozenset[str]] = contextvars.ContextVar("rules", default=frozenset())
_captured: contextvars.ContextVar[list[Any] | None] = contextvars.ContextVar("captured", default=None)


@contextlib.contextmanager
def captured_by_rules() -> Iterator[list[Any]]:
    """Gives a list of the values that the rules which are traced inside close over."""
    values: list[Any] = []
    earlier = _captured.set(values)
    try:
        yield values
    finally:
        _captured.reset(earlier)


def _tangent(value: Any, perturbed: bool, symbolic_zeros: bool) -> Any:
    if perturbed:
        return value
    aval = jax.typeof(value).to_tangent_aval()
    return SymbolicZero(aval) if symbolic_zeros else np.zeros(aval.shape, aval.dtype)


def _run(eqn: Equation, perturbed: Sequence[bool], *primals: Any) -> None:
    rule: Any = construct_of(eqn)
    if isinstance(rule, CustomJvp):
        tangents = [_tangent(*pair, rule.symbolic_zeros) for pair in zip(primals, perturbed, strict=True)]
        custom_rules.run_custom_jvp(eqn, primals, tangents)
        return
    try:
        outputs, residuals = custom_rules.run_custom_fwd(eqn, primals, perturbed)
        cotangents = [_tangent(y, has_tangent(jax.typeof(y)), rule.symbolic_zeros) for y in outputs]
        custom_rules.run_custom_bwd(eqn, residuals, cotangents)
    finally:
        custom_rules.forget_custom_fwd(eqn)


def _patterns(eqn: Equation) -> Iterator[list[bool]]:
    """All inputs that can have a tangent, and then one at a time if the rule can tell the difference."""
    rule: Any = construct_of(eqn)
    positions = range(len(eqn.invars))
    floats = [index for index in positions[rule.constants :] if has_tangent(eqn.invars[index].aval)]
    yield [index in floats for index in positions]
    if rule.symbolic_zeros and len(floats) > 1:
        yield from ([index == chosen for index in positions] for chosen in floats[:_MOST_SINGLE_INPUTS])


def _first_trace(eqn: Equation) -> tuple[Jaxpr | None, list[Exception]]:
    refusals: list[Exception] = []
    for perturbed in _patterns(eqn):
        try:
            return jax.make_jaxpr(functools.partial(_run, eqn, perturbed))(*(x.aval for x in eqn.invars)), refusals
        except Exception as error:  # the user's code may raise anything, but a fault of ours or a change in JAX goes on
            if not (isinstance(error, _JAX_REFUSALS) or source_lines.passed_user_code(error)):
                raise
            refusals.append(error)
    return None, refusals


def traced_rule(eqn: Equation) -> Jaxpr | None:
    """None if it refuses every try, or is being traced already because it differentiates its own function."""
    name = jaxprs.unclosed(eqn.params["call_jaxpr"]).debug_info.func_src_info
    if name in _being_traced.get():
        return None
    earlier = _being_traced.set(_being_traced.get() | {name})
    try:
        with contexts.under_auto_order():
            rule, refusals = _first_trace(eqn)
    finally:
        _being_traced.reset(earlier)
    if rule is not None and (captured := _captured.get()) is not None:
        captured += rule.consts
    if refusals and (rule is None or EFFECT not in rule.effects):
        cause = f"{type(refusals[0]).__name__}: {str(refusals[0]).partition(chr(10))[0]}"
        complaint = (
            f"The custom derivative at {source_lines.equation_site(eqn)} communicates, but auto_order could not see "
            f"that beforehand, so other ranks may skip its messages. With all its inputs differentiated, the rule "
            f"raised {cause}. Let it accept that, or put an op such as tp.replicate in the function itself."
        )
        custom_rules.trace_rules_inside(eqn, functools.partial(contexts.in_unexamined_rule, complaint))
    elif eqn.params["symbolic_zeros"]:
        # JAX traces it again for each pattern of zeros. Equinox's loops then differentiate their body, for its shapes.
        custom_rules.trace_rules_inside(eqn, contexts.under_auto_order)
    return rule
