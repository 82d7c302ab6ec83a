"""A primitive that reads, overwrites or adds to a window, a box of cells in an array, without a copy of the array.

    array, [window] = window[action, shape] array, start, [patch]

It exists only between the passes and lowering. A read gives the array back too, so that XLA sees that it comes before
the next change. `start` lies inside the array, or is negative in a change that is to be dropped.
"""

from __future__ import annotations

import enum
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import mlir

from tokenize_pass.backend.library import WINDOW_TARGET


class Action(enum.IntEnum):
    READ = 0
    WRITE = 1
    ADD = 2


def supports(dtype: Any) -> bool:
    return dtype in (np.float32, np.float64)


window_p = Primitive("window")
window_p.multiple_results = True


@window_p.def_abstract_eval
def _types(array: Any, *others: Any, action: Action, shape: tuple[int, ...]) -> list[Any]:
    return [array, array.update(shape=shape)] if action is Action.READ else [array]


def _natively(array: Any, *others: Any, action: Action, shape: tuple[int, ...]) -> Any:
    types = [
        jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in _types(jax.typeof(array), action=action, shape=shape)
    ]
    return jax.ffi.ffi_call(WINDOW_TARGET, types, input_output_aliases={0: 0})(array, *others, action=np.int64(action))


def _by_xla(array: Any, start: Any, patch: Any = None, *, action: Action, shape: tuple[int, ...]) -> list[Any]:
    old = lax.dynamic_slice(array, list(start), shape, allow_negative_indices=False)
    if action is Action.READ:
        return [array, old]
    new = lax.select(start[0] < 0, old, patch if action is Action.WRITE else old + patch)
    return [lax.dynamic_update_slice(array, new, list(start), allow_negative_indices=False)]


mlir.register_lowering(window_p, mlir.lower_fun(_by_xla))
mlir.register_lowering(window_p, mlir.lower_fun(_natively), platform="cpu")
