"""Decides whether MPI gets pointers to GPU memory, or copies on the host.

A library that cannot read such a pointer crashes on it, so copies are the answer to any doubt. Ranks need not agree.
"""

from __future__ import annotations

from typing import Final, NamedTuple

from tokenize_pass import settings
from tokenize_pass.backend import _native

VARIABLE: Final = "TOKENIZE_PASS_CUDA_MPI"


class Route(NamedTuple):
    device_pointers: bool
    reason: str

    def __str__(self) -> str:
        how = "MPI gets device pointers" if self.device_pointers else "staged through the host"
        return f"{how}, because {self.reason}"


_overrides: list[Route] = []


def override(device_pointers: bool, reason: str) -> None:
    """Takes the place of the library's answer. `TOKENIZE_PASS_CUDA_MPI` still has the last word."""
    _overrides.append(Route(device_pointers, reason))
    apply_route()


def route() -> Route:
    """The way that GPU arrays take."""
    forced = settings.switch(VARIABLE)
    if forced is not None:
        return Route(forced, f"{VARIABLE} is {int(forced)}")
    if _overrides:
        return _overrides[-1]
    supported = _native.query_cuda_support()
    if supported is None:
        return Route(False, "the MPI library cannot be asked whether it is CUDA-aware")
    return Route(supported, f"the MPI library says that it is {'' if supported else 'not '}CUDA-aware")


def apply_route() -> None:
    _native.set_device_pointers(route().device_pointers)
