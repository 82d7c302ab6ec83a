"""The primitive that puts the user's own side effects in order with the messages.

A foreign call takes no XLA token, and may have no operand or result to hang on one. So it runs in a `cond` whose
predicate comes from a gate, and whose branch ends in another. A gate is always open, but XLA cannot know that, and it
takes and gives the XLA token. Its operands are tokens of the chain, which keep JAX from moving it out of a loop.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from tokenize_pass.backend import custom_call
from tokenize_pass.jax_internals import effect
from tokenize_pass.jax_internals.constructs import Branches, construct_of
from tokenize_pass.jax_internals.effect import EFFECT
from tokenize_pass.jax_internals.jaxprs import Equation

_PREDICATE = jax.core.ShapedArray((), np.dtype(bool))

gate_p = Primitive("gate")


def is_gated(eqn: Equation) -> bool:
    """Whether it is such a `cond`."""
    choice = construct_of(eqn)
    return isinstance(choice, Branches) and any(
        inner.primitive is gate_p and not inner.invars for inner in choice.branches[-1].eqns
    )


def _jvp(tokens: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
    return gate_p.bind(*tokens), ad.Zero(_PREDICATE.to_tangent_aval())


def _lower(ctx: mlir.LoweringRuleContext, *tokens: Any) -> list[Any]:
    xla_token, results = custom_call.fence(ctx.tokens_in.get(EFFECT), [mlir.ir_constant(np.True_)])
    effect.pass_xla_token_on(ctx, xla_token)
    return results


gate_p.def_impl(lambda *tokens: jax.numpy.asarray(True))
gate_p.def_effectful_abstract_eval(lambda *tokens: (_PREDICATE, {EFFECT}))
ad.primitive_jvps[gate_p] = _jvp
batching.fancy_primitive_batchers[gate_p] = lambda axis, tokens, dims: (gate_p.bind(*tokens), None)
mlir.register_lowering(gate_p, _lower)
