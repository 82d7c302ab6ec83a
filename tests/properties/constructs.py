"""The ways in which a rank may wrap its steps. None changes what they compute.

Each takes and gives a function of the state and of `one`, an integer 1 that is known only at run time.
"""

import jax
import jax.numpy as jnp
from jax import lax

import tokenize_pass as tp


def python(f, rounds, spmd):
    def repeated(x, one):
        for _ in range(rounds):
            x = f(x, one)
        return x

    return repeated


def scan(f, rounds, spmd):
    return lambda x, one: lax.scan(lambda x, _: (f(x, one), None), x, length=rounds)[0]


def fori_loop(f, rounds, spmd):
    return lambda x, one: lax.fori_loop(0, rounds, lambda _, x: f(x, one), x)


def while_loop(f, rounds, spmd):
    return lambda x, one: lax.fori_loop(0, rounds * one, lambda _, x: f(x, one), x)


def while_condition(f, rounds, spmd):
    """For steps that leave the state as it is. The condition is false, so it runs once."""

    def wrapped(x, one):
        def condition(x):
            f(x, one)
            return one == 0

        return lax.while_loop(condition, jnp.negative, x)

    return wrapped


def cond(f, rounds, spmd):
    return lambda x, one: lax.cond(one == 1, lambda x: f(x, one), jnp.negative, x)


def switch(f, rounds, spmd):
    """A branch that is not taken communicates too."""
    return lambda x, one: lax.switch(one, [tp.allreduce, lambda x: f(x, one), jnp.zeros_like], x)


def custom_jvp(f, rounds, spmd):
    ordered = tp.auto_order(f, spmd=spmd)
    wrapped = jax.custom_jvp(f)
    wrapped.defjvp(lambda primals, dots: jax.jvp(lambda x: ordered(x, primals[1]), primals[:1], dots[:1]))
    return wrapped


def custom_vjp(f, rounds, spmd):
    ordered = tp.auto_order(f, spmd=spmd)
    wrapped = jax.custom_vjp(f)
    wrapped.defvjp(lambda x, one: jax.vjp(lambda x: ordered(x, one), x), lambda pullback, w: (*pullback(w), None))
    return wrapped


def custom_vmap(f, rounds, spmd):
    wrapped = jax.custom_batching.custom_vmap(f)

    @wrapped.def_vmap
    def batched(size, mapped, x, one):
        ordered = tp.auto_order(f, spmd=spmd)
        if not any(mapped):  # JAX asks so when only tangents are mapped
            return ordered(x, one), False
        return jax.vmap(ordered, [0 if axis else None for axis in mapped])(x, one), True

    return wrapped


CONSTRUCTS = {
    "custom_vmap": custom_vmap,
    "jit": lambda f, rounds, spmd: jax.jit(f),
    "auto_order": lambda f, rounds, spmd: tp.auto_order(f, spmd=spmd),
    "checkpoint": lambda f, rounds, spmd: jax.checkpoint(f),
    **{
        construct.__name__: construct
        for construct in (python, scan, fori_loop, while_loop, while_condition, cond, switch, custom_jvp, custom_vjp)
    },
}
