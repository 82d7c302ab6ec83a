"""The laws. Each applies transformations to `f`, at the point `x` with the tangent `v` and the cotangent `w`.

A law runs on every rank with that rank's function and vectors, and once with the reference and all ranks' vectors
stacked. Each rank must get its row of every result. Where `expected` is given, the reference runs that instead.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

# JAX has no forward mode for a custom_vjp, and no reverse mode for a while loop or a custom_vmap.
FORWARD = frozenset({"custom_vjp"})
REVERSE = frozenset({"while_loop", "while_condition", "custom_vmap"})


class Law(NamedTuple):
    apply: Callable
    excluded: frozenset = frozenset()
    expected: Callable | None = None
    linear: bool = False


def pushforward(f, x):
    return lambda v: jax.jvp(f, (x,), (v,))[1]


def pullback_of(f, x):
    _, pullback = jax.vjp(f, x)
    return lambda w: pullback(w)[0]


def weighted(f, w):
    return lambda x: jnp.sum(f(x) * w)


def transpose(f, like):
    return lambda w: jax.linear_transpose(f, like)(w)[0]


def loop(f):
    return lambda batch: jnp.stack([f(member) for member in batch])


def over_batch(use, excluded=frozenset()):
    """A law whose `use` gets `jax.vmap` on the ranks, and a Python loop in the reference."""

    def with_mapper(mapper):
        return lambda f, x, v, w: {"batch": use(mapper, f, x, jnp.stack([v, w]))}

    return Law(with_mapper(jax.vmap), excluded, with_mapper(loop))


def values(f, x, v, w):
    return {"value": f(x)}


def jvp(f, x, v, w):
    return dict(zip(("value", "tangent"), jax.jvp(f, (x,), (v,)), strict=True))


def grad(f, x, v, w):
    y, pullback = jax.vjp(f, x)
    return {"value": y, "cotangent": pullback(w)[0]}


def grad_with_aux(f, x, v, w):
    def loss(x):
        y = f(x)
        return jnp.sum(y * w), y

    return dict(zip(("cotangent", "value"), jax.grad(loss, has_aux=True)(x), strict=True))


def adjoint(f, x, v, w):
    return grad(f, x, v, w) | jvp(f, x, v, w)


def jvp_of_grad(f, x, v, w):
    return jvp(jax.grad(weighted(f, w)), x, v, w)


def grad_of_grad(f, x, v, w):
    return grad(jax.grad(weighted(f, w)), x, w, v)


def grad_of_jvp(f, x, v, w):
    return grad(lambda x: pushforward(f, x)(v), x, v, w)


def jvp_of_jvp(f, x, v, w):
    return jvp(lambda x: pushforward(f, x)(v), x, w, v)


def transposed_twice(f, x, v, w):
    once = transpose(f, x)
    return {"cotangent": once(w), "tangent": transpose(once, w)(v)}


def linearized_and_transposed_twice(f, x, v, w):
    y, linear = jax.linearize(f, x)
    return {"value": y} | transposed_twice(linear, x, v, w)


LAWS = {
    "grad": Law(grad, REVERSE),
    "grad_with_aux": Law(grad_with_aux, REVERSE),
    "values": Law(values),
    "jvp": Law(jvp, FORWARD),
    "adjoint": Law(adjoint, FORWARD | REVERSE),
    "jvp_of_grad": Law(jvp_of_grad, REVERSE),
    "grad_of_grad": Law(grad_of_grad, REVERSE),
    "grad_of_jvp": Law(grad_of_jvp, FORWARD | REVERSE),
    "jvp_of_jvp": Law(jvp_of_jvp, FORWARD),
    "vmap": over_batch(lambda vmap, f, x, batch: vmap(f)(batch)),
    "vmap_of_grad": over_batch(lambda vmap, f, x, batch: vmap(jax.grad(weighted(f, x)))(batch), REVERSE),
    "grad_of_vmap": over_batch(lambda vmap, f, x, batch: jax.grad(weighted(vmap(f), x))(batch), REVERSE),
    "vmap_of_tangents": over_batch(lambda vmap, f, x, batch: vmap(pushforward(f, x))(batch), FORWARD),
    "vmap_of_cotangents": over_batch(lambda vmap, f, x, batch: vmap(pullback_of(f, x))(batch), REVERSE),
    "linearize": Law(linearized_and_transposed_twice, FORWARD | REVERSE, adjoint),
    "transpose": Law(
        transposed_twice,
        FORWARD | REVERSE,
        lambda f, x, v, w: {"cotangent": grad(f, x, v, w)["cotangent"], "tangent": f(v)},
        linear=True,
    ),
}
# These run the forward pass exactly once.
RUN_ONCE = ("values", "jvp", "grad", "grad_with_aux", "vmap", "vmap_of_grad", "grad_of_vmap", "jvp_of_grad")
