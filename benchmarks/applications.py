"""Whole time steps on a periodic grid of two ranks by one, with each way to get a halo.

A way has `pad`, which gives fields with their halos, and `store`, which makes the next field from new inner cells.
`prepare` and `cells` convert from and to a field without a halo.
"""

import functools

import jax
import jax.numpy as jnp
from libraries import WORLD

import tokenize_pass as tp

INNER = (slice(1, -1), slice(1, -1))


@functools.cache
def _grid():
    return WORLD.Create_cart((2, 1), periods=(True, True))


class ByHand:
    """Fields keep their ghost cells, which slices and `.at[].set` fill."""

    def __init__(self, library):
        self.swap = library.swap

    def prepare(self, u):
        return jnp.pad(u, 1)

    def pad(self, fields):
        def fill(u):
            u = u.at[0].set(self.swap(u[-2]))
            u = u.at[-1].set(self.swap(u[1]))
            u = u.at[:, 0].set(u[:, -2])
            return u.at[:, -1].set(u[:, 1])

        return jax.tree.map(fill, fields)

    def store(self, padded, cells):
        return padded.at[INNER].set(cells)

    def cells(self, u):
        return u[INNER]


class HaloUpdate(ByHand):
    def pad(self, fields):
        return tp.halo_update(fields, 1, _grid())


class HaloExchange:
    def __init__(self, library):
        pass

    def pad(self, fields):
        return tp.halo_exchange(fields, 1, _grid())

    def store(self, padded, cells):
        return cells

    def cells(self, u):
        return u

    prepare = cells


class Concatenated(HaloExchange):
    """What `halo_exchange` does with a small field."""

    def __init__(self, library):
        self.swap = library.swap

    def pad(self, fields):
        def grow(u):
            u = jnp.concatenate([self.swap(u[-1:]), u, self.swap(u[:1])])
            return jnp.concatenate([u[:, -1:], u, u[:, :1]], 1)

        return jax.tree.map(grow, fields)


class NoCommunication(HaloExchange):
    def pad(self, fields):
        return jax.tree.map(lambda u: jnp.pad(u, 1), fields)


def _laplacian(u):
    return u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4 * u[INNER]


def _slopes(u):
    return (u[2:, 1:-1] - u[:-2, 1:-1]) / 2, (u[1:-1, 2:] - u[1:-1, :-2]) / 2


def heat(library, way, steps):
    def step(u):
        u = way.pad(u)
        return way.store(u, u[INNER] + 0.2 * _laplacian(u))

    return lambda u: way.cells(library.repeat(steps, step, way.prepare(u)))


def shallow_water(library, way, steps):
    def step(state):
        h, u, v = padded = way.pad(state)
        (hx, hy), (ux, uy), (vx, vy) = map(_slopes, padded)
        h, u, v = h[INNER], u[INNER], v[INNER]
        rates = -(u * hx + v * hy + h * (ux + vy)), -(u * ux + v * uy + hx), -(u * vx + v * vy + hy)
        return [way.store(old, old[INNER] + 0.01 * rate) for old, rate in zip(padded, rates, strict=True)]

    return lambda h: way.cells(library.repeat(steps, step, [way.prepare(x) for x in (h, h / 9, h / 7)])[0])


def seismic(library, way, steps):
    """The wave equation as a function of the speed, which is what an inversion differentiates."""

    def run(speed):
        def step(state):
            before, now = state[0], way.pad(state[1])
            after = 2 * now[INNER] - way.cells(before) + 0.1 * speed**2 * _laplacian(now)
            return now if isinstance(way, ByHand) else state[1], way.store(now, after)

        start = way.prepare(jnp.sin(9 * speed))
        return way.cells(library.repeat(steps, step, (start, start))[1])

    return run


APPLICATIONS = {"heat": heat, "shallow water": shallow_water, "seismic": seismic}


def program(library, *, application, way, steps, adjoint):
    run = application(library, way(library), steps)
    return jax.grad(library.differentiable(lambda x: jnp.sum(run(x) ** 2))) if adjoint else run
