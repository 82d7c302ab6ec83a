"""The rows that time whole steps and solves, or weigh whole gradients."""

import contextlib
from functools import partial

import applications as apps
import jax
import jax.numpy as jnp
import numpy as np
from goals import OURS, SIDES
from jax import lax
from libraries import PEER, WORLD, Gloo, Library, Mpi4jax, TokenizePass
from timing import Contender, check, checked, expected, inputs, interleaved, unchecked

import tokenize_pass as tp


def _application(application, side, adjoint, effort):
    x, steps = inputs(side, side), 3 if effort.tiny else {64: 100, 256: 24, 1024: 8}[side]

    def program(way):
        return partial(apps.program, application=application, way=way, steps=steps, adjoint=adjoint)

    ways = [
        (TokenizePass(), apps.HaloUpdate),
        (TokenizePass("by hand"), apps.ByHand),
        (TokenizePass("by hand", without="windows"), apps.ByHand),
        (TokenizePass("halo_exchange"), apps.HaloExchange),
        (TokenizePass("concatenated"), apps.Concatenated),
        (Mpi4jax(), apps.ByHand),
        (Gloo(), apps.ByHand),
    ]
    wanted, alone = expected(program(apps.ByHand), x), Library()
    alone.name = "no communication"
    contenders = [checked(library, program(way), x, wanted, units=steps) for library, way in ways]
    return interleaved([*contenders, unchecked(alone, program(apps.NoCommunication), x, units=steps)], effort)


def applications(effort):
    for name, application in apps.APPLICATIONS.items():
        for side in SIDES[:1] if effort.tiny else SIDES:
            for adjoint in (False, True):
                yield f"{name} {side}²{' gradient' * adjoint}", _application(application, side, adjoint, effort)
            jax.clear_caches()


def view(effort):
    """The solve of examples/conjugate_gradients.py, as it is written there and by jax.scipy in a global view."""
    points = np.random.default_rng(0).uniform(-1, 1, (21 if effort.tiny else 1001, 2))
    rows = tp.Partition([len(share) for share in np.array_split(points, WORLD.size)])
    whole = np.exp(-np.sum((points[:, None] - points) ** 2, -1) / 0.1) + np.eye(len(points))
    values = np.sin(4 * points).prod(-1)

    def product(matrix, block):
        return matrix @ tp.allgatherv(block, rows.counts)

    @tp.auto_order
    def by_hand(matrix, b):
        def iterate(state):
            x, residual, direction, square = state
            image = product(matrix, direction)
            length = square / tp.allreduce(direction @ image)
            residual = residual - length * image
            next_square = tp.allreduce(residual @ residual)
            return x + length * direction, residual, residual + next_square / square * direction, next_square

        first = tp.allreduce(b @ b)
        return lax.while_loop(lambda state: state[-1] > 1e-26 * first, iterate, (0 * b, b, b, first))[0]

    @tp.global_view
    def unchanged(matrix, b):
        solution, _ = jax.scipy.sparse.linalg.cg(
            lambda v: rows.join(product(matrix, rows.block(v))), rows.join(b), tol=1e-13
        )
        return rows.block(solution)

    arguments, contenders = jax.device_put((whole[rows.slice], values[rows.slice])), []
    for name, solve in ((OURS, unchanged), (f"{OURS}, by hand", by_hand)):
        check(name, np.asarray(solve(*arguments)), np.linalg.solve(whole, values)[rows.slice])
        contenders.append(Contender(name, lambda solve=solve: solve(*arguments).block_until_ready()))
    yield "view", interleaved(contenders, effort)


def _temporaries(f, *args):
    """In MB, on the rank that needs more."""
    return [max(WORLD.allgather(f.lower(*args).compile().memory_analysis().temp_size_in_bytes)) / 1e6]


def _layer(x, weights):
    return jnp.tanh(x @ weights.reshape(x.shape[1], -1))


@jax.custom_vjp
def _layer_with_own_rule(x, shard):
    return _layer(x, tp.allgather(shard))


def _gather_again(saved, cotangent):
    x, shard = saved
    by_x, by_weights = jax.vjp(_layer, x, tp.allgather(shard))[1](cotangent)
    return by_x, tp.reduce_scatter(by_weights)


_layer_with_own_rule.defvjp(lambda x, shard: (_layer_with_own_rule(x, shard), (x, shard)), _gather_again)


def resend(effort):
    """XLA's temporaries for the gradient of 32 layers whose weights are sharded, and for that of a ring."""
    shards, x = jnp.ones((32, 64, 128), jnp.float32), jnp.ones((2, 128), jnp.float32)

    def through(layer):
        loss = tp.auto_order(lambda shards: lax.scan(lambda x, shard: (layer(x, shard), None), x, shards)[0].sum())
        return _temporaries(jax.jit(jax.grad(loss)), shards)

    def checkpointed(context):
        return jax.checkpoint(lambda x, shard: _layer(x, context()(tp.allgather)(shard)))

    saving = contextlib.contextmanager(lambda: (yield))
    ways = {OURS: checkpointed(tp.resend), "own rule": _layer_with_own_rule, "no resend": checkpointed(saving)}
    yield "memory resend", {name: through(layer) for name, layer in ways.items()}

    def ring(length):
        def loss(block):
            def meet(total, distance):
                with tp.resend():
                    other = tp.sendrecv(block, block, (WORLD.rank - distance) % 2, (WORLD.rank + distance) % 2)
                return total + jnp.sin(block * other).sum(), None

            return lax.scan(jax.checkpoint(meet), 0.0, jnp.arange(length))[0]

        return _temporaries(jax.jit(jax.grad(tp.auto_order(loss))), jnp.ones(100_000))

    yield "memory ring", {OURS: ring(64), "4 rounds": ring(4)}


def tables(effort):
    """XLA's temporaries on a rank that is not the root, in blocks."""
    block = jnp.ones(1 << 16)
    counts = [len(block)] * WORLD.size

    def even(x):
        tp.gather(tp.scatter(jnp.zeros((WORLD.size, len(x))), PEER), PEER)

    def uneven(x):
        tp.gatherv(tp.scatterv(jnp.zeros(sum(counts)), counts, PEER), counts, PEER)

    for name, program in (("memory gather", even), ("memory gatherv", uneven)):
        yield name, {OURS: [_temporaries(tp.auto_order(program), block)[0] * 1e6 / block.nbytes]}
