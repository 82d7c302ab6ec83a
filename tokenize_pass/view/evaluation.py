"""Traces a loop or a branch again, with a function of the caller's that runs its bodies."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from jax import lax

from tokenize_pass.jax_internals.constructs import Branches, Scan, While
from tokenize_pass.jax_internals.jaxprs import Jaxpr

Run = Callable[[Jaxpr, Sequence[Any]], list[Any]]


def with_bodies_run_by(run: Run, construct: Branches | Scan | While, inputs: Sequence[Any]) -> list[Any]:
    """The same construct, for inputs whose shapes may have changed."""
    if isinstance(construct, Branches):
        branches = [lambda operands, branch=branch: run(branch, operands) for branch in construct.branches]
        return lax.switch(inputs[0], branches, list(inputs[1:]))
    if isinstance(construct, Scan):
        return _scan(run, construct, inputs)
    return _while(run, construct, inputs)


def _scan(run: Run, scan: Scan, inputs: Sequence[Any]) -> list[Any]:
    constants, initial, xs = scan.split(inputs)

    def body(carry: list[Any], row: list[Any]) -> tuple[list[Any], list[Any]]:
        outputs = run(scan.body, [*constants, *carry, *row])
        return outputs[: scan.carried], outputs[scan.carried :]

    carry, ys = lax.scan(body, initial, xs, scan.length, scan.reverse, scan.unroll)
    return [*carry, *ys]


def _while(run: Run, loop: While, inputs: Sequence[Any]) -> list[Any]:
    for_condition, for_body, initial = loop.split(inputs)

    def goes_on(carry: list[Any]) -> Any:
        return run(loop.condition, [*for_condition, *carry])[0]

    def advanced(carry: list[Any]) -> list[Any]:
        return run(loop.body, [*for_body, *carry])

    if not loop.condition.out_avals[0].shape:
        return lax.while_loop(goes_on, advanced, initial)

    def advance_some(state: tuple[Any, list[Any]]) -> tuple[Any, list[Any]]:
        """A batched loop runs until its last member ends, and holds the others still."""
        going, old = state
        chosen = [lax.broadcast_in_dim(going, value.shape, range(going.ndim)) for value in old]
        new = list(map(lax.select, chosen, advanced(old), old))
        return goes_on(new), new

    return lax.while_loop(lambda state: state[0].any(), advance_some, (goes_on(initial), initial))[1]
