"""The pass as a whole: trace a function, open a chain on its inputs, thread it, and close it on its outputs."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import Literal

from tokenize_pass.jax_internals import custom_rules, jaxprs
from tokenize_pass.jax_internals.constructs import Jit, construct_of
from tokenize_pass.jax_internals.jaxprs import Jaxpr, stop_gradient_p
from tokenize_pass.primitives import chain, contexts
from tokenize_pass.rewrite.classify import jaxpr_traffic
from tokenize_pass.rewrite.interpreter import Chain, Mode, thread


def _stopped_outputs(jaxpr: Jaxpr) -> list[bool]:
    """Which outputs come straight from `stop_gradient`. They are the user's way to keep one off the chain."""
    jaxpr = jaxprs.unclosed(jaxpr)
    outputs = set(jaxprs.variables(jaxpr.outvars))
    stopped = set()
    for eqn in jaxpr.eqns:
        if eqn.primitive is stop_gradient_p:
            stopped.update(eqn.outvars)
        elif isinstance(inner_call := construct_of(eqn), Jit) and not outputs.isdisjoint(eqn.outvars):
            inner = _stopped_outputs(inner_call.body)
            stopped.update(var for var, stop in zip(eqn.outvars, inner, strict=True) if stop)
    return [not isinstance(var, Literal) and var in stopped for var in jaxpr.outvars]


def _off_the_chain(jaxpr: Jaxpr) -> list[bool]:
    # One of JAX's own tokens, which programs for the older mpi4jax return, has no tangent to close on.
    arrays = [isinstance(aval, jax.core.ShapedArray) for aval in jaxpr.out_avals]
    floats = [array and chain.is_inexact(y.dtype) for array, y in zip(arrays, jaxpr.out_avals, strict=True)]
    stopped = _stopped_outputs(jaxpr)
    if all(itertools.compress(stopped, floats)):
        # Some cotangent must reach the chain, or this rank would not know that the backward pass is batched.
        stopped = [stop and not inexact for stop, inexact in zip(stopped, floats, strict=True)]
    return [stop or not array for stop, array in zip(stopped, arrays, strict=True)]


def _anchors(inputs: list[Any]) -> list[Any]:
    tracers = {id(value): value for value in inputs if isinstance(value, jax.core.Tracer)}.values()
    values = [value[...] if isinstance(value, jax.Ref) else value for value in tracers]
    return [value for value in values if isinstance(jax.typeof(value), jax.core.ShapedArray)]


@custom_rules.classic_constructs()
def run_ordered(function: Callable[[], Any], inputs: list[Any], *, spmd: bool) -> Any:
    """Evaluates `function` on one chain. `inputs` are its arguments, which it closes over if it uses them."""
    with contexts.same_on_all_ranks() if spmd else contextlib.nullcontext():
        jaxpr, shapes = jax.make_jaxpr(function, return_shape=True)()
    mode = Mode(spmd=spmd)
    if mode.chained in jaxpr_traffic(jaxpr):
        start = Chain(chain.open_chain(*_anchors([*inputs, *jaxpr.consts])))
        end, outputs = thread(jaxpr, mode, start, [])
        stopped = _off_the_chain(jaxpr)
        closed = iter(chain.close_chain(end.token, *(y for y, stop in zip(outputs, stopped, strict=True) if not stop)))
        outputs = [y if stop else next(closed) for y, stop in zip(outputs, stopped, strict=True)]
    else:
        outputs = jax.core.eval_jaxpr(jaxpr.jaxpr, jaxpr.consts)
    return jax.tree.unflatten(jax.tree.structure(shapes), outputs)
