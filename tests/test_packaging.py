"""What the package ships. `make test` runs these on the installed copy."""

import tomllib
from pathlib import Path

import tokenize_pass as tp
from tokenize_pass.backend import _native


def test_type_checkers_find_the_annotations():
    package = Path(tp.__file__).parent
    assert (package / "py.typed").is_file()
    assert (package / "backend" / "_native.pyi").is_file()


def test_the_compiled_module_is_linked_to_no_mpi():
    assert b"libmpi." not in Path(_native.__file__).read_bytes()


def test_version_and_returned_types_are_public():
    assert (
        tp.__version__
        == tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]["version"]
    )

    @tp.auto_order
    def f():
        request = tp.iallreduce(1)
        assert isinstance(request, tp.Request)
        return tp.wait(request)

    assert isinstance(f, tp.Ordered)
    assert isinstance(tp.schedule(f), tp.Schedule)
    assert isinstance(tp.check(f), tp.Report)
