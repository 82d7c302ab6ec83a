"""What `auto_order(f).lower(x)` and its `compile()` give.

They describe the function as `jax.jit` has it. But a call runs it as an outermost one, with the fast dispatch.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax

from tokenize_pass.jax_internals import effect
from tokenize_pass.runtime.dispatch import Dispatcher, with_own_copies


class Compiled(jax.stages.Compiled):
    def __init__(self, compile_plain: Callable[[], Any], dispatcher: Dispatcher, outermost: Any) -> None:
        self._plain, self._dispatcher, self._outermost = functools.cache(compile_plain), dispatcher, outermost

    def __getattr__(self, name: str) -> Any:
        """JAX's own fields. They cost a second compilation, so it waits until one is read."""
        return getattr(self._plain(), name)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if effect.is_outermost() and not effect.checks_results():
            return self._dispatcher.run(args, kwargs, self._outermost)
        args, kwargs = with_own_copies(args, kwargs)
        return self._plain()(*args, **kwargs)


class Lowered(jax.stages.Lowered):
    def __init__(self, plain: jax.stages.Lowered, dispatcher: Dispatcher, outermost: jax.stages.Traced) -> None:
        self._plain, self._dispatcher, self._outermost = plain, dispatcher, outermost

    def __getattr__(self, name: str) -> Any:
        return getattr(self._plain, name)

    def compile(self, *args: Any, **kwargs: Any) -> Compiled:
        compile_plain = functools.partial(self._plain.compile, *args, **kwargs)
        return Compiled(compile_plain, self._dispatcher, self._outermost.lower().compile(*args, **kwargs))
