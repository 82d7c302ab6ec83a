"""Rules for the constructs whose bodies the chain runs straight through."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import lax

from tokenize_pass.jax_internals import jaxprs
from tokenize_pass.jax_internals.constructs import Branches, Checkpoint, Inline, Jit, Scan, While
from tokenize_pass.jax_internals.jaxprs import Jaxpr
from tokenize_pass.rewrite.interpreter import Chain, Mode, Rule, RuleContext, Threaded, detached_if_passive, thread

_LoopState = tuple[Any, Chain, list[Any]]  # whether to go on, the chain, the carry


_jitted: weakref.WeakKeyDictionary[Jaxpr, dict[Mode, Callable[..., Threaded]]] = weakref.WeakKeyDictionary()


def _jit(context: RuleContext, chain: Chain, inputs: list[Any]) -> Threaded:
    """A helper that is called many times is threaded once."""
    body, mode = context.construct.body, context.mode
    by_mode = _jitted.setdefault(body, {})
    if mode not in by_mode:
        weak_body = weakref.ref(body)

        def threaded(chain: Chain, args: list[Any]) -> Threaded:
            return thread(weak_body(), mode, chain, args)

        threaded.__name__ = context.eqn.params["name"]
        by_mode[mode] = jax.jit(threaded)
    return by_mode[mode](chain, inputs)


def _inline(context: RuleContext, chain: Chain, inputs: list[Any]) -> Threaded:
    return thread(context.construct.body, context.mode, chain, inputs)


def _checkpoint(context: RuleContext, chain: Chain, inputs: list[Any]) -> Threaded:
    """JAX saves the results of equations with effects, so recomputing sends nothing again."""
    params = context.eqn.params
    body, shapes = jax.make_jaxpr(functools.partial(thread, context.construct.body, context.mode), return_shape=True)(
        chain, inputs
    )
    tokens_in = jax.tree.leaves(chain)
    # One flag for all operands: JAX loses count of separate ones when it saves what an op has received.
    prevent_cse = bool(np.any(params["prevent_cse"]))
    # Not through jax.checkpoint, which would forget that an equation of a backward pass is differentiated.
    params = params | {"jaxpr": jaxprs.constants_as_arguments(body), "prevent_cse": prevent_cse}
    outputs = context.eqn.primitive.bind(*body.consts, *tokens_in, *inputs, **params)
    return jax.tree.unflatten(jax.tree.structure(shapes), outputs)


def _cond(context: RuleContext, chain: Chain, inputs: list[Any]) -> Threaded:
    branches = [functools.partial(thread, branch, context.mode) for branch in context.construct.branches]
    return lax.switch(inputs[0], branches, chain, inputs[1:])


def _scan(context: RuleContext, chain: Chain, inputs: list[Any]) -> Threaded:
    scan: Scan = context.construct
    constants, initial, xs = scan.split(inputs)

    def body(state: tuple[Chain, list[Any]], row: list[Any]) -> tuple[tuple[Chain, list[Any]], list[Any]]:
        chain, outputs = thread(scan.body, context.mode, state[0], [*constants, *state[1], *row])
        return (chain, outputs[: scan.carried]), outputs[scan.carried :]

    (chain, carry), ys = lax.scan(body, (chain, initial), xs, scan.length, scan.reverse, scan.unroll)
    return chain, [*carry, *ys]


@detached_if_passive
def _while(context: RuleContext, chain: Chain, inputs: list[Any]) -> Threaded:
    """The condition runs once a round and its result is carried, since running it twice would send twice."""
    loop: While = context.construct
    for_condition, for_body, initial = loop.split(inputs)

    def decide(chain: Chain, carry: list[Any]) -> _LoopState:
        chain, (going,) = thread(loop.condition, context.mode, chain, [*for_condition, *carry])
        return going, chain, carry

    def advance(state: _LoopState) -> _LoopState:
        going, chain, carry = state
        chain, updated = thread(loop.body, context.mode, chain, [*for_body, *carry])
        if going.ndim:
            # A loop that was batched runs until its last member ends, and holds the others still.
            updated = [_select_rows(going, new, old) for new, old in zip(updated, carry, strict=True)]
        return decide(chain, updated)

    _, chain, outputs = lax.while_loop(lambda state: state[0].any(), advance, decide(chain, initial))
    return chain, outputs


def _select_rows(chosen: Any, new: Any, old: Any) -> Any:
    return lax.select(lax.broadcast_in_dim(chosen, old.shape, range(chosen.ndim)), new, old)


RULES: dict[Any, Rule] = {
    Jit: _jit,
    Inline: _inline,
    Checkpoint: _checkpoint,
    Branches: _cond,
    Scan: _scan,
    While: _while,
}
