"""Values that follow from a program's constants alone. Each is computed only if a peer or a predicate needs it."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from tokenize_pass.jax_internals import jaxprs
from tokenize_pass.jax_internals.jaxprs import Equation
from tokenize_pass.primitives import chain

_LARGEST = 1 << 16  # elements; what is larger is data, not an address


@dataclasses.dataclass(eq=False)
class Known:
    compute: Callable[..., Any] | None
    inputs: Sequence[Known] = ()
    result: Any = None
    row: Known | None = None  # what each row is, if a scan stacked one value

    def get(self) -> Any:
        pending = [self]  # not recursive, since a counter's history is as long as its loop
        while pending:
            top = pending[-1]
            missing = [value for value in top.inputs if value.compute is not None]
            if missing:
                pending += missing
                continue
            if top.compute is not None:
                top.result, top.compute = top.compute(*(value.result for value in top.inputs)), None
            pending.pop()
        return self.result


class Handle(NamedTuple):
    """The result of a nonblocking op, on its way to the wait."""

    request: int


Value = Known | Handle | None  # None: only the run can tell


def constant(value: Any) -> Known | None:
    return None if isinstance(value, jax.core.Tracer) else Known(None, result=value)


def derived(compute: Callable[..., Any], *inputs: Value) -> Known | None:
    known = [value for value in inputs if isinstance(value, Known)]
    return Known(compute, known) if len(known) == len(inputs) else None


def item(value: Value, index: int) -> Known | None:
    return derived(lambda whole: whole[index], value)


def repeated(row: Value, count: int) -> Known | None:
    if not isinstance(row, Known):
        return None
    return Known(lambda one: jax.lax.broadcast(one, (count,)), [row], row=row)


def stacked(rows: Sequence[Value]) -> Known | None:
    return derived(lambda *all_rows: jax.numpy.stack(all_rows), *rows)


def integers(value: Value) -> Any:
    """The value as a Python scalar or list, or None if it is not known."""
    if not isinstance(value, Known):
        return None
    with jax.core.eval_context():
        return np.asarray(value.get()).tolist()


def _is_small(atom: Any) -> bool:
    return isinstance(atom.aval, jax.core.ShapedArray) and math.prod(atom.aval.shape) <= _LARGEST


def results(eqn: Equation, inputs: Sequence[Value]) -> Sequence[Value]:
    """The outputs of an equation that does not communicate."""
    if eqn.primitive is chain.close_p:
        return inputs[1:]
    if eqn.primitive is chain.open_p:
        return [None]
    for value in inputs:
        if isinstance(value, Handle):
            return [value] * len(eqn.outvars)
    if None in inputs or eqn.effects or not all(map(_is_small, (*eqn.invars, *eqn.outvars))):
        return [None] * len(eqn.outvars)
    outputs = derived(lambda *arguments: jaxprs.rebind(eqn, arguments), *inputs)
    return [item(outputs, index) for index in range(len(eqn.outvars))]
