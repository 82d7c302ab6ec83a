"""Trains a network whose layers are spread along a pipeline of ranks, with several pipelines sharing each batch.

    mpiexec -n 4 python examples/pipeline_network.py

Only the forward pass of a stage is written here. Its transpose sends a microbatch's cotangent back down the pipeline.
With "gpipe", `jax.grad` runs all forward passes and then all backward ones. With "1f1b", a stage takes them in turn,
so it keeps the activations of no more microbatches than there are stages.
"""

import argparse
import collections

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from mpi4py import MPI

import tokenize_pass as tp

world = MPI.COMM_WORLD
parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
parser.add_argument("--small", action="store_true", help="a short run")
parser.add_argument("--pipelines", type=int, default=MPI.Compute_dims(world.size, 2)[1], help="must divide the ranks")
parser.add_argument("--schedule", choices=["1f1b", "gpipe"], default="1f1b")
args = parser.parse_args()
if args.pipelines < 1 or world.size % args.pipelines:
    parser.error(f"{world.size} ranks cannot form {args.pipelines} pipelines of equal length")
WIDTH, STEPS = (8, 20) if args.small else (32, 300)
PIPELINES, STAGES, MICROBATCHES, ROWS = args.pipelines, world.size // args.pipelines, 4, 16

replica, stage = divmod(world.rank, STAGES)
pipeline = world.Split(color=replica, key=stage)  # the ranks that a microbatch passes through
same_stage = world.Split(color=stage, key=replica)  # the ranks that hold the same layer
optimiser = optax.sgd(0.2 / STAGES, momentum=0.9)


def initial_layer(stage):
    normal = np.random.default_rng(stage).standard_normal
    return {
        "up": normal((WIDTH, 4 * WIDTH), np.float32) / WIDTH**0.5,
        "bias": np.zeros(4 * WIDTH, np.float32),
        "down": normal((4 * WIDTH, WIDTH), np.float32) / (4 * WIDTH),
    }


def apply_layer(layer, x):
    return x + jax.nn.gelu(x @ layer["up"] + layer["bias"]) @ layer["down"]


def batch(step):
    """Inputs, and the targets that the network is to learn."""
    x = np.random.default_rng([1, step]).standard_normal((PIPELINES, MICROBATCHES, ROWS, WIDTH), np.float32)
    return x, np.sin(np.roll(x, 1, axis=-1))


def microbatch(layer, x, target):
    """This rank's term of the loss."""
    if stage > 0:
        x = tp.recv(x, stage - 1, comm=pipeline)
    x = apply_layer(layer, x)
    if stage == STAGES - 1:
        return jnp.mean((x - target) ** 2) / (MICROBATCHES * PIPELINES)
    tp.send(x, stage + 1, comm=pipeline)  # and on to the next microbatch, while the later stages work
    return jnp.zeros(())


@jax.value_and_grad
def gpipe(layer, inputs, targets):
    layer = tp.replicate(layer, comm=same_stage)
    return tp.allreduce(lax.map(lambda pair: microbatch(layer, *pair), (inputs, targets)).sum(), replicated=True)


def one_forward_one_backward(layer, inputs, targets):
    ahead = STAGES - 1 - stage  # the forward passes that this stage runs before its first backward one
    pullbacks, value, gradient = collections.deque(), 0, jax.tree.map(jnp.zeros_like, layer)
    for turn in range(MICROBATCHES + ahead):
        if turn < MICROBATCHES:
            with tp.buffered():  # or this send and the next stage's backward send would wait for each other
                term, pullback = jax.vjp(microbatch, layer, inputs[turn], targets[turn])
            value += term
            pullbacks.append(pullback)
        if turn >= ahead:
            gradient = jax.tree.map(jnp.add, gradient, pullbacks.popleft()(1.0)[0])
    return tp.allreduce(value), tp.allreduce(gradient, comm=same_stage)


def one_process_loss(layers, x, targets):
    for layer in layers:
        x = apply_layer(layer, x)
    return jnp.mean((x - targets) ** 2)


def training_step(loss_and_gradient):
    def step(weights, state, inputs, targets):
        value, gradient = loss_and_gradient(weights, inputs, targets)
        updates, state = optimiser.update(gradient, state)
        return optax.apply_updates(weights, updates), state, value

    return step


if world.rank == 0:
    print(f"{PIPELINES} pipeline(s) of {STAGES} stage(s), each with {MICROBATCHES} microbatches a step", flush=True)
train = tp.auto_order(training_step(gpipe if args.schedule == "gpipe" else one_forward_one_backward))
layer = initial_layer(stage)
state = optimiser.init(layer)
for step in range(STEPS):
    inputs, targets = batch(step)
    layer, state, value = train(layer, state, inputs[replica], targets[replica])
    if world.rank == 0 and (step + 1) % (STEPS // 10) == 0:
        print(f"step {step + 1:3}: loss {value:.4f}", flush=True)

trained = world.gather(jax.device_get(layer))
if world.rank == 0:
    train = jax.jit(training_step(jax.value_and_grad(one_process_loss)))
    layers = [initial_layer(stage) for stage in range(STAGES)]
    state = optimiser.init(layers)
    for step in range(STEPS):
        layers, state, expected_value = train(layers, state, *batch(step))
    np.testing.assert_allclose(value, expected_value, rtol=1e-3)
    jax.tree.map(lambda ours, theirs: np.testing.assert_allclose(ours, theirs, atol=1e-4), trained, layers * PIPELINES)
    print("The loss and every rank's trained weights match one-process JAX.")
