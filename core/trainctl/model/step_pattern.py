"""The check of `progress.pattern`."""

import re

_CLASS_OR_ESCAPE = r"\[\^?\]?(?:\\.|[^\]\\])*\]|\\[^z]"
# Possessive repeats and atomic groups came with Python 3.11, and `\z` with 3.14.
_NEWER_SYNTAX = r"(?:[*+?]|\{[\d,]+\})\+|\(\?>|\\z"


def step_pattern(text: str) -> None:
    try:
        groups = re.compile(text).groupindex
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(f"is no regular expression: {error}") from None
    if "step" not in groups:
        raise ValueError(r"needs a group named step, such as (?P<step>\d+)")
    if newer := re.search(_NEWER_SYNTAX, re.sub(_CLASS_OR_ESCAPE, "_", text, flags=re.DOTALL)):
        raise ValueError(
            f"has `{newer[0]}`, which Python 3.8 on a node cannot compile; "
            r"use plain repeats and groups, and \Z"
        )
