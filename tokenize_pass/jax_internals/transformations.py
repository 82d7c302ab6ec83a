"""JAX's transformations of a whole jaxpr, for the rules of a primitive that holds one."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax._src import core, pjit
from jax._src.interpreters import ad, batching
from jax._src.interpreters import partial_eval as pe

from tokenize_pass.jax_internals import source_lines
from tokenize_pass.jax_internals.jaxprs import Jaxpr, constants_as_arguments, variables


class Halves(NamedTuple):
    known: Jaxpr  # from the known inputs to the known outputs and then the residuals
    unknown: Jaxpr  # from the residuals and then the unknown inputs to the unknown outputs
    unknown_outputs: list[bool]


def with_tangents(jaxpr: Jaxpr, nonzero: Sequence[bool]) -> tuple[Jaxpr, Sequence[bool]]:
    """The tangents follow the inputs and the outputs. Also says which outputs have one."""
    return ad.jvp_jaxpr(jaxpr, nonzero, False)


def carries_tangent(value: Any) -> bool:
    """In the `jax.jvp` that is running now."""
    return isinstance(value, ad.JVPTracer) and value._trace.main is core.trace_ctx.trace.main


def batched(jaxpr: Jaxpr, axis: Any, mapped: Sequence[bool]) -> tuple[Jaxpr, Sequence[bool]]:
    """The batch is on axis 0. Also says which outputs have one."""
    return batching.batch_jaxpr(jaxpr, axis, mapped, False)


def halves(jaxpr: Jaxpr, unknown: Sequence[bool]) -> Halves:
    first, second, outputs, _ = pe.partial_eval_jaxpr_nounits(jaxpr, unknown, False)
    return Halves(first, second, outputs)


def pull_back(jaxpr: Jaxpr, inputs: Sequence[Any], cotangents: Sequence[Any]) -> list[Any]:
    """The cotangents of those inputs of a linear jaxpr that are undefined, None for zero."""
    # As JAX does in one process. Some of Equinox's rules fail on a cotangent of zero.
    live, _ = pe.dce_jaxpr(constants_as_arguments(jaxpr), used := [type(ct) is not ad.Zero for ct in cotangents], True)
    seeds = list(itertools.compress(cotangents, used))
    results = ad.backward_pass(live, False, (), [*jaxpr.consts, *inputs], seeds)[len(jaxpr.consts) :]
    return [
        y if ad.is_undefined_primal(x) and not isinstance(y, ad.Zero) else None
        for x, y in zip(inputs, results, strict=True)
    ]


def split_with(primitive: core.Primitive, split: Callable[..., tuple[Any, Any, list[bool]]]) -> None:
    """Lets JAX part an equation into what it can run now and what must wait for the tangents.

    `split(unknown_inputs, **params)` gives the parameters of both parts, which are laid out as `Halves` are, and says
    which outputs are unknown.
    """

    def while_tracing(trace: Any, *tracers: Any, **params: Any) -> list[Any]:
        unknown = [not tracer.pval.is_known() for tracer in tracers]
        if not any(unknown):
            return trace.default_process_primitive(primitive, tracers, params)
        first, second, late = split(unknown, **params)
        now, later = _parted(tracers, unknown)
        results = primitive.bind(*(tracer.pval.get_known() for tracer in now), **first)
        count = late.count(False)
        parts = iter(results), iter(trace.default_process_primitive(primitive, [*results[count:], *later], second))
        return [next(parts[is_late]) for is_late in late]

    def under_checkpoint(saveable: Any, unknown: Sequence[bool], instantiated: Any, eqn: Any) -> Any:
        if not any(unknown):
            return eqn, None, [False] * len(eqn.outvars), [False] * len(eqn.outvars), []
        first, second, late = split(unknown, **eqn.params)
        (now, later), (early_outputs, late_outputs) = _parted(eqn.invars, unknown), _parted(eqn.outvars, late)
        types, _ = primitive.abstract_eval(*(atom.aval for atom in now), **first)
        saved = [core.Var(aval) for aval in types[len(early_outputs) :]]
        known = eqn.replace(invars=now, outvars=[*early_outputs, *saved], params=first)
        return known, eqn.replace(invars=[*saved, *later], outvars=late_outputs, params=second), late, late, saved

    pe.custom_partial_eval_rules[primitive] = while_tracing
    pe.partial_eval_jaxpr_custom_rules[primitive] = under_checkpoint


class Recomputed(NamedTuple):
    first: Callable[..., tuple[Sequence[Any], Any]]  # from the operands to the results and a pytree to save
    again: Callable[..., Sequence[Any]]  # from that pytree and the operands to the results


def recomputed_body(eqn: Any) -> Jaxpr | None:
    """What it holds, if it is a `jit` that `recompute_with` has made because JAX allows it one equation only."""
    return eqn.params["jaxpr"] if eqn.primitive is pjit.jit_p and eqn.params["name"] == "recomputed_op" else None


def recompute_with(primitive: core.Primitive, choose: Callable[..., Recomputed | None]) -> None:
    """A checkpoint saves the results of an equation that has an effect, unless `choose(**params)` says otherwise."""

    def as_equation(like: Any, function: Callable[..., Any], inputs: Sequence[Any]) -> tuple[Any, Any]:
        with source_lines.standing_for(like):
            body, shapes = jax.make_jaxpr(function, return_shape=True)(*(atom.aval for atom in inputs))

        def recomputed_op(*args: Any) -> Any:
            return core.jaxpr_as_fun(body)(*args)

        (eqn,) = jax.make_jaxpr(jax.jit(recomputed_op))(*body.in_avals).eqns
        return eqn.replace(invars=list(inputs), source_info=like.source_info), shapes

    def under_checkpoint(saveable: Any, unknown: Sequence[bool], instantiated: Sequence[bool], eqn: Any) -> Any:
        yes, no = [True] * len(eqn.outvars), [False] * len(eqn.outvars)
        missing = variables(atom for atom, has in zip(eqn.invars, instantiated, strict=True) if not has)
        if any(unknown):
            return None, eqn, yes, yes, missing
        if (way := choose(**eqn.params)) is None:
            return eqn, None, no, no, []
        first, (_, kept) = as_equation(eqn, way.first, eqn.invars)
        saved, tree = first.outvars[len(eqn.outvars) :], jax.tree.structure(kept)

        def again(*values: Any) -> Sequence[Any]:
            return way.again(jax.tree.unflatten(tree, values[: len(saved)]), *values[len(saved) :])

        second, _ = as_equation(eqn, again, [*saved, *eqn.invars])
        first, second = first.replace(outvars=[*eqn.outvars, *saved]), second.replace(outvars=eqn.outvars)
        return first, second, no, yes, [*missing, *saved]

    pe.partial_eval_jaxpr_custom_rules[primitive] = under_checkpoint


def _parted(values: Sequence[Any], second: Sequence[bool]) -> tuple[list[Any], list[Any]]:
    parts: tuple[list[Any], list[Any]] = [], []
    for value, is_second in zip(values, second, strict=True):
        parts[is_second].append(value)
    return parts
