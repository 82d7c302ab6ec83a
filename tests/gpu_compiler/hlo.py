"""Reads the package's calls and the user's callbacks out of the text of an HLO module."""

import collections
import re

_HEADING = re.compile(r"^(ENTRY )?%?([\w.\-]+) .*\{$")
_OPCODE = re.compile(r" = .*? ([a-z][a-z\-]*)\(")
# XLA writes a choice between two branches in either of two ways, and branch 0 is the false one.
_CALLEES = [
    *(rf"\b{role}=%?([\w.\-]+)" for role in ("calls", "to_apply", "condition", "body", "false_computation")),
    r"\btrue_computation=%?([\w.\-]+)",
    r"\bbranch_computations=\{(.*?)\}",
]
_OURS = re.compile(r'custom_call_target="(tokenize_pass_\w+|\w+_callback)"(?:.*calls = dense<(.*?)>)?')


def _computations(text):
    """The instructions of each computation by its name, and the entry's name."""
    computations, entry, lines = {}, None, []
    for line in text.splitlines():
        if heading := _HEADING.match(line):
            lines = computations[heading[2]] = []
            entry = heading[2] if heading[1] else entry
        elif line.startswith("  ") and " = " in line:
            lines.append(line)
    return computations, entry


def calls(text):
    """The calls in the order of the text, each with the kinds of instruction that it stands in.

    In a scheduled module that is the order in which they run. Before scheduling, their tokens allow only one order.
    """
    computations, entry = _computations(text)

    def within(name, path):
        for line in computations[name]:
            if ours := _OURS.search(line):
                yield path, *ours.groups()
                continue
            callees = [names for pattern in _CALLEES for names in re.findall(pattern, line)]
            for position, callee in enumerate(re.findall(r"[\w.\-]+", " ".join(callees))):
                opcode = _OPCODE.search(line)[1]
                yield from within(callee, path if opcode == "call" else (*path, (opcode, position)))

    # A callback and the fence that keeps its branch alive may run in either order, so the fences come last.
    return sorted(within(entry, ()), key=lambda call: call[1].endswith("_fence"))


def opcodes(text):
    """How often each kind of instruction stands in the module."""
    computations, _ = _computations(text)
    return collections.Counter(_OPCODE.search(line)[1] for lines in computations.values() for line in lines)
