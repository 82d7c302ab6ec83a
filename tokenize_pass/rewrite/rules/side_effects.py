"""Rules that put the user's own side effects, such as an `io_callback`, on the chain."""

from __future__ import annotations

from typing import Any

from jax import lax
from jax.interpreters import ad

from tokenize_pass.jax_internals import jaxprs
from tokenize_pass.primitives.chain import keep_chain
from tokenize_pass.primitives.gate import gate_p
from tokenize_pass.rewrite.classify import Traffic
from tokenize_pass.rewrite.interpreter import Chain, Rule, RuleContext, Threaded


def _gate(context: RuleContext, chain: Chain, inputs: list[Any]) -> Threaded:
    # A new token, since a scan would take one that comes out as it went in for a constant.
    token = keep_chain(chain.head)
    return chain.advanced(token), [gate_p.bind(token)]


def _side_effect(context: RuleContext, chain: Chain, inputs: list[Any]) -> Threaded:
    def run() -> list[Any]:
        outputs = jaxprs.rebind(context.eqn, inputs)
        gate_p.bind()
        return outputs

    chain, (is_open,) = _gate(context, chain, [])
    return chain, lax.cond(is_open, run, lambda: [ad.zeros_like_aval(var.aval) for var in context.eqn.outvars])


RULES: dict[Any, Rule] = {gate_p: _gate, Traffic.SIDE_EFFECT: _side_effect}
