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


def seconds(name: str) -> float:
    """The value of a variable that holds a duration, or 0 if it is not set."""
    text = os.environ.get(name, "").strip() or "0"
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not value >= 0:
        raise ValueError(f"{name} must be a number of seconds, not {text!r}")
    return value


def names(name: str) -> frozenset[str] | None:
    """The value of a variable that lists names with commas between, or None if it is not set."""
    text = os.environ.get(name)
    return None if text is None else frozenset(item.strip() for item in text.split(",")) - {""}
