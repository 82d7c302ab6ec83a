"""The rule for `jax.custom_batching.custom_vmap`: the chain runs through the function, and through its own rule."""

from __future__ import annotations

from typing import Any

import jax
from jax import lax

from tokenize_pass.jax_internals import custom_rules, named_axes
from tokenize_pass.jax_internals.constructs import CustomVmap
from tokenize_pass.primitives.chain import open_chain
from tokenize_pass.rewrite.interpreter import Chain, Rule, RuleContext, Threaded, detached_if_passive, thread
from tokenize_pass.rewrite.order import tracing_for_the_pass


@detached_if_passive
def _custom_vmap(context: RuleContext, chain: Chain, inputs: list[Any]) -> Threaded:
    axes = named_axes.bound()

    def plain(token: Any, inputs: list[Any]) -> tuple[Any, list[Any]]:
        end, outputs = thread(context.construct.body, context.mode, Chain(token), inputs)
        return end.token, outputs

    def batched(size: int, mapped: list[Any], token: Any, inputs: list[Any]) -> tuple[Any, Any]:
        # The user's rule expects a batched argument. Here only the chain is, or only tangents, which JAX maps itself.
        if not any(mapped[1]):
            results = (jax.vmap(plain, (0, None)) if mapped[0] else plain)(token, inputs)
            return results, jax.tree.map(lambda _: mapped[0], results)
        flags: list[bool] = []

        def by_own_rule(*operands: Any) -> list[Any]:
            outputs, flags[:] = custom_rules.run_custom_vmap(context.eqn, operands, mapped[1])
            return outputs

        with named_axes.binding(axes), tracing_for_the_pass():
            end, outputs = thread(jax.make_jaxpr(by_own_rule)(*inputs), context.mode, Chain(open_chain(token)), inputs)
        return (lax.broadcast(end.token, (size,)), outputs), (True, flags)

    function = jax.custom_batching.custom_vmap(plain)
    function.def_vmap(batched)
    token, outputs = function(chain.head, inputs)
    return chain.advanced(token), outputs


RULES: dict[Any, Rule] = {CustomVmap: _custom_vmap}
