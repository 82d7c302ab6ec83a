"""Runs each example as a user would. They check their own results, and exit with an error if one is wrong."""

from pathlib import Path

import pytest

EXAMPLES = Path(__file__).resolve().parents[1] / "examples"
MATCH = "match one-process JAX"

# The ranks, the arguments, and what the output must hold
RUNS = {
    "conjugate_gradients.py": (3, ["--small"], [MATCH]),
    "finite_elements.py": (2, ["--small"], [MATCH, "finite_elements.png"]),
    "particles.py": (3, ["--small"], [MATCH]),
    "sharded_transformer.py": (2, ["--small"], [MATCH]),
    "pipeline_network.py": (4, ["--small"], ["2 pipeline(s) of 2 stage(s)", MATCH]),
    "seismic_inversion.py": (4, ["--small"], [MATCH, "seismic_inversion.png"]),
    "tour.py": (2, [], ["mpi_send", "open_chain", "mpi_recv", "backward", "proved", "(deadlock)"]),
    "uneven_fft.py": (3, ["--small"], ["rows [8, 8, 7], columns [6, 6, 5]", MATCH]),
}
NEEDS = {
    "finite_elements.py": ["optax", "optimistix", "matplotlib"],
    "pipeline_network.py": ["optax"],
    "seismic_inversion.py": ["optax", "matplotlib"],
    "sharded_transformer.py": ["optax", "flax"],
}
SLOW = {"finite_elements.py", "seismic_inversion.py", "sharded_transformer.py"}
NAMES = sorted(RUNS.keys() | {path.name for path in EXAMPLES.glob("*.py")})


@pytest.mark.parametrize("name", [pytest.param(name, marks=[pytest.mark.slow] * (name in SLOW)) for name in NAMES])
def test_example(name, run_job, tmp_path):
    for package in NEEDS.get(name, []):
        pytest.importorskip(package)
    ranks, args, expected = RUNS.get(name, (2, [], []))
    job = run_job(EXAMPLES / name, ranks, args=args, timeout=300)
    assert job.status == 0, job.stdout + job.stderr
    assert job.stdout
    for text in expected:
        assert text in job.stdout
        assert not text.endswith(".png") or (tmp_path / text).read_bytes().startswith(b"\x89PNG")


def test_pipeline_with_the_other_schedule(run_job):
    pytest.importorskip("optax")
    job = run_job(EXAMPLES / "pipeline_network.py", 2, args=["--small", "--schedule", "gpipe"])
    assert MATCH in job.stdout, job.stderr
