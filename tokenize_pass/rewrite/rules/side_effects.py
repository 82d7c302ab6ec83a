"""The rule that puts the user's own side effects, such as an `io_callback`, on the chain."""

from __future__ import annotations

from typing import Any

from tokenize_pass.jax_internals import jaxprs
from tokenize_pass.primitives.chain import keep_chain
from tokenize_pass.primitives.side_effect import in_order, side_effect_p
from tokenize_pass.rewrite.classify import Traffic
from tokenize_pass.rewrite.interpreter import Chain, Rule, RuleContext, Threaded


def _side_effect(context: RuleContext, chain: Chain, inputs: list[Any]) -> Threaded:
    # A new token, since a scan would take one that comes out as it went in for a constant.
    token, eqn = keep_chain(chain.head), context.eqn
    if eqn.primitive is side_effect_p:
        return chain.advanced(token), jaxprs.rebind(eqn, [token, *inputs[1:]])
    return chain.advanced(token), in_order(token, lambda *operands: jaxprs.rebind(eqn, operands), inputs)


RULES: dict[Any, Rule] = {Traffic.SIDE_EFFECT: _side_effect}
