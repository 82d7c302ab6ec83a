"""Reads the environment variables, so that all of one sort are spelt alike."""

from __future__ import annotations

import math
import os

_TRUE = ("1", "true", "yes", "on")
_FALSE = ("0", "false", "no", "off")


def switch(name: str) -> bool | None:
    """The value of an on/off variable, or None if it is not set."""
    text = os.environ.get(name, "").strip().lower()
    if not text:
        return None
    if text not in _TRUE + _FALSE:
        raise ValueError(f"{name} must be 0 or 1 (or false, true, no, yes, off, on), not {text!r}")
    return text in _TRUE


def amount(name: str, unit: str, default: float = 0) -> float:
    """The value of a variable that holds a number of `unit`."""
    text = os.environ.get(name, "").strip() or str(default)
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not value >= 0:
        raise ValueError(f"{name} must be a number of {unit}, not {text!r}")
    return value


def names(name: str) -> frozenset[str] | None:
    """The value of a variable that lists names with commas between, or None if it is not set."""
    text = os.environ.get(name)
    return None if text is None else frozenset(item.strip() for item in text.split(",")) - {""}
