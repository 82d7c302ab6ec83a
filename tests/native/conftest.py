import pytest


@pytest.fixture
def double(tmp_path_factory, monkeypatch):
    """Functions that are compiled during the test run through the CUDA handler."""
    from native import driver_double  # late, since it starts MPI

    yield from driver_double.in_use(tmp_path_factory.getbasetemp(), monkeypatch)
