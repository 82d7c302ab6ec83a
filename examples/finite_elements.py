"""Recovers the conductivity of a plate from its temperatures, by finite elements on an unstructured mesh.

    mpiexec -n 3 python examples/finite_elements.py

The temperature u solves -div(k grad u) + u**3 = f. Each rank holds some nodes and some triangles. Only the assembly
of the residual knows that: Newton's method, the linear solver and L-BFGS come unchanged from their libraries.
"""

import argparse

import jax
import jax.numpy as jnp
import lineax as lx
import numpy as np
import optax
import optimistix as optx
from jax import lax
from matplotlib.figure import Figure
from mpi4py import MPI
from scipy.spatial import Delaunay

import tokenize_pass as tp

jax.config.update("jax_enable_x64", True)
world = MPI.COMM_WORLD
parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
parser.add_argument("--small", action="store_true", help="a coarse run")
parser.add_argument("--picture", default="finite_elements.png", help="where to save the result")
args = parser.parse_args()
NODES, ITERATIONS = (60, 12) if args.small else (900, 60)

# A disc. Its nodes are sorted from left to right, so that a rank's neighbours are few.
turns, rim = np.arange(NODES) * np.pi * (3 - 5**0.5), np.exp(2j * np.pi * np.linspace(0, 1, int(3.5 * NODES**0.5))[1:])
places = np.sort(np.concatenate([np.sqrt(np.arange(NODES) / (NODES + 2 * NODES**0.5)) * np.exp(1j * turns), rim]))
points, inside = np.stack([places.real, places.imag], -1), abs(places) < 1 - 1e-9
triangles = Delaunay(points).simplices
hidden = np.exp(-12 * abs(places - 0.4 - 0.2j) ** 2) - np.exp(-12 * abs(places + 0.35 + 0.3j) ** 2)  # log k

nodes = tp.Partition(len(np.array_split(points, world.size)[world.rank]))
mine = triangles[(nodes.slice.start <= triangles[:, 0]) & (triangles[:, 0] < nodes.slice.stop)]
corners = nodes.ghosts(mine.ravel())


def element_residuals(cells, u, log_k):
    """From the values at the three corners of each triangle, what it adds to the equations of those corners."""
    opposite = np.roll(points[cells], 1, 1) - np.roll(points[cells], -1, 1)
    area = abs(np.linalg.det(opposite[:, :2]))[:, None] / 2
    flux = jnp.einsum("tai,tbi,tb->ta", opposite, opposite, u) / (4 * area)
    return jnp.exp(log_k.mean(1, keepdims=True)) * flux + area / 3 * (u**3 - 10)


def assemble_on_ranks(u, log_k):
    at_corners = (values.reshape(-1, 3) for values in corners.gather(nodes.block((u, log_k))))
    return nodes.join(corners.scatter_add(element_residuals(mine, *at_corners).ravel()))


def assemble_in_one_process(u, log_k):
    return jnp.zeros_like(u).at[triangles].add(element_residuals(triangles, u[triangles], log_k[triangles]))


def temperature(assemble, inside, log_k):
    def residual(u, log_k):
        return jnp.where(inside, assemble(u * inside, log_k), u)

    linear = lx.CG(1e-11, 1e-11, max_steps=1000)
    newton, tags = optx.Newton(1e-8, 1e-8, linear_solver=linear), frozenset({lx.positive_semidefinite_tag})
    start = jnp.zeros_like(log_k)
    return optx.root_find(residual, newton, start, log_k, adjoint=optx.ImplicitAdjoint(linear), tags=tags).value


def invert(assemble, inside, hidden):
    """The recovered log k, the measured temperature, and the misfit before each iteration."""
    measured, optimiser = temperature(assemble, inside, hidden), optax.lbfgs()

    def misfit(log_k):
        return jnp.sum((temperature(assemble, inside, log_k) - measured) ** 2)

    def improve(carry, _):
        log_k, state = carry
        value, gradient = optax.value_and_grad_from_state(misfit)(log_k, state=state)
        change, state = optimiser.update(gradient, state, log_k, value=value, grad=gradient, value_fn=misfit)
        return (log_k + change, state), value

    start = jnp.zeros_like(hidden)
    (log_k, _), misfits = lax.scan(improve, (start, optimiser.init(start)), length=ITERATIONS)
    return log_k, measured, misfits


@tp.global_view
def invert_on_ranks(inside, hidden):
    log_k, measured, misfits = invert(assemble_on_ranks, *nodes.join((inside, hidden)))
    return nodes.block((log_k, measured)), misfits


def save_picture(fields, misfits):
    figure = Figure(figsize=(13, 3.2), layout="constrained")
    *maps, curve = figure.subplots(1, 4)
    for axes, (title, field) in zip(maps, fields.items(), strict=True):
        colours = {"cmap": "RdBu_r", "vmin": -1, "vmax": 1} if "log" in title else {"cmap": "inferno"}
        figure.colorbar(axes.tripcolor(*points.T, triangles, field, edgecolors="#0002", **colours), shrink=0.8)
        axes.set(title=title, aspect=1, xticks=[], yticks=[])
    curve.semilogy(misfits)
    curve.set(title="misfit", xlabel="iteration")
    figure.savefig(args.picture, dpi=80)


blocks, misfits = invert_on_ranks(inside[nodes.slice], hidden[nodes.slice])
recovered, measured = tp.gatherv(blocks, nodes.counts, 0)
if world.rank == 0:
    print(f"The misfit fell from {misfits[0]:.2e} to {misfits[-1]:.2e}.", flush=True)
    assert misfits[-1] < misfits[0] / 10, "the inversion has not converged"
    solve = jax.jit(lambda log_k: temperature(assemble_in_one_process, inside, log_k))
    np.testing.assert_allclose(measured, solve(hidden), atol=1e-7)
    np.testing.assert_allclose(misfits[0], np.sum((solve(0 * hidden) - measured) ** 2), rtol=1e-6)
    assert np.sum((solve(recovered) - measured) ** 2) <= misfits[-1]
    save_picture({"temperature": measured, "hidden log k": hidden, "recovered log k": recovered}, misfits)
    print(f"The temperatures and the misfit match one-process JAX. See {args.picture}.")
