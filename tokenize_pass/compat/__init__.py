"""Stand-ins for mpi4jax: `mpi4jax` has its current interface, and `mpi4jax_tokens` the one before 0.8."""

from __future__ import annotations

import importlib
import sys
from typing import Literal

import jax

from tokenize_pass.compat import _convention

__all__ = ["install"]


def install(*, allreduce: Literal["identity", "exact"] = "identity", tokens: bool = False) -> None:
    """From now on, `import mpi4jax` gives a stand-in: the one with tokens if `tokens` is true.

    `allreduce` chooses the transpose of the stand-ins' allreduce, and of one that `auto_order` takes over from a real
    mpi4jax. "identity" is mpi4jax's own, which counts the result once, and suits a global loss. "exact" adds the ranks'
    cotangents as `tokenize_pass.allreduce` does, which a library needs if it feeds a global sum back into its fields.
    All ranks must choose alike.
    """
    if allreduce not in ("identity", "exact"):
        raise ValueError(f'`allreduce` must be "identity" or "exact", not {allreduce!r}')
    # Not before they are needed, because their import applies mpi4jax's environment variables.
    sys.modules["mpi4jax"] = importlib.import_module(f"{__name__}.{'mpi4jax_tokens' if tokens else 'mpi4jax'}")
    if _convention.counts_once != (allreduce == "identity"):
        _convention.counts_once = allreduce == "identity"
        jax.clear_caches()  # they hold functions that were traced under the other convention
