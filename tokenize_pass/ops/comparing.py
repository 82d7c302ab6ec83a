"""Compares, when the program runs, what must be the same on all ranks."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp

from tokenize_pass.ir.call import Call, Communicator, Reduction, Site
from tokenize_pass.ir.kinds import Kind
from tokenize_pass.ops import bind
from tokenize_pass.primitives.assertions import refuse_if


def refuse_differing(checksum: Any, complaint: str, comm: Communicator, site: Site) -> None:
    call = Call(Kind.ALLREDUCE, comm, site, reduction=Reduction.MAX, passive=True)
    largest, inverse_of_least = bind.collective(call, None, jnp.stack([checksum, ~checksum]))
    refuse_if(largest != ~inverse_of_least, complaint, comm=comm, site=site)
