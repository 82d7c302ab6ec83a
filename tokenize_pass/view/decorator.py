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
    """As `auto_order`, for a function that computes with global arrays.

    A global array has the shape of the whole, but each rank holds only its block. `Partition.join` makes one. Code that
    was written for one process runs on it unchanged, and each reduction along a split axis becomes an allreduce.

    Args:
        f: The function. Its arguments and results are blocks, or values that are the same on all ranks.
        **options: Those of `auto_order`.

    Returns:
        The compiled function.

    Transpose:
        That of the same code in one process.

    Trap:
        What needs the whole array on one rank raises `NotImplementedError`: a sort, a dense factorisation, or an index
        along the split axis.

    Example:
        ```python
        rows = tp.Partition(rank + 1)

        @tp.global_view
        def centred(block):
            x = rows.join(block)
            return rows.block(x - x.mean())

        assert centred(jnp.array([0.0, 3.0, 6.0])[rows.slice]).tolist() == [-3, 0, 3][rows.slice]
        ```
    """
    decorate = ordering("global_view", options, _in_view)
    return decorate if f is None else decorate(f)
