"""Keeps compiled calls in order, without the cost of an effect.

A function with an effect loses jit's C++ dispatch. An outermost call therefore hides its effect, and takes and
returns an empty array instead, its completion: a call starts when its inputs are ready, and its outputs are ready when
it has ended. The completion is filed as JAX's own token for the effect, so plain `jax.jit` calls and
`jax.effects_barrier` wait for it too.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.errors import JaxRuntimeError

from tokenize_pass.backend import library
from tokenize_pass.jax_internals import effect
from tokenize_pass.jax_internals.effect import EFFECT
from tokenize_pass.runtime.effect_boundary import with_effect_hidden


@dataclasses.dataclass(slots=True)
class _LastCall:
    """The last outermost call, from whichever thread. JAX's own tokens are kept for each thread apart."""

    token: Any = None
    thread: int = 0
    is_array: bool = False  # a call with other effects leaves one of JAX's own tokens, which no jit can take


_last = _LastCall()
_lock = threading.RLock()


@functools.cache
def _first_completion() -> jax.Array:
    return jax.device_put(np.zeros(0, bool))  # type: ignore[no-any-return]


def _pending_tokens() -> list[Any]:
    own = effect.runtime_tokens().get(EFFECT)
    # This thread's own token is at least as late as its last outermost call, and None after a barrier.
    foreign = _last.token if _last.thread != threading.get_ident() else None
    return [token for token in (foreign, own) if token is not None]


def flush() -> None:
    """Waits until all communication that has been dispatched on this rank has ended.

    Raises the error of an op that failed, once. Communication works again afterwards.
    """
    with _lock:
        try:
            for token in _pending_tokens():
                token.block_until_ready()
        except JaxRuntimeError:
            effect.forget_finished_calls()
            _forget_tokens()
            raise
        _forget_tokens()


def _forget_tokens() -> None:
    _last.token, _last.is_array = None, False
    effect.runtime_tokens().pop(EFFECT, None)
    library.clear_failure()


def wait_quietly() -> None:
    """Waits, and leaves any error for the next call or flush to raise."""
    for token in _pending_tokens():
        with contextlib.suppress(JaxRuntimeError):
            token.block_until_ready()


def _completion_after_flush() -> jax.Array:
    """For a call that cannot simply follow the last outermost one."""
    try:
        flush()
    except JaxRuntimeError as error:
        raise RuntimeError(
            "This call did not run, because earlier communication on this rank failed, and all that followed it was "
            f"skipped. Later calls run again. The failure was: {error}"
        ) from error
    return _first_completion()


def _shifted(positions: Sequence[int]) -> tuple[int, ...]:
    return tuple(position + (position >= 0) for position in positions)


class Dispatcher:
    """Runs `function` as an outermost call. The keywords are `jax.jit`'s, and no longer inferred from each other."""

    def __init__(
        self,
        function: Callable[..., Any],
        *,
        static_argnums: Sequence[int] = (),
        static_argnames: Sequence[str] = (),
        donate_argnums: Sequence[int] = (),
        donate_argnames: Sequence[str] = (),
    ) -> None:
        # JAX mistakes a keyword of the user's for a positional parameter of the same name.
        def outermost(_tokenize_pass_completion: Any, /, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
            return with_effect_hidden(lambda: function(*args, **kwargs), _tokenize_pass_completion)

        outermost.__name__ = getattr(function, "__name__", "function")
        self._compiled = jax.jit(
            outermost,
            static_argnums=_shifted(static_argnums),
            static_argnames=static_argnames,
            donate_argnums=_shifted(donate_argnums),
            donate_argnames=donate_argnames,
        )

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Every microsecond here shows in a small call, so the usual case does as little as it can."""
        with _lock:
            last = _last.token
            follows = _last.is_array and effect.runtime_tokens().get(EFFECT) is last and not library.has_failed()
            try:
                completion = effect.runtime_token_array(last) if follows else _completion_after_flush()
                completion, outputs = self._compiled(completion, *args, **kwargs)
            except ValueError as error:
                # jit's C++ path gives a failure that it sees at once this type instead of the usual one.
                if library.has_failed():
                    raise JaxRuntimeError(str(error)) from None
                raise
            tokens = effect.runtime_tokens()  # tracing the function may have flushed them
            if follows and completion is not None and tokens.get(EFFECT) is last:
                effect.refill_runtime_token(last, completion)
                return outputs
            if completion is not None:
                tokens[EFFECT] = effect.new_runtime_token(completion)
            _last.token, _last.thread, _last.is_array = (
                tokens.get(EFFECT),
                threading.get_ident(),
                completion is not None,
            )
        return outputs
