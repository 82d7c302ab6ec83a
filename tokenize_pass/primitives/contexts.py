"""Contexts that mark the ops that are traced inside them.

They are part of JAX's cache keys: a trace that was made outside one must not be reused inside it.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import jax
from jax.experimental.xla_metadata import set_xla_metadata

from tokenize_pass.jax_internals import jaxprs

_passive = jax.make_user_context(default_value=False)
_spmd = jax.make_user_context(default_value=False)
_under_auto_order = jax.make_user_context(default_value=False)
_without_marks = jax.make_user_context(default_value=False)
_unexamined_rule = jax.make_user_context(default_value=None)


@contextlib.contextmanager
def passive() -> Iterator[None]:
    """Ops that are traced inside this context move constants: they have no tangent or cotangent message.

    Every rank that takes part in such an op must mark it.
    """
    # mpi4jax's equations do not record our context, but every equation records XLA's metadata.
    with (
        _passive(True),
        set_xla_metadata(passive="true") if "mpi4jax._src" in sys.modules else contextlib.nullcontext(),
    ):
        yield


def traced_as_passive(eqn: Any) -> bool:
    """For an equation of mpi4jax."""
    return "passive" in jaxprs.xla_metadata(eqn)


def same_on_all_ranks() -> Any:
    return _spmd(True)


def promised_same() -> bool:
    return bool(_spmd.value)


@contextlib.contextmanager
def without_marks() -> Iterator[None]:
    """`replicate` and `replicated=True` do nothing inside, so that `check_grads` can tell whether they are at fault."""
    with _without_marks(True):
        yield


def marks_count() -> bool:
    return not _without_marks.value


def under_auto_order() -> Any:
    return _under_auto_order(True)


def is_under_auto_order() -> bool:
    return bool(_under_auto_order.value)


def in_unexamined_rule(complaint: str) -> Any:
    """No op may be traced inside: the pass has found no way to look at this rule, and has left it off the chain."""
    return _unexamined_rule(complaint)


def current() -> dict[str, Any]:
    """As fields of a `Call`."""
    if _unexamined_rule.value is not None:
        raise NotImplementedError(_unexamined_rule.value)
    return {"passive": _passive.value, "spmd": _spmd.value}
