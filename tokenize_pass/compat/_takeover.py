"""Takes over the primitives of a real mpi4jax: each becomes the call of our stand-in with the same arguments.

The op stays on the communicator that the equation names, mpi4jax's own default included, so its messages still
match those of a call or a rank that goes through mpi4jax. Nothing here imports mpi4jax.
"""

from __future__ import annotations

import functools
import sys
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from tokenize_pass.compat import _convention
from tokenize_pass.ir.call import Site
from tokenize_pass.jax_internals import jaxprs, source_lines
from tokenize_pass.jax_internals.jaxprs import Equation, Jaxpr
from tokenize_pass.ops import blocking
from tokenize_pass.primitives import contexts
from tokenize_pass.primitives.chain import open_chain
from tokenize_pass.primitives.communication import call_of, calls_in
from tokenize_pass.rewrite.classify import uses_mpi4jax
from tokenize_pass.rewrite.interpreter import Chain, Rule, RuleContext, Threaded, thread

_OPS = (
    *("allgather", "allreduce", "alltoall", "barrier", "bcast", "gather"),
    *("recv", "reduce", "scan", "scatter", "send", "sendrecv"),
)
_SUFFIX = "_mpi"


@functools.cache
def _hide_frames_of_mpi4jax() -> None:
    """By way of a subpackage, since `install` may have given the package's name to a stand-in."""
    for directory in sys.modules["mpi4jax._src"].__path__:
        source_lines.hide_frames_in(Path(directory).parent)


def _site(eqn: Equation) -> Site:
    """The line that called mpi4jax."""
    _hide_frames_of_mpi4jax()
    return source_lines.equation_site(eqn)


def _written_at(site: Site, jaxpr: Jaxpr) -> Jaxpr:
    def moved(eqn: Equation) -> Equation:
        call = call_of(eqn)
        return eqn if call is None else eqn.replace(params={"call": call.replace(site=site)})

    return jaxprs.with_equations(jaxpr, [moved(eqn) for eqn in jaxpr.eqns])


def _refusal(eqn: Equation, cause: str) -> NotImplementedError:
    return NotImplementedError(f"auto_order cannot take over mpi4jax's `{eqn.primitive.name}` at {_site(eqn)}: {cause}")


def _call_stand_in(eqn: Equation, *inputs: Any) -> Any:
    # Not before it is needed, because the import applies mpi4jax's environment variables.
    from tokenize_pass.compat import mpi4jax

    # mpi4jax wraps MPI objects to make them hashable.
    arguments = {name: getattr(value, "wrapped", value) for name, value in eqn.params.items()}
    # It marks the tangent of a sendrecv, which mpi4jax refuses to run, and which is a sendrecv like any other.
    arguments.pop("_must_transpose", None)
    if arguments.pop("transpose", False):
        transpose = blocking.replicate if _convention.counts_once else blocking.allreduce
        return transpose(*inputs, comm=arguments["comm"])
    return getattr(mpi4jax, eqn.primitive.name.removesuffix(_SUFFIX))(*inputs, **arguments)


def _result_for(eqn: Equation, expected: Any, result: Any) -> Any:
    """A rank that gets no data, such as the root of a bcast, has an empty placeholder for a result."""
    found = jax.typeof(result)
    if (expected.shape, expected.dtype) == (found.shape, found.dtype):
        return result
    if expected.size:
        raise _refusal(eqn, f"it gives {expected.str_short()}, and our op gives {found.str_short()}")
    return jnp.zeros(expected.shape, expected.dtype)


def _take_over(context: RuleContext, chain: Chain, inputs: list[Any]) -> Threaded:
    eqn = context.eqn
    try:
        with contexts.as_traced(eqn):
            jaxpr = jax.make_jaxpr(functools.partial(_call_stand_in, eqn))(*(atom.aval for atom in eqn.invars))
    except (TypeError, ValueError) as error:
        raise _refusal(eqn, str(error)) from error
    if len(jaxpr.out_avals) != len(eqn.outvars):
        raise _refusal(eqn, "its results are not those of mpi4jax 0.8 or 0.9")
    end, results = thread(_written_at(_site(eqn), jaxpr), context.mode, Chain(chain.head), inputs)
    token = end.token
    if context.mode.spmd and "root" in eqn.params:
        # mpi4jax drops the result on some ranks, which must still learn whether the backward pass is batched.
        token = open_chain(token, *results)
    pairs = zip(eqn.outvars, results, strict=True)
    return chain.advanced(token), [_result_for(eqn, var.aval, result) for var, result in pairs]


def refuse_two_orders(program: Jaxpr) -> Jaxpr:
    """Each effect has a token of its own, and XLA lets the calls on one overtake those on the other."""
    if uses_mpi4jax(program.effects):
        for call in calls_in(program):
            raise NotImplementedError(
                f"{call.name} at {call.site} is compiled together with calls of mpi4jax that are outside auto_order, "
                "so nothing keeps the two in order. Put auto_order round them all, in place of the outermost jax.jit."
            )
    return program


RULES: dict[Any, Rule] = dict.fromkeys((name + _SUFFIX for name in _OPS), _take_over)
