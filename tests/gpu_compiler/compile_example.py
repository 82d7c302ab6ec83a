"""compile_example.py SCRIPT [ARGUMENT...]: runs an example on the CPU, then compiles for a GPU all that it has run."""

import runpy
import sys
from unittest import mock

import jax
from jax._src.interpreters import mlir  # noqa: TID251
from jax.extend.core import jaxpr_as_fun
from mpi4py import MPI

from gpu_compiler.compiler import require_same_calls

lower, communicating = mlir.lower_jaxpr_to_module, []


def lower_and_note(name, jaxpr, **options):
    result = lower(name, jaxpr, **options)
    if "@tokenize_pass_" in str(result.module):
        communicating.append((jaxpr, jax.config.jax_enable_x64))
    return result


del sys.argv[0]
with mock.patch.object(mlir, "lower_jaxpr_to_module", lower_and_note):
    runpy.run_path(sys.argv[0], run_name="__main__")

calls = 0
if MPI.COMM_WORLD.rank == 0:
    for jaxpr, x64 in communicating:
        with jax.enable_x64(x64):
            shapes = [jax.ShapeDtypeStruct(a.shape, a.dtype, weak_type=a.weak_type) for a in jaxpr.in_avals]
            calls += require_same_calls(jaxpr_as_fun(jaxpr), *shapes)
    print(f"compiled {calls} calls for a GPU", flush=True)
