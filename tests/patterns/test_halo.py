"""halo_exchange against NumPy's padding of the global array."""

import contextlib
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from mpi4py import MPI

import tokenize_pass as tp
from tokenize_pass.primitives.communication import calls_in

WORLD = MPI.COMM_WORLD


@contextlib.contextmanager
def cartesian(periods, dims=None):
    grid = WORLD.Create_cart(dims or MPI.Compute_dims(WORLD.size, len(periods)), periods)
    yield grid
    grid.Free()


def window(grid, shape, coords, widths):
    """The slices of a rank's block in the padded global array. The blocks differ in size."""
    cuts = [np.linspace(0, cells, parts + 1).astype(int) for cells, parts in zip(shape, grid.dims, strict=False)]
    return tuple(slice(cut[i], cut[i + 1] + 2 * width) for cut, i, width in zip(cuts, coords, widths, strict=True))


def own_block(grid, field):
    return field[window(grid, field.shape, grid.coords, [0] * grid.ndim)]


def padded_block(grid, field, widths, coords=None):
    padded = field
    for axis, (width, periodic) in enumerate(zip(widths, grid.periods, strict=True)):
        amounts = [(width, width) if other == axis else (0, 0) for other in range(field.ndim)]
        padded = np.pad(padded, amounts, "wrap" if periodic else "constant")
    return padded[window(grid, field.shape, coords or grid.coords, widths)]


def numbered(*shape, dtype=np.float32):
    return np.arange(1, np.prod(shape) + 1).reshape(shape).astype(dtype)


def weights(grid, shape, widths, coords):
    """A different cotangent for each cell of each rank's padded block."""
    block = padded_block(grid, np.zeros(shape), widths, coords)
    return np.random.default_rng(grid.Get_cart_rank(coords)).integers(1, 9, block.shape).astype(np.float32)


def summed_onto_owners(grid, shape, widths):
    """The gradient of all ranks' weighted halos: each weight lands on the cell whose number it covers."""
    total = np.zeros(np.prod(shape) + 1)
    for coords in itertools.product(*map(range, grid.dims)):
        cells = padded_block(grid, numbered(*shape, dtype=int), widths, coords)
        np.add.at(total, cells, weights(grid, shape, widths, coords))
    return own_block(grid, total[1:].reshape(shape))


GRIDS = {
    "ring": ((True,), (11,), (2,)),
    "channel": ((True, False), (10, 7, 2), (2, 1)),
    "box": ((False, True, False), (7, 5, 3), (1, 2, 1)),
}


@pytest.mark.ranks(1, 2, 3, 4)
@pytest.mark.parametrize("name", GRIDS)
def test_values_and_gradient(name):
    periods, shape, widths = GRIDS[name]
    with cartesian(periods) as grid:
        exchange = tp.auto_order(lambda x: tp.halo_exchange(x, widths, grid))

        @jax.jit
        def both_ways(x, cotangent):
            padded, pull_back = jax.vjp(exchange, x)
            return padded, *pull_back(cotangent)

        padded, gradient = both_ways(own_block(grid, numbered(*shape)), weights(grid, shape, widths, grid.coords))
        np.testing.assert_array_equal(padded, padded_block(grid, numbered(*shape), widths))
        np.testing.assert_array_equal(gradient, summed_onto_owners(grid, shape, widths))


# The last two are so large that they are updated in place, the ring on only some of three ranks.
UPDATES = GRIDS | {"large ring": ((True,), (3 * 8192 - 1,), (2,)), "large box": ((False, False), (200, 190), (2, 1))}


@pytest.mark.ranks(3, 4)
@pytest.mark.parametrize("name", UPDATES)
def test_update_and_exchange_agree_but_for_the_walls(name):
    periods, shape, widths = UPDATES[name]
    with cartesian(periods) as grid:
        block, expected = own_block(grid, numbered(*shape)), padded_block(grid, numbered(*shape), widths)
        inner = tuple(slice(width, -width) for width in widths)
        stale, cotangent = (
            np.full(expected.shape, -1.0 - grid.rank, np.float32),
            weights(grid, shape, widths, grid.coords),
        )
        stale[inner] = block

        @jax.jit
        def both_ways(x, stale):
            exchanged, pull_back = jax.vjp(tp.auto_order(lambda x: tp.halo_exchange(x, widths, grid)), x)
            updated, pull_back_update = jax.vjp(lambda x: tp.halo_update(x, widths, grid), stale)
            return exchanged, *pull_back(cotangent), updated, jax.vmap(pull_back_update)(cotangent[None])[0][0]

        exchanged, gradient, updated, update_gradient = both_ways(block, stale)
        np.testing.assert_array_equal(exchanged, expected)
        np.testing.assert_array_equal(gradient, summed_onto_owners(grid, shape, widths))
        np.testing.assert_array_equal(updated, np.where(expected == 0, stale, expected))
        wanted = np.where(expected == 0, cotangent, 0)
        wanted[inner] = gradient
        np.testing.assert_array_equal(update_gradient, wanted)


@pytest.mark.ranks(3)
def test_update_of_a_pytree_and_of_a_block_that_is_all_halo():
    fields = {"h": numbered(6, 5), "mask": numbered(6, 5, 2) % 3 == 0}
    with cartesian((True, True)) as grid:
        expected = {name: padded_block(grid, field, (1, 1)) for name, field in fields.items()}
        stale = {name: np.pad(own_block(grid, x), [(1, 1), (1, 1), (0, 0)][: x.ndim]) for name, x in fields.items()}
        jax.tree.map(np.testing.assert_array_equal, tp.halo_update(stale, 1, grid), expected)
        with pytest.raises(ValueError, match="once its halo is taken off"):
            tp.halo_update(np.ones((2, 5)), 1, grid)


@pytest.mark.ranks(4)
@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_outside_auto_order(wrap):
    shape, widths = (6, 5), (1, 1)
    with cartesian((True, True)) as grid:
        exchange = wrap(lambda x: tp.halo_exchange(x, 1, grid))
        x, cotangent = own_block(grid, numbered(*shape)), weights(grid, shape, widths, grid.coords)
        np.testing.assert_array_equal(exchange(x), padded_block(grid, numbered(*shape), widths))
        (transposed,) = jax.linear_transpose(exchange, x)(cotangent)
        np.testing.assert_array_equal(transposed, summed_onto_owners(grid, shape, widths))


@pytest.mark.ranks(4)
def test_pytree_with_mixed_dtypes_and_shapes():
    fields = {"h": numbered(6, 5), "flow": numbered(6, 5, 2), "mask": numbered(6, 5) % 3 == 0}
    with cartesian((False, True)) as grid:
        padded = tp.halo_exchange({name: own_block(grid, field) for name, field in fields.items()}, 2, grid)
        for name, field in fields.items():
            np.testing.assert_array_equal(padded[name], padded_block(grid, field, (2, 2)), strict=True)


@pytest.mark.ranks(2)
def test_batched_along_the_last_axis_and_with_a_width_of_zero():
    field = numbered(3, 4, 5)
    with cartesian((True, True), dims=(1, 2)) as grid:
        padded = jax.vmap(lambda x: tp.halo_exchange(x, (0, 2), grid), 2, 2)(own_block(grid, field))
        np.testing.assert_array_equal(padded, padded_block(grid, field, (0, 2)))


@pytest.mark.ranks(2)
def test_leaves_an_earlier_message_for_its_own_receive():
    with cartesian((True,)) as grid:

        @tp.auto_order
        def interleaved(x):
            request = tp.isend(-x[:1], 1 - grid.rank, comm=grid)
            padded = tp.halo_exchange(x, 1, grid)
            message = tp.recv(x[:1], 1 - grid.rank, comm=grid)
            tp.wait(request)
            return padded, message

        padded, message = interleaved(own_block(grid, numbered(4)))
        np.testing.assert_array_equal(padded, padded_block(grid, numbered(4), (1,)))
        assert message == (-3, -1)[grid.rank]


@pytest.mark.ranks(4)
def test_one_native_call_for_each_axis():
    with cartesian((True, True)) as grid:
        lowered = jax.jit(lambda x: tp.halo_exchange((x, x), 1, grid)).lower(jnp.ones((3, 3)))
        assert lowered.as_text().count("custom_call @tokenize_pass") == 2


@pytest.mark.ranks(2)
def test_each_caller_is_named_by_its_own_line():
    with cartesian((True,)) as grid:

        def twice(x):
            tp.halo_exchange(x, 1, grid)
            tp.halo_exchange(x, 1, grid)

        lines = [call.site.line for call in calls_in(jax.make_jaxpr(twice)(jnp.ones(3)))]
        assert [line - twice.__code__.co_firstlineno for line in lines] == [1, 1, 2, 2]


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("x", "width", "error", "text"),
    [
        (np.ones((2, 4)), 3, ValueError, "wider than this rank's block of shape \\(2, 4\\)"),
        (np.ones(4), 1, ValueError, "grid of 2 axes got a field of shape \\(4,\\)"),
        (np.ones((2, 4)), (1, 1, 1), ValueError, "each of the grid's 2 axes"),
        (np.ones((2, 4)), -1, ValueError, "0 cells or more"),
        (np.ones((2, 4)), 1.0, TypeError, "must be an integer"),
    ],
)
def test_bad_arguments(x, width, error, text):
    with cartesian((True, False)) as grid, pytest.raises(error, match=text):
        tp.halo_exchange(x, width, grid)


def test_needs_a_cartesian_communicator():
    with pytest.raises(TypeError, match="Create_cart, not Intracomm"):
        tp.halo_exchange(np.ones(3), 1, WORLD)
