"""The ordered effect that every op has, and the tokens by which JAX and XLA keep effects in order."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
from jax._src import array, callback, config, core, debugging, dispatch, effects, ffi
from jax._src.interpreters import mlir

from tokenize_pass.jax_internals.jaxprs import Jaxpr


class Communication(core.Effect):
    def __repr__(self) -> str:
        return "MPI"


EFFECT = Communication()
Array = array.ArrayImpl


def register_effect() -> None:
    for allowed in (
        effects.ordered_effects,
        effects.lowerable_effects,
        effects.control_flow_allowed_effects,
        effects.custom_derivatives_allowed_effects,
        effects.remat_allowed_effects,
        effects.partial_eval_kept_effects,
    ):
        allowed.add_type(Communication)


def has_side_effect(found: Iterable[Any]) -> bool:
    """Whether these effects include that of an `io_callback` or of an `ffi_call(has_side_effect=True)`."""
    return any(isinstance(one, callback.IOEffect | callback.OrderedIOEffect | ffi.FfiEffect) for one in found)


def has_ordered_print(found: Iterable[Any]) -> bool:
    return any(isinstance(one, debugging.OrderedDebugEffect) for one in found)


def evaluates_while_tracing() -> bool:
    """As under `jax.ensure_compile_time_eval`."""
    return bool(config.eager_constant_folding.value)


def is_outermost() -> bool:
    """The first test only spares every call the four Python frames of the second."""
    plain = core.trace_state_strong_ref.value is core.eval_trace and core.axis_env_state.value is core.top_axis_env
    return plain or core.trace_state_clean()


def jit_is_disabled() -> bool:
    return bool(config.disable_jit.value)


def checks_results() -> bool:
    """As under `jax_debug_nans`."""
    return bool(config.debug_nans.value or config.debug_infs.value)


def runtime_tokens() -> dict[Any, Any]:
    """This thread's token for each ordered effect. Effectful `jax.jit` calls pass them on."""
    return dispatch.runtime_tokens.current_tokens


def new_runtime_token(output: Any) -> Any:
    return refill_runtime_token(core.Token(output), output)


def refill_runtime_token(token: Any, output: Any) -> Any:
    """Makes it stand for a `bool[0]` output, which is uncommitted so as not to pin later calls to its device."""
    if output._committed:
        output = type(output)(output.aval, output.sharding, [output], committed=False, _skip_checks=True)
    token._buf = output
    return token


runtime_token_array: Callable[[Any], jax.Array] = operator.attrgetter("_buf")


def forget_finished_calls() -> None:
    """Drops the record of effectful calls, so that `jax.effects_barrier` does not raise an error twice."""
    dispatch.runtime_tokens.output_runtime_tokens.clear()


def lower_with_own_xla_token(ctx: mlir.LoweringRuleContext, jaxpr: Jaxpr, operands: Sequence[Any]) -> Sequence[Any]:
    """Lowers `jaxpr` in line, on a token that starts here."""
    inner = ctx.replace(
        avals_in=[var.aval for var in jaxpr.invars],
        avals_out=[var.aval for var in jaxpr.outvars],
        tokens_in=mlir.TokenSet.create([EFFECT]),
        tokens_out=None,
    )
    return lower_in_line(inner, *operands, body=jaxpr)


def lower_in_line(ctx: mlir.LoweringRuleContext, *operands: Any, body: Jaxpr) -> Sequence[Any]:
    return mlir.lower_fun(lambda *args: core.eval_jaxpr(body, (), *args))(ctx, *operands)  # type: ignore[no-any-return]


def lower_as_function(ctx: mlir.LoweringRuleContext, *operands: Any, body: Jaxpr) -> Sequence[Any]:
    """A call that XLA leaves as it is. `body` communicates."""
    results = mlir.core_call_lowering(ctx, *operands, name="section", call_jaxpr=body)
    call: Any = ctx.tokens_out.get(EFFECT).owner  # type: ignore[union-attr]
    call.attributes["mhlo.frontend_attributes"] = mlir.ir_attribute({"inlineable": "false"})
    return results  # type: ignore[no-any-return]


def pass_xla_token_on(ctx: mlir.LoweringRuleContext, token: Any) -> None:
    ctx.set_tokens_out(ctx.tokens_in.update_tokens(mlir.TokenSet({EFFECT: token})))


def device_count(ctx: mlir.LoweringRuleContext) -> int:
    axes: Any = ctx.module_context.axis_context
    return int(axes.mesh.size if hasattr(axes, "mesh") else getattr(axes, "num_devices", 1))
