"""Moves particles through a periodic flow, hands each to the rank whose slab it enters, and differentiates the run.

    mpiexec -n 3 python examples/particles.py

A rank has room for a fixed number of particles, and the rows beyond its present count are unused. Each slab has a
speed of its own, which only its rank knows.
"""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from mpi4py import MPI

import tokenize_pass as tp

jax.config.update("jax_enable_x64", True)
world = MPI.COMM_WORLD
parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
parser.add_argument("--small", action="store_true", help="a short run")
EACH, STEPS = (20, 10) if parser.parse_args().small else (5000, 100)
CAPACITY = 3 * EACH

random = np.random.default_rng(0)
starts = random.uniform(size=(world.size, EACH, 2))
starts[..., 0] = (starts[..., 0] + np.arange(world.size)[:, None]) / world.size
speeds = random.uniform(0.8, 1.2, world.size)


def slab_of(places):
    return jnp.floor(places[:, 0] * world.size).astype(int) % world.size


def advanced(places, speed):
    x, y = 2 * jnp.pi * places.T
    return places + 0.03 * jnp.stack([speed * (1 + jnp.sin(y) / 2), jnp.cos(x) / 4], -1)


def heights(places):
    return jnp.sin(2 * jnp.pi * places[:, 1]) ** 2


@tp.auto_order
def mean_height(speed, places):
    def step(state, _):
        places, count = state
        places = advanced(places, speed)
        route = tp.route(jnp.where(jnp.arange(CAPACITY) < count, slab_of(places), MPI.PROC_NULL), CAPACITY)
        return (route.send(places), route.count), None

    (places, count), _ = lax.scan(
        step, (jnp.pad(places, [(0, CAPACITY - EACH), (0, 0)]), jnp.int32(EACH)), length=STEPS
    )
    own = jnp.sum(heights(places), where=jnp.arange(CAPACITY) < count)
    return tp.allreduce(own, replicated=True) / (EACH * world.size), count


def one_process_height(speeds):
    def step(places, _):
        return advanced(places, speeds[slab_of(places)]), None

    return heights(lax.scan(step, starts.reshape(-1, 2), length=STEPS)[0]).mean()


(value, count), slope = jax.value_and_grad(mean_height, has_aux=True)(speeds[world.rank], starts[world.rank])
counts, gradient = tp.gather((count, slope), 0)
if world.rank == 0:
    print(f"The ranks end with {counts} particles. The mean height is {value:.4f}, and its gradient {gradient}.")
    expected_value, expected = jax.jit(jax.value_and_grad(one_process_height))(speeds)
    np.testing.assert_allclose([value, *gradient], [expected_value, *expected], rtol=1e-6)
    assert counts.sum() == EACH * world.size
    print("The height and its gradient match one-process JAX.")
