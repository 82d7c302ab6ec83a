#!/usr/bin/env bash
# run.sh VENV [ROW...]: the benchmark on two ranks bound to cores, with the MPI of that environment.
# `make bench ROWS="halo cg"` selects rows too.
set -euo pipefail
source "$(dirname "$0")/environment.sh"
shift

python -c 'import importlib.util, sys; sys.exit(not importlib.util.find_spec("mpi4jax"))' ||
    bash "$benchmarks/../tests/harness/install_mpi4jax.sh"

read -ra rows <<<"${ROWS:-}"
exec timeout --foreground 3600 mpiexec -n 2 --bind-to core python "$benchmarks/measure.py" "${rows[@]}" "$@"
