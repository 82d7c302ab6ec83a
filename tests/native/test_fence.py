"""The call that does nothing."""

import jax
import numpy as np

from tokenize_pass.optimise.overlap import fence_p


def test_arrays_pass_a_fence_unchanged():
    x, y = np.arange(6, dtype=np.float32).reshape(2, 3), np.int32(7)
    fenced = jax.jit(lambda x, y: fence_p.bind(x.T + 1, y))(x, y)
    np.testing.assert_array_equal(fenced[0], x.T + 1)
    assert fenced[1] == 7
