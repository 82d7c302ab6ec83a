"""The call that does nothing."""

import jax
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import mlir

from tokenize_pass.backend import custom_call

fence_p = Primitive("test_fence")
fence_p.multiple_results = True
fence_p.def_abstract_eval(lambda *avals: avals)


def lower(ctx, token, *arrays):
    token, arrays = custom_call.fence(token, arrays)
    return [token, *arrays]


mlir.register_lowering(fence_p, lower)


def test_arrays_pass_a_fence_unchanged():
    x, y = np.arange(6, dtype=np.float32).reshape(2, 3), np.int32(7)
    fenced = jax.jit(lambda x, y: fence_p.bind(jax.lax.create_token(), x.T + 1, y)[1:])(x, y)
    np.testing.assert_array_equal(fenced[0], x.T + 1)
    assert fenced[1] == 7
