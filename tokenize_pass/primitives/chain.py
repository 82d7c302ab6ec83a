"""The primitives at the ends of a token chain.

A token is an `f32[0]` array: the trivial vector space, so it can be differentiated and batched like any
value, and costs nothing. JAX transforms an equation only when one of its operands needs it. An op that
takes the token is therefore transformed on every rank or on none, whatever its own data depends on.

`open_chain` makes a token that depends on its arguments, and `close_chain` makes values depend on a token.
Each is the other's transpose. Neither orders anything at run time: the effect's real token does that.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from tokenize_pass.ir.call import TOKEN
from tokenize_pass.jax_internals import effect, jaxprs
from tokenize_pass.jax_internals.effect import EFFECT

TOKEN_TYPE = jax.core.ShapedArray(*TOKEN)
EMPTY_TOKEN = np.zeros(*TOKEN)

open_p = Primitive("open_chain")
close_p = Primitive("close_chain")
close_p.multiple_results = True
keep_p = Primitive("keep_chain")


def open_chain(*anchors: Any) -> Any:
    return open_p.bind(*anchors)


def close_chain(token: Any, *values: Any) -> list[Any]:
    return list(close_p.bind(token, *values)) if values else []


def keep_chain(token: Any) -> Any:
    """The token again, with an effect, so that nothing before it on the chain counts as dead code."""
    return keep_p.bind(token)


def is_inexact(dtype: Any) -> bool:
    """Whether values of this dtype have tangents."""
    return bool(jax.dtypes.issubdtype(dtype, np.inexact))


def has_tangent(aval: Any) -> bool:
    return isinstance(aval, jax.core.ShapedArray) and is_inexact(aval.dtype)


def nonzero(tangents: Sequence[Any]) -> list[Any]:
    return [t for t in tangents if type(t) is not ad.Zero and jax.typeof(t).dtype != jax.dtypes.float0]


def known(anchors: Sequence[Any]) -> list[Any]:
    """The anchors of a linear equation that are primal tokens. Its transpose must hang on them too."""
    return [anchor for anchor in anchors if not ad.is_undefined_primal(anchor)]


def tangent_token(token: Any, tangents: Sequence[Any]) -> Any:
    """The tangent of `token`, given those of its anchors. It is tied to `token` for the sake of higher orders."""
    tangents = nonzero(tangents)
    return open_chain(*tangents, token) if tangents else ad.Zero(TOKEN_TYPE)


def anchor_cotangents(token: Any, anchors: Sequence[Any]) -> list[Any]:
    """Zeros for the linear anchors, which depend on the backward chain's `token`."""
    cotangents: list[Any] = [None] * len(anchors)
    values = {}
    for index, anchor in enumerate(anchors):
        if ad.is_undefined_primal(anchor):
            if (anchor.aval.shape, anchor.aval.dtype) == TOKEN:
                cotangents[index] = token
            elif is_inexact(anchor.aval.dtype):
                values[index] = ad.zeros_like_aval(anchor.aval)
    for index, zeros in zip(values, close_chain(token, *values.values()), strict=True):
        cotangents[index] = zeros
    return cotangents


def lower_token() -> Any:
    return mlir.ir_constant(EMPTY_TOKEN)


def _open_jvp(anchors: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
    token = open_chain(*anchors)
    return token, tangent_token(token, tangents)


def _open_transpose(cotangent: Any, *anchors: Any) -> list[Any]:
    sources = [*nonzero([cotangent]), *known(anchors)]
    return anchor_cotangents(open_chain(*sources), anchors)


def _open_batch(axis: Any, anchors: Sequence[Any], dims: Sequence[int | None]) -> tuple[Any, int | None]:
    token = open_chain(*anchors)
    if all(dim is None for dim in dims):
        return token, None
    return jax.lax.broadcast(token, (axis.size,)), 0


def _close_jvp(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    token, *values = primals
    outputs, dots = close_chain(token, *values), list(tangents[1:])
    if nonzero(tangents[:1]):
        inexact = [i for i, value in enumerate(values) if is_inexact(jax.typeof(value).dtype)]
        closed = close_chain(tangent_token(token, tangents[:1]), *(ad.instantiate_zeros(dots[i]) for i in inexact))
        for index, dot in zip(inexact, closed, strict=True):
            dots[index] = dot
    return outputs, dots


def _close_transpose(cotangents: Sequence[Any], token: Any, *values: Any) -> list[Any]:
    passed = [ct if ad.is_undefined_primal(value) else None for ct, value in zip(cotangents, values, strict=True)]
    return [*anchor_cotangents(open_chain(*nonzero(cotangents)), [token]), *passed]


def _close_batch(axis: Any, args: Sequence[Any], dims: Sequence[int | None]) -> tuple[list[Any], list[int | None]]:
    token, *values = args
    if dims[0] is None:
        return close_chain(token, *values), list(dims[1:])
    pairs = zip(values, dims[1:], strict=True)
    values = [jax.lax.broadcast(value, (axis.size,)) if dim is None else value for value, dim in pairs]
    return close_chain(token, *values), [dim or 0 for dim in dims[1:]]


def _close_prune(used: list[bool], eqn: jaxprs.Equation) -> tuple[list[bool], Any]:
    if not any(used):
        return [False] * len(eqn.invars), None
    inputs = [var for var, keep in zip(eqn.invars, [True, *used], strict=True) if keep]
    outputs = [var for var, keep in zip(eqn.outvars, used, strict=True) if keep]
    return [True, *used], eqn if all(used) else eqn.replace(invars=inputs, outvars=outputs)


def _lower_keep(ctx: mlir.LoweringRuleContext, token: Any) -> list[Any]:
    effect.pass_xla_token_on(ctx, ctx.tokens_in.get(EFFECT))
    return [token]


keep_p.def_impl(lambda token: token)
keep_p.def_effectful_abstract_eval(lambda token: (token, {EFFECT}))
ad.deflinear2(keep_p, lambda cotangent, token: [cotangent])
batching.defvectorized(keep_p)
mlir.register_lowering(keep_p, _lower_keep)

open_p.def_impl(lambda *anchors: jax.numpy.asarray(EMPTY_TOKEN))
open_p.def_abstract_eval(lambda *anchors: TOKEN_TYPE)
ad.primitive_jvps[open_p] = _open_jvp
ad.primitive_transposes[open_p] = _open_transpose
batching.fancy_primitive_batchers[open_p] = _open_batch
mlir.register_lowering(open_p, lambda ctx, *anchors: [lower_token()])

close_p.def_impl(lambda token, *values: [jax.numpy.asarray(value) for value in values])
close_p.def_abstract_eval(lambda token, *values: values)
ad.primitive_jvps[close_p] = _close_jvp
ad.primitive_transposes[close_p] = _close_transpose
batching.fancy_primitive_batchers[close_p] = _close_batch
mlir.register_lowering(close_p, lambda ctx, token, *values: values)
jaxprs.prune_with(close_p, _close_prune)
