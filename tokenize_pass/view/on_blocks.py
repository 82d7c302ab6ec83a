"""Runs a flattened global program on this rank's blocks."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
from jax import lax
from jax.extend.core import Literal

from tokenize_pass.ir.kinds import VIEW_ENDS
from tokenize_pass.jax_internals import jaxprs, source_lines
from tokenize_pass.jax_internals.constructs import construct_of
from tokenize_pass.jax_internals.jaxprs import Equation, Jaxpr
from tokenize_pass.primitives import chain
from tokenize_pass.primitives.communication import call_of
from tokenize_pass.view import contractions, layouts
from tokenize_pass.view.axis_rules import shape_of
from tokenize_pass.view.evaluation import with_bodies_run_by
from tokenize_pass.view.inference import Inference
from tokenize_pass.view.wiring import equations, wiring_of


class _Scope:
    """One jaxpr as it is run.

    A reduction waits for those after it that do not need its result, to share their allreduce. Whatever needs a result
    or has an effect waits with it. So what shares an allreduce does not depend on the code that differs between ranks.
    """

    def __init__(self, inference: Inference, values: dict[Any, Any]) -> None:
        self._inference, self._values = inference, values
        self._batch: dict[Any, contractions.Parts] = {}
        self._waiting: list[Equation] = []

    def read(self, atoms: Sequence[Any]) -> list[Any]:
        return [
            layouts.own_block(atom.val, self._inference.layout(atom))
            if isinstance(atom, Literal)
            else self._values[atom]
            for atom in atoms
        ]

    def take(self, eqn: Equation) -> None:
        is_ready = all(var in self._values for var in jaxprs.variables(eqn.invars))
        reduces = bool(contractions.split_reductions(eqn, self._inference))
        if reduces and eqn.primitive.name not in ("argmax", "argmin"):
            if not is_ready:
                self.finish()
            with source_lines.standing_for(eqn):
                self._batch[eqn.outvars[0]] = contractions.own_parts(eqn, self.read(eqn.invars), self._inference)
        elif reduces or self._holds_reductions(eqn):
            self.finish()
            self._run(eqn)
        elif self._batch and (eqn.effects or not is_ready):
            self._waiting.append(eqn)
        else:
            self._run(eqn)

    def finish(self) -> None:
        self._values.update(zip(self._batch, contractions.completed(list(self._batch.values())), strict=True))
        for eqn in self._waiting:
            self._run(eqn)
        self._batch, self._waiting = {}, []

    def _holds_reductions(self, eqn: Equation) -> bool:
        inner = (one for body in wiring.bodies for one in equations(body)) if (wiring := wiring_of(eqn)) else ()
        return any(contractions.split_reductions(one, self._inference) for one in inner)

    def _run(self, eqn: Equation) -> None:
        with source_lines.standing_for(eqn):
            self._values.update(zip(eqn.outvars, _results(eqn, self.read(eqn.invars), self._inference), strict=True))


def run_on_blocks(jaxpr: Jaxpr, args: Sequence[Any], inference: Inference) -> list[Any]:
    inner = jaxprs.unclosed(jaxpr)
    constants = zip(inner.constvars, jaxprs.constants_of(jaxpr), strict=True)
    values = {var: layouts.own_block(value, inference.layout(var)) for var, value in constants}
    scope = _Scope(inference, values | dict(zip(inner.invars, args, strict=True)))
    for eqn in inner.eqns:
        scope.take(eqn)
    scope.finish()
    return scope.read(inner.outvars)


def _results(eqn: Equation, inputs: list[Any], inference: Inference) -> Sequence[Any]:
    if wiring_of(eqn):
        construct: Any = construct_of(eqn)
        return with_bodies_run_by(lambda body, args: run_on_blocks(body, args, inference), construct, inputs)
    if (call := call_of(eqn)) is not None and call.kind in VIEW_ENDS:
        return [chain.EMPTY_TOKEN, *inputs]
    name = eqn.primitive.name
    types: list[Any] = [var.aval for var in eqn.outvars]
    shapes = [layouts.own_shape(shape_of(var), inference.layout(var)) for var in eqn.outvars]
    if name in ("empty", "empty2"):  # the ranks may compare it
        return [jax.numpy.zeros(shapes[0], types[0].dtype)]
    if not any(map(inference.layout, (*eqn.invars, *eqn.outvars))):
        return jaxprs.rebind(eqn, inputs)
    if contractions.split_reductions(eqn, inference):
        return [contractions.position_of_extreme(eqn, inputs[0], inference)]
    if name == "iota":
        (result,), number = eqn.outvars, eqn.params["dimension"]
        places = layouts.positions(inference.axis((result, number)), shape_of(result)[number])
        return [lax.broadcast_in_dim(places.astype(types[0].dtype), shapes[0], [number])]
    return jaxprs.rebind(eqn.replace(params=eqn.params | _own_params(eqn, shapes, inference)), inputs)


def _own_params(eqn: Equation, shapes: list[tuple[int, ...]], inference: Inference) -> dict[str, Any]:
    """Those that hold a length or a position."""
    params = eqn.params
    match eqn.primitive.name:
        case "broadcast_in_dim":
            return {"shape": shapes[0]}
        case "reshape":
            return {"new_sizes": shapes[0]}
        case "split":
            return {"sizes": tuple(shape[params["axis"]] for shape in shapes)}
        case "slice":
            layout = inference.layout(eqn.invars[0])
            return {name: layouts.own_shape(params[name], layout) for name in ("start_indices", "limit_indices")}
        case "dynamic_slice" | "gather":
            axes = [inference.axis((eqn.invars[0], number)) for number in range(len(params["slice_sizes"]))]
            own = map(layouts.own_offset, axes, shape_of(eqn.invars[0]))
            return {"slice_sizes": tuple(map(min, params["slice_sizes"], own))}
        case "pad":
            layout, padding = inference.layout(eqn.outvars[0]), params["padding_config"]
            inner = layouts.own_shape(shape_of(eqn.invars[0]), inference.layout(eqn.invars[0]))
            lows = layouts.own_shape([low for low, _, _ in padding], layout)
            sizes = zip(layout, padding, lows, inner, shapes[0], strict=True)
            return {"padding_config": tuple((low, n - low - m, 0) if axis else old for axis, old, low, m, n in sizes)}
        case "pure_callback":
            return {"result_avals": tuple(layouts.own_type(var.aval, inference.layout(var)) for var in eqn.outvars)}
    return {}
