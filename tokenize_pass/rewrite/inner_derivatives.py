"""Orders the function that `jax.grad`, `vjp`, `jvp` or `linearize` gets while `auto_order` traces.

A token from the surrounding trace would not do, because it has no tangent in the inner one. So the function gets a
chain of its own, which the surrounding pass later merges into the outer chain.
"""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable
from typing import Any

import jax

from tokenize_pass.ir.call import Call
from tokenize_pass.ir.warning import ScheduleWarning
from tokenize_pass.jax_internals import effect, jaxprs, source_lines, transformations
from tokenize_pass.jax_internals.constructs import CustomRule, LinearSolve, While, construct_of, is_callback
from tokenize_pass.jax_internals.effect import EFFECT
from tokenize_pass.jax_internals.jaxprs import Equation, Jaxpr
from tokenize_pass.primitives import contexts
from tokenize_pass.primitives.chain import has_tangent
from tokenize_pass.rewrite.classify import Traffic, jaxpr_traffic
from tokenize_pass.rewrite.dataflow import NOTHING, Dataflow, Facts, joined
from tokenize_pass.rewrite.interpreter import Mode
from tokenize_pass.rewrite.order import on_one_chain
from tokenize_pass.rewrite.rule_search import captured_by_rules

_ACTIVE: Facts = frozenset({"depends on a differentiated argument"})


class _ConstantsThatMustStay(Dataflow):
    """On the chain every received float has a tangent, which a callback refuses, as a `while_loop` does in reverse.

    Where such an equation gets only constants, the ops that they come from stay off the chain. A value's facts are
    those ops. If a peer differentiates one of them, the ranks' comparison at run time says so.
    """

    def __init__(self, arguments: list[Any], reverse: bool) -> None:
        super().__init__()
        self._arguments, self._reverse = {id(leaf) for leaf in arguments}, reverse
        self.found = NOTHING

    def has_no_derivative(self, eqn: Equation) -> bool:
        return is_callback(eqn) or (self._reverse and isinstance(construct_of(eqn), While))

    def constant(self, value: Any) -> Facts:
        return _ACTIVE if id(value) in self._arguments else NOTHING

    def op(self, eqn: Equation, call: Call, operand: Facts) -> Facts:
        return NOTHING if call.passive else operand | {eqn}

    def equation(self, eqn: Equation, inputs: list[Facts]) -> list[Facts]:
        given, whole = joined(inputs), isinstance(construct_of(eqn), While | CustomRule | LinearSolve)
        if eqn.primitive is jaxprs.stop_gradient_p:
            return [NOTHING]
        if given >= _ACTIVE or not (whole or is_callback(eqn)):
            outputs = super().equation(eqn, inputs)
        else:
            given |= {eqn} if whole and EFFECT in eqn.effects else NOTHING
            self.found |= given if self.has_no_derivative(eqn) else NOTHING
            outputs = [given] * len(eqn.outvars)
        floats = (has_tangent(var.aval) for var in eqn.outvars)
        return [(facts & _ACTIVE or facts) if kept else NOTHING for facts, kept in zip(outputs, floats, strict=True)]


def _left_off(jaxpr: Jaxpr, arguments: list[Any], reverse: bool) -> Facts:
    constants = _ConstantsThatMustStay(arguments, reverse)
    if EFFECT in jaxpr.effects and any(map(constants.has_no_derivative, jaxprs.equations_in(jaxpr))):
        constants.follow(jaxpr, [])
    return constants.found


def _warn_of_closure() -> None:
    warnings.warn_explicit(
        "A custom derivative closes over a value that the differentiated function computes, so auto_order cannot order "
        "that function, and each rank differentiates the ops whose operands it sees vary. Pass the value to the rule "
        "as an argument or a residual.",
        ScheduleWarning,
        *source_lines.calling_site(),
    )


def _is_from_filter_jvp(f: Callable[..., Any]) -> bool:
    return jaxprs.is_from_equinox(f) and "filter_jvp" in getattr(f, "__qualname__", "")


def _sorted_by_tangent(result: Any) -> Any:
    """Equinox's `filter_jvp` sorts results by the class of their tracers, and drops the tangents of its second part.

    It saw the tracers of a jaxpr, and so has put all arrays there.
    """
    _, arrays, others = result
    varying = jax.tree.map(lambda y: y if transformations.carries_tangent(y) else None, arrays)
    return varying, jax.tree.map(lambda y: None if transformations.carries_tangent(y) else y, arrays), others


def order_differentiated(f: Callable[..., Any], has_aux: bool, reverse: bool) -> Callable[..., Any]:
    if not contexts.is_under_auto_order() or effect.evaluates_while_tracing():
        return f

    @functools.wraps(f)
    def ordered(*args: Any) -> Any:
        leaves: list[Any] = []
        staged: list[int] = []
        tree, auxiliary = None, 0

        def flat() -> list[Any]:
            """Auxiliary results may be any objects, and only the tracers among them need to pass through the jaxpr."""
            nonlocal tree, auxiliary
            result = f(*args)
            leaves[:], tree = jax.tree.flatten(result)
            is_pair = has_aux and isinstance(result, tuple | list) and len(result) == 2
            main = len(jax.tree.leaves(result[0])) if is_pair else len(leaves)
            staged[:] = [
                i for i, y in enumerate(leaves) if isinstance(y, jax.core.Tracer) or (i < main and jaxprs.is_array(y))
            ]
            auxiliary = sum(index >= main for index in staged)
            return [leaves[index] for index in staged]

        jaxpr, arguments = jax.make_jaxpr(source_lines.named_after(f, flat))(), jax.tree.leaves(args)
        with captured_by_rules() as captured:
            traffic = jaxpr_traffic(jaxpr)
        # JAX runs a rule only now that the function has been traced, and such a value no longer exists.
        if any(jaxprs.is_traced_in(value, jaxpr) for value in captured):
            if Traffic.MESSAGES in traffic:
                _warn_of_closure()
            return f(*args)
        mode = Mode(spmd=contexts.promised_same(), left_off=_left_off(jaxpr, arguments, reverse))
        for index, output in zip(staged, on_one_chain(jaxpr, arguments, mode, auxiliary), strict=True):
            leaves[index] = output
        result = jax.tree.unflatten(tree, leaves)  # type: ignore[arg-type]
        return _sorted_by_tangent(result) if _is_from_filter_jvp(f) else result

    return ordered
