"""What the ranks' comparison of their ops costs: the time of a compiled loop with it, over the time without.

mpiexec -n 2 --bind-to core python benchmarks/comparing.py
"""

import statistics
import sys

import jax
import jax.numpy as jnp
from libraries import PEER, WORLD
from timing import Contender, Effort, interleaved

import tokenize_pass as tp
from tokenize_pass.backend import _native

GOAL = 1.05
SIZES = {"8 B": 8, "1 KiB": 1 << 10, "4 KiB": 4 << 10, "64 KiB": 64 << 10, "1 MiB": 1 << 20, "16 MiB": 16 << 20}
OPS = {
    "allreduce": tp.allreduce,
    "sendrecv": lambda x: tp.sendrecv(x, x, PEER, PEER),
    # With no other process involved, the difference is the package's own work on a label.
    "sendrecv to itself": lambda x: tp.sendrecv(x, x, WORLD.rank, WORLD.rank),
}


def ratio(op, nbytes):
    """The median over pairs of samples that were taken one after the other."""
    steps, x = max(4, min(1024, (32 << 20) // nbytes)), jnp.zeros(nbytes // 4)
    loop = tp.auto_order(lambda x: jax.lax.fori_loop(0, steps, lambda _, x: op(x), x))

    def contender(level):
        def run():
            _native.set_scrutiny(level)
            loop(x).block_until_ready()

        run()
        return Contender(level, run, steps)

    samples = interleaved([contender("usual"), contender("none")], Effort(rounds=101, sample_seconds=0.005, tiny=False))
    pairs = zip(samples["usual"], samples["none"], strict=True)
    return statistics.median(on / off for on, off in pairs), statistics.median(samples["none"])


def main():
    worst = 0
    for name, op in OPS.items():
        for size, nbytes in SIZES.items():
            value, seconds = ratio(op, nbytes)
            has_goal = "itself" not in name
            worst = max(worst, value) if has_goal else worst
            if WORLD.rank == 0:
                verdict = ("met" if value <= GOAL else "MISSED") if has_goal else "for the profile"
                print(f"{name} {size}: {value:.2f} {verdict} ({seconds * 1e6:.2f} us without)", flush=True)
    return int(worst > GOAL)


if __name__ == "__main__":
    sys.exit(main())
