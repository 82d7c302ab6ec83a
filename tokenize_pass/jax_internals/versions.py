"""The releases of JAX that the package has been tested on."""

from __future__ import annotations

import re
import warnings
from typing import Final

import jax
from jaxlib import _jax

OLDEST: Final = "0.10.2"
NEWEST: Final = "0.12.2"


def release(version: str) -> tuple[int, ...]:
    return tuple(int(number) for number in re.findall(r"\d+", version)[:3])


def warn_if_untested() -> None:
    if not release(OLDEST) <= release(jax.__version__) <= release(NEWEST):
        warnings.warn(
            f"tokenize_pass uses JAX's internals, and has been tested on JAX {OLDEST} to {NEWEST}, but this is JAX "
            f"{jax.__version__}. Run `python -m tokenize_pass` to see whether they fit.",
            RuntimeWarning,
            stacklevel=2,
        )


def missing_from_jax(what: str) -> ImportError:
    return ImportError(
        f"tokenize_pass needs {what}, which JAX {jax.__version__} does not have. Install a JAX from {OLDEST} to "
        f"{NEWEST}, on which it has been tested."
    )


def refusal_of_handler(name: str, handler: object) -> str | None:
    """Why XLA does not take an FFI handler, or None if it does.

    JAX registers handlers only when a backend starts, and one that XLA refuses then breaks that whole backend.
    """
    try:
        _jax.register_custom_call_target(name, handler, "cpu", api_version=1)
    except jax.errors.JaxRuntimeError as error:
        return str(error)
    return None
