"""Hides the communication effect of an outermost call from `jax.jit`.

The program becomes the parameter of one equation without effects. It keeps its XLA token inside. The equation also
takes the completion of the call before and gives its own, which orders it among other calls.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import mlir

from tokenize_pass.jax_internals import effect, jaxprs
from tokenize_pass.jax_internals.effect import EFFECT
from tokenize_pass.jax_internals.jaxprs import Jaxpr
from tokenize_pass.optimise.pipeline import for_lowering

boundary_p = Primitive("effect_boundary")
boundary_p.multiple_results = True


def _bind(completion: Any, closed: Jaxpr, args: Sequence[Any]) -> Sequence[Any]:
    program, needed = jaxprs.closure_converted(closed, args)
    return boundary_p.bind(completion, *needed, program=program)


def _lower(ctx: mlir.LoweringRuleContext, completion: Any, *args: Any, program: Jaxpr) -> list[Any]:
    return [completion, *effect.lower_with_own_xla_token(ctx, for_lowering(program), args)]


boundary_p.def_abstract_eval(lambda completion, *args, program: [completion, *(var.aval for var in program.outvars)])
jaxprs.expand_high_level_with(boundary_p, _bind)
mlir.register_lowering(boundary_p, _lower)


def with_effect_hidden(function: Callable[[], Any], completion: Any) -> tuple[Any, Any]:
    """The completion of `function`, and its result. The completion is None if `function` does not use the one given."""
    if effect.jit_is_disabled():
        return None, function()
    closed, shapes = jax.make_jaxpr(function, return_shape=True)()
    # The check of key reuse cannot look behind the boundary.
    if set(closed.effects) == {EFFECT} and not jax.config.jax_debug_key_reuse:  # type: ignore[attr-defined]
        completion, *outputs = _bind(completion, closed, ())
    else:
        # Any other effect costs the fast dispatch anyway, and JAX then passes its own token on.
        completion, outputs = None, jax.core.eval_jaxpr(closed.jaxpr, closed.consts)
    return completion, jax.tree.unflatten(jax.tree.structure(shapes), outputs)
