"""Reductions and products along a split axis: each rank does its part, and an allreduce combines the parts."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax

from tokenize_pass.ir.call import Call, Communicator, Reduction, Site
from tokenize_pass.ir.kinds import Kind
from tokenize_pass.jax_internals import jaxprs, source_lines
from tokenize_pass.jax_internals.jaxprs import Equation
from tokenize_pass.ops import bind
from tokenize_pass.view import layouts
from tokenize_pass.view.axis_rules import Reduced, relations, size_of
from tokenize_pass.view.inference import Inference

_REDUCTIONS = {
    "reduce_sum": Reduction.SUM,
    "dot_general": Reduction.SUM,
    "conv_general_dilated": Reduction.SUM,
    "scatter-add": Reduction.SUM,
    "scatter-max": Reduction.MAX,
    "scatter-min": Reduction.MIN,
    "reduce_prod": Reduction.PROD,
    "reduce_max": Reduction.MAX,
    "reduce_min": Reduction.MIN,
    "reduce_and": Reduction.BAND,
    "reduce_or": Reduction.BOR,
    "reduce_xor": Reduction.BXOR,
}
_COMBINE: dict[Reduction, Callable[[Any, Any], Any]] = {
    Reduction.SUM: jnp.add,
    Reduction.PROD: jnp.multiply,
    Reduction.MAX: jnp.maximum,
    Reduction.MIN: jnp.minimum,
    Reduction.BAND: jnp.bitwise_and,
    Reduction.BOR: jnp.bitwise_or,
    Reduction.BXOR: jnp.bitwise_xor,
}


class Parts(NamedTuple):
    """This rank's parts of one result, by the communicators over which each is still to be reduced."""

    reduction: Reduction
    site: Site
    by_comms: dict[frozenset[Communicator], Any]

    def add(self, comms: frozenset[Communicator], part: Any) -> None:
        known = self.by_comms.get(comms)
        self.by_comms[comms] = part if known is None else _COMBINE[self.reduction](known, part)


def split_reductions(eqn: Equation, inference: Inference) -> list[Reduced]:
    if not any(map(inference.layout, eqn.invars)):
        return []
    return [one for one in relations(eqn) if isinstance(one, Reduced) and inference.axis(one.places[0])]


def own_parts(eqn: Equation, inputs: Sequence[Any], inference: Inference) -> Parts:
    reduced = split_reductions(eqn, inference)
    parts = Parts(_REDUCTIONS[eqn.primitive.name], source_lines.site_outside_libraries(eqn), {})
    inputs, first = list(inputs), int(eqn.primitive.name.startswith("scatter"))
    if eqn.primitive.name == "scatter-add":
        parts.add(frozenset(), inputs[0])
        inputs[0] = jnp.zeros_like(inputs[0])
    all_runs = [layouts.runs(inference.axis(one.places[0]), size_of(one.places[0])) for one in reduced]
    for runs in itertools.product(*all_runs):
        operands = list(inputs)
        for one, run in zip(reduced, runs, strict=True):
            for position, (_, axis) in enumerate(one.places, first):
                operands[position] = lax.slice_in_dim(operands[position], run.start, run.stop, axis=axis)
        parts.add(frozenset().union(*(run.comms for run in runs)), jaxprs.rebind(eqn, operands)[0])
    return parts


def completed(batch: Sequence[Parts]) -> list[Any]:
    """The results. All parts of one dtype, reduction and communicator share an allreduce."""
    for comm in layouts.by_age({comm for parts in batch for comms in parts.by_comms for comm in comms}):
        groups: dict[Any, list[tuple[Parts, frozenset[Communicator]]]] = {}
        for parts in batch:
            for comms, part in parts.by_comms.items():
                if comm in comms:
                    groups.setdefault((parts.reduction, part.dtype), []).append((parts, comms))
        for (reduction, _), group in groups.items():
            call = Call(Kind.ALLREDUCE, comm, group[0][0].site, reduction=reduction, passive=True, fused=len(group))
            results = bind.collective(call, None, [parts.by_comms.pop(comms) for parts, comms in group])
            for (parts, comms), result in zip(group, results, strict=True):
                parts.add(comms - {comm}, result)
    return [parts.by_comms[frozenset()] for parts in batch]


def position_of_extreme(eqn: Equation, x: Any, inference: Inference) -> Any:
    """`argmax` or `argmin`: the first place of the extreme, or of a NaN."""
    (number,), dtype = eqn.params["axes"], eqn.params["index_dtype"]
    place, site = (eqn.invars[0], number), source_lines.site_outside_libraries(eqn)
    axis, size = inference.axis(place), size_of(place)

    def everywhere(reduction: Reduction, values: Any) -> Any:
        own = (lax.reduce_max if reduction is Reduction.MAX else lax.reduce_min)(values, [number])
        return completed([Parts(reduction, site, {frozenset(layouts.comms_of([axis])): own})])[0]

    x = x.astype(jnp.int8) if x.dtype == bool else x
    best = jnp.expand_dims(everywhere(Reduction.MAX if eqn.primitive.name == "argmax" else Reduction.MIN, x), number)
    places = lax.broadcast_in_dim(layouts.positions(axis, size).astype(dtype), x.shape, [number])
    return everywhere(Reduction.MIN, jnp.where((x == best) | jnp.isnan(x), places, size))
