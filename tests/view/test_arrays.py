"""Code for one process, on global arrays, against that code in one process."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness.support import RANK, WORLD, assert_close, executed
from jax import lax
from jax.flatten_util import ravel_pytree

import tokenize_pass as tp
from tokenize_pass.backend.resolve import as_rank
from view.common import COUNTS, ROWS, noise, own

X, TABLE = noise(9), noise(9, 3, seed=1)


def statistics(x, table):
    holes = jnp.where(x > 1.3, jnp.nan, x)
    return {
        "moments": (x.mean(), x.std(), table.var(0), jnp.average(x, weights=table[:, 0]), x.prod()),
        "extremes": (x.max(), table.min(0), jnp.ptp(x), x.argmax(), table.argmin(0), table.argmax(), holes.argmax()),
        "logic": ((x > 1).any(), (x > 1).all(), jnp.count_nonzero(x > 1), jnp.allclose(x, x), jnp.nanmean(holes)),
        "norms": (jnp.linalg.norm(table), jnp.linalg.norm(x, jnp.inf), jax.nn.logsumexp(x), jnp.vdot(x * 1j, x + 1j)),
        "products": (table.T @ table, jnp.einsum("i,ij,ik->jk", x, table, table), jnp.cov(table.T)),
        "bins": (jnp.histogram(x, 3)[0], jax.ops.segment_sum(table, (x > 1).astype(int), 2)),
        "positions": (jnp.arange(len(x)) @ x, jnp.where(jnp.arange(len(x)) == 5, x, 0).sum(), X @ x),
    }


def fields(x, table):
    flat, unravel = ravel_pytree({"a": x, "shared": jnp.ones(2), "b": table})
    scaled = unravel(flat / jnp.linalg.norm(flat))
    return {
        "softmax": jax.nn.softmax(table, axis=0),
        "ravelled": (scaled["a"] * scaled["shared"][0], scaled["b"]),
        "other axes": (
            jnp.sort(table),
            table.cumsum(1),
            table[:, ::-1],
            table[:, jnp.array([2, 0])],
            lax.top_k(table, 2),
        ),
        "updates": (table.at[:, 1].set(x), jnp.stack([x, x], 1), jnp.pad(table, ((0, 0), (1, 2))), jnp.tile(table, 2)),
        "lookups": (jnp.arange(4.0)[(2 * x).astype(int)], jnp.interp(x, jnp.arange(3.0), jnp.array([0.0, 2, 1]))),
        "matrices": jnp.linalg.solve(table[:, :, None] * table[:, None] + jnp.eye(3), table[..., None]),
        "random": jax.random.normal(jax.random.key(1), table.shape) * table,
        "loops": lax.while_loop(lambda v: v.sum() < 100, lambda v: lax.cond(v.max() > 4, jnp.square, jnp.exp, v), x),
    }


@pytest.mark.ranks(3)
def test_statistics():
    assert_close(tp.global_view(lambda *b: statistics(*ROWS.join(b)))(*own((X, TABLE))), jax.jit(statistics)(X, TABLE))


@pytest.mark.ranks(3)
def test_fields():
    distributed = tp.global_view(lambda *blocks: ROWS.block(fields(*ROWS.join(blocks))))
    assert_close(distributed(*own((X, TABLE))), own(jax.jit(fields)(X, TABLE)))


@pytest.mark.ranks(3)
def test_gradient_of_a_network_whose_batch_is_split():
    def loss(kernel, images):
        features = lax.conv(images, kernel, (1, 1), "SAME")
        return jnp.mean(lax.reduce_window(features, -jnp.inf, lax.max, (1, 1, 2, 2), (1, 1, 2, 2), "VALID") ** 2)

    kernel, images = noise(2, 1, 3, 3), noise(9, 1, 4, 4)
    gradient = tp.global_view(lambda kernel, block: jax.grad(loss)(kernel, ROWS.join(block)))(kernel, own(images))
    assert_close(gradient, jax.jit(jax.grad(loss))(kernel, images))


@pytest.mark.ranks(3)
def test_a_partition_from_each_ranks_count():
    rows = tp.Partition(COUNTS[RANK])
    assert (rows.counts, rows.size, rows.slice) == ((4, 0, 5), 9, [slice(0, 4), slice(4, 4), slice(4, 9)][RANK])


@pytest.mark.ranks(4)
def test_a_field_on_a_grid_of_ranks():
    grid = WORLD.Create_cart([2, 2])
    columns, lines = grid.Sub([True, False]), grid.Sub([False, True])
    down, across = tp.Partition([2, 3], comm=columns), tp.Partition([3, 1], comm=lines)

    def summary(field):
        flat = field.ravel()
        return jnp.sum(jnp.sin(field - field.mean(0)) * field.max(1, keepdims=True)) + jnp.sqrt(flat @ flat)

    @tp.global_view
    def distributed(block):
        return summary(down.join(across.join(block.T).T))

    field = noise(5, 4)
    value, gradient = jax.jit(jax.value_and_grad(summary))(field)
    mine = down.slice, across.slice
    assert_close(jax.value_and_grad(distributed)(field[mine]), (value, gradient[mine]))
    for comm in (columns, lines, grid):
        comm.Free()


@pytest.mark.ranks(3)
def test_global_arrays_pass_between_nested_views():
    normalised = tp.global_view(lambda v: v / v.sum())
    inner = tp.global_view(lambda block: ROWS.block(normalised(ROWS.join(block))))
    assert_close(tp.auto_order(lambda block: 2 * inner(block))(own(X)), own(2 * X / X.sum()))


@pytest.mark.ranks(3)
def test_independent_reductions_share_an_allreduce():
    @tp.global_view
    def moments(block):
        x = ROWS.join(block)
        return x.mean(), (x**2).sum(), x @ jnp.sin(x), ((x - x.mean()) ** 3).sum()

    sums = [step for step in tp.schedule(moments, own(X)).steps() if step.reduction == "SUM"]
    assert [step.fused for step in sums] == [4, 1]
    assert sums[0].line == moments.__wrapped__.__code__.co_firstlineno + 3
    assert str(jax.make_jaxpr(moments)(own(X))).count("op=SUM") == 2
    assert tp.check(moments, own(X)).proved


@pytest.mark.ranks(2)
def test_a_gradient_outside_does_not_repeat_the_forward_pass():
    @tp.global_view
    def loss(block):
        x = ROWS.join(block)
        return jnp.sum(jnp.sin(x * jnp.sum(jnp.stack([x, x, x]) ** 2, 1).prod()))

    with executed() as calls:
        jax.grad(loss)(own(X))
    assert calls.count(("allreduce", 12, 12)) == 1


def test_a_ranks_memory_does_not_grow_with_the_number_of_ranks():
    def temporaries(size):
        rows = tp.Partition([1000] * size)

        def loss(block):
            weights = 2 + jnp.sin(jnp.arange(rows.size)) + jax.random.uniform(jax.random.key(0), (rows.size,))
            return jax.scipy.sparse.linalg.cg(lambda v: weights * v, rows.join(block))[0].std()

        lowered = jax.jit(jax.grad(tp.global_view(loss))).lower(np.ones(1000, np.float32))
        return lowered.compile().memory_analysis().temp_size_in_bytes

    with as_rank(1, 3):
        few = temporaries(3)
    with as_rank(1, 30):
        assert 4000 < temporaries(30) == few


def test_check_ranks_reads_a_view():
    def program(rank, size, x):
        rows = tp.Partition(range(size))
        return jax.grad(tp.global_view(lambda block: rows.join(block).std()))(x[:rank])

    assert tp.check_ranks(program, 4, np.ones(4, np.float32)).proved


@pytest.mark.ranks(3)
def test_polynomials_segments_and_solves_with_a_shared_matrix():
    def f(x):
        density = jax.scipy.stats.multivariate_normal.logpdf(x, x.mean(0), x.T @ x)
        largest = jax.ops.segment_max(jax.lax.stop_gradient(x), jnp.arange(len(x)) % 2, 2)
        return jnp.sum(density * jnp.polyval(jnp.arange(3.0), jnp.tanh(x[:, 0]))) * jnp.sin(largest).sum()

    x = noise(9, 2)
    value, gradient = jax.jit(jax.value_and_grad(f))(x)
    found = jax.value_and_grad(tp.global_view(lambda block: f(ROWS.join(block))))(own(x))
    assert_close(found, (value, own(gradient)), 1e-3)
