"""Compares, when the program runs, the values that a global view takes to be the same on all ranks."""

from __future__ import annotations

import zlib
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tokenize_pass.ir.call import Call, Communicator, Reduction, Site
from tokenize_pass.ir.kinds import Kind
from tokenize_pass.ops import bind
from tokenize_pass.primitives.assertions import refuse_if
from tokenize_pass.primitives.packing import is_key
from tokenize_pass.view.ownership import Assumed

_ODD = np.uint32(0x9E3779B1)
_MOST_LINES = 4


def _checksum(value: Any) -> Any:
    value = jnp.ravel(jax.random.key_data(value) if is_key(value.dtype) else value)
    if jnp.iscomplexobj(value):
        value = jnp.concatenate([value.real, value.imag])
    words = lax.bitcast_convert_type(value.astype(np.float32) if value.dtype.itemsize < 4 else value, np.uint32).ravel()
    words = (words ^ words >> 16) * _ODD + lax.iota(np.uint32, words.size)
    return jnp.sum((words ^ words >> 15) * _ODD, dtype=np.uint32)


def compare(assumed: Assumed, values: Sequence[Any], comm: Communicator, site: Site) -> None:
    """`values` are those of the assumed inputs. The sum does not depend on their order, which may differ by rank."""
    literals = {np.asarray(literal).tobytes() for literal in assumed.literals}
    arrays = [jnp.asarray(value) for value in values if jax.typeof(value).dtype != jax.dtypes.float0]
    own = sum(map(_checksum, arrays), jnp.uint32(sum(map(zlib.crc32, literals)) % 2**32))
    call = Call(Kind.ALLREDUCE, comm, site, reduction=Reduction.MAX, passive=True)
    largest, inverse_of_least = bind.collective(call, None, jnp.stack([own, ~own]))
    lines = f" Arguments meet one at {', '.join(assumed.uses[:_MOST_LINES])}." if assumed.uses else ""
    complaint = (
        "in this global view, an argument, a cotangent or a Python number meets a global array, but is not the same on "
        f"all ranks.{lines} Use what differs between `block` and `join`. Pass a result through tp.replicate before a "
        "rank uses it in its own way"
    )
    refuse_if(largest != ~inverse_of_least, complaint, comm=comm, site=site)
