"""`global_view`, which stands where `auto_order` would."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Unpack, overload

import jax
from jax.extend.core import ClosedJaxpr

from tokenize_pass.decorator import Options, Ordered, P, R, ordering
from tokenize_pass.jax_internals import jaxprs, source_lines
from tokenize_pass.view.primitive import view_p
from tokenize_pass.view.program import Port, Program

_is_in_view = jax.make_user_context(default_value=False)


def _in_view(function: Callable[[], Any]) -> Any:
    """A view inside another is part of it, so global arrays may pass between them."""
    if _is_in_view.value:
        return function()
    with _is_in_view(True):
        closed, shapes = jax.make_jaxpr(function, return_shape=True)()
    jaxpr = ClosedJaxpr(jaxprs.constants_as_arguments(closed), ())
    ports = [Port()] * len(jaxpr.in_avals), [Port()] * len(jaxpr.out_avals)
    outputs = view_p.bind(*closed.consts, program=Program(jaxpr, *ports, source_lines.definition_site(function)))
    return jax.tree.unflatten(jax.tree.structure(shapes), outputs)


@overload
def global_view(f: Callable[P, R], **options: Unpack[Options]) -> Ordered[P, R]: ...


@overload
def global_view(**options: Unpack[Options]) -> Callable[[Callable[P, R]], Ordered[P, R]]: ...


def global_view(f: Callable[..., Any] | None = None, **options: Unpack[Options]) -> Any:
    """As `auto_order`, for a function that computes with global arrays, which a `Partition` makes of the ranks' blocks.

    Code that was written for one process runs on them unchanged, and each reduction along a split axis becomes an
    allreduce. Arguments and results are blocks, or values that are the same on all ranks.
    """
    decorate = ordering("global_view", options, _in_view)
    return decorate if f is None else decorate(f)
