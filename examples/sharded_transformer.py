"""Trains a small Flax transformer with both its batch and its weights shared out among the ranks.

    mpiexec -n 3 python examples/sharded_transformer.py

A rank keeps a shard of each layer's weights. It gathers a layer just before it runs, and again for the backward pass.
Flax's own `BatchNorm` takes its statistics over all ranks, and optax's own clipping sees the whole gradient.
"""

import argparse
import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jax.flatten_util import ravel_pytree
from mpi4py import MPI

import tokenize_pass as tp

world = MPI.COMM_WORLD
parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
parser.add_argument("--small", action="store_true", help="a short run")
WIDTH, BLOCKS, STEPS = (8, 1, 10) if parser.parse_args().small else (32, 2, 100)
WORDS, LENGTH, ROWS = 11, 8, 8


class Block(nn.Module):
    axis: str | None

    @nn.compact
    def __call__(self, x):
        norm = functools.partial(nn.BatchNorm, use_running_average=False, momentum=0.9, axis_name=self.axis)
        x += nn.MultiHeadAttention(2)(norm()(x), mask=nn.make_causal_mask(x[..., 0]))
        return x + nn.Dense(WIDTH)(nn.gelu(nn.Dense(2 * WIDTH)(norm()(x))))


def layers(axis):
    return [nn.Embed(WORDS, WIDTH), *[Block(axis)] * BLOCKS, nn.Dense(WORDS)]


def batch(step):
    """Each row counts on in strides of its own, and the task is to give the next word."""
    start, stride = np.random.default_rng(step).integers(1, [[[[WORDS]]], [[[3]]]], (2, world.size, ROWS, 1))
    words = (start + stride * np.arange(LENGTH + 1)) % WORDS
    return words[..., :-1], words[..., 1:]


weights, unravels, statistics, example = [], [], [], batch(0)[0][0]
for number, layer in enumerate(layers(None)):
    example, variables = jax.jit(layer.init_with_output)(jax.random.key(number), example)
    flat, unravel = ravel_pytree(variables["params"])
    weights.append(flat)
    unravels.append(unravel)
    statistics.append(variables.get("batch_stats", {}))
shards = [tp.Partition([len(share) for share in np.array_split(np.arange(len(flat)), world.size)]) for flat in weights]
clipping, optimiser = optax.clip_by_global_norm(0.5), optax.sgd(0.3, momentum=0.8)


def loss(weights, statistics, x, targets, axis, gather):
    def apply(number, layer, held, x):
        variables = {"params": unravels[number](gather(number, held)), "batch_stats": statistics[number]}
        return layer.apply(variables, x, mutable="batch_stats")

    updated = []
    for number, layer in enumerate(layers(axis)):
        x, state = jax.checkpoint(functools.partial(apply, number, layer))(weights[number], x)
        updated.append(state.get("batch_stats", {}))
    return optax.softmax_cross_entropy_with_integer_labels(x, targets).mean(), updated


def gather(number, shard):
    with tp.resend():
        return tp.allgatherv(shard, shards[number].counts)


@tp.global_view
def clip_shards(gradient):
    clipped, _ = clipping.update([rows.join(shard) for rows, shard in zip(shards, gradient, strict=True)], None)
    return [rows.block(whole) for rows, whole in zip(shards, clipped, strict=True)]


@tp.auto_order(axes={"data": None})
def step_on_ranks(weights, statistics, state, x, targets):
    # This is the gradient of the sum of all ranks' losses.
    (value, statistics), gradient = jax.value_and_grad(loss, has_aux=True)(
        weights, statistics, x, targets, "data", gather
    )
    change, state = optimiser.update(clip_shards([shard / world.size for shard in gradient]), state)
    return optax.apply_updates(weights, change), statistics, state, lax.pmean(value, "data")


@jax.jit
def step_in_one_process(weights, statistics, state, x, targets):
    whole = functools.partial(loss, axis=None, gather=lambda number, held: held)
    (value, statistics), gradient = jax.value_and_grad(whole, has_aux=True)(weights, statistics, x, targets)
    change, state = optimiser.update(clipping.update(gradient, None)[0], state)
    return optax.apply_updates(weights, change), statistics, state, value


def train(step, weights, statistics, rows):
    state, curve = optimiser.init(weights), []
    for number in range(STEPS):
        weights, statistics, state, value = step(weights, statistics, state, *map(rows, batch(number)))
        curve.append(float(value))
    return jnp.array(curve), statistics


own = [flat[rows.slice] for rows, flat in zip(shards, weights, strict=True)]
found = train(step_on_ranks, own, statistics, lambda words: words[world.rank])
if world.rank == 0:
    print("loss:", *(f"{value:.3f}" for value in found[0][:: STEPS // 10]), flush=True)
    expected = train(step_in_one_process, weights, statistics, np.concatenate)
    jax.tree.map(functools.partial(np.testing.assert_allclose, rtol=1e-2, atol=1e-2), found, expected)
    print("The loss curve and the batch statistics match one-process JAX.")
