"""Functions of one 4 x 4 float matrix that communicate nothing, and between them use all of JAX's primitives."""

import functools

import jax
import jax.numpy as jnp
import jax.scipy as jsp
import numpy as np
from jax import lax, nn, random
from jax.ad_checkpoint import checkpoint_name
from jax.experimental import sparse


def unit(x):
    return jnp.tanh(x) * 0.9


def positive(x):
    return x**2 + 1.5


def integers(x):
    return (x * 7).astype(jnp.int32)


def spd(x):
    return x @ x.T + 4 * jnp.eye(4)


def key(x, impl=None):
    return random.fold_in(random.key(1, impl=impl), integers(x)[0, 0])


def applied(module, names, to=lambda x: (x,)):
    """Those of the named functions that this JAX has."""
    return {
        f"{module.__name__}.{name}": functools.partial(lambda f, x: f(*to(x)), getattr(module, name))
        for name in names.split()
        if hasattr(module, name)
    }


def updated(how):
    return lambda x: getattr(x.at[jnp.array([2, 0])], how)(x[:2] / 2, unique_indices=True)


def pooled(init, combine):
    return lambda x: lax.reduce_window(x, init, combine, (2, 2), (1, 1), "VALID")


def through_a_reference(x):
    ref = jax.new_ref(x)
    ref[0] = ref[1] * 2
    jax.ref.addupdate(ref, 2, x[3])
    return jax.freeze(ref)


@functools.partial(lax.composite, name="test.double")
def composite(x):
    return 2 * x


@jax.custom_batching.custom_vmap
def with_own_batching(x):
    return x + 1


with_own_batching.def_vmap(lambda size, batched, x: (x + 1, True))


@jax.custom_vjp
def with_own_pullback(x):
    return jnp.sin(x)


with_own_pullback.defvjp(lambda x: (jnp.sin(x), jnp.cos(x)), lambda slope, g: (slope * g,))

SMOOTH = {
    **applied(
        lax,
        "abs acos acospi asin asinh asinpi atan atanh atanpi bessel_i0e bessel_i1e cbrt ceil cos cosh cospi erf "
        "erfc exp exp2 exp2m1 expm1 floor log1p log2p1 logistic neg one_minus_square round sign sin sinh sinpi square "
        "erf_inv stop_gradient tan tanh tanpi optimization_barrier",
        lambda x: (unit(x),),
    ),
    **applied(lax, "acosh digamma lgamma log log2 rsqrt sqrt", lambda x: (positive(x),)),
    **applied(lax, "add atan2 atan2pi div mul pow rem sub", lambda x: (positive(x), positive(x.T / 2))),
    **applied(lax, "max min", lambda x: (x, x.T / 2)),  # their gradient needs operands that XLA rounds alike each time
    **applied(lax, "fma fmuladd", lambda x: (x, x.T, x)),
    **applied(jsp.special, "gammainc gammaincc", lambda x: (positive(x), positive(x.T))),
    "clamp": lambda x: lax.clamp(-0.5, x, 0.5),
    "power": lambda x: x**3,
    "polygamma": lambda x: lax.polygamma(1.0, positive(x)),
    "betainc": lambda x: jsp.special.betainc(2.0, 3.0, nn.sigmoid(x)),
    "complex": lambda x: jnp.conj(lax.complex(x, x.T)).imag + jnp.fft.fft2(x).real,
    "precision": lambda x: lax.reduce_precision(x, 8, 20) + x.astype(jnp.float16),
    "ldexp": lambda x: jnp.ldexp(x, integers(x) % 3),
    "frexp": jnp.frexp,
    "polyval": lambda x: jnp.polyval(x[0], x),
    **applied(lax, "polynomial", lambda x: (x, [1.0, 2.0, 3.0])),
}
ARRANGING = {
    **applied(jnp, "cumsum cumprod sort flip transpose ravel sum prod max min var median diff tril unstack copy"),
    **applied(lax, "cummax cummin cumlogsumexp"),
    **applied(jnp, "dot kron append", lambda x: (x, x.T)),
    **{f"at.{how}": updated(how) for how in ("set", "add", "subtract", "multiply", "min", "max")},
    "shapes": lambda x: (jnp.stack(jnp.split(x, 2)), jnp.tile(x, 2), jnp.pad(x, 1), x[None].squeeze(0), x[1:, ::2]),
    "dynamic": lambda x: lax.dynamic_update_slice(x, lax.dynamic_slice(x, integers(x)[0, :2], (2, 2)), (1, 1)),
    "take": lambda x: jnp.take_along_axis(x, jnp.argsort(x), 1),
    "top_k": lambda x: (lax.top_k(x, 2), lax.approx_max_k(x, 2)),
    "einsum": lambda x: jnp.einsum("ij,jk,kl->il", x, x, x),
    "convolve": lambda x: jsp.signal.convolve2d(x, x[:2, :2]),
    "max_pool": pooled(-np.inf, lax.max),
    "min_pool": pooled(np.inf, lax.min),
    "sum_pool": pooled(0.0, lax.add),
    "tangent of max_pool": lambda x: jax.jvp(pooled(-np.inf, lax.max), (x,), (x,)),
    "ragged_dot": lambda x: lax.ragged_dot(x, jnp.stack([x, x.T]), jnp.array([1, 3])),
    "interp": lambda x: jnp.interp(x, jnp.sort(x[0]), x[1]),
    "quantile": lambda x: jnp.quantile(x, 0.3, axis=0),
    "histogram": lambda x: jnp.histogram(x, 3, (-2, 2), weights=x),
    "compress": lambda x: x[jnp.nonzero(x > 0, size=5)],
    "segment_sum": lambda x: jax.ops.segment_sum(x, jnp.array([0, 1, 1, 0]), 2),
    "resize": lambda x: jax.image.resize(x, (6, 6), "linear"),
    "map_coordinates": lambda x: jsp.ndimage.map_coordinates(x, [positive(x[0]), positive(x[1])], 1),
}
LINEAR_ALGEBRA = {
    **applied(jnp.linalg, "cholesky det inv slogdet eigvalsh norm pinv qr svdvals", lambda x: (spd(x),)),
    **applied(jsp.linalg, "lu expm", lambda x: (spd(x) / 9,)),
    "solve": lambda x: jnp.linalg.solve(spd(x), x),
    "eigvals": lambda x: jnp.abs(jnp.linalg.eigvals(spd(x))).sum(),
    "tridiagonal_solve": lambda x: lax.linalg.tridiagonal_solve(x[0].at[0].set(0), x[1] + 9, x[2].at[3].set(0), x),
    "cg": lambda x: jsp.sparse.linalg.cg(spd(x), x[0])[0],
    "sparse": lambda x: sparse.BCOO.fromdense(x, nse=16) @ x,
}
NEURAL = {
    **applied(nn, "relu gelu silu softplus softmax log_softmax logsumexp elu glu standardize hard_tanh"),
    **applied(jsp.special, "ndtr log_ndtr expit i0 logsumexp"),
    "attention": lambda x: nn.dot_product_attention(*[x.reshape(1, 4, 2, 2)] * 3),
    "logpdf": lambda x: jsp.stats.multivariate_normal.logpdf(x, x[0], spd(x)),
    "gamma": lambda x: random.gamma(key(x), positive(x)),
    "choice": lambda x: random.choice(key(x), x, (3,), p=nn.softmax(x[0])),
}
CONSTRUCTS = {
    "scan": lambda x: lax.scan(lambda c, row: (c * row, jnp.searchsorted(row, c)), x[0], x),
    "cond": lambda x: lax.cond(x[0, 0] > 0, lambda: jnp.interp(x, x[0], x[1]), lambda: x),
    "checkpoint": jax.checkpoint(lambda x: checkpoint_name(jnp.sin(x), "saved") * jnp.searchsorted(x[0], x)),
    "custom_vjp": with_own_pullback,
    "custom_root": lambda x: lax.custom_root(lambda u: 2 * u - x, x, lambda f, u: x / 2, lambda g, y: y / 2),
    "platform": lambda x: lax.platform_dependent(x, cpu=jnp.sin, default=jnp.sin),
    "associative_scan": lambda x: lax.associative_scan(jnp.add, x),
    "reference": through_a_reference,
    "device_put": jax.device_put,
    "hessian": lambda x: jax.hessian(lambda v: jnp.interp(v, x[0], x[1]).prod())(x[2]),
    "named": jax.named_call(jnp.sin, name="named"),
    "axis": jax.vmap(lambda row: lax.psum(row, "i") * lax.axis_index("i"), axis_name="i"),
}
DIFFERENTIABLE = {
    "smooth": SMOOTH,
    "arranging": ARRANGING,
    "linear algebra": LINEAR_ALGEBRA,
    "neural": NEURAL,
    "constructs": CONSTRUCTS,
}

DISCRETE = {
    **applied(jnp, "argmax argmin isfinite argsort"),
    **applied(jnp, "equal not_equal less less_equal greater greater_equal nextafter isin", lambda x: (x, x.T)),
    **applied(jnp, "all any packbits", lambda x: (x > 0,)),
    **applied(lax, "clz population_count bitwise_not", lambda x: (integers(x),)),
    **applied(
        lax,
        "bitwise_and bitwise_or bitwise_xor shift_left shift_right_arithmetic shift_right_logical mulhi",
        lambda x: (integers(x), integers(x.T) % 5),
    ),
    "reduce_xor": lambda x: lax.reduce_xor(integers(x), (0,)),
    "reduce": lambda x: lax.reduce(x, 0.0, jnp.hypot, (0,)),
    "reduce_window": pooled(0.0, jnp.hypot),
    "bitcast": lambda x: lax.bitcast_convert_type(x, jnp.int32),
    "searchsorted": lambda x: jnp.searchsorted(jnp.sort(x[0]), x),
    "digitize": lambda x: jnp.digitize(x, jnp.sort(x[0])),
    "unique": lambda x: jnp.unique(integers(x), size=8, return_counts=True),
    "argwhere": lambda x: jnp.argwhere(x > 0, size=4),
    "bincount": lambda x: jnp.bincount(integers(x).ravel() % 4, length=4),
    "lexsort": jnp.lexsort,
    "one_hot": lambda x: nn.one_hot(integers(x), 3),
    "zeta": lambda x: lax.zeta(positive(x), positive(x)),
    "empty": lambda x: jnp.empty_like(x).at[:].set(x),
}
RANDOM = {
    **applied(random, "normal uniform bits exponential split clone key_data", lambda x: (key(x),)),
    **applied(random, "permutation categorical", lambda x: (key(x), x)),
    **applied(random, "poisson dirichlet", lambda x: (key(x), positive(x))),
    "rbg": lambda x: random.normal(key(x, "rbg"), (3,)),
    "raw key": lambda x: random.bernoulli(random.PRNGKey(integers(x)[0, 0]), shape=(3,)),
    "generator": lambda x: lax.rng_bit_generator(integers(x)[0].astype(jnp.uint32), (3,)),
}
FACTORISING = {
    **applied(jsp.linalg, "hessenberg schur"),
    **applied(lax.linalg, "tridiagonal", lambda x: (spd(x),)),
    **applied(lax.linalg, "cholesky_update", lambda x: (jnp.triu(spd(x)), x[0])),
    **applied(lax.linalg, "householder_product", lambda x: (x, x[0])),
    **applied(lax.linalg, "ormqr", lambda x: (x, x[0], x)),
    **applied(lax.linalg, "symmetric_product", lambda x: (x, x)),
    "pivots": lambda x: lax.linalg.lu_pivots_to_permutation(lax.linalg.lu(x)[1], 4),
    "while_loop": lambda x: lax.while_loop(lambda u: u[0, 0] < 9, lambda u: u + 1 + jnp.searchsorted(u[0], u), x),
    "composite": composite,
    "custom_vmap": jax.vmap(with_own_batching),
    "pure_callback": lambda x: jax.pure_callback(np.sin, x, x),
    "token": lambda x: (lax.after_all(lax.create_token()), x)[1],
}
ALL = DIFFERENTIABLE | {"discrete": DISCRETE, "random": RANDOM, "factorising": FACTORISING}
