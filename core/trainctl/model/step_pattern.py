"""The check of `progress.pattern`."""

import re


def step_pattern(text: str) -> None:
    try:
        groups = re.compile(text).groupindex
    except re.error as error:
        raise ValueError(f"is no regular expression: {error}") from None
    if "step" not in groups:
        raise ValueError(r"needs a group named step, such as (?P<step>\d+)")
