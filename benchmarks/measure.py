"""Runs rows of the benchmark on two ranks, prints medians and ratios, and saves every sample. run.sh starts it."""

import argparse
import importlib.metadata
import json
import os
import platform
import re
import statistics
import time
from pathlib import Path

import jax
from goals import ALL_RATIOS, shown
from libraries import WORLD, Gloo
from mpi4py import MPI
from rows import ROWS
from timing import Effort, seconds

WITH_GLOO = {"call", "allreduce", "sendrecv", "pytree", "halo", "cg", "applications"}


def say(text=""):
    if WORLD.rank == 0:
        print(text, flush=True)


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", help=f"from {', '.join(ROWS)}; by default all but overlap")
    parser.add_argument("--rounds", type=int, default=7, help="samples of each contender")
    parser.add_argument("--tiny", action="store_true", help="only check that it works: the figures mean nothing")
    parser.add_argument("--results", type=Path, default=Path("build/bench"), help="holds a JSON file for each MPI")
    parser.add_argument("--link-delay-ms", type=float, help="fail unless the ranks are on two hosts this far apart")
    arguments = parser.parse_args()
    if unknown := sorted(set(arguments.rows) - set(ROWS)):
        parser.error(f"there is no row {', '.join(unknown)}; choose from {', '.join(ROWS)}")
    if "overlap" in arguments.rows and not arguments.link_delay_ms:
        parser.error("overlap needs a slow link: run delayed_link.sh")
    if WORLD.size != 2:
        parser.error(f"the benchmark needs 2 ranks, not {WORLD.size}")
    return arguments


def describe_setup():
    vendor, version = MPI.get_vendor()
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return {
        "mpi": f"{vendor} {'.'.join(map(str, version))}",
        "jax": jax.__version__,
        "mpi4jax": next((found.version for found in importlib.metadata.distributions(name="mpi4jax")), "absent"),
        "python": platform.python_version(),
        "hardware": f"{os.cpu_count()} cores of {model[1] if model else platform.machine()}",
    }


def ping_pong():
    WORLD.bcast(None, 0)
    WORLD.bcast(None, 1)


def check_link(delay_ms):
    hosts = WORLD.allgather(MPI.Get_processor_name())
    round_trip_ms = 1e3 * min(seconds(ping_pong) for _ in range(10))
    say(f"hosts: {hosts}, round trip: {round_trip_ms:.2f} ms")
    if hosts[0] == hosts[1] or round_trip_ms < delay_ms:
        raise RuntimeError("the messages do not cross the delayed link")


def show_case(case, samples):
    say(f"  {case}")
    for name, values in samples.items():
        spread = f"{shown(case, min(values))} to {shown(case, max(values))}" if len(values) > 1 else ""
        say(f"    {name:<36}{shown(case, statistics.median(values)):>10}   {spread}")


def save(directory, cases, tiny):
    """Keeps the cases of earlier runs with the same set-up, so that one row can be measured again."""
    setup = describe_setup()
    path = directory / f"{MPI.get_vendor()[0].lower().replace(' ', '')}{'-tiny' if tiny else ''}.json"
    earlier = json.loads(path.read_text()) if path.exists() else {}
    kept = earlier["cases"] if earlier.get("setup") == setup else {}
    directory.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({"setup": setup, "tiny": tiny, "cases": kept | cases}, indent=1))
    return path


def main():
    arguments = parse_arguments()
    rows = arguments.rows or [row for row in ROWS if row != "overlap"]
    effort = Effort(1, 0, True) if arguments.tiny else Effort(arguments.rounds, 0.04, False)
    jax.config.update("jax_enable_x64", True)
    if WITH_GLOO.intersection(rows):
        Gloo.connect()
    say(", ".join(f"{key}: {value}" for key, value in describe_setup().items()))
    say(f"cores of each rank: {WORLD.gather(sorted(os.sched_getaffinity(0)))}, load: {os.getloadavg()[0]:.1f}")
    if arguments.link_delay_ms:
        check_link(arguments.link_delay_ms)

    cases, start = {}, time.perf_counter()
    for number, row in enumerate(rows, 1):
        say(f"\n[{number}/{len(rows)}, {time.perf_counter() - start:.0f} s] {row}")
        for case, samples in ROWS[row](effort):
            cases[case] = samples
            show_case(case, samples)

    say(f"\n{'case':<30}{'ratio':<52}{'goal':<16}measured")
    for ratio in ALL_RATIOS:
        if ratio.case in cases:
            say(f"{ratio.case:<30}{ratio.meaning:<52}{ratio.goal():<16}{ratio.verdict(cases)}")
    if WORLD.rank == 0:
        path = save(arguments.results, cases, arguments.tiny)
        say(f"\nAll results were right. {time.perf_counter() - start:.0f} s. The samples are in {path}.")


if __name__ == "__main__":
    main()
