"""A program as one pure JAX function of all ranks' data. It knows nothing of MPI, of this package or of wrappers."""

import functools
import itertools

import jax.numpy as jnp
import numpy as np
from jax import lax

from properties import arithmetic
from properties.program import DIAGONAL, groups, unrolled

REDUCTIONS = {
    "SUM": (jnp.add, lambda dtype: 0),
    "PROD": (jnp.multiply, lambda dtype: 1),
    "MAX": (jnp.maximum, lambda dtype: -np.inf if dtype.kind == "f" else np.iinfo(dtype).min),
    "MIN": (jnp.minimum, lambda dtype: np.inf if dtype.kind == "f" else np.iinfo(dtype).max),
    "BXOR": (jnp.bitwise_xor, lambda dtype: 0),
    "BAND": (jnp.bitwise_and, lambda dtype: ~np.zeros((), dtype)),
    "LOR": (lambda a, b: jnp.logical_or(a, b).astype(a.dtype), lambda dtype: 0),
}


def reduced(op, values, like):
    combine, identity = REDUCTIONS[op.reduction]
    return functools.reduce(combine, values, np.full(like.shape, identity(like.dtype), like.dtype))


def piece(value, counts, index):
    offsets = [0, *itertools.accumulate(counts)]
    return value[offsets[index] : offsets[index + 1]]


def result(op, group, rank, given):
    """What `rank` gets, if the members of its group pass the list `given`."""
    me, root = group.index(rank), op.root % len(group)
    own = given[me]
    match op.kind:
        case "exchange":
            source = op.source(group, rank)
            return np.zeros(own.shape, own.dtype) if source is None else given[group.index(source)]
        case "allreduce" | "iallreduce" | "marked" | "reduce":
            value = reduced(op, given, own)
        case "solve":
            value = (own - sum(given) / (DIAGONAL + len(group))) / DIAGONAL
        case "bcast":
            value = given[root]
        case "gather" | "allgather":
            value = jnp.stack(given)
        case "gatherv" | "allgatherv":
            value = jnp.concatenate(given)
        case "scatter":
            value = given[root][me]
        case "scatterv":
            value = piece(given[root], [op.counts[peer] for peer in group], me)
        case "reduce_scatter":
            value = reduced(op, given, own)[me]
        case "alltoall":
            value = jnp.stack([rows[me] for rows in given])
        case "alltoallv":
            counts = [[op.rows_between(sender, receiver) for receiver in group] for sender in group]
            value = jnp.concatenate([piece(rows, sent, me) for rows, sent in zip(given, counts, strict=True)])
        case "scan" | "exscan":
            value = reduced(op, given[: me + (op.kind == "scan")], own)
    off_the_root = op.kind in ("reduce", "gather", "gatherv") and me != root
    return np.zeros(value.shape, value.dtype) if off_the_root else value


def advance(program, step, states):
    results = [{} for _ in states]
    for number, op in program.numbered(step):
        for group in groups(op.comm, program.size):
            given = [arithmetic.payload(program, rank, number, op.rows(group, rank), states[rank]) for rank in group]
            given = lax.stop_gradient(given) if op.passive else given
            for rank in group:
                results[rank][number] = [result(op, group, rank, leaves) for leaves in zip(*given, strict=True)]
    return [arithmetic.absorb(program, rank, state, results[rank]) for rank, state in enumerate(states)]


def reference(program):
    """The function from all ranks' inputs to all ranks' outputs, both stacked."""

    def with_constants(states, field):
        return [
            arithmetic.constant_state(program, rank) if getattr(code, field) else states[rank]
            for rank, code in enumerate(program.codes)
        ]

    def whole(inputs):
        states = with_constants(jnp.unstack(inputs), "constant_input")
        for step in unrolled(program.codes[0].body):
            states = advance(program, step, states)
        return jnp.stack(with_constants(states, "constant_output"))

    return whole
