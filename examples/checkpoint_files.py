"""Writes a checkpoint from inside a compiled loop. Callbacks run in program order with the messages.

Each rank saves its block, and after a barrier rank 0 joins the files. An mpi4py call in a callback works too.

mpiexec -n 2 python examples/checkpoint_files.py
"""

import shutil
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import io_callback
from mpi4py import MPI

import tokenize_pass as tp

world = MPI.COMM_WORLD
rank, size = world.rank, world.size
folder = Path(world.bcast(tempfile.mkdtemp() if rank == 0 else None))  # on a cluster, one that all nodes see
STEPS = 3


def save_block(step, block):
    np.save(folder / f"{step}-{rank}.npy", block)
    sizes = world.gather(block.nbytes)
    if rank == 0:
        print(f"step {step}: saved {sum(sizes)} bytes")


def join_blocks(step):
    np.save(folder / f"{step}.npy", np.concatenate([np.load(folder / f"{step}-{owner}.npy") for owner in range(size)]))


@tp.auto_order
def simulate(block):
    def advance(step, block):
        block = tp.sendrecv(block, block, (rank - 1) % size, (rank + 1) % size)
        io_callback(save_block, None, step, block)
        tp.barrier()  # no rank passes it before all have saved
        if rank == 0:
            io_callback(join_blocks, None, step)
        return block

    return jax.lax.fori_loop(0, STEPS, advance, block)


simulate(jnp.arange(4.0) + 4 * rank)
tp.flush()
if rank == 0:
    for step in range(STEPS):
        np.testing.assert_array_equal(np.load(folder / f"{step}.npy"), np.roll(np.arange(4.0 * size), 4 * (step + 1)))
    print("Every checkpoint is whole.")
    shutil.rmtree(folder)
