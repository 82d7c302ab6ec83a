"""What `check` returns, raises and warns with."""

from __future__ import annotations

import dataclasses
import os
from pathlib import Path
from typing import Literal, NamedTuple

from tokenize_pass.analysis.schedule.steps import Node, counted

Severity = Literal["error", "warning", "undecided"]
_MOST_PRINTED = 10


class Place(NamedTuple):
    """`rank` counts in COMM_WORLD."""

    rank: int
    step: Node


class Finding(NamedTuple):
    severity: Severity
    kind: str
    message: str
    places: tuple[Place, ...]

    def __str__(self) -> str:
        return f"{self.severity} ({self.kind}): {self.message}"


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """The outcome of a check. In a notebook it shows as a message-sequence chart."""

    size: int
    findings: tuple[Finding, ...]
    svg: str

    def _of(self, severity: Severity) -> list[Finding]:
        return [finding for finding in self.findings if finding.severity == severity]

    errors = property(lambda self: self._of("error"))
    warnings = property(lambda self: self._of("warning"))
    undecided = property(lambda self: self._of("undecided"))

    @property
    def proved(self) -> bool:
        """Whether the program ends with every message matched, whatever its data, its timing and MPI's buffers."""
        return not self.findings

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the chart as an SVG file."""
        Path(path).write_text(self.svg, encoding="utf-8")

    def _repr_svg_(self) -> str:
        return self.svg

    def __repr__(self) -> str:
        if self.proved:
            return f"proved: on {counted(self.size, 'rank')}, every op has its partner and nothing can deadlock"
        more = len(self.findings) - _MOST_PRINTED
        return "\n".join([*map(str, self.findings[:_MOST_PRINTED]), *[f"and {more:,} more"] * (more > 0)])


class ScheduleError(Exception):
    """The ranks' programs do not fit together. `report` holds the findings and the chart."""

    def __init__(self, report: Report) -> None:
        super().__init__(report)
        self.report = report
