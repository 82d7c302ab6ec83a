"""The ways to communicate from JAX, behind one interface, so that each program is written once.

There are two ranks. `swap` sends an array to the other rank and returns the one that it sent.
"""

import contextlib
import ctypes
import functools
import os
import socket
import subprocess
import tempfile
from pathlib import Path
from unittest import mock

import jax
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from mpi4py import MPI

import tokenize_pass as tp
from tokenize_pass.optimise.pipeline import PASSES

WORLD = MPI.COMM_WORLD
PEER = 1 - WORLD.rank


class Library:
    """A whole program under one `jax.jit`."""

    name: str

    def compile(self, program):
        return jax.jit(program)

    def differentiable(self, program):
        return program

    def piece(self, local_work):
        return local_work

    def repeat(self, steps, body, x):
        return lax.scan(lambda carry, _: (body(carry), None), x, length=steps)[0]

    def while_loop(self, condition, body, x):
        return lax.while_loop(condition, body, x)

    def start_swap(self, x):
        """Returns the function that waits for the result."""
        received = self.swap(x)
        return lambda: received

    def place(self, stacked):
        """This rank's input, from all ranks' inputs stacked along axis 0."""
        return jax.device_put(stacked[WORLD.rank])

    def fetch(self, result):
        return np.asarray(result)

    def settings(self):
        """The context in which the program is compiled."""
        return contextlib.nullcontext()


class NestedJit(Library):
    """`jax.jit` wherever tokenize-pass has `auto_order`."""

    def differentiable(self, program):
        return jax.jit(program)


class TokenizePass(Library):
    def __init__(self, variant="", *, without=None, adding=None, spmd=False):
        self.name = ", ".join(
            filter(None, ["tokenize-pass", variant, without and f"no {without}", adding and f"with {adding}"])
        )
        self.passes, self.spmd = {adding, *(one.name for one in PASSES if one.default)} - {without, None}, spmd

    def compile(self, program):
        return tp.auto_order(program, spmd=self.spmd)

    def differentiable(self, program):
        return self.compile(program)

    def allreduce(self, x):
        return tp.allreduce(x)

    def swap(self, x):
        return tp.sendrecv(x, x, PEER, PEER)

    def settings(self):
        return mock.patch.dict(os.environ, TOKENIZE_PASS_OPTIMISE=",".join(self.passes))


class NoPeer(TokenizePass):
    """All of the package's work, but no message. It shows where the time goes, and its results mean nothing."""

    def __init__(self):
        super().__init__("no peer")

    def allreduce(self, x):
        return tp.allreduce(x, comm=MPI.COMM_SELF)

    def swap(self, x):
        return tp.sendrecv(x, x, MPI.PROC_NULL, MPI.PROC_NULL)


class JitAlone(Library):
    """The same without the package."""

    name = "jit alone"

    def allreduce(self, x):
        return x + 1

    swap = allreduce


class Nonblocking(TokenizePass):
    def start_swap(self, x):
        requests = tp.irecv(x, PEER), tp.isend(x, PEER)
        return lambda: tp.wait(requests)[0]


class Mpi4jax(Library):
    def __init__(self, variant=""):
        import mpi4jax

        self.name = ", ".join(filter(None, ["mpi4jax", variant]))
        self.ops = mpi4jax

    def allreduce(self, x):
        return jax.tree.map(lambda leaf: self.ops.allreduce(leaf, MPI.SUM), x)

    def swap(self, x):
        return self.ops.sendrecv(x, x, PEER, PEER)


class Pieces(Library):
    """Python drives, local work is compiled piece by piece, and mpi4py moves NumPy views of the results."""

    name = "jit + mpi4py"

    def compile(self, program):
        return program

    def piece(self, local_work):
        return jax.jit(local_work)

    def repeat(self, steps, body, x):
        for _ in range(steps):
            x = body(x)
        return x

    def while_loop(self, condition, body, x):
        while condition(x):
            x = body(x)
        return x

    def allreduce(self, x):
        if isinstance(x, list):
            return [self.allreduce(leaf) for leaf in x]
        result = np.empty(x.shape, x.dtype)
        WORLD.Allreduce(np.asarray(x), result)
        return result

    def swap(self, x):
        result = np.empty(x.shape, x.dtype)
        WORLD.Sendrecv(np.asarray(x), PEER, recvbuf=result, source=PEER)
        return result


class NamedAxis(Library):
    def allreduce(self, x):
        return lax.psum(x, "ranks")

    def swap(self, x):
        return lax.ppermute(x, "ranks", [(0, 1), (1, 0)])


class Reference(NamedAxis):
    """Both ranks in this process, without any message. Every other result is checked against this one."""

    def compile(self, program):
        return jax.jit(jax.vmap(program, axis_name="ranks"))

    def place(self, stacked):
        return stacked

    def fetch(self, result):
        return np.asarray(result)[WORLD.rank]


class Gloo(NamedAxis):
    name = "JAX over gloo"

    def __init__(self):
        self.sharding = NamedSharding(Mesh(jax.devices(), ("ranks",)), PartitionSpec("ranks"))

    @staticmethod
    def connect():
        """Must come before JAX's first computation."""
        for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
            del os.environ[name]  # gRPC would use them for loopback too
        with socket.create_server(("127.0.0.1", 0)) as probe:
            address = WORLD.bcast(f"127.0.0.1:{probe.getsockname()[1]}")
        jax.config.update("jax_cpu_collectives_implementation", "gloo")
        jax.distributed.initialize(
            address, WORLD.size, WORLD.rank, cluster_detection_method="deactivate", coordinator_bind_address=address
        )

    def compile(self, program):
        mesh, spec = self.sharding.mesh, self.sharding.spec
        return jax.jit(jax.shard_map(program, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False))

    def place(self, stacked):
        return jax.make_array_from_process_local_data(self.sharding, stacked[WORLD.rank])

    def fetch(self, result):
        return np.asarray(result.addressable_data(0))


@functools.cache
def _plain_mpi():
    with tempfile.TemporaryDirectory() as directory:
        built, source = Path(directory, "plain_mpi.so"), Path(__file__).with_name("plain_mpi.c")
        subprocess.run(["mpicc", "-O3", "-march=native", "-shared", "-fPIC", "-o", built, source], check=True)
        return ctypes.CDLL(str(built))


def c_call(name, x, *numbers):
    """A function without arguments that runs one of plain_mpi.c's on buffers that exist already."""
    function, buffers = getattr(_plain_mpi(), name), (x, np.zeros_like(x), np.zeros_like(x))
    arguments = [buffer.ctypes.data_as(ctypes.c_void_p) for buffer in buffers]
    arguments += [ctypes.c_double(number) if isinstance(number, float) else number for number in (x.size, *numbers)]

    def run():
        function(*arguments)
        return buffers[1]

    return run
