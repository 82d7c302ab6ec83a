"""Draws a simulation as a message-sequence chart in SVG: a line for each rank, and time running down.

A long run is cut to its first and last rows, and a large job to the ranks at fault and those after them.
"""

from __future__ import annotations

import itertools
import re
import xml.etree.ElementTree as ET
from collections.abc import Sequence
from typing import Any

from tokenize_pass.analysis.report import Finding
from tokenize_pass.analysis.schedule.steps import Step, brief, counted
from tokenize_pass.analysis.simulator.engine import Finished, Simulation, Skipped
from tokenize_pass.analysis.simulator.mailboxes import Meeting, Posting
from tokenize_pass.analysis.simulator.program import Role
from tokenize_pass.ir.call import Phase

_MOST_RANKS, _MOST_ROWS = 32, 80
_COLUMN, _ROW, _LEFT, _TOP = 230, 44, 40, 92  # pixels
_LONGEST_LABEL = 34  # characters
_COLOURS = {"forward": "#1f5fbf", "tangent": "#1b7f4d", "backward": "#b85c00", "fault": "#d1152b"}
_DASHES = {"forward": "none", "tangent": "2 3", "backward": "7 4", "fault": "none"}
_INK, _FAINT, _PAPER = "#1c1e21", "#6b7280", "#ffffff"
_NOT_XML = re.compile("[^\t\n\r\x20-\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]")

Point = tuple[int, int]


class _Layout:
    """Gives each event the first row that lies below everything it waits for."""

    def __init__(self, simulation: Simulation) -> None:
        self.labels: dict[tuple[int, int], Step] = {}  # by rank and row
        self.posted: dict[Posting, int] = {}
        self.finished: dict[Posting, int] = {}
        self.meetings: dict[Meeting, int] = {}
        self.notes: dict[int, str] = {}
        self.last = dict.fromkeys(simulation.ranks, -1)
        self._floor = 0
        self._open: dict[int, Step] = {}  # the blocking op that a rank has posted and not finished
        for event in simulation.log:
            if isinstance(event, Skipped):
                self._floor = max(self._floor, max(self.last.values()) + 1) + 1
                self.notes[self._floor - 1] = f"{counted(event.rounds, 'more round')} like these"
            elif isinstance(event, Finished):
                self._finish(event)
            else:
                self.posted[event] = self._enter(event.part.rank, event.part.step)
        self.rows = max(self._floor, max(self.last.values()) + 1)
        for rank in self._open:  # ops that never end share the last row
            self.labels[rank, self.rows - 1] = self.labels.pop((rank, self.last[rank]))

    def _enter(self, rank: int, step: Step) -> int:
        if self._open.get(rank) is not step:
            self.last[rank] = max(self.last[rank] + 1, self._floor)
            self.labels[rank, self.last[rank]] = step
        if step.call.phase is not Phase.START:
            self._open[rank] = step
        return self.last[rank]

    def _finish(self, event: Finished) -> None:
        if not event.requests:
            return
        row = entered = self._enter(event.rank, event.step)
        del self._open[event.rank]
        for request in event.requests:
            if (meeting := request.meeting) is not None:
                if meeting not in self.meetings:
                    self.meetings[meeting] = max(self.posted[one] for one in meeting.arrived.values())
                row = max(row, self.meetings[meeting])
            elif request.part.role is Role.RECEIVE and request.partner is not None:
                row = max(row, self.posted[request.partner])
        self.finished.update(dict.fromkeys(event.requests, row))
        if not any(request.part.role is Role.SEND for request in event.requests):
            self.labels[event.rank, row] = self.labels.pop((event.rank, entered))
        self.last[event.rank] = row


class _Chart:
    def __init__(self, simulation: Simulation, findings: Sequence[Finding]) -> None:
        self._layout = layout = _Layout(simulation)
        at_fault = [place.rank for finding in findings[:1] for place in finding.places]
        ordered = sorted(simulation.ranks, key=lambda rank: rank < min(at_fault, default=0))
        ranks = sorted(list(dict.fromkeys([*at_fault, *ordered]))[:_MOST_RANKS])
        self._x = {rank: _LEFT + _COLUMN * column for column, rank in enumerate(ranks)}
        rows: list[int | None] = list(range(layout.rows))
        if len(rows) > _MOST_ROWS:
            rows[_MOST_ROWS // 2 : -_MOST_ROWS // 2] = [None]
        self._y = {row: _TOP + _ROW * index for index, row in enumerate(rows)}
        self._arrows: set[tuple[Point, Point]] = set()
        self._bottom = _TOP + _ROW * len(rows)
        self._width = _LEFT + _COLUMN * max(len(ranks), 2)
        self._root = ET.Element("svg", xmlns="http://www.w3.org/2000/svg")
        self._root.attrib |= {"font-family": "DejaVu Sans, Verdana, sans-serif", "font-size": "11", "role": "img"}
        self._add("rect", width="100%", height="100%", fill=_PAPER)

        self._draw_frame(len(simulation.ranks))
        self._draw_traffic()
        if findings and findings[0].severity != "undecided":
            self._draw_fault(simulation, findings[0])
        for (rank, row), step in layout.labels.items():
            self._draw_label(rank, row, step)
        height = self._bottom + 30
        self._root.attrib |= {
            "width": str(self._width),
            "height": str(height),
            "viewBox": f"0 0 {self._width} {height}",
        }

    def __str__(self) -> str:
        return _NOT_XML.sub("\ufffd", ET.tostring(self._root, encoding="unicode"))

    def _add(self, tag: str, content: str | None = None, /, **attributes: Any) -> ET.Element:
        named = {name.strip("_").replace("_", "-"): str(value) for name, value in attributes.items()}
        element = ET.SubElement(self._root, tag, named)
        element.text = content
        return element

    def _line(self, path: str, style: str, *, arrow: bool = True) -> None:
        head = {"marker_end": f"url(#tokenize-pass-{style})"} if arrow else {}
        stroke = {"stroke": _COLOURS[style], "stroke_width": 1.6, "stroke_dasharray": _DASHES[style]}
        self._add("path", d=path, fill="none", class_=style, **stroke, **head)

    def _draw_frame(self, size: int) -> None:
        used = {step.direction for step in self._layout.labels.values()}
        legend = itertools.count(_LEFT - 24, 120)
        for style, colour in _COLOURS.items():
            box = {"viewBox": "0 0 10 10", "refX": 10, "refY": 5, "markerWidth": 6, "markerHeight": 6}
            marker = self._add("marker", id=f"tokenize-pass-{style}", orient="auto", **box)
            ET.SubElement(marker, "path", d="M0 0L10 5L0 10z", fill=colour)
            if style in used:
                x = next(legend)
                self._line(f"M{x} 18h36", style)
                self._add("text", style, x=x + 42, y=22, fill=colour)
        if len(self._x) < size:
            self._add("text", f"{len(self._x)} of {size:,} ranks", x=next(legend), y=22, fill=_FAINT)
        for rank, x in self._x.items():
            self._add("text", f"rank {rank}", x=x, y=52, fill=_INK, font_weight="bold", text_anchor="middle")
            self._add("path", d=f"M{x} 60V{self._bottom - _ROW // 2}", stroke="#c4c9d1", stroke_width=2)
        for row, note in [*self._layout.notes.items(), (None, f"{self._layout.rows - _MOST_ROWS:,} rows left out")]:
            if row in self._y:
                self._add("rect", x=0, y=self._y[row] - 16, width=self._width, height=20, fill="#eef0f3")
                self._add("text", note, x=_LEFT - 24, y=self._y[row] - 2, fill=_FAINT, font_style="italic")

    def _point(self, rank: int, row: int | None) -> Point | None:
        return (self._x[rank], self._y[row]) if rank in self._x and row is not None and row in self._y else None

    def _arrow(self, start: Point | None, end: Point | None, style: str) -> None:
        if start is None or end is None:
            return
        (x1, y1), (x2, y2) = start, end
        if x1 == x2:
            self._line(f"M{x1} {y1}C{x1 - 30} {y1 - 12} {x2 - 30} {y2 + 12} {x2 - 4} {y2 + 2}", style)
            return
        sign = 1 if x2 > x1 else -1
        x2 -= sign * (8 if style == "fault" else 4)
        # An arrow dips below those that would lie on it: its opposite, and the shorter ones that it passes.
        dip = (21 + 3 * sign) if abs(x2 - x1) > _COLUMN else 12 * ((end, start) in self._arrows)
        self._arrows.add((start, end))
        if dip:
            self._line(f"M{x1} {y1}C{x1 + 40 * sign} {y1 + dip} {x2 - 40 * sign} {y2 + dip} {x2} {y2 + 3}", style)
        else:
            self._line(f"M{x1} {y1}L{x2} {y2}", style)

    def _draw_traffic(self) -> None:
        layout = self._layout
        for meeting, row in layout.meetings.items():
            if (xs := [self._x[rank] for rank in meeting.arrived if rank in self._x]) and row in self._y:
                style = next(iter(meeting.arrived.values())).part.step.direction
                box = {"x": min(xs) - 8, "y": self._y[row] - 3, "width": max(xs) - min(xs) + 16, "height": 8, "rx": 4}
                paint = {"fill": _COLOURS[style], "stroke": _COLOURS[style], "stroke_dasharray": _DASHES[style]}
                self._add("rect", fill_opacity=0.15, class_=style, **box, **paint)
        for request, row in layout.finished.items():
            if request.part.role is Role.RECEIVE and (send := request.partner) is not None:
                start = self._point(send.part.rank, layout.posted[send])
                self._arrow(start, self._point(request.part.rank, row), send.part.step.direction)

    def _draw_fault(self, simulation: Simulation, finding: Finding) -> None:
        layout, colour = self._layout, _COLOURS["fault"]
        involved = {(place.rank, id(place.step)) for place in finding.places}
        rows = {rank: row for (rank, row), step in layout.labels.items() if (rank, id(step)) in involved}
        chain = simulation.wait_path() if finding.kind == "deadlock" else None
        for wait, other in chain.waits if chain else ():
            self._arrow(
                self._point(wait.part.rank, rows.get(wait.part.rank)), self._point(other, rows.get(other)), "fault"
            )
        for point in filter(None, itertools.starmap(self._point, rows.items())):
            self._add("circle", cx=point[0], cy=point[1], r=7, fill="none", stroke=colour, stroke_width=2)
        headline = str(finding).partition("\n")[0] + " (a red arrow points to the awaited rank)" * bool(chain)
        self._width = max(self._width, _LEFT + 7 * len(headline))
        self._add("text", headline, x=_LEFT - 24, y=self._bottom + 10, fill=colour, font_weight="bold", class_="fault")

    def _draw_label(self, rank: int, row: int, step: Step) -> None:
        if (point := self._point(rank, row)) is None:
            return
        x, y = point
        colour = _COLOURS[step.direction]
        self._add("circle", cx=x, cy=y, r=3.5, fill=colour)
        label = self._add("text", step.op, x=x + 10, y=y - 8, fill=colour)
        detail = f"{step.block or ''} {brief(step.site)}".strip()
        room = _LONGEST_LABEL - len(step.op)
        ET.SubElement(label, "tspan", dx="5", fill=_FAINT).text = (
            detail if len(detail) <= room else f"…{detail[2 - room :]}"
        )
        ET.SubElement(label, "title").text = str(step)


def draw(simulation: Simulation, findings: Sequence[Finding]) -> str:
    return str(_Chart(simulation, findings))
