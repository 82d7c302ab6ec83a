"""Starting and ending mpiexec, alike for MPICH and Open MPI."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import pytest

DEFAULT_TIMEOUT = 120

# Each MPI ignores the others' variables.
CROWDED_MACHINE = {
    "I_MPI_PIN": "0",
    "I_MPI_THREAD_YIELD": "3",
    "MPIR_CVAR_ENABLE_HEAVY_YIELD": "1",
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_mpi_yield_when_idle": "1",
    "PRTE_MCA_hwloc_default_binding_policy": "none",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "OPENBLAS_NUM_THREADS": "1",
}


class Job(NamedTuple):
    status: int
    stdout: str
    stderr: str


def scaled(seconds):
    return seconds * float(os.environ.get("TP_TEST_TIME_SCALE", "1"))


def with_test_modules():
    """The environment of a job that imports from tests/."""
    paths = [str(Path(__file__).resolve().parents[1]), os.environ.get("PYTHONPATH")]
    return {"PYTHONPATH": os.pathsep.join(filter(None, paths))}


def start(ranks, arguments, *, env=None, **popen_options):
    """Starts `mpiexec python *arguments`."""
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)])
    mpiexec = shutil.which("mpiexec", path=path)
    if mpiexec is None:
        pytest.exit("There is no mpiexec beside Python or on PATH. The `mpich` extra brings one.", returncode=1)
    # Always explicit: os.environ lacks what a singleton MPI_Init has put in this process's real environment.
    environment = {**CROWDED_MACHINE, **os.environ, "PATH": path, **(env or {})}
    startup = str(Path(__file__).with_name("startup"))
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [startup, environment.get("PYTHONPATH")]))
    command = [mpiexec, "-n", str(ranks), sys.executable, *map(str, arguments)]
    return subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL, **popen_options)


def finishes(process, seconds):
    try:
        process.wait(seconds)
    except subprocess.TimeoutExpired:
        return False
    return True


def end(mpiexec):
    mpiexec.terminate()  # which it passes on to its ranks
    if not finishes(mpiexec, 5):
        mpiexec.kill()
        mpiexec.wait()


def run(script, ranks, *, args, env, timeout, cwd):
    """Runs a script to its end, or fails the test at the time limit."""
    # Files, because a pipe stays open for as long as any rank lives.
    with tempfile.TemporaryFile() as stdout, tempfile.TemporaryFile() as stderr:
        mpiexec = start(ranks, [script, *args], env=env, cwd=cwd, stdout=stdout, stderr=stderr)
        try:
            finished = finishes(mpiexec, scaled(timeout))
        finally:
            end(mpiexec)
        stdout.seek(0)
        stderr.seek(0)
        job = Job(mpiexec.returncode, stdout.read().decode(errors="replace"), stderr.read().decode(errors="replace"))
    if not finished:
        pytest.fail(f"The job passed its time limit of {scaled(timeout):g} s.\n{job.stdout}\n{job.stderr}", False)
    return job
