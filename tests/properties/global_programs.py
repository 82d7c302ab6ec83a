"""Generated programs on global arrays, held against the same steps in one process.

The state is a global table of `ROWS` rows. Each step maps it to the next, and may stand inside a construct.
"""

import functools
import itertools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import strategies as st
from jax.flatten_util import ravel_pytree
from mpi4py import MPI

import tokenize_pass as tp
from properties.arithmetic import noise
from properties.constructs import CONSTRUCTS
from properties.judge import WORLD, BrokenLawError, agreed, findings_of
from properties.laws import LAWS
from properties.program import record

ROWS = 7
LAWS_OF_A_VIEW = [name for name, law in LAWS.items() if not law.linear]
WRAPS = ("python", "jit", "checkpoint", "scan", "cond", "while_loop", "custom_jvp", "custom_vjp")


@record
class GlobalProgram:
    law: str
    counts: tuple
    steps: tuple  # each the name of a step, and that of the construct round it
    inside: bool = False  # the law is applied inside the view


def neighbours(counts, rank):
    return np.random.default_rng(rank).integers(0, ROWS, counts[rank])


def own_code(rank, block):
    """The ranks run different code, and one of them ignores its block."""
    return [jnp.sin, lambda block: block.cumsum(0) / 3, lambda block: noise(block.shape, 5)][rank % 3](block)


def destinations(block, size):
    """From where the rows stand, since rounding could change a choice by their values."""
    return jnp.where(jnp.arange(len(block)) == 2, MPI.PROC_NULL, jnp.arange(len(block)) % size)


class OnRanks:
    def __init__(self, counts):
        self.rows = tp.Partition(counts[WORLD.rank])
        self._ghosts = self.rows.ghosts(neighbours(counts, WORLD.rank))

    def _on_blocks(self, function, x):
        return self.rows.join(function(self.rows.block(x)))

    def own_code(self, x):
        return x + self._on_blocks(functools.partial(own_code, WORLD.rank), x)

    def gather(self, x):
        return x * self._on_blocks(self._ghosts.gather, x)

    def scatter_add(self, x):
        return x - self._on_blocks(self._ghosts.scatter_add, x)

    def route(self, x):
        def visit(block):
            route = tp.route(destinations(block, WORLD.size), ROWS)
            return route.send_back(jnp.sin((1 + WORLD.rank) * route.send(block)))

        return x + self._on_blocks(visit, x)

    def marked(self, x):
        shared = tp.replicate(x.std())
        return self._on_blocks(lambda block: block * shared, x) + tp.allreduce(
            self.rows.block(x).sum(), replicated=True
        )


class InOneProcess:
    def __init__(self, counts):
        self._bounds = list(itertools.accumulate(counts))[:-1]
        self._indices = np.concatenate([neighbours(counts, rank) for rank in range(len(counts))])

    def own_code(self, x):
        return x + jnp.concatenate([own_code(*pair) for pair in enumerate(jnp.split(x, self._bounds))])

    def gather(self, x):
        return x * x[self._indices]

    def scatter_add(self, x):
        return x - jnp.zeros_like(x).at[self._indices].add(x)

    def route(self, x):
        blocks = jnp.split(x, self._bounds)
        dest = jnp.concatenate([destinations(block, len(blocks)) for block in blocks])[:, None]
        return x + jnp.where(dest >= 0, jnp.sin((1 + dest) * x), 0)

    def marked(self, x):
        return x * x.std() + x.sum()


def _ravelled(x):
    flat, unravel = ravel_pytree((x, x.mean(0), x[:, 0]))
    table, shared, column = unravel(flat / jnp.linalg.norm(flat))
    return table * column[:, None] + shared


def _solved(x):
    return jax.scipy.sparse.linalg.cg(lambda v: 3 * v + v.mean(0), x, tol=1e-7)[0]


ARRAY_STEPS = {
    "standardised": lambda x: (x - x.mean(0)) / (1 + x.std()),
    "softmax": lambda x: x + jax.nn.softmax(x, axis=0),
    "gram": lambda x: jnp.sin(x @ (x.T @ x) / ROWS),
    "extremes": lambda x: x * x.max() - x.min(0),
    "product": lambda x: x * jax.lax.stop_gradient(1 + x / 9).prod(0),  # JAX's derivative would slice the rows
    "positions": lambda x: x + jnp.cos(jnp.arange(ROWS))[:, None] * x[:, ::-1],
    "ravelled": _ravelled,
    "solved": _solved,
}
BLOCK_STEPS = ("own_code", "gather", "scatter_add", "route", "marked")


@st.composite
def global_programs(draw, size, law=None):
    law = law or draw(st.sampled_from(LAWS_OF_A_VIEW))
    cuts = sorted(draw(st.sampled_from(range(ROWS + 1))) for _ in range(size - 1))
    # Linearizing transposes a solve without running it.
    names = [name for name in (*ARRAY_STEPS, *BLOCK_STEPS) if (name, law) != ("solved", "linearize")]
    step = st.tuples(st.sampled_from(names), st.sampled_from([w for w in WRAPS if w not in LAWS[law].excluded]))
    steps = tuple(draw(step) for _ in range(draw(st.sampled_from([2, 1, 3]))))
    return GlobalProgram(law, tuple(np.diff([0, *cuts, ROWS]).tolist()), steps, draw(st.booleans()))


def _function(program, place, wrapped):
    def step(name, x, one):
        return jnp.tanh(ARRAY_STEPS[name](x) if name in ARRAY_STEPS else getattr(place, name)(x))

    def run(x, one):
        for name, wrap in program.steps:
            x = CONSTRUCTS[wrap if wrapped else "python"](functools.partial(step, name), 1, False)(x, one)
        return x

    return run


def _distributed(program):
    place, law = OnRanks(program.counts), LAWS[program.law].apply
    rows, f = place.rows, _function(program, place, wrapped=True)

    def inside(x, v, w, one):
        results = law(lambda x: f(x, one), *rows.join((x, v, w)))
        return {name: jnp.moveaxis(rows.block(jnp.moveaxis(y, -2, 0)), 0, -2) for name, y in results.items()}

    view = tp.global_view(lambda x, one: rows.block(f(rows.join(x), one)))
    outside = jax.jit(lambda x, v, w, one: law(lambda x: view(x, one), x, v, w))
    return tp.global_view(inside) if program.inside else outside, rows.slice


def judge_global(program):
    """Raises `BrokenLawError` on all ranks or on none."""
    (function, own), vectors, law = _distributed(program), noise((3, ROWS, 2), 3), LAWS[program.law]
    arguments = (*vectors[:, own], np.int32(1))

    def checked():
        with warnings.catch_warnings(action="error", category=tp.ScheduleWarning):
            compiled = function.lower(*arguments).compile()
        if faults := [finding for finding in findings_of(function, arguments) if finding.severity != "undecided"]:
            raise BrokenLawError(f"tp.check finds: {faults}")
        return compiled

    def compare(results):
        whole = _function(program, InOneProcess(program.counts), wrapped=False)
        expected = jax.jit(functools.partial(law.expected or law.apply, lambda x: whole(x, 1)))(*vectors)
        for name, wanted in expected.items():
            if not np.all(np.abs(results[name] - wanted[..., own, :]) <= 1e-3 * (1 + np.abs(wanted).max())):
                raise BrokenLawError(f"{name} is\n{results[name]}\nbut should be\n{wanted[..., own, :]}")

    compiled = agreed(checked)
    results = agreed(lambda: jax.device_get(compiled(*arguments)))
    agreed(lambda: compare(results))
