"""Building blocks of classes that are read from YAML: one declaration feeds parsing and docs."""

from __future__ import annotations

import re
from collections.abc import Callable
from pathlib import PurePosixPath
from typing import Any, NewType

import attrs

Duration = NewType("Duration", float)
"""Seconds, written as `90s`, `1h30m`, `04:00:00` or `1-00:00:00`."""

LocalPath = NewType("LocalPath", str)
"""A path on the submitter's machine, relative to the file that holds it."""

Check = Callable[[Any], object]


def option(
    default: Any = attrs.NOTHING,
    *,
    help: str,
    check: Check | None = None,
    shorthand: bool = False,
) -> Any:
    """Declare a key.

    `check` raises ValueError for a bad value; it gets each item of a list and each key of a map.
    A plain string in place of the whole class is short for its `shorthand` field.
    """
    if isinstance(default, dict):
        default = attrs.Factory(default.copy)
    return attrs.field(
        default=default,
        converter=_list_as_tuple,
        metadata={"help": help, "check": check, "shorthand": shorthand},
    )


def _list_as_tuple(value: Any) -> Any:
    return tuple(value) if isinstance(value, list) else value


def between(low: float, high: float) -> Check:
    def check(value: float) -> None:
        if not low <= value <= high:
            raise ValueError(f"must be between {low:,} and {high:,}, not {value:,}")

    return check


def matching(pattern: str, description: str) -> Check:
    def check(value: str) -> None:
        if not re.fullmatch(pattern, value):
            raise ValueError(f"{value!r} must be {description}")

    return check


def inside_code(value: str) -> None:
    path = PurePosixPath(value)
    if not value or path.is_absolute() or ".." in path.parts:
        raise ValueError(f"{value!r} must be a path inside the code, relative to its root")


def positive(value: float) -> None:
    if value <= 0:
        raise ValueError("must be more than zero")


def exactly_one(instance: object, *names: str) -> None:
    given = [name for name in names if getattr(instance, name) is not None]
    if len(given) != 1:
        found = f"; found {' and '.join(given)}" if given else ""
        raise ValueError(f"needs exactly one of {', '.join(names)}{found}")


variable_name = matching(r"[A-Za-z_][A-Za-z0-9_]*", "letters, digits and _, with no digit first")
item_name = matching(r"[A-Za-z0-9][\w.-]{0,62}", "up to 63 letters, digits, dots, - and _")

_UNITS = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_WITH_UNIT = (
    r"(\d+(?:\.\d+)?)\s*(d(?:ays?)?|h(?:ours?|rs?)?|m(?:inutes?|ins?)?|s(?:econds?|ecs?)?)\s*"
)


def parse_duration(text: str) -> Duration:
    text = text.strip().lower()
    if clock := re.fullmatch(r"(?:(\d+)-)?(\d+):([0-5]\d):([0-5]\d)", text):
        parts = zip(clock.groups("0"), _UNITS.values(), strict=True)
        return Duration(sum(int(number) * unit for number, unit in parts))
    if re.fullmatch(f"(?:{_WITH_UNIT})+", text):
        return Duration(sum(float(n) * _UNITS[u[0]] for n, u in re.findall(_WITH_UNIT, text)))
    if re.fullmatch(r"\d+(\.\d+)?", text):
        raise ValueError(f"{text} needs a unit: write {text}s, {text}m or {text}h")
    raise ValueError(f"{text!r} is not a duration; write 90s, 1h30m, 04:00:00 or 1-00:00:00")


def format_duration(seconds: float) -> str:
    if seconds < 10:
        return f"{round(seconds, 1):g}s"
    left, parts = round(seconds), []
    for name, unit in _UNITS.items():
        count, left = divmod(left, unit)
        if count:
            parts.append(f"{count}{name}")
    return "".join(parts)
