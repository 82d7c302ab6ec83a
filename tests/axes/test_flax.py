"""Recipes for data-parallel training with Flax, against the same model on the whole batch in one process."""

import jax
import jax.numpy as jnp
import pytest
from harness.support import RANK, assert_close, everyones
from jax import lax

import tokenize_pass as tp

nn, optax = pytest.importorskip("flax.linen"), pytest.importorskip("optax")

pytestmark = pytest.mark.ranks(3)
BATCHES = everyones(4, 3)
WHOLE = BATCHES.reshape(-1, 3)


def test_linen():
    class Model(nn.Module):
        axis: str | None

        @nn.compact
        def __call__(self, x):
            return nn.Dense(1)(jnp.tanh(nn.BatchNorm(False, momentum=0.5, axis_name=self.axis)(nn.Dense(4)(x))))

    def gradient(variables, x, axis):
        def loss(params):
            y, state = Model(axis).apply(variables | {"params": params}, x, mutable="batch_stats")
            return jnp.mean((y - x[:, :1]) ** 2), state

        grads, state = jax.grad(loss, has_aux=True)(variables["params"])
        return (lax.pmean(grads, axis) if axis else grads), state

    variables = jax.jit(Model(None).init)(jax.random.key(0), WHOLE)
    found = tp.auto_order(gradient, static_argnums=2, axes={"data": None})(variables, BATCHES[RANK], "data")
    assert_close(found, jax.jit(gradient, static_argnums=2)(variables, WHOLE, None), 1e-3)


@pytest.fixture
def nnx():
    # It follows JAX's internals, and may lag behind a new release.
    try:
        from flax import nnx
    except (ImportError, AttributeError) as error:
        pytest.skip(f"flax.nnx does not import on this JAX: {error}")
    return nnx


def test_nnx_with_a_replicated_module(nnx):
    class Scale(nnx.Variable):
        pass

    class Model(nnx.Module):
        def __init__(self, axis):
            rngs = nnx.Rngs(0)
            self.linear, self.scale = nnx.Linear(3, 4, use_bias=False, rngs=rngs), Scale(jnp.ones(4))
            self.norm, self.dropout = nnx.BatchNorm(4, axis_name=axis, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)

        def __call__(self, x):
            return jnp.tanh(self.norm(self.linear(x))) @ (self.scale * self.dropout(jnp.ones(4)))

    trained = nnx.Any(nnx.Param, Scale)

    def train(decorate, axis, x, replicate, mean):
        @decorate
        def step(model, optimizer, x):
            def loss(model):
                return mean(jnp.mean((replicate(model)(x) - x[:, 0]) ** 2))

            optimizer.update(model, nnx.grad(loss, argnums=nnx.DiffState(0, trained))(model))
            return model, optimizer

        model = Model(axis)
        optimizer = nnx.Optimizer(model, optax.sgd(0.1), wrt=trained)
        for _ in range(3):
            model, optimizer = step(model, optimizer, x)
        return jax.tree.leaves(nnx.state(model, nnx.Not(nnx.RngKey)))

    def global_mean(value):
        return tp.allreduce(value, replicated=True) / len(BATCHES)

    found = train(tp.auto_order(axes={"data": None}), "data", BATCHES[RANK], tp.replicate, global_mean)
    assert_close(found, train(jax.jit, None, WHOLE, lambda model: model, lambda value: value), 1e-3)
