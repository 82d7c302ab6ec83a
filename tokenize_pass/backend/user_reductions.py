"""Gives each of the user's `MPI.Op`s an id that compiled programs can hold."""

from __future__ import annotations

import functools
import threading
from typing import Any

import numpy as np
from mpi4py import MPI

from tokenize_pass.backend import _native

_ops: list[MPI.Op] = []  # kept alive, since the native layer looks inside each to see whether it has been freed
_registering = threading.Lock()


def id_of(op: MPI.Op) -> int:
    with _registering:
        if not any(known is op for known in _ops):
            _ops.append(op)
        return next(number for number, known in enumerate(_ops) if known is op)


@functools.cache
def reducer_id(op_id: int, dtype: np.dtype[Any]) -> int:
    op = _ops[op_id]
    return _native.add_reducer(MPI.Datatype.fromcode(dtype.char).handle, op.handle, MPI._addressof(op), dtype.itemsize)
