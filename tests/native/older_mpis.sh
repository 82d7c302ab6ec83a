#!/usr/bin/env bash
# older_mpis.sh [PYTEST_ARGUMENT...]: the op tests on the older MPIs that clusters have.
#
# Intel MPI comes as a wheel. The other two are Debian 12's: apt-get install openmpi-bin mpich
set -euo pipefail
cd "$(dirname "$0")/../.."

venv=$(mktemp -d)
trap 'rm -rf "$venv"' EXIT
"${PYTHON:-python3}" -m venv "$venv"
PATH=$venv/bin:$PATH
pip install --quiet . pytest hypothesis
[ $# -gt 0 ] || set -- tests/ops

verdicts=()
status=0
# try LIBRARY [PYTEST_ARGUMENT...], with the launcher that stands beside Python
try() {
    export MPI4PY_LIBMPI=$1
    shift
    local name verdict=passed
    name=$(python -m mpi4py --mpi-lib-version | sed -n 1p | cut -d, -f1)
    pytest "$@" || verdict=FAILED status=1
    verdicts+=("$name: $verdict")
}
use_launcher() {
    local launcher
    launcher=$(command -v "$1") || {
        echo "There is no $1. Run: apt-get install openmpi-bin mpich" >&2
        exit 2
    }
    printf '#!/bin/sh\nexec %s "$@"\n' "$launcher" >"$venv/bin/mpiexec"
    chmod +x "$venv/bin/mpiexec"
}

use_launcher mpiexec.openmpi
try libmpi.so.40 "$@"
use_launcher mpiexec.mpich
# mpi4py's wheel asks for the library by the name that MPICH itself gives it.
mkdir "$venv/debian"
ln -s "$(/sbin/ldconfig -p | awk '$1 == "libmpich.so.12" { print $NF }')" "$venv/debian/libmpi.so.12"
LD_LIBRARY_PATH=$venv/debian try libmpi.so.12 "$@"
rm "$venv/bin/mpiexec"
pip install --quiet impi-rt
LD_LIBRARY_PATH=$venv/lib try libmpi.so.12 "$@"

printf '%s\n' "${verdicts[@]}"
exit "$status"
