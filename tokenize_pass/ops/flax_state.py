"""Marks an NNX module without cutting it off from the state that it updates in place. Nothing here imports Flax."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import jax

from tokenize_pass.primitives.chain import has_tangent


def marked_by(mark: Callable[[Any], Any], x: Any) -> Any:
    """`mark(x)`, in which every NNX variable but a parameter is still the original, so that its updates reach `x`."""
    nnx = sys.modules.get("flax.nnx")
    if nnx is None:
        return mark(x)
    parts, tree = jax.tree.flatten(x, lambda part: isinstance(part, nnx.Variable))
    # By identity, since one variable may stand in several places, and must be marked once.
    shared = {id(part): part for part in parts if isinstance(part, nnx.Variable) and not isinstance(part, nnx.Param)}
    if not shared:
        return mark(x)

    def may_be_trained(variable: Any) -> bool:
        traced = (leaf for leaf in jax.tree.leaves(variable) if isinstance(leaf, jax.core.Tracer))
        is_state = isinstance(variable, nnx.BatchStat | nnx.Cache | nnx.Intermediate | nnx.RngState)
        return not is_state and any(has_tangent(jax.typeof(leaf)) for leaf in traced)

    in_place = list(filter(may_be_trained, shared.values()))
    copied = [None if id(part) in shared else part for part in parts]
    copied, values = mark((copied, [variable.get_raw_value() for variable in in_place]))
    for variable, value in zip(in_place, values, strict=True):
        variable.set_raw_value(value)
    return jax.tree.unflatten(tree, [shared.get(id(part), copy) for part, copy in zip(parts, copied, strict=True)])
