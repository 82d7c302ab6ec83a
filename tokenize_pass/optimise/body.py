"""What a pass knows of the function body whose equations it changes."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from jax.extend.core import Var


class Body(NamedTuple):
    outputs: Sequence[Any]
    owned: Collection[Var]  # XLA may overwrite these without making a copy first
