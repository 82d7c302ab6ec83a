"""A number that stands for the bits of an array."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tokenize_pass.primitives.packing import is_key

_ODD = np.uint32(0x9E3779B1)


def checksum(value: Any) -> Any:
    value = jnp.ravel(jax.random.key_data(value) if is_key(value.dtype) else lax.stop_gradient(value))
    if jnp.iscomplexobj(value):
        value = jnp.concatenate([value.real, value.imag])
    words = lax.bitcast_convert_type(value.astype(np.float32) if value.dtype.itemsize < 4 else value, np.uint32).ravel()
    words = (words ^ words >> 16) * _ODD + lax.iota(np.uint32, words.size)
    return jnp.sum((words ^ words >> 15) * _ODD, dtype=np.uint32)
