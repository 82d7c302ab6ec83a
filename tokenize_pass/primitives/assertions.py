"""Ends a compiled program with an error that names the user's line and holds numbers from the run."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from tokenize_pass.ir.call import Block, Call, Communicator, Site
from tokenize_pass.ir.kinds import Kind
from tokenize_pass.primitives.communication import communicate

_WORDS = 4  # as the native layer reads them


def refuse_if(
    failed: Any, complaint: str, *numbers: Any, comm: Communicator, site: Site, anchors: Sequence[Any] = ()
) -> None:
    """Up to three integers fill in the `{}` of the complaint. The ops after a failure do not run."""
    words = jnp.stack([jnp.asarray(word, np.int32) for word in (failed, *numbers, 0, 0, 0)[:_WORDS]])
    communicate(Call(Kind.ASSERTION, comm, site, Block(words.shape, words.dtype), complaint=complaint), anchors, words)
