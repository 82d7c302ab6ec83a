"""Fails if a million calls leave the process larger.

mpiexec -n 2 python benchmarks/memory_flat.py [CALLS]
"""

import resource
import sys

import jax
import jax.numpy as jnp
from mpi4py import MPI

import tokenize_pass as tp

WORLD = MPI.COMM_WORLD
LEFT, RIGHT = (WORLD.rank - 1) % WORLD.size, (WORLD.rank + 1) % WORLD.size
ALLOWED_BYTES = 4 << 20  # less than the smallest allocation would leak in a million calls


def mixed_ops(_, x):
    requests = tp.irecv(x, LEFT), tp.isend(x, RIGHT), tp.iallreduce(x, MPI.MAX)
    received, _, largest = tp.wait(requests)
    x = tp.sendrecv(received + largest, x, MPI.ANY_SOURCE, RIGHT, sendtag=1, recvtag=1)
    return tp.allgatherv(x, [len(x)] * WORLD.size)[: len(x)] / 2


@tp.auto_order
def in_one_loop(x, calls):
    return jax.lax.fori_loop(0, calls, mixed_ops, x)


def one_by_one(function):
    def repeat(x, calls):
        for _ in range(calls):
            x = function(x)
        return x

    return repeat


def on_new_communicators(x, calls):
    for _ in range(calls):
        comm = WORLD.Dup()
        x = tp.bcast(x, 0, comm=comm)
        tp.flush()
        comm.Free()
    return x


def peak_bytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def main(calls):
    workloads = {
        "rounds of mixed ops in a compiled loop": (in_one_loop, calls),
        "calls of an ordered function": (one_by_one(tp.auto_order(lambda x: tp.allreduce(x) / WORLD.size)), calls),
        "eager ops": (one_by_one(lambda x: tp.bcast(x, 0)), calls),
        "rounds of Dup, an eager op and Free": (on_new_communicators, calls // 200),
    }
    x, worst = jnp.ones(4), 0
    for name, (run, count) in workloads.items():
        run(x, count // 100).block_until_ready()
        before = peak_bytes()
        run(x, count).block_until_ready()
        growth = WORLD.allreduce(peak_bytes() - before, MPI.MAX)
        worst = max(worst, growth)
        if WORLD.rank == 0:
            print(f"{count:,} {name}: peak memory grew by {growth // 1024:,} KiB", flush=True)
    return int(worst > ALLOWED_BYTES)


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]) if len(sys.argv) > 1 else 1_000_000))
