"""`python -m tokenize_pass`, and the checks at import."""

import jaxlib.version
import pytest
from harness import launch

from tokenize_pass import __main__ as diagnosis
from tokenize_pass import settings
from tokenize_pass.backend import library
from tokenize_pass.jax_internals import patches


def test_the_report_and_the_self_test(tmp_path):
    job = launch.run("-m", 2, args=["tokenize_pass"], env=None, timeout=launch.DEFAULT_TIMEOUT, cwd=tmp_path)
    assert job.status == 0, job.stderr
    facts = {line[:14].strip(): line[15:] for line in job.stdout.splitlines()}
    assert facts["jaxlib"] == jaxlib.version.__version__
    assert facts["ranks"] == "2"
    assert facts["thread level"] == "MPI_THREAD_MULTIPLE"
    assert "because the MPI library" in facts["GPU arrays"]
    assert facts["JAX patches"] == f"{len(patches.PATCHES)} work"
    assert facts["self-test"] == "passed"


def test_a_launcher_of_another_mpi_is_recognised(monkeypatch, capsys):
    monkeypatch.setenv("OMPI_COMM_WORLD_SIZE", "4")
    assert diagnosis.main() == 1
    assert "Open MPI's launcher started 4 processes, but each thinks that it is alone" in capsys.readouterr().err


def test_a_jaxlib_older_than_the_build_is_refused(monkeypatch):
    monkeypatch.setattr(jaxlib.version, "__version__", "0.9.12")
    with pytest.raises(ImportError, match="cannot run on the older jaxlib 0.9.12"):
        library.register_handlers()


@pytest.mark.parametrize(
    ("read", "value"), [(settings.switch, "2"), (settings.seconds, "1m"), (settings.seconds, "-1")]
)
def test_a_bad_setting_is_named(monkeypatch, read, value):
    monkeypatch.setenv("TOKENIZE_PASS_EXAMPLE", value)
    with pytest.raises(ValueError, match=f"TOKENIZE_PASS_EXAMPLE must be .*{value}"):
        read("TOKENIZE_PASS_EXAMPLE")
