"""Compares, when the program runs, the values that a global view takes to be the same on all ranks."""

from __future__ import annotations

import zlib
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tokenize_pass.ir.call import Communicator, Site
from tokenize_pass.ops.comparing import refuse_differing
from tokenize_pass.primitives.checksums import checksum
from tokenize_pass.view.ownership import Assumed

_MOST_LINES = 4


def compare(assumed: Assumed, values: Sequence[Any], comm: Communicator, site: Site) -> None:
    """`values` are those of the assumed inputs. The sum does not depend on their order, which may differ by rank."""
    literals = {np.asarray(literal).tobytes() for literal in assumed.literals}
    arrays = [jnp.asarray(value) for value in values if jax.typeof(value).dtype != jax.dtypes.float0]
    own = sum(map(checksum, arrays), jnp.uint32(sum(map(zlib.crc32, literals)) % 2**32))
    lines = f" Arguments meet one at {', '.join(assumed.uses[:_MOST_LINES])}." if assumed.uses else ""
    complaint = (
        "in this global view, an argument, a cotangent or a Python number meets a global array, but is not the same on "
        f"all ranks.{lines} Use what differs between `block` and `join`. Pass a result through tp.replicate before a "
        "rank uses it in its own way. Or else the ranks have given tp.Partition different lists"
    )
    refuse_differing(own, complaint, comm, site)
