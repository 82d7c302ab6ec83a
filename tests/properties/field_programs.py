"""Generated programs on the edges of a field, held against the same steps under `jax.vmap` in one process.

The ranks form a ring along the first axis of the field, and the second axis is periodic within each rank.
"""

import functools
import os
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import strategies as st
from jax import lax

import tokenize_pass as tp
from properties.arithmetic import noise
from properties.constructs import CONSTRUCTS
from properties.global_programs import LAWS_OF_A_VIEW, WRAPS
from properties.judge import WORLD, BrokenLawError, agreed, findings_of
from properties.laws import LAWS
from properties.program import record
from tokenize_pass.optimise import packing
from tokenize_pass.optimise.pipeline import PASSES
from tokenize_pass.optimise.window_forms import FEWEST_CELLS

SHAPE = (FEWEST_CELLS // 128 + 3, 130)  # large enough for `windows`, with a halo and without
INNER = (slice(1, -1), slice(1, -1))


@record
class FieldProgram:
    law: str
    steps: tuple  # each the name of a step, and that of the construct round it
    passes: tuple  # by rank


@functools.cache
def ring():
    return WORLD.Create_cart((WORLD.size, 1), periods=(True, True))


class OnRanks:
    def shift(self, x, by):
        return tp.sendrecv(x, x, *ring().Shift(0, by), comm=ring())

    def halo_update(self, u):
        return tp.halo_update(u, 1, ring())

    def halo_exchange(self, cells):
        return tp.halo_exchange(cells, 1, ring())


class InOneProcess:
    def shift(self, x, by):
        return lax.ppermute(x, "ranks", [(rank, (rank + by) % WORLD.size) for rank in range(WORLD.size)])

    def halo_update(self, u):
        return self.halo_exchange(u[INNER])

    def halo_exchange(self, cells):
        rows = jnp.concatenate([self.shift(cells[-1:], 1), cells, self.shift(cells[:1], -1)])
        return jnp.pad(rows, [(0, 0), (1, 1)], "wrap")


def _in_turn(on, u, one):
    u = u.at[0].set(on.shift(u[-2], 1))
    return u.at[-1, 1:-1].set(on.shift(u[0, :-2], -1))


def _clamped(on, u, one):
    edge = lax.dynamic_slice(u, (1000 * one, one), (2, 9))
    return lax.dynamic_update_slice(u, on.shift(edge, 1), (one, 1000 * one))


def _out_of_bounds(on, u, one):
    row = on.shift(u.at[1000 * one].get(mode="fill", fill_value=0.5) + u[one], 1)
    return u.at[1000 * one].set(row).at[2 * one].add(row).at[1000 * one].add(row, mode="clip")


def _many_leaves(on, u, one):
    return u.at[0, : packing.FEWEST_LEAVES].set(jnp.stack(on.shift(jnp.unstack(u[1, : packing.FEWEST_LEAVES]), 1)))


STEPS = {
    "halo_update": lambda on, u, one: on.halo_update(u),
    "halo_exchange": lambda on, u, one: on.halo_exchange(jnp.sin(u[INNER])),
    "in turn": _in_turn,
    "columns": lambda on, u, one: u.at[:, :2].add(on.shift(u[:, -3:-1] ** 2, -1)).at[:, -1].set(u[:, 1]),
    "old field is used": lambda on, u, one: u.at[0].set(on.shift(u[1], 1)) * u,
    "read after write": lambda on, u, one: u.at[1].set(on.shift(u[2], 1)).at[3].set(on.shift(u[1], 1)),
    "stencil": lambda on, u, one: u.at[INNER].set(jnp.sin(u[2:, 1:-1] + u[:-2, :-2] - u[1:-1, 2:])),
    "clamped": _clamped,
    "out of bounds": _out_of_bounds,
    "many leaves": _many_leaves,
}


@st.composite
def field_programs(draw, size, law=None):
    law = law or draw(st.sampled_from(LAWS_OF_A_VIEW))
    wraps = [wrap for wrap in ("python", "python", *WRAPS) if wrap not in LAWS[law].excluded]
    step = st.tuples(st.sampled_from(list(STEPS)), st.sampled_from(wraps))
    steps = tuple(draw(step) for _ in range(draw(st.sampled_from([3, 2, 4]))))
    chosen = st.sampled_from([True, True, False])
    passes = (",".join(one.name for one in PASSES if not one.changes_messages and draw(chosen)) for _ in range(size))
    return FieldProgram(law, steps, tuple(passes))


def _function(program, on, wrapped):
    def run(u, one):
        for name, wrap in program.steps:
            u = CONSTRUCTS[wrap if wrapped else "python"](functools.partial(STEPS[name], on), 1, False)(u, one)
        return u

    return run


def judge_field(program):
    """Raises `BrokenLawError` on all ranks or on none."""
    law, vectors = LAWS[program.law], noise((3, WORLD.size, *SHAPE), 3)
    ring()
    ordered, arguments = (
        tp.auto_order(_function(program, OnRanks(), wrapped=True)),
        (*vectors[:, WORLD.rank], np.int32(1)),
    )
    function = jax.jit(lambda x, v, w, one: law.apply(lambda x: ordered(x, one), x, v, w))

    def checked():
        with mock.patch.dict(os.environ, TOKENIZE_PASS_OPTIMISE=program.passes[WORLD.rank]):
            if faults := [finding for finding in findings_of(function, arguments) if finding.severity != "undecided"]:
                raise BrokenLawError(f"tp.check finds: {faults}")
            return function.lower(*arguments).compile()

    def compare(results):
        whole = jax.vmap(_function(program, InOneProcess(), wrapped=False), (0, None), axis_name="ranks")
        expected = jax.jit(functools.partial(law.expected or law.apply, lambda x: whole(x, np.int32(1))))(*vectors)
        for name, wanted in expected.items():
            error = np.abs(results[name] - wanted[..., WORLD.rank, :, :]) / (1 + np.abs(wanted).max())
            if not np.all(error <= 1e-4):
                raise BrokenLawError(f"{name} is wrong at {np.argwhere(~(error <= 1e-4))[:5].tolist()}")

    compiled = agreed(checked)
    results = agreed(lambda: jax.device_get(compiled(*arguments)))
    agreed(lambda: compare(results))
