"""Pads each rank's block of a grid with its neighbours' cells.

The axes take turns, and each sends the halo that the earlier ones have added. That brings the corners with two
messages an axis, where talking to all neighbours would take 8 in two dimensions and 26 in three.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from mpi4py import MPI

from tokenize_pass.backend.communicators import mpi_comm, resolve
from tokenize_pass.decorator import auto_order
from tokenize_pass.ir.call import Communicator, Site
from tokenize_pass.jax_internals import source_lines
from tokenize_pass.ops.blocking import sendrecv
from tokenize_pass.ops.signatures import keeps_type
from tokenize_pass.primitives import packing

# Far from the tags that people choose, and within the range of every MPI.
_UPWARD_TAG, _DOWNWARD_TAG = 16001, 16002


@keeps_type
def halo_exchange(x: Any, width: int | Sequence[int], comm: MPI.Cartcomm) -> Any:
    """This rank's block `x`, grown by `width` cells of its neighbours' blocks on each side, corners included.

    `x` is a pytree of fields without a halo. Their leading axes are those of `comm`, and any further axes are left as
    they are. `width` is one number, or one for each axis of `comm`. The result is this rank's window on the global
    field as `numpy.pad` would pad it: wrapped round on a periodic axis, and with zeros beyond a wall.

    Blocks may differ in size, as long as two neighbours' faces match. The transpose adds each halo cell to the cell
    that it is a copy of.
    """
    if not isinstance(comm, MPI.Cartcomm):
        raise TypeError(f"halo_exchange needs a communicator from Create_cart, not {type(comm).__name__}")
    return _exchange(x, resolve(comm), _checked_widths(width, comm.ndim), source_lines.calling_site())


def _checked_widths(width: Any, axes: int) -> tuple[int, ...]:
    try:
        widths = tuple(map(operator.index, width if jnp.iterable(width) else [width] * axes))
    except TypeError:
        raise TypeError(
            f"`width` must be an integer or a sequence of integers that are known while tracing, not {width!r}"
        ) from None
    if len(widths) != axes or min(widths, default=0) < 0:
        raise ValueError(f"`width` must give each of the grid's {axes} axes 0 cells or more, but is {width!r}")
    return widths


def _check_blocks(x: Any, widths: tuple[int, ...]) -> None:
    for shape, _ in packing.layout_of(x, "x").leaves:
        if len(shape) < len(widths):
            raise ValueError(f"halo_exchange on a grid of {len(widths)} axes got a field of shape {shape}")
        if any(map(operator.gt, widths, shape)):
            raise ValueError(
                f"a halo of width {widths} is wider than this rank's block of shape {shape}, so it would reach past "
                "the nearest neighbour. Use a narrower halo, or fewer ranks along that axis."
            )


# Compiled as a unit, so that the two directions are grouped outside auto_order too. `spmd` keeps it from opening a
# chain of its own, and the site is an argument so that a cached trace never names another caller's line.
@auto_order(static_argnums=(1, 2, 3), spmd=True)
def _exchange(x: Any, comm: Communicator, widths: tuple[int, ...], site: Site) -> Any:
    _check_blocks(x, widths)
    for axis, width in enumerate(widths):
        if width:
            x = _pad_axis(x, axis, width, MPI.Cartcomm(mpi_comm(comm)))
    return x


def _pad_axis(x: Any, axis: int, width: int, grid: MPI.Cartcomm) -> Any:
    first = jax.tree.map(lambda field: lax.slice_in_dim(field, 0, width, axis=axis), x)
    last = jax.tree.map(lambda field: lax.slice_in_dim(field, -width, None, axis=axis), x)
    below, above = grid.Shift(axis, 1)
    if grid.dims[axis] > 1:
        before = sendrecv(last, last, below, above, sendtag=_UPWARD_TAG, recvtag=_UPWARD_TAG, comm=grid)
        after = sendrecv(first, first, above, below, sendtag=_DOWNWARD_TAG, recvtag=_DOWNWARD_TAG, comm=grid)
    elif grid.periods[axis]:
        before, after = last, first
    else:
        before = after = jax.tree.map(jnp.zeros_like, first)
    return jax.tree.map(lambda *parts: lax.concatenate(parts, axis), before, x, after)
