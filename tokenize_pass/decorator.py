"""`auto_order`, which stands where `jax.jit` would."""

from __future__ import annotations

import contextlib
import functools
import inspect
import types
import weakref
from collections.abc import Callable, Iterable
from typing import Any, Generic, NamedTuple, ParamSpec, TypeVar, overload

import jax

from tokenize_pass.jax_internals import effect, jaxprs, source_lines
from tokenize_pass.rewrite.order import run_ordered
from tokenize_pass.runtime import ahead_of_time
from tokenize_pass.runtime.dispatch import Dispatcher

P = ParamSpec("P")
R = TypeVar("R")
Positions = int | Iterable[int] | None
Names = str | Iterable[str] | None
Around = Callable[[Callable[[], Any]], Any] | None  # runs a function that has been given its arguments


class _Compiled(NamedTuple):
    """Refers to its function weakly, so that a cache can hold it for as long as the function lives."""

    function: Callable[[], Any]
    nested: Any
    outermost: Dispatcher


_cache: weakref.WeakKeyDictionary[Any, dict[Any, _Compiled]] = weakref.WeakKeyDictionary()


def _compile(function: Callable[[], Any], options: dict[str, Any], spmd: bool, around: Around) -> _Compiled:
    def ordered(*args: Any, **kwargs: Any) -> Any:
        body = source_lines.named_after(function(), lambda: function()(*args, **kwargs))
        if around is not None:
            body = functools.partial(around, body)
        return run_ordered(body, jax.tree.leaves((args, kwargs)), spmd=spmd)

    source_lines.named_after(function(), ordered)
    with contextlib.suppress(TypeError, ValueError):
        ordered.__signature__ = inspect.signature(function())  # type: ignore[attr-defined]
    nested = jax.jit(ordered, **options)
    return _Compiled(function, nested, Dispatcher(nested, **options))


def _compile_once(f: Callable[..., Any], options: dict[str, Any], spmd: bool, around: Around) -> _Compiled:
    """As with `jax.jit`, decorating a function again does not compile it again."""
    try:
        variants = _cache.setdefault(f, {})
    except TypeError:  # it cannot be hashed, or referred to weakly
        return _compile(lambda: f, options, spmd, around)
    key = (*options.values(), spmd, around)
    if key not in variants or variants[key].function() is None:
        variants[key] = _compile(weakref.ref(f), options, spmd, around)
    return variants[key]


class Ordered(Generic[P, R]):
    """A function whose communication is on one chain."""

    def __init__(self, f: Callable[P, R], options: dict[str, Any], spmd: bool, around: Around = None) -> None:
        functools.update_wrapper(self, f, updated=())
        compiled = _compile_once(f, options, spmd, around)
        self._function = compiled.function()  # may be an equal object other than `f`, and must be kept alive
        self._nested, self._outermost = compiled.nested, compiled.outermost

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        if effect.is_outermost():
            return self._outermost.run(args, kwargs)  # type: ignore[no-any-return]
        return self._nested(*args, **kwargs)  # type: ignore[no-any-return]

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def trace(self, /, *args: Any, **kwargs: Any) -> jax.stages.Traced:
        """As `jax.jit(f).trace`."""
        return self._nested.trace(*args, **kwargs)  # type: ignore[no-any-return]

    def lower(self, /, *args: Any, **kwargs: Any) -> jax.stages.Lowered:
        """As `jax.jit(f).lower`."""
        plain = self.trace(*args, **kwargs).lower()
        return ahead_of_time.Lowered(plain, self._outermost, self._outermost.trace(args, kwargs))


@overload
def auto_order(
    f: Callable[P, R],
    *,
    static_argnums: Positions = None,
    static_argnames: Names = None,
    donate_argnums: Positions = None,
    donate_argnames: Names = None,
    spmd: bool = False,
) -> Ordered[P, R]: ...


@overload
def auto_order(
    *,
    static_argnums: Positions = None,
    static_argnames: Names = None,
    donate_argnums: Positions = None,
    donate_argnames: Names = None,
    spmd: bool = False,
) -> Callable[[Callable[P, R]], Ordered[P, R]]: ...


def auto_order(
    f: Callable[..., Any] | None = None,
    *,
    static_argnums: Positions = None,
    static_argnames: Names = None,
    donate_argnums: Positions = None,
    donate_argnames: Names = None,
    spmd: bool = False,
) -> Any:
    """Compiles `f` as `jax.jit` does, with its communication in program order and differentiable.

    All ranks must apply the same transformations to the result, each with at least one input differentiated or
    batched. Inside `f` they may differ freely. `spmd=True` promises that they do not, which lets constants go
    without tangent messages and independent collectives be fused. The other arguments are those of `jax.jit`.
    """
    decorate = ordering("auto_order", (static_argnums, static_argnames), (donate_argnums, donate_argnames), spmd)
    return decorate if f is None else decorate(f)


def ordering(
    name: str, static: tuple[Positions, Names], donated: tuple[Positions, Names], spmd: bool, around: Around = None
) -> Callable[[Callable[P, R]], Ordered[P, R]]:
    def decorate(f: Callable[P, R]) -> Ordered[P, R]:
        if not callable(f):
            raise TypeError(f"{name} needs a function, not {f!r}")
        options: dict[str, Any] = {}
        for kind, (numbers, names) in (("static", static), ("donate", donated)):
            options[f"{kind}_argnums"], options[f"{kind}_argnames"] = jaxprs.resolve_arguments(f, numbers, names)
        return Ordered(f, options, spmd, around)

    return decorate
