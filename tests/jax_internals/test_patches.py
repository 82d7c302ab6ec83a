"""The patches of JAX, the check of its version, and the self-test that notices a patch which JAX no longer calls."""

import subprocess
import sys
import warnings

import jax
import pytest

from tokenize_pass import self_test, startup
from tokenize_pass.jax_internals import patches, versions

each_patch = pytest.mark.parametrize("patch", patches.PATCHES, ids=lambda patch: patch.name)


@each_patch
def test_self_test_passes_with_a_patch_and_fails_without(patch, monkeypatch):
    assert self_test.patch_works(patch.name)
    table, key = patches.place_of(patch)
    monkeypatch.setitem(table, key, patches.original_of(table[key]))
    assert not self_test.patch_works(patch.name)


def test_installing_again_wraps_nothing_twice():
    patches.install(startup.HOOKS)
    for patch in patches.PATCHES:
        table, key = patches.place_of(patch)
        inner = patches.original_of(table[key])
        assert inner is not table[key]
        assert patches.original_of(inner) is inner
    assert len({(patch.target, patch.primitive) for patch in patches.PATCHES}) == len(patches.PATCHES)


@each_patch
def test_missing_target_is_named_or_skipped(patch, monkeypatch):
    monkeypatch.delitem(*patches.place_of(patch))
    monkeypatch.setattr(patches, "skipped", set())
    if patch.required:
        with pytest.raises(ImportError, match=f"{patch.name}.*{versions.OLDEST} to {versions.NEWEST}"):
            patches.install(startup.HOOKS)
    else:
        patches.install(startup.HOOKS)
        assert patches.skipped == {patch.name}


@pytest.mark.parametrize(
    ("version", "count"), [(versions.OLDEST, 0), (versions.NEWEST + ".1", 0), ("0.99.0.dev1", 1), ("0.9.2", 1)]
)
def test_untested_jax_gives_one_warning(version, count, monkeypatch):
    monkeypatch.setattr(jax, "__version__", version)
    with warnings.catch_warnings(record=True, action="always") as caught:
        versions.warn_if_untested()
    assert [version in str(warning.message) for warning in caught] == [True] * count


def test_renamed_primitive_is_noticed_at_import():
    program = "import jax._src.ad_checkpoint as module; del module.remat_p; import tokenize_pass"
    job = subprocess.run(
        [sys.executable, "-P", "-c", program], capture_output=True, text=True, check=False, timeout=120
    )
    assert job.returncode
    assert all(word in job.stderr.splitlines()[-1] for word in ("ImportError", "remat_p", versions.NEWEST))
