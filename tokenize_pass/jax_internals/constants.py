"""Keeps the large constants of a function in their places when its body is replaced for lowering.

JAX passes them as hidden arguments, in the order in which it finds them in the jaxpr. The caller searches the original
and the function the replacement, so a pass that moved or inlined an equation would hand one constant to another's user.
"""

from __future__ import annotations

from jax._src import core
from jax.interpreters import mlir

from tokenize_pass.jax_internals import jaxprs
from tokenize_pass.jax_internals.jaxprs import Jaxpr

# Does nothing. As the first equation, it has JAX find the constants of its parameter before any others.
_constants_p = core.Primitive("constants")
_constants_p.multiple_results = True
_constants_p.def_abstract_eval(lambda *, of: [])
mlir.register_lowering(_constants_p, lambda ctx, *, of: [])


def _hidden_arguments(jaxpr: Jaxpr) -> list[int]:
    return [id(constant) for constant, _ in core.jaxpr_const_args(jaxprs.unclosed(jaxpr))]


def with_constants_of(original: Jaxpr, replacement: Jaxpr) -> Jaxpr:
    if _hidden_arguments(replacement) == _hidden_arguments(original):
        return replacement
    first = core.new_jaxpr_eqn([], [], _constants_p, {"of": original}, core.no_effects)
    return jaxprs.with_equations(replacement, [first, *replacement.eqns])
